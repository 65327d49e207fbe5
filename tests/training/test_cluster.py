import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import NETWORKS
from helpers import TESTS
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from skipless.methods.combining import METHODS, named
from skipless.nn.gradients import safe_gradients
from skipless.nn.modes import relative_error
from skipless.training.muon import StandardisedMuon

WATCHED = TESTS / "watched_command.py"


def check_ranks(folder, run):
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
    assert first["spent"] == second["spent"] and first["spent"]["steps"] > 4
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["labels"], second["labels"])
    assert [path.name for path in folder.glob("wrote*")] == ["wrote0"]
    assert [path.name for path in (folder / "runs").iterdir()] == [run.name]
    return json.loads((run / "report.json").read_text())


@pytest.mark.journey
def test_devices_share_a_run_by_the_clock(teacher, tmp_path, loopback):
    words = [sys.executable, WATCHED, "distill", *teacher, "--data", "digits", "--budget", 1, "--time", "2s"]
    words += ["--devices", 2, "--max-drop", 5, "--json"]
    done = subprocess.run(map(str, words), cwd=tmp_path, env=loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = check_ranks(tmp_path, tmp_path / json.loads(done.stdout)["folder"])
    assert report["result"]["plain"] and done.stderr.count("Teacher ") == 1
    assert report["training"]["epochs"] == pytest.approx(report["training"]["steps"] / 10)  # 1,294 images, 128 a step.


@pytest.mark.journey
def test_torchrun_needs_no_options_and_averages_what_a_method_adds(teacher, tmp_path, loopback):
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    words += ["--master-port", loopback["MASTER_PORT"], WATCHED, "distill", *teacher, "--data", "digits"]
    words += ["--init", "dirac", "--epochs", 1, "--max-drop", 100, "--out", "runs/one"]
    subprocess.run(map(str, words), cwd=tmp_path, env=loopback, check=True, timeout=300)
    assert check_ranks(tmp_path, tmp_path / "runs/one")["training"]["steps"] == 5
    assert any(name.startswith("extras") for name in torch.load(tmp_path / "rank0.pt")["weights"])


@pytest.mark.journey
def test_a_signal_to_one_rank_stops_all_and_one_device_goes_on(cli, tmp_path, loopback):
    words = ["train", "--model", f"{NETWORKS}:Small", "--input-size", 8, "--data", "digits", "--epochs", 1]
    command = map(str, [sys.executable, WATCHED, *words, "--devices", 2])
    done = subprocess.run(command, env=loopback | {"STOP_AT_STEP": "3"}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 130 and done.stderr.count("--resume") == 1 and "Traceback" not in done.stderr
    assert cli(*words, "--resume", "--json").json["training"]["steps"] == 4 + 14  # Of 11 a pass, then of 22.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--devices", "many"], "refuses --devices many"),
        (["--devices", "0"], "refuses --devices 0"),
        (["--strategy", "dpp"], "refuses .* --strategy dpp"),
        (["--strategy", "ddp_spawn"], "ddp_spawn is not supported"),
        (["--nodes", "2"], "torchrun or srun"),
        (["--precision", "bf16-true"], "Give 32-true, bf16-mixed, 16-mixed"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused_at_once(cli, options, message):
    result = cli("train", "--model", f"{NETWORKS}:Small", "--data", "digits", *options)
    assert result.status == 2 and not Path("runs").exists()
    assert re.search(message, result.err)


@pytest.mark.journey
def test_loggers_get_terms_that_add_up_to_the_loss(cli, teacher):
    words = ["--data", "digits", "--budget", 1, "--epochs", 1, "--precision", "bf16-mixed", "--max-drop", 100]
    report = cli("distill", *teacher, *words, "--logger", "tensorboard", "--out", "run", "--json").json
    assert 0 < report["training"]["waiting_seconds"] < report["training"]["seconds"] < report["seconds"]["fitting"]
    folder, terms = Path("run/logs/student-1/version_0"), ["blocks", "outputs", "tails", "task"]
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert int(rows[-1]["step"]) == report["training"]["steps"]
    for row in rows:
        assert sum(float(row[f"skipless/loss/{term}"]) for term in terms) == pytest.approx(float(row["loss"]), 0.01)
    events = EventAccumulator(str(folder)).Reload().Scalars("skipless/loss/blocks")
    assert [event.value for event in events] == pytest.approx([float(row["skipless/loss/blocks"]) for row in rows])


class Waits(TorchDispatchMode):
    """Lists the operations whose results the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.met = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.met.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", METHODS)
def test_a_step_reads_no_value_back(trained, digits, name):
    method, (x, y) = named(name, {"init": "teacher"}), (part[:32] for part in digits[0])
    student = method.prepare(trained, [x]).train()
    optimiser = StandardisedMuon(student, [x], 1e-4)
    with Waits() as waits:
        method.step(0.1)
        with method.watching(student):
            loss = nn.functional.cross_entropy(student(x), y)
        method.total(loss, y).backward()
        optimiser.step()
        assert method.logs().keys().isdisjoint(method.terms) and not waits.met
        loss.item()
    assert waits.met


@given(st.integers(1, 17), st.integers(1, 2), st.tuples(st.integers(1, 3), st.integers(1, 3)), st.integers(4, 33))
def test_strided_pointwise_convolutions_get_their_true_gradients(channels, groups, stride, side):
    conv, x = nn.Conv2d(channels * groups, 16, 1, stride, groups=groups), torch.randn(16, channels * groups, side, side)
    wanted = torch.autograd.grad(conv.double()(x.double()).square().sum(), conv.weight)
    with safe_gradients(conv.float()):
        y = conv(x.contiguous(memory_format=torch.channels_last))
    assert relative_error(torch.autograd.grad(y.square().sum(), conv.weight), wanted) < 1e-4
