"""Runs and checkpoints that skipless 0.1.0, 0.2.0 and 0.3.0 wrote, of `networks.preactivated` on the digits."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import TESTS
from projects import Module, loader, trainer

import skipless
from skipless.deploy.runtime import Session
from skipless.training.checkpoint import Checkpoint

SAMPLES = TESTS / "samples/format-1"


@pytest.mark.parametrize(
    ("init", "logits"), [("teacher", [2.464, 1.6736, -1.1675]), ("dirac", [0.0936, -0.4356, 0.0924])]
)
def test_a_callbacks_checkpoint_loads_and_resumes(init, logits, digits):
    module, path = Module(skipless.load(SAMPLES / "train")), SAMPLES / f"{init}.ckpt"
    skipless.load_checkpoint(module, path)
    x = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
    assert module.eval().network(x)[0, :3].tolist() == pytest.approx(logits, abs=1e-3)
    fitter = trainer(skipless.ResidualDistillation())
    fitter.fit(Module(skipless.load(SAMPLES / "train").train()), loader(digits[0], 128), ckpt_path=path)
    assert {int(state["step"]) for state in fitter.optimizers[0].state.values()} == {4}


@pytest.mark.journey
@pytest.mark.parametrize(
    ("folder", "words", "epochs"),
    [
        ("warm", "distill --teacher train --budget 1", 1),
        ("dirac", "distill --teacher train --init dirac", 1),
        ("train", "train --model networks:preactivated", 8),
    ],
)
def test_a_run_trains_on(cli, folder, words, epochs):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    command = [*words.split(), "--data", "digits", "--out", folder, "--resume", "--json"]
    assert cli(*command).json["training"]["epochs"] == pytest.approx(epochs)
    assert cli(*command, "--epochs", epochs + 1).json["training"]["epochs"] == pytest.approx(epochs + 1)
    assert "different --method" in cli(*command, "--method", "repvgg").err


@pytest.mark.parametrize("folder", ["warm", "train"])
def test_a_run_exports_with_its_report_whole(cli, folder):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    before = json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))
    after = cli("export", folder, "--int8", "--max-drop", 50, "--json").json
    assert (after["status"], after["training"], after["data"]) == ("ok", before["training"], before["data"])
    assert after["int8"]["against_float"]["teacher_accuracy"] == before["result"]["accuracy"]
    assert Path(folder, "report.html").exists() and after["result"]["macs"] == before["result"]["macs"]


def test_format_2_loads_and_trains_on(cli):
    second, x = SAMPLES.with_name("format-2"), torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
    for name in ("teacher", "phase-out"):
        module, path = Module(skipless.load(SAMPLES / "train")), second / f"{name}.ckpt"
        skipless.load_checkpoint(module, path)
        torch.testing.assert_close(module.eval().network(x), skipless.load(path)(x), atol=1e-4, rtol=0)
    shutil.copytree(second / "warm", "warm")
    words = "--budget 1 --data digits --out warm --resume --epochs 2 --json"
    report = cli("distill", "--teacher", SAMPLES / "train", *words.split()).json
    assert report["training"]["epochs"] == pytest.approx(2) and report["result"]["accuracy"] > 80


def test_format_3_loads_and_trains_on(cli):
    shutil.copytree(SAMPLES.with_name("format-3"), ".", dirs_exist_ok=True)
    shutil.copytree(SAMPLES / "train", "train")
    module, x = Module(skipless.load("train")), torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
    skipless.load_checkpoint(module, "resized.ckpt")
    for network in (module.eval().network, skipless.load("resized.ckpt")):
        assert network(x)[0, :3].tolist() == pytest.approx([-2.5273, 4.9707, -2.8187], abs=1e-3)

    before, after = stored("compared/results.json"), cli("compare", "recipe.yaml", "--out", "compared", "--resume")
    assert after.status == 0 and stored("compared/results.json")["rows"] == before["rows"]

    before, exported = stored("resized/report.json"), cli("export", "resized", "--out", "again", "--json").json
    assert (exported["training"], exported["comparison"]) == (before["training"], before["comparison"])
    words = "distill --teacher train --data digits --budget 1 --method morphnet --target chip.yaml --out resized"
    report = cli(*words.split(), "--resume", "--epochs", 2, "--json").json
    assert report["training"]["epochs"] == pytest.approx(2) and report["target"]["channel_step"] == 2


@pytest.mark.journey
@pytest.mark.parametrize(
    ("folder", "name", "more"), [("fine-tuning", "teacher", ["--finetune"]), ("stopped", "student-1", [])]
)
def test_a_stopped_run_of_format_3_goes_on_where_it_was(cli, folder, name, more):
    shutil.copytree(SAMPLES.with_name("format-3") / folder, folder)
    path = Path(folder, f"checkpoints/{name}.pt")
    old, new = torch.load(path), Checkpoint.open(path)
    assert vars(new.elapsed) == old["spent"] and new.elapsed.steps > 0 and not new.finished
    torch.testing.assert_close(new.live["weights"], old["live"].get("weights", old["live"]))
    words = ["--data", "digits", "--budget", 1, "--max-drop", 50, "--out", folder, "--resume", "--json", *more]
    report = cli("distill", "--teacher", SAMPLES / "train", *words).json
    assert report["training"]["epochs"] == pytest.approx(2) and report["result"]["accuracy"] > 80
    assert Checkpoint.open(path).finished


def test_a_stored_file_and_its_bundle_say_what_todays_do(cli):
    run = SAMPLES.with_name("format-3") / "resized"
    assert cli("export", run, "--out", "again").status == 0
    (old, old_bundle), (new, new_bundle) = (
        (onnx.load(folder / "model.onnx").metadata_props, stored(folder / "handover/handover.json"))
        for folder in (run, Path("again"))
    )
    assert sorted(map(str, old)) == sorted(map(str, new)) and old_bundle == new_bundle
    x, y = (np.load(run / f"handover/model.onnx.{end}.npy") for end in ("input", "output"))
    np.testing.assert_allclose(Session(Path("again/model.onnx").read_bytes()).run(x)[0], y, atol=1e-4)


def stored(path):
    return json.loads(Path(path).read_bytes())
