import argparse
import copy
import json
import subprocess
import sys
from pathlib import Path

import networks
import numpy as np
import pytest
import timm
import torch
from helpers import TESTS
from networks import randomised
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import skipless
from skipless.config import ModelConfig
from skipless.nn.modes import relative_error
from skipless.zoo.cifar import CifarResNet
from skipless.zoo.models import open_teacher

EXAMPLE = torch.zeros(1, 3, 32, 32)
SMALL = f"{networks.__file__}:Small"


@pytest.mark.journey
def test_a_converted_model_loads_in_a_fresh_process_without_its_source(trained, tmp_path):
    x = torch.randn(2, 3, 8, 8)
    skipless.save(skipless.convert(trained, x), tmp_path / "plain.safetensors")
    torch.save(x, tmp_path / "x.pt")
    code = "import skipless, torch; torch.save(skipless.load('plain.safetensors')(torch.load('x.pt')), 'y.pt')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert relative_error(torch.load(tmp_path / "y.pt"), trained(x)) < 1e-4


@pytest.mark.parametrize(
    "build",
    [
        networks.Inline,
        networks.statements,
        lambda: CifarResNet(20),
        lambda: timm.create_model("resnetv2_18"),
        lambda: timm.create_model("resnet10t"),
    ],
)
def test_residual_and_plain_networks_survive_saving(build, tmp_path):
    model, x = randomised(build()), torch.randn(2, 3, 32, 32)
    skipless.save(model, tmp_path / "residual", EXAMPLE)
    loaded = skipless.load(tmp_path / "residual")
    assert torch.equal(loaded(x), model(x))
    skipless.save(skipless.convert(loaded, EXAMPLE), tmp_path / "plain")
    assert relative_error(skipless.load(tmp_path / "plain")(x), model(x)) < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"op": "call_function", "target": "os.system"},
        {"op": "call_method", "target": "__class__"},
        {"op": "get_attr", "target": 'a");print("x'},
        {"op": "call_method", "target": "relu", "kwargs": {"dict": {"a=print(1),b": 1}}},
    ],
)
def test_a_manifest_admits_only_listed_operations(trained, tmp_path, change):
    path = tmp_path / "model.safetensors"
    skipless.save(trained, path)
    with safe_open(path, "pt") as stored:
        manifest = json.loads(stored.metadata()["skipless"])
    manifest["nodes"][1] |= change
    save_file(load_file(path), tmp_path / "changed", {"skipless": json.dumps(manifest)})
    with pytest.raises(skipless.InputError, match="not allowed"):
        skipless.load(tmp_path / "changed")


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda weights: weights,
        lambda weights: {"state_dict": prefixed(weights, "module."), "best": np.float64(0.9)},
        lambda weights: {"model": prefixed(weights, "_orig_mod."), "args": argparse.Namespace(out=Path("x"))},
        lambda weights: {"state_dict": prefixed(weights, "model.") | {"loss.weight": torch.ones(10)}, "epoch": 3},
        lambda weights: {name: value for name, value in weights.items() if "tracked" not in name},
    ],
)
def test_weights_as_training_scripts_save_them(trained, tmp_path, saved):
    torch.save(saved(trained.state_dict()), tmp_path / "weights.CKPT")
    teacher = open_teacher(ModelConfig(SMALL, tmp_path / "weights.CKPT"), None)
    assert torch.equal(teacher.model(EXAMPLE), trained(EXAMPLE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_that_were_saved_on_a_gpu(trained, tmp_path, monkeypatch, dtype):
    halved = copy.deepcopy(trained).to(dtype)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(halved.state_dict(), tmp_path / "w.pt")
    assert b"cuda:3" in (tmp_path / "w.pt").read_bytes()
    assert torch.equal(
        open_teacher(ModelConfig(SMALL, tmp_path / "w.pt"), None).model(EXAMPLE), halved.float()(EXAMPLE)
    )


def test_the_number_of_classes_comes_from_the_weights(tmp_path):
    torch.save(randomised(CifarResNet(20, num_classes=7)).half().state_dict(), tmp_path / "w.pt")
    assert open_teacher(ModelConfig("cifar_resnet20", tmp_path / "w.pt"), None).outputs == 7


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_weights_file_runs(trained, tmp_path):
    torch.save({"state_dict": trained.state_dict(), "extra": Touch(tmp_path / "ran")}, tmp_path / "w.pt")
    torch.save(trained, tmp_path / "whole.pt")
    for name in ("w.pt", "whole.pt"):
        with pytest.raises(skipless.InputError, match="code"):
            open_teacher(ModelConfig(SMALL, tmp_path / name), None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("depth", "message"), [(14, r"lacks layer1\.2"), (32, r"has no layer1\.3")])
def test_weights_of_another_depth_are_refused(tmp_path, depth, message):
    torch.save(randomised(CifarResNet(depth)).state_dict(), tmp_path / "w.pt")
    with pytest.raises(skipless.InputError, match=message):
        open_teacher(ModelConfig("cifar_resnet20", tmp_path / "w.pt"), None)


def test_a_model_of_format_1_still_opens():
    model = skipless.load(TESTS / "samples/model-1.safetensors")
    logits = model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8))
    assert logits[0].tolist() == pytest.approx([-0.02639, -0.12274, 0.19113], abs=1e-4)


def test_a_checkpoint_from_before_pytorch_1_6_gets_the_step_that_mends_it(trained, tmp_path):
    old, new = tmp_path / "old.pth", tmp_path / "new.pth"
    torch.save(trained.state_dict(), old, _use_new_zipfile_serialization=False)
    with pytest.raises(skipless.InputError, match=r"from before 1\.6") as refusal:
        open_teacher(ModelConfig(SMALL, old), None)
    exec(str(refusal.value).rpartition("Python: ")[2], {"torch": torch, "OLD": old, "NEW": new})
    assert torch.equal(open_teacher(ModelConfig(SMALL, new), None).model.fc.weight, trained.fc.weight)
