"""The commands as Python functions."""

import copy
import json
import logging
import signal
from pathlib import Path

import networks
import numpy as np
import pydantic
import pytest
import timm
import torch
from conftest import NETWORKS
from helpers import ETHOS
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import skipless
from skipless import api
from skipless.config import OPTIONS, ModelConfig
from skipless.data import tensors
from skipless.data.preprocessing import IMAGENET
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.runtime import Session
from skipless.nn.modes import relative_error
from skipless.reports.schema import Report
from skipless.tasks import accuracy
from skipless.zoo.models import open_model

QUICK = {"budget": 1, "epochs": 0, "max_drop": 10}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_weights(one, other):
    torch.testing.assert_close(list(one.state_dict().values()), list(other.state_dict().values()), rtol=0, atol=0)


@pytest.mark.journey
def test_a_module_and_a_loader_give_a_verified_tflite_file(trained, digits, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("skipless"), "propagate", True)
    train, val = (DataLoader(TensorDataset(*pair), 100) for pair in digits)
    before, random, handler = copy.deepcopy(trained), torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    result = skipless.distill(trained, {"train": train, "val": val}, budget=1, epochs=2, max_drop=5, target=ETHOS)
    (x, y), report = digits[1], result.report
    assert (
        accuracy(LiteSession(result.files["model.tflite"]).logits(x), y)
        == report["npu"]["tflite"]["comparison"]["accuracy"]
        > 90
    )
    assert accuracy(result.model(x), y) == pytest.approx(report["result"]["accuracy"])
    assert type(result.model) is networks.Small and [block.paths[-1] for block in result.plan][-1] == "blocks.2"
    assert "Student at 1×, untrained" in caplog.text and repr(result) in caplog.text and "--" not in caplog.text
    assert not list(Path().iterdir()) and signal.getsignal(signal.SIGINT) is handler
    assert torch.equal(torch.get_rng_state(), random)
    assert_same_weights(trained, before)
    stored = json.loads(json.dumps(report))
    pydantic.TypeAdapter(Report).validate_python(stored, extra="forbid")


@pytest.mark.journey
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA's sums have no fixed order")
def test_python_and_the_command_line_give_the_same_network(cli, teacher, trained):
    cli("distill", *teacher, "--data", "digits", "--budget", 0.8, "--epochs", 1, "--seed", 5, "--out", "cli")
    options = {"budget": 0.8, "epochs": 1, "max_drop": 50}
    skipless.distill(trained, "digits", example=torch.zeros(1, 3, 8, 8), seed=5, out="python", **options)
    assert_same_weights(skipless.load("cli"), skipless.load("python"))
    cli("train", "--model", f"{NETWORKS}:Small", "--data", "digits", "--epochs", 0.5, "--seed", 5, "--out", "trained")
    same, other = (skipless.train(f"{NETWORKS}:Small", "digits", epochs=0.5, seed=seed).model for seed in (5, 6))
    assert torch.equal(skipless.load("trained").fc.weight, same.fc.weight) and not torch.equal(
        same.fc.weight, other.fc.weight
    )


def test_every_form_of_data_gives_the_same_inputs(digits):
    x, y = (values[:150] for values in digits[0])
    dataset = TensorDataset(x, y)
    batches = [{"label": labels, "image": images} for images, labels in DataLoader(dataset, 40)]
    for data in ((x, y), dataset, DataLoader(dataset, 7), batches, iter(batches)):
        listing = tensors.read_tensors(data)
        assert np.array_equal(listing.inputs, x) and [int(listing.label(at)) for at in range(150)] == y.tolist()
    for data in (x, list(x), x.split(50), x.double()):
        listing = tensors.read_tensors(data)
        assert np.array_equal(listing.inputs, x) and listing.classes == []


@pytest.mark.journey
def test_labels_of_some_classes_keep_their_positions(trained, digits):
    x, y = digits[0]
    some = (y == 3) | (y == 7)
    every = skipless.distill(trained, (x[some], y[some]), budget=3).report
    kept = skipless.distill(trained, (x[some], y[some]), budget=3, only_these_classes=True).report
    assert (every["comparison"]["classes"], kept["classes"]) == (10, ["3", "7"])
    assert min(report["teacher"]["accuracy"] for report in (every, kept)) > 90
    assert skipless.train(networks.Small(), (x[some], y[some]), epochs=0).model.fc.out_features == 8


def test_an_image_folder_brings_its_class_names(trained, digit_folders):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(*IMAGENET)])
    dataset = datasets.ImageFolder(digit_folders / "val", steps)
    dataset.classes = [f"digit {name}" for name in dataset.classes]
    assert skipless.distill(trained, dataset, budget=3).report["classes"] == dataset.classes
    with pytest.raises(skipless.InputError, match="transform ends in normalised tensors"):
        skipless.distill(trained, datasets.ImageFolder(digit_folders / "val"), budget=3)


@pytest.mark.journey
def test_a_run_on_tensors_claims_no_preprocessing(trained, digits):
    x = digits[0][0]
    skipless.distill(trained, x, out="run", **QUICK)
    assert json.loads(Path("run/handover/handover.json").read_bytes())["preprocessing"]["mean"] is None
    for data, options, message in (
        (None, {"int8": True}, "had no folder"),
        ("digits", {"int8": True}, "took tensors of 3×8×8"),
        (None, {"input": "uint8-nhwc"}, "normalisation is not known"),
    ):
        with pytest.raises(skipless.InputError, match=message):
            skipless.export("run", data, **options)
    assert not skipless.export("run", x, int8=True)["int8"]["data"]["may_overlap"]


def test_a_timm_module_brings_what_its_name_does():
    by_name, given = (
        open_model(ModelConfig(each), None, False) for each in ("test_resnet", timm.create_model("test_resnet"))
    )
    assert (given.preprocessing, given.classes) == (by_name.preprocessing, by_name.classes)


def test_any_module_is_exported_as_it_is(trained, digits):
    with pytest.raises(skipless.InputError, match="Name a folder for them with `out`"):
        skipless.export(trained, digits[0])
    report, x = skipless.export(trained, digits[0], int8=True, max_drop=3, out="out"), digits[1][0]
    assert report["skips"] == 3 and report["int8"]["result"]["accuracy"] > 90
    assert relative_error(Session(Path(report["file"]).read_bytes()).logits(x), trained(x)) < 1e-4
    with pytest.raises(skipless.InputError, match="exists, and was not changed"):
        skipless.export(trained, out="out")


def test_inspect_takes_a_module_and_tensors(cli, teacher, trained, digits):
    facts = skipless.inspect(trained, example=torch.zeros(1, 3, 8, 8))
    assert json.loads(json.dumps(facts)) == cli("inspect", *teacher[1:], "--json").json | {"model": "Small"}
    assert skipless.inspect(trained, digits[1])["lesions"]["whole"] == pytest.approx(
        accuracy(trained(digits[1][0]), digits[1][1]), abs=0.6
    )


def test_a_missed_limit_warns_in_pythons_words(trained, digits):
    with pytest.warns(skipless.LimitMissed, match="more than `max_drop=1`") as caught:
        result = skipless.distill(trained, digits[0], budget=0.15, epochs=0)
    assert caught[0].filename == __file__ and result.report["status"] == "limit-missed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buget": 1}, "Did you mean budget"),
        ({"budget": -1}, "`budget=-1` is out of range"),
        ({"budget": "1"}, "`budget='1'` is of the wrong type"),
        ({"time": "1m", "epochs": 2}, "`time` and `epochs` exclude each other"),
        ({"resume": True}, "Name its folder with `out`"),
        ({"input_size": 16}, "inputs are 3×8×8"),
        ({"example": torch.zeros(3)}, "`example` is a batch"),
    ],
)
def test_a_mistake_is_named_by_its_keyword(options, message, trained, digits):
    with pytest.raises(skipless.InputError, match=message):
        skipless.distill(trained, digits[1], **options)


def test_a_dataset_over_the_limit_is_refused_before_it_is_read():
    class Huge(torch.utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, position):
            assert position < 64
            return torch.zeros(3, 8, 8)

    with pytest.raises(skipless.InputError, match="over the limit of 16 GiB"):
        tensors.read_tensors(Huge())


def test_editors_see_every_option():
    assert {
        *api.DistillOptions.__annotations__,
        *api.ExportOptions.__annotations__,
        *api.OptimizeOptions.__annotations__,
    } == OPTIONS.keys()
