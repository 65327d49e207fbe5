import copy
import functools
import gc
import json
import os
import socket
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir
import onnxscript
import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure
from networks import Small
from safetensors.torch import save_file
from torch._export import utils as export_utils
from torch.nn import functional as F
from torch.onnx._internal.exporter._registration import ONNXRegistry

from skipless.cli.app import main
from skipless.data.classes import ClassMap
from skipless.data.images import Images
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data
from skipless.deploy import export
from skipless.reports import charts
from skipless.training.identity import weights_digest

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
settings.register_profile("fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=3000)

NETWORKS = Path(__file__).with_name("networks.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("quick_cases"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker("journey")


def pytest_collection_finish():
    """Spare the time of collecting garbage, and of the work that every export does again."""
    gc.freeze()
    gc.set_threshold(50_000)
    traced = onnxscript.TracedOnnxFunction
    if isinstance(parsed := vars(traced).get("function_ir"), property):
        traced.function_ir = property(functools.cache(parsed.fget))
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    for home, name in (
        (export_utils, "_materialize_cpp_cia_ops"),
        (export_utils, "_collect_all_valid_cia_ops_for_namespace"),
    ):
        setattr(home, name, functools.cache(getattr(home, name)))
    export._exported = remembering(export._exported)


def pytest_unconfigure():
    gc.unfreeze()  # Else extension modules report what is frozen as leaked.


def remembering(exported):
    """Most tests export the same teacher. Each file is still checked against its network."""
    known = {}

    def exported_once(model, probe, *options):
        if sum(parameter.numel() for parameter in model.parameters()) > 100_000:
            return exported(model, probe, *options)
        if (key := (repr(model), weights_digest(model), probe.shape, options)) not in known:
            known[key] = onnx_ir.to_proto(exported(model, probe, *options))
        return onnx_ir.from_proto(copy.deepcopy(known[key]))

    return exported_once


def linked(source, target, count):
    """A data set with only so many of each class folder's pictures."""
    for folder in source.glob("*/*"):
        (kept := target / folder.relative_to(source)).mkdir(parents=True)
        for picture in sorted(folder.iterdir())[:count]:
            (kept / picture.name).symlink_to(picture)
    return target


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def unrendered_charts(request, monkeypatch):
    """Laying the charts out takes a tenth of a small run, so most tests only draw them."""
    if request.path.stem not in ("test_report", "test_export", "test_old_formats"):
        monkeypatch.setattr(charts, "svg", lambda draw, report: draw(Figure(), report) or "")


@pytest.fixture
def loopback():
    """An environment in which CPU processes meet on this machine."""
    if sys.platform != "linux":
        pytest.skip("names the loopback interface")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | meeting | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("SKIPLESS_TEST_DATA"):
        pytest.skip("SKIPLESS_TEST_DATA is not set")
    return Path(os.environ["SKIPLESS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def digits():
    """Normalised training and validation tensors, at 8×8."""
    source, preprocessing = find_data("digits"), Preprocessing((8, 8), *IMAGENET)
    classes = ClassMap(list("0123456789"), "")
    parts = [next(Images(part, preprocessing, classes).batches(2000)) for part in (source.train, source.validation)]
    return [(preprocessing.normalise(pixels).contiguous(), labels) for pixels, labels in parts]


def fitted_on(model, digits, steps=400):
    x, y = digits[0]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-2, total_steps=steps)
    for _ in range(steps):
        chosen = torch.randint(len(x), (64,))
        optimiser.zero_grad()
        F.cross_entropy(model(x[chosen]), y[chosen]).backward()
        optimiser.step()
        schedule.step()
    model.zero_grad()
    return model.eval()


@pytest.fixture(scope="session")
def trained(digits):
    """A small ResNet that knows the digits. Tests must not change it."""
    torch.manual_seed(0)
    return fitted_on(Small(), digits)


@pytest.fixture(scope="session")
def teacher(trained, tmp_path_factory):
    """The options that name the trained network on the command line."""
    path = tmp_path_factory.mktemp("teacher") / "small.safetensors"
    save_file(trained.state_dict(), path)
    return ["--teacher", f"{NETWORKS}:Small", "--weights", path, "--input-size", 8]


@pytest.fixture(scope="session")
def digit_folders(tmp_path_factory):
    root, source = tmp_path_factory.mktemp("digit-folders"), find_data("digits")
    for part, listing in (("train", source.train), ("val", source.validation)):
        for number in range(len(listing)):
            (folder := root / part / listing.label(number)).mkdir(parents=True, exist_ok=True)
            listing.open(number).save(folder / f"{number}.png")
    return root
