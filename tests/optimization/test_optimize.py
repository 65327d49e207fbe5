"""`optimize`, from its choice among candidates to the files that it delivers."""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import networks
import numpy as np
import pytest
import torch
from helpers import ETHOS, assert_refused
from torch import nn
from torch.nn import functional as F

import skipless
from skipless.cli.app import main
from skipless.deploy.interpreter import LiteSession
from skipless.optimization.ranking import Goal
from skipless.targets.target import open_target
from skipless.targets.vela import compile_with_vela
from skipless.tasks import accuracy, compare, expected_drop


class Point(NamedTuple):
    sram_kib: float
    cycles: float
    strain: float
    flash_kib: float = 1


POINTS = {
    "original": Point(100, 100, 0.1),
    "a little faster": Point(100, 97, 0.5),
    "small and slow": Point(50, 130, 0.4),
    "small": Point(52, 110, 0.9),
    "middling": Point(70, 105, 0.6, 0.5),
    "small with no margin": Point(52, 99, 1.4),
    "tiny and wrong": Point(30, 60, 4),
    "tiny and worse": Point(30, 50, 9),
}


@pytest.mark.parametrize(
    ("goal", "best"),
    [
        (Goal(), "small"),
        (Goal(fastest=True), "original"),
        (Goal(75, fastest=True), "middling"),
        (Goal(flash_kib=0.6), "middling"),
        (Goal(40, fastest=True), "tiny and wrong"),
        (Goal(10, fastest=True), "small"),
        (Goal(60, fastest=True), "small"),
    ],
)
def test_the_choice(goal, best):
    assert goal.best(list(POINTS.values())) == POINTS[best]


def test_the_expected_drop_is_right_on_average_and_steadier_than_a_count():
    generator = torch.Generator().manual_seed(0)
    teacher = 4 * torch.randn(40, 200, 10, generator=generator)
    result = teacher + 0.4 * torch.randn(teacher.shape, generator=generator)
    smooth = torch.tensor(list(map(expected_drop, teacher, result, strict=True)))
    counted = torch.tensor([compare(*pair, None).drop for pair in zip(teacher, result, strict=True)])
    assert smooth.mean().item() == pytest.approx(counted.mean().item(), rel=0.15) and smooth.std() < 0.9 * counted.std()


@pytest.fixture(scope="module")
def optimized(teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimized") / "run"
    words = ["optimize", *teacher[1:], "--data", "digits", "--target", ETHOS, "--max-drop", 4, "--out", folder]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, words)))
    return folder, words[:-1]


@pytest.mark.journey
def test_it_delivers_what_it_reports(optimized, digits):
    folder, (x, y) = optimized[0], digits[1]
    report, vela = json.loads((folder / "report.json").read_text()), open_target(ETHOS).vela
    facts, tflite = report["optimization"], (folder / "model.tflite").read_bytes()
    assert facts["delivered"]["sram_kib"] < 0.95 * facts["original"]["sram_kib"] and facts["rival"]["confirmed"]
    for name, role, file in (("result", "delivered", "model.tflite"), ("teacher", "original", "teacher.tflite")):
        again = compile_with_vela(
            (folder / file).read_bytes(), vela, report["npu"][name]["best"]["chosen"]["budget_kib"]
        )
        assert (again.sram_kib, again.cycles) == (facts[role]["sram_kib"], facts[role]["cycles"])
    assert accuracy(LiteSession(tflite).logits(x), y) == pytest.approx(
        report["npu"]["tflite"]["comparison"]["accuracy"]
    )
    left = skipless.find_skips(skipless.load(folder), x[:1])
    assert (
        len(left) == 3 - facts["delivered"]["skips_removed"] == sum("kept" in each["fate"] for each in facts["skips"])
    )
    assert all(each["why"] in (folder / "report.html").read_text().replace("&#39;", "'") for each in facts["skips"])


@pytest.mark.journey
def test_a_resumed_run_fits_nothing_again_and_can_train(cli, optimized):
    run = Path(shutil.copytree(optimized[0], "run"))
    before = {path: path.stat().st_mtime_ns for path in run.glob("checkpoints/*")}
    assert cli(*optimized[1], run, "--resume").status == 0
    assert {path: path.stat().st_mtime_ns for path in run.glob("checkpoints/*")} == before
    assert (run / "model.tflite").read_bytes() == (optimized[0] / "model.tflite").read_bytes()
    report = cli(*optimized[1], run, "--resume", "--time", "3s", "--json").json
    assert report["training"]["steps"] > 0 and report["optimization"]["candidates"][-1]["title"].endswith("trained")
    assert_refused(cli("export", run, "--int8"), "Name another folder")


@pytest.mark.journey
def test_ten_kills_change_nothing_in_the_result(cli, optimized):
    folder, words = optimized
    moments = random.Random(0)
    for _ in range(10):
        process = subprocess.Popen(
            [sys.executable, "-m", "skipless", *map(str, words), "run", *["--resume"] * Path("run/run.json").exists()],
            stderr=subprocess.PIPE,
        )
        with process:
            while (line := process.stderr.readline()) and not line.startswith(b"Device"):
                assert not line.startswith(b"Error"), line
            time.sleep(moments.uniform(0, 5))
            process.kill()
    assert cli(*words, "run", "--resume").status == 0
    assert Path("run/model.tflite").read_bytes() == (folder / "model.tflite").read_bytes()
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.journey
def test_a_limit_on_flash_alone_is_met(cli, teacher, optimized):
    limit = 0.9 * json.loads((optimized[0] / "report.json").read_text())["optimization"]["original"]["flash_kib"]
    result = cli("optimize", *teacher[1:], "--data", "digits", "--target", ETHOS, "--max-flash", limit, "--json")
    assert result.json["optimization"]["delivered"]["flash_kib"] <= limit


def test_an_impossible_limit_gets_the_nearest_result_and_the_layer_that_sets_the_peak(cli, teacher):
    result = cli("optimize", *teacher[1:], "--data", "digits", "--target", "generic", "--max-sram", 0.1, "--out", "run")
    assert result.status == 3 and "more than --max-sram 0.1" in result.out and "sets the peak" in result.out
    assert Path("run/model.int8.onnx").exists()


@pytest.mark.journey
def test_without_images_the_summary_says_first_that_accuracy_is_unverified(cli, teacher):
    result = cli("convert", *teacher[1:], "--budget", 1, "--json")
    assert result.json["verdict"].startswith("ACCURACY UNVERIFIED") and "comparison" not in result.json
    assert result.json["result"]["plain"] and result.json["result"]["macs"] <= result.json["teacher"]["macs"]


@pytest.mark.journey
def test_a_block_that_cannot_be_converted_keeps_its_skip_and_says_why():
    model = networks.randomised(networks.Small())
    model.blocks[2] = networks.randomised(networks.gated(16, 16))
    report = skipless.optimize(model, example=torch.zeros(1, 3, 8, 8), target="generic").report
    assert report["verdict"].startswith("ACCURACY UNVERIFIED")
    assert {"block": "blocks.2", "fate": "skip kept"}.items() <= report["optimization"]["skips"][-1].items()
    assert "gate" in report["optimization"]["skips"][-1]["why"]


@pytest.mark.journey
def test_generated_images_narrow_and_delete_nothing(cli, teacher):
    result = cli("optimize", *teacher[1:], "--target", "generic", "--minimize", "cycles", "--max-drop", 100, "--json")
    assert not any(each["blocks_narrowed"] for each in result.json["optimization"]["candidates"])
    assert not any(each["fate"] == "block deleted" for each in result.json["optimization"]["skips"])


@pytest.mark.journey
def test_the_users_metric_has_the_last_word(trained, digits):
    x, scores = digits[0][0], []

    def strict(predict):
        scores.append(-1000 * float(np.square(predict(x[0].numpy())[0] - trained(x[:1]).detach().numpy()).mean()))
        return scores[-1]

    with pytest.warns(skipless.LimitMissed, match="points of your metric"):
        report = skipless.optimize(trained, x, target="generic", metric=strict, max_drop=1e-3).report
    assert report["metric"]["result"] == max(scores[1:]) and report["metric"]["teacher"] == scores[0]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--data digits", "Name it, as in --target"),
        ("--target generic --time 1m", "Training needs real images"),
        ("--target generic --minimize flash", "Give sram, cycles"),
        ("--target generic --metric score", "file.py:function"),
        ("--target generic --outputs logits", "Give such a file"),
    ],
)
def test_wrong_options_are_refused(cli, teacher, words, phrase):
    assert_refused(cli("optimize", *teacher[1:], *words.split()), phrase)


@pytest.mark.journey
def test_inspect_finds_the_peak_that_vela_does(cli):
    chip = cli("inspect", "resnet50", "--target", ETHOS, "--json").json["target"]
    assert chip["sram_kib"] == 1764 and chip["peak"].startswith("layer1")
    assert [each["pays"] for each in chip["skips"]] == [True] * 8 + [False] * 8


class Upscaler(nn.Module):
    """A super-resolution network, with a skip around its whole body."""

    def __init__(self):
        super().__init__()
        self.head, self.tail = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 12, 3, padding=1)
        self.body = nn.Sequential(networks.basic(16, 16), networks.basic(16, 16))

    def forward(self, x):
        return F.pixel_shuffle(self.tail(self.body(self.head(x).relu())), 2) + F.interpolate(x, scale_factor=2)


@pytest.mark.journey
def test_a_global_skip_stays_and_is_named(cli):
    x = torch.randn(80, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    skipless.export_onnx(networks.randomised(Upscaler()), x[:1], "upscaler.onnx")
    np.save("inputs.npy", x.numpy())
    result = cli("optimize", "upscaler.onnx", "--target", ETHOS, "--data", "inputs.npy", "--out", "run", "--json")
    facts = result.json["optimization"]
    assert result.status == 0 and facts["delivered"]["sram_kib"] <= facts["original"]["sram_kib"]
    assert len(facts["skips"]) == 3 and "long skip" in facts["skips"][-1]["why"]
    assert list(LiteSession(Path("run/model.tflite").read_bytes()).output["shape"]) == [1, 48, 48, 3]
