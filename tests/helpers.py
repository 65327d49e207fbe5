"""What the tests of several packages share."""

from pathlib import Path

import numpy as np
import torch
from networks import randomised

from skipless.deploy.export import to_onnx

TESTS = Path(__file__).parent
ROOT = TESTS.parent
ETHOS = "ethos-u55-128"


def noise(count, *shape):
    return list(np.random.default_rng(0).standard_normal((count, 1, *shape), np.float32))


def exported(model, *shape):
    return to_onnx(randomised(model), torch.zeros(1, *shape)).content


def assert_refused(result, *phrases):
    assert result.status == 2 and result.out == ""
    assert result.err.startswith("Error: ") and result.err.count("\n") == 1
    assert all(phrase in result.err for phrase in phrases), result.err
    assert not Path("runs").exists()
