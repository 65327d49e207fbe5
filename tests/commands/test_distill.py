import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import onnx
import pytest
import timm
import torch
from conftest import NETWORKS, linked
from helpers import ROOT
from networks import randomised
from PIL import Image

import skipless
from skipless.deploy.runtime import Session
from skipless.nn.modes import relative_error
from skipless.tasks import accuracy
from skipless.training.checkpoint import Checkpoint

QUICK = ["--budget", 1, "--epochs", 1]


def test_help_does_not_import_torch():
    code = "import sys, skipless.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "words",
    [
        "optimize resnet50 --target generic --max-srm 1",
        "optimize resnet50 --target ethos-u56",
        "optimize resnet50 --target chip.yaml",
        "optimize resnet50 --target generic --data fotos",
        "optimize resnet50 --target generic --metric scores.py:ap50",
        "inspect modle.tflite",
        "convert resnet50 --weights bets.pt",
        "train --model nets.py:build --data digits",
        "report modle.onnx",
        "compare recipe.yaml",
    ],
)
def test_a_typing_mistake_is_refused_without_torch(words, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from skipless.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *words.split()], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 2 and re.search(rb"does not exist|There is no target|No such option", done.stderr)


def test_inspect(cli):
    result = cli("inspect", "cifar_resnet20")
    assert result.status == 0 and "9 skips: 7 identity, 2 zero-padding" in result.out and "65,536" in result.out
    facts = cli("inspect", "torchvision:resnet18", "--json").json
    assert (len(facts["skips"]), facts["peak_activation_bytes"]) == (8, 980 * 1024)


def test_distill_delivers_what_it_reports(cli, teacher, trained, digits):
    result = cli("distill", *teacher, "--data", "digits", "--budget", 1, "--epochs", 6, "--max-drop", 3)
    run, (x, y) = Path("runs/Small-1"), digits[1]
    report, logits = json.loads((run / "report.json").read_text()), Session((run / "model.onnx").read_bytes()).logits(x)
    assert result.status == 0 and len(result.out.splitlines()) <= 10
    verdict, *figures = result.out.splitlines()[:4]
    assert verdict == report["verdict"] and all("→" in line for line in figures)
    assert report["summary"][1].startswith("The result is a plain network that is no bigger")
    assert "10 classes, in sorted order" in result.err and "mean 0.485" in result.err
    assert (report["teacher"]["skips"], report["result"]["skips"], report["result"]["plain"]) == (3, 0, True)
    assert all(
        report["result"][name] <= report["teacher"][name] for name in ("macs", "parameters", "peak_activation_bytes")
    )
    assert report["result"]["accuracy"] == pytest.approx(accuracy(logits, y))
    assert report["teacher"]["accuracy"] == pytest.approx(accuracy(trained(x), y))
    assert report["training"]["epochs"] == pytest.approx(6)
    assert relative_error(skipless.load(run)(x), logits) < 1e-4
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(run / "model.onnx").metadata_props}
    assert metadata["classes"] == list("0123456789") and metadata["preprocessing"]["size"] == [8, 8]

    assert cli("export", run, "--opset", 17).status == 0
    assert onnx.load(run / "model.onnx").opset_import[0].version == 17
    assert json.loads((run / "report.json").read_text())["result"]["opset"] == 17


def test_without_data_the_result_is_exact_and_says_what_it_costs(cli, teacher):
    result = cli("distill", *teacher, "--out", "exact")
    report = json.loads(Path("exact/report.json").read_text())
    assert result.status == 0 and "The conversion is exact" in result.out and "--data DIR" in result.out
    assert "is bigger than the teacher" in report["summary"][1]
    assert report["result"]["error_against_teacher"] < 1e-4 and report["result"]["plain"]
    assert report["same_size"]["macs"] <= report["teacher"]["macs"] < report["result"]["macs"]
    command = [word.replace("DIR", "digits") for word in shlex.split(report["same_size"]["command"])[1:-1]]
    assert cli(*command, "1s", "--json").json["result"]["macs"] == report["same_size"]["macs"]


def test_a_missed_limit_is_said_first_and_every_file_is_written(cli, teacher):
    result = cli("distill", *teacher, "--data", "digits", "--budget", 0.15, "--epochs", 0, "--out", "poor")
    assert result.status == 3 and result.out.startswith("LIMIT MISSED: the result loses")
    assert {"model.onnx", "teacher.onnx", "model.safetensors", "report.json"} <= {
        path.name for path in Path("poor").iterdir()
    }


@pytest.mark.journey
def test_without_a_budget_the_limit_decides_the_size(cli, teacher):
    loose, strict = (
        cli("distill", *teacher, "--data", "digits", "--epochs", 2, "--max-drop", drop, "--json").json
        for drop in (8, 0.1)
    )
    assert not loose["result"]["exact"] and loose["result"]["macs"] <= loose["teacher"]["macs"]
    assert (
        strict["result"]["exact"] and "too few" in strict["result"]["why_exact"] and strict["comparison"]["drop"] == 0
    )


@pytest.mark.journey
def test_unlabelled_images_give_an_estimate(cli, teacher, digit_folders):
    Path("flat").mkdir()
    for picture in digit_folders.glob("train/*/*.png"):
        shutil.copy(picture, "flat")
    Path("flat/broken.jpg").write_text("no picture")
    report = cli("distill", *teacher, "--data", "flat", *QUICK, "--json").json
    assert report["result"]["accuracy"] is None and report["basis"]["drop"] == "estimated"
    assert report["comparison"]["agreement"] > 90 and report["data"]["unreadable"] == [str(Path("flat/broken.jpg"))]
    assert "for an estimated" in report["verdict"] and "probably seen" in report["summary"][-1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_an_untidy_folder_gives_what_a_clean_one_does(cli, teacher, digit_folders):
    clean = linked(digit_folders, Path("clean"), 12)
    shutil.rmtree("clean/val/4")
    savers = [
        ("PNG", lambda image: image.convert("RGBA"), {}),
        ("Bmp", lambda image: image.convert("P"), {}),
        ("TIF", lambda image: image.convert("CMYK"), {}),
        ("webp", lambda image: image, {"lossless": True}),
    ]
    for number, path in enumerate(clean.glob("*/*/*")):
        (suffix, change, options), (_, part, digit, _) = savers[number % 4], path.parts
        (folder := Path("my photos", part.title(), f"{digit} caf\udce9")).mkdir(parents=True, exist_ok=True)
        change(Image.open(path)).save(folder / f"{path.stem}.é 1.{suffix}", **options)
        for clutter in (".DS_Store", "Thumbs.db", "notes.txt", "._1.png"):
            (folder / clutter).write_text("clutter")
    (folder.parents[1] / "Val/0 caf\udce9/caf\udce9.jpg").write_text("no picture")
    words = ["convert", *teacher[1:], "--budget", 1, "--max-drop", 100, "--data"]
    assert "1 unreadable" in cli(*words, "my photos", "--out", "untidy").out
    untidy = json.loads(Path("untidy/report.json").read_bytes())
    assert "caf?.jpg</li>" in Path("untidy/report.html").read_text(encoding="utf-8")
    assert untidy["comparison"] == cli(*words, clean, "--json").json["comparison"]
    assert Path(untidy["data"]["unreadable"][0]).exists() and Path("my photos/Train", untidy["classes"][4]).is_dir()


def subset(digit_folders, names):
    for part in ("train", "val"):
        for digit, name in names.items():
            shutil.copytree(digit_folders / part / digit, Path("subset") / part / name)
    return "subset"


@pytest.mark.journey
def test_finetune_fits_the_teacher_to_other_classes(cli, teacher, digit_folders):
    data = subset(digit_folders, {"7": "apple", "3": "pear [red]", "8": "plum"})
    report = cli("distill", *teacher, "--data", data, "--finetune", *QUICK, "--no-flip", "--json").json
    assert report["comparison"]["classes"] == 3 and min(report[name]["accuracy"] for name in ("teacher", "result")) > 90


@pytest.mark.journey
def test_a_trained_run_is_a_teacher_that_knows_its_classes(cli, digit_folders):
    words = ["--model", f"{NETWORKS}:Small", "--data", digit_folders, "--no-flip", "--out", "own", "--json"]
    first = cli("train", *words, "--epochs", 1).json
    later = cli("train", *words, "--epochs", 15, "--resume").json
    assert first["result"]["accuracy"] < later["result"]["accuracy"] > 90
    assert later["training"]["steps"] == 15 * first["training"]["steps"] and later["result"]["skips"] == 3

    data = subset(digit_folders, {"7": "7", "3": "3"})
    assert "only 2 of the teacher's 10" in cli("distill", "--teacher", "own", "--data", data).err
    report = cli("distill", "--teacher", "own", "--data", data, "--only-these-classes", *QUICK, "--json").json
    assert report["comparison"]["classes"] == 2 and report["result"]["accuracy"] > 90


@pytest.mark.journey
def test_the_published_recipe_learns(cli, teacher):
    report = cli("distill", *teacher, "--data", "digits", "--init", "dirac", "--epochs", 40, "--json").json
    assert report["result"]["plain"] and report["result"]["macs"] < report["teacher"]["macs"]
    assert report["training"]["candidates"][0]["agreement"] < 30 and report["result"]["accuracy"] > 70


@pytest.mark.journey
def test_resume_trains_on_after_a_finished_run(cli, teacher):
    words = ["distill", *teacher, "--data", "digits", "--budget", 0.5, "--json"]
    first = cli(*words, "--epochs", 1).json
    same = cli(*words, "--resume").json
    more = cli(*words, "--epochs", 8, "--resume").json
    assert first["folder"] == more["folder"] and same["training"] == first["training"]
    assert more["training"]["epochs"] == pytest.approx(8)
    divergences = [tried["divergence"] for tried in more["training"]["candidates"]]
    assert len(divergences) == 5 and divergences[3] < 0.8 * min(divergences[:3])
    refused = cli("distill", *teacher, "--data", "digits", "--budget", 1, "--resume")
    assert refused.status == 2 and "different --budget (0.5, now 1.0)" in refused.err


@pytest.mark.journey
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_stopped_run_goes_on_where_it_was(cli, teacher):
    words = ["distill", *map(str, teacher), "--data", "digits", "--budget", "1", "--max-drop", "5", "--out", "long"]
    process = subprocess.Popen(
        [sys.executable, "-m", "skipless", *words, "--time", "1h"], stderr=subprocess.PIPE, text=True
    )
    try:
        next(line for line in process.stderr if "untrained" in line)
        assert "Another skipless is running" in cli(*words, "--resume").err
        time.sleep(3)
        process.send_signal(signal.SIGTERM)
        assert "--resume" in process.communicate(timeout=60)[1] and process.returncode == 130
    finally:
        process.kill()
    state = Checkpoint.open(Path("long/checkpoints/student-1.pt"))
    report = cli(*words, "--resume", "--epochs", state.elapsed.epochs + 1, "--json").json
    assert state.live and report["status"] == "ok"
    assert report["training"]["steps"] == state.elapsed.steps + 1294 // (128 if torch.cuda.is_available() else 64)


@pytest.mark.journey
def test_a_home_made_grey_network_goes_all_the_way(cli):
    assert cli("train", "--model", f"{NETWORKS}:Homely", "--data", "digits", "--epochs", 8, "--out", "own").status == 0
    report = cli("distill", "--teacher", "own", "--data", "digits", "--budget", 1, "--epochs", 4, "--json").json
    assert report["result"]["plain"] and report["result"]["accuracy"] > 85 and report["training"]["steps"] > 0
    assert report["preprocessing"]["mean"] == [0.449]


def test_the_teacher_is_checked_where_only_validation_has_labels(cli, teacher, digit_folders):
    shutil.copytree(digit_folders / "train/3", "mixed/train")
    for digit in range(10):
        shutil.copytree(digit_folders / "val" / str(digit), f"mixed/val/{(digit + 1) % 10}")
    assert "chance is 10.0%" in cli("distill", *teacher, "--data", "mixed").err


@pytest.mark.journey
@pytest.mark.parametrize(
    "words",
    [
        "--method published-phase-out",
        "--method tailor --budget 2",
        "--method repvgg --method residual-distillation --budget 0.8",
        "--method dirac,kd --budget 1",
        "--method lit --init random",
    ],
)
def test_distill_with_a_method(cli, teacher, words):
    command = ["distill", *teacher, "--data", "digits", *words.split(), "--json"]
    first, later = (cli(*command, *more).json for more in (["--epochs", 0], ["--epochs", 12, "--resume"]))
    assert later["training"]["methods"] == sorted(re.findall(r"(?<=--method )[\w-]+|(?<=,)\w+", words))
    assert first["result"]["plain"] and later["result"]["plain"] and later["result"]["accuracy"] > 90
    assert later["result"]["macs"] <= later["teacher"]["macs"] and later["training"]["epochs"] == pytest.approx(12)


@pytest.mark.journey
@pytest.mark.parametrize("method", ["phase-out", "dirac", "qarepvgg"])
def test_train_with_a_method_ends_plain(cli, method, digits):
    command = [
        "train",
        "--model",
        f"{NETWORKS}:Small",
        "--data",
        "digits",
        "--method",
        method,
        "--out",
        "own",
        "--json",
    ]
    first, later = cli(*command, "--epochs", 2).json, cli(*command, "--epochs", 20, "--resume").json
    assert first["result"]["plain"] and later["result"]["plain"] and later["result"]["accuracy"] > 85
    assert accuracy(skipless.load("own")(digits[1][0]), digits[1][1]) == pytest.approx(later["result"]["accuracy"])


@pytest.mark.journey
def test_train_with_a_method_keeps_given_weights(cli, teacher):
    report = cli(
        "train", "--model", *teacher[1:], "--data", "digits", "--method", "repvgg", "--epochs", 0, "--json"
    ).json
    assert report["result"]["plain"] and report["result"]["accuracy"] > 90


def test_train_with_a_method_fits_given_weights_to_other_classes(cli, teacher, digit_folders):
    data = subset(digit_folders, {"7": "apple", "3": "pear", "8": "plum"})
    report = cli(
        "train", "--model", *teacher[1:], "--data", data, "--method", "dirac", "--epochs", 2, "--no-flip", "--json"
    )
    assert report.json["result"]["accuracy"] > 90


@pytest.mark.journey
def test_a_repvgg_folds_with_no_training(cli):
    torch.save(randomised(timm.create_model("repvgg_a0")).state_dict(), "weights.pt")
    report = cli("distill", "--teacher", "repvgg_a0", "--weights", "weights.pt", "--input-size", 32, "--json").json
    assert report["result"]["plain"] and report["result"]["exact"] and report["status"] == "ok"
    assert report["result"]["macs"] < report["teacher"]["macs"]


def test_version(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert cli("--version").out == f"skipless {project['version']}\n"


def test_input_size_takes_what_the_summary_prints(cli):
    shown = re.search(r" at (\S+) has", cli("inspect", "cifar_resnet20", "--input-size", "24x16").out)[1]
    for size in (shown, "3x24x16", "1,3,24,16"):
        assert cli("inspect", "cifar_resnet20", "--input-size", size, "--json").json["input"] == [3, 24, 16]
    assert "3 channels, not 1" in cli("inspect", "cifar_resnet20", "--input-size", "1x24x16").err


def test_the_device_is_chosen_and_named(cli, teacher):
    result = cli("convert", *teacher[1:], "--device", "CPU", "--json")
    assert result.json["device"].startswith("cpu") and f"Device: {result.json['device']}." in result.err
    absent = "cuda" if torch.mps.is_available() else "mps"
    assert f"finds no {absent} device" in cli("convert", *teacher[1:], "--device", absent).err
