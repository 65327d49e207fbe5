"""Whatever stops a run, it says so in one message and keeps the last good state."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import NETWORKS, linked
from helpers import assert_refused
from PIL import Image, ImageOps

import skipless
from skipless.cli.app import main
from skipless.data.images import Images
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data
from skipless.deploy.runtime import Session
from skipless.methods import runner
from skipless.training import loop
from skipless.training.checkpoint import Checkpoint

resource = pytest.importorskip("resource")

TRAIN = ["train", "--model", f"{NETWORKS}:Small", "--input-size", 8, "--data", "digits", "--out", "my run"]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != "run.json"}


@contextmanager
def files_up_to(size):
    """Writing more fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def at_step(monkeypatch):
    """Has something happen once, after a step of a run that saves after each."""

    def arrange(step, happen):
        tick, pending = loop.Clock.tick, [happen]

        def ticking(clock, *elapsed):
            tick(clock, *elapsed)
            if clock.elapsed.steps == step and pending:
                pending.pop()()

        monkeypatch.setattr(loop.Clock, "tick", ticking)
        monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    return arrange


@pytest.mark.journey
def test_a_full_disk_leaves_a_finished_run_as_it_was(cli):
    assert cli(*TRAIN, "--epochs", 0.2).status == 0
    before = contents("my run")
    for words in ([*TRAIN, "--epochs", 0.4, "--resume"], ["export", "my run", "--opset", 17]):
        with files_up_to(12_000):
            result = cli(*words)
        assert result.status == 2 and "Make room" in result.err and "my run" in result.err
        assert contents("my run") == before
    assert cli(*TRAIN, "--epochs", 0.4, "--resume").status == 0


def test_a_read_only_folder_is_refused_at_once(cli, tmp_path):
    cli("distill", "--teacher", "none")  # Imports what another user may not be able to read.
    Path("kept").mkdir(0o555)
    Path("model.onnx").touch()
    tmp_path.chmod(0o755)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may write anywhere.
    try:
        results = [
            cli(*words, "--out", "kept/run")
            for words in (["distill", "--teacher", "model.onnx"], ["report", "model.onnx"])
        ]
    finally:
        os.seteuid(user)
    for result in results:
        assert_refused(result, "Cannot write to kept/run: Permission denied")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, bool)])
def test_running_out_of_memory_keeps_the_checkpoint(cli, at_step, allocate):
    at_step(3, allocate)
    result = cli(*TRAIN, "--epochs", 1)
    assert result.status == 2 and "\nError: Memory ran out" in result.err and "--batch-size" in result.err
    assert result.err.endswith("--resume --out 'my run'\n")
    assert Checkpoint.open(Path("my run/checkpoints/model.pt")).elapsed.steps == 2


def test_a_smaller_batch_goes_on_where_a_larger_one_stopped(cli, at_step):
    at_step(10, lambda: signal.raise_signal(signal.SIGINT))
    assert cli(*TRAIN, "--epochs", 1, "--batch-size", 64).status == 130
    assert cli(*TRAIN, "--resume", "--batch-size", 32, "--json").json["training"]["steps"] == 11 + 22


def test_memory_is_not_blamed_on_the_model(cli):
    Path("greedy.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(2**30, 2**30)")
    assert_refused(cli("inspect", "greedy.py:build"), "Memory ran out")


@pytest.fixture
def poisoned(at_step, monkeypatch):
    """From the fourth step on the inputs are NaN."""
    step, poison = loop.Steps.training_step, []
    at_step(3, lambda: poison.append(torch.nan))
    monkeypatch.setattr(loop.Steps, "training_step", lambda own, pair, _: step(own, (pair[0] + sum(poison), pair[1])))
    return poison


def test_train_keeps_the_last_finite_checkpoint(cli, poisoned):
    result = cli(*TRAIN, "--epochs", 1)
    state = Checkpoint.open(Path("my run/checkpoints/model.pt"))
    assert result.status == 2 and "stopped being finite" in result.err and not Path("my run/model.onnx").exists()
    assert state.elapsed.steps == 3 and all(value.isfinite().all() for value in state.live["weights"].values())
    poisoned.clear()
    assert cli(*TRAIN, "--resume").status == 0


@pytest.mark.journey
def test_distill_delivers_the_weights_from_before_a_nan(cli, teacher, poisoned):
    result = cli("distill", *teacher, "--data", "digits", "--method", "dirac", "--budget", 1, "--epochs", 1, "--json")
    assert "stopped being finite" in result.err and result.json["result"]["accuracy"] > 90


def test_sigterm_outside_training_says_how_to_go_on(cli, teacher, monkeypatch):
    monkeypatch.setattr(runner, "warm_start", lambda *_: signal.raise_signal(signal.SIGTERM))
    result = cli("convert", *teacher[1:], "--data", "digits", "--budget", 1)
    assert result.status == 130 and "--resume --out runs/Small-1" in result.err


def test_resume_refuses_another_teacher_or_other_images(cli, teacher, trained, digit_folders, monkeypatch):
    monkeypatch.setattr(runner, "warm_start", lambda *_: signal.raise_signal(signal.SIGTERM))
    words = ["convert", *teacher[1:], "--budget", 1, "--ignore-labels", "--out", "run", "--resume", "--data"]
    assert cli(*words, linked(digit_folders, Path("first"), 6)).status == 130
    shutil.copytree("first", "moved")
    assert cli(*words, "moved").status == 130
    torch.save(trained.state_dict() | {"fc.bias": trained.fc.bias + 1}, "other.pt")
    assert "different teacher" in cli(*words, "moved", "--weights", "other.pt").err
    assert "different set of images." in cli(*words, linked(digit_folders, Path("more"), 7)).err
    for path in Path("moved").rglob("*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    assert "under the same names" in cli(*words, "moved", "--mean", "0.485,0.456,0.406").err


def test_train_refuses_to_resume_with_other_weights_or_layers(cli, teacher, at_step):
    at_step(1, lambda: signal.raise_signal(signal.SIGINT))
    words, source = (
        [*TRAIN, "--model", "own.py:build", "--resume"],
        "import networks\nbuild = lambda: networks.Small({})",
    )
    Path("own.py").write_text(source.format(""))
    assert cli(*words).status == 130
    assert_refused(cli(*words, "--weights", teacher[3]), "different weights file")
    Path("own.py").write_text(source.format("width=4"))
    assert_refused(cli(*words), "different architecture")


def test_a_disk_that_goes_is_not_taken_for_unreadable_pictures(digit_folders, tmp_path):
    folder = linked(digit_folders, tmp_path / "mounted", 4)
    images = Images(find_data(str(folder)).train, Preprocessing((8, 8), *IMAGENET), None, 0)
    batches = images.endless(4, torch.Generator())
    next(batches)
    folder.rename(tmp_path / "gone")
    with pytest.raises(FileNotFoundError):
        list(itertools.islice(batches, 20))


@pytest.mark.journey
@pytest.mark.parametrize("name", ["resnet18", "torchvision:resnet18"])
def test_no_network_for_the_weights(name, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        proxies = {key: nowhere for scheme in ("http_proxy", "https_proxy") for key in (scheme, scheme.upper())}
        homes = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"), str(tmp_path))
        done = subprocess.run(
            [sys.executable, "-m", "skipless", "convert", name],
            cwd=tmp_path,
            env=os.environ | proxies | homes | {"no_proxy": "", "NO_PROXY": "", "HF_ENDPOINT": nowhere},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 2 and "Traceback" not in done.stderr and not (tmp_path / "runs").exists()
    assert "Cannot get pretrained weights" in done.stderr and "--weights" in done.stderr


def forked(words, kill_after_seconds=300, kill_at_change=None):
    """The exit status, and how many times it changed a file."""
    context = multiprocessing.get_context("fork")
    changes = context.Value("i", 0, lock=False)

    def audit(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.mkdir", "os.rename", "os.remove")) and "killed" in str(args[0]):
            changes.value += 1
            if changes.value == kill_at_change:
                signal.raise_signal(signal.SIGKILL)

    def run():
        torch.set_num_threads(1)
        sys.addaudithook(audit)
        main(list(map(str, words)))

    (process := context.Process(target=run)).start()
    process.join(kill_after_seconds)
    process.kill()
    process.join()
    return process.exitcode, changes.value


def assert_whole(folder):
    readers = {".onnx": onnx.load, ".json": lambda path: json.loads(path.read_bytes()), ".npy": np.load}
    readers |= {".safetensors": skipless.load, ".pt": Checkpoint.open}
    for path in folder.rglob("*"):
        readers.get(path.suffix, str)(path)
    page, x = folder / "report.html", torch.randn(1, 3, 8, 8)
    assert not page.exists() or page.read_text(encoding="utf-8").rstrip().endswith("</html>")
    if (folder / "report.json").exists():
        logits = Session((folder / "model.onnx").read_bytes()).logits(x)
        torch.testing.assert_close(skipless.load(folder)(x), logits, atol=1e-3, rtol=0)


@pytest.mark.journey
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks")
def test_a_run_that_is_killed_at_any_moment_finishes(cli, teacher, monkeypatch):
    """Twenty moments by the clock, and twenty among the changes to its files, which the clock would seldom hit."""
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0.3)
    words = ["distill", *teacher, "--data", "digits", "--budget", 1, "--epochs", 2, "--max-drop", 5, "--out", "killed"]
    assert cli(*words[:-1], "first").status == 0  # So that the forks have nothing to import.
    began, (status, changes) = time.perf_counter(), forked(words)
    seconds, draw, statuses = time.perf_counter() - began, random.Random(0), []
    assert status == 0
    by_clock = [{"kill_after_seconds": draw.uniform(0, seconds)} for _ in range(20)]
    for moment in by_clock + [{"kill_at_change": number + 1} for number in draw.sample(range(changes), 20)]:
        shutil.rmtree("killed")
        statuses.append(forked(words, **moment)[0])
        assert_whole(Path("killed"))
        result = cli(*words, "--resume", "--json")
        assert result.status == 0 and result.json["training"]["epochs"] == pytest.approx(2), moment
        assert_whole(Path("killed"))
        assert not list(Path("killed").rglob("*.partial"))
    assert statuses.count(-signal.SIGKILL) > 20
