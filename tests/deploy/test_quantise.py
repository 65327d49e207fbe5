"""What makes the INT8 file better than rounding to the nearest step."""

import numpy as np
import torch
from helpers import exported, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from skipless.deploy.calibration import Extremes, Moments, calibrate
from skipless.deploy.equalize import equalized
from skipless.deploy.graphs import Graph
from skipless.deploy.qdq import scale_owners
from skipless.deploy.quantise import MENDS, best_quantised
from skipless.deploy.rounding import least_error_range, rounded_with_feedback
from skipless.deploy.runtime import Session
from skipless.deploy.substitutes import with_prelu_as_relu


def test_feedback_rounds_better_on_correlated_inputs():
    torch.manual_seed(0)
    rows, steps = (
        torch.randn(2000, 20) @ torch.randn(20, 100) + 0.3 * torch.randn(2000, 100) + 1,
        3 * torch.randn(16, 100),
    )
    whole, lost = rounded_with_feedback(steps.numpy(), Moments(rows.sum(0)[None], (rows.T @ rows)[None], 2000), 15)
    errors = rows @ (steps - torch.tensor(whole)).T
    assert np.array_equal(whole, whole.round()) and np.abs(whole).max() <= 15
    assert errors.var(0).mean() < 0.35 * (rows @ (steps - steps.round()).T).var(0).mean()
    np.testing.assert_allclose(errors.mean(0), lost, atol=1e-3)


def test_one_outlier_is_clipped_and_common_peaks_are_not():
    highs = np.ones((64, 32))
    assert least_error_range(Extremes(0 * highs, highs, 3136), 0, 1) == (0, 1)
    highs[0, 0] = 1.5
    assert 1 < least_error_range(Extremes(0 * highs, highs, 3136), 0, 1.5)[1] < 1.45


def test_uneven_channels_are_equalised_across_silu():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8))
    for values in (model[0].weight.data, model[0].bias.data):
        values[:2] *= 100
    model[2].weight.data[:2] /= 100
    content, inputs = exported(model, 3, 12, 12), noise(40, 3, 12, 12)
    graph = Graph(content)
    calibration = calibrate(
        graph, inputs, scale_owners(graph), [node for node in graph.nodes if node.op_type == "Conv"]
    )
    same, wanted = (Session(each).run(inputs[0])[0] for each in (equalized(content, calibration), content))
    np.testing.assert_allclose(same, wanted, atol=1e-4)
    errors = best_quantised(content, inputs).errors
    assert errors[MENDS] < errors["none"] / 10


@settings(max_examples=4)
@given(st.lists(st.floats(-2, 2, width=32), min_size=4, max_size=4))
def test_prelu_as_a_chain_changes_no_output(slopes):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU(4))
    model[1].weight.data = torch.tensor(slopes)
    content, (x,) = with_prelu_as_relu(exported(model, 3, 6, 6)), noise(1, 3, 6, 6)
    assert [node.op_type for node in Graph(content).nodes] == ["Conv", "Relu", "Conv"]
    np.testing.assert_allclose(Session(content).run(x)[0], model(torch.tensor(x)).detach(), atol=1e-5)
