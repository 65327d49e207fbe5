import copy
import shutil
from pathlib import Path

import networks
import pytest
import torch
from conftest import NETWORKS
from helpers import assert_refused

from skipless.cli.options import join_values
from skipless.config import seconds_in


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("resnet5O", ["Unknown model", "resnet50"]),
        ("cifar_resnet21", ["cifar_resnet20"]),
        ("torchvision:resnet19", ["torchvision:resnet18"]),
        ("missing.py:build", ["missing.py", "does not exist"]),
        (f"{NETWORKS}:Smal", ["Smal", "It defines"]),
        (f"{NETWORKS}:conv_bn", ["no arguments"]),
        ("cifar_resnet20", ["random weights", "--weights"]),
        (f"{NETWORKS}:without_norm", ["random weights"]),
    ],
)
def test_teachers_that_cannot_be_used(cli, name, phrases):
    assert_refused(cli("distill", "--teacher", name), *phrases)


@pytest.mark.parametrize(("name", "phrase"), [("Moody", "Cannot trace"), ("skip_free", "no skip")])
def test_models_that_cannot_be_converted(cli, name, phrase):
    torch.save(networks.randomised(getattr(networks, name)()).state_dict(), "w.pt")
    assert_refused(cli("distill", "--teacher", f"{NETWORKS}:{name}", "--weights", "w.pt"), phrase)


def test_weights_that_do_not_fit(cli, teacher):
    Path("notes.pt").write_text("not weights")
    torch.save(networks.Small(width=4).state_dict(), "narrow.pt")
    assert_refused(cli("distill", *teacher, "--weights", "notes.pt"), "Cannot read notes.pt")
    assert_refused(cli("distill", *teacher, "--weights", "absent.pt"), "does not exist")
    assert_refused(cli("distill", *teacher, "--weights", "narrow.pt"), "do not fit", "[4, 3, 3, 3]")


def test_a_teacher_at_chance(cli, teacher, trained):
    shuffled = copy.deepcopy(trained.state_dict())
    shuffled |= {name: shuffled[name].roll(1, 0) for name in ("fc.weight", "fc.bias")}
    torch.save(shuffled, "w.pt")
    assert_refused(cli("distill", *teacher, "--weights", "w.pt", "--data", "digits"), "chance is 10.0%", "--finetune")


def test_images_that_are_all_alike(cli, teacher, digit_folders):
    Path("same").mkdir()
    for number in range(60):
        shutil.copy(next((digit_folders / "val/3").iterdir()), f"same/{number}.png")
    assert_refused(cli("convert", *teacher[1:], "--data", "same", "--budget", 1), "all alike")


def test_the_wrong_normalisation(cli, teacher):
    result = cli("distill", *teacher, "--data", "digits", "--mean", 0, 0, 0, "--std", 1)
    assert_refused(result, "another normalisation", "--mean 0.4")


def test_without_labels_batch_norm_tells_the_wrong_normalisation(cli, teacher, trained):
    (stem, kernel), *_ = trained.state_dict().items()
    torch.save(trained.state_dict() | {stem: kernel / (255 * 0.226)}, "w.pt")  # As if it had been trained on bytes.
    result = cli("distill", *teacher, "--weights", "w.pt", "--data", "digits", "--ignore-labels")
    assert_refused(result, "BatchNorm statistics", "--mean 0,0,0 --std 0.003922")


def test_data_that_cannot_be_used(cli, teacher, digit_folders):
    Path("empty/train").mkdir(parents=True)
    for digit in "012":
        shutil.copytree(digit_folders / "val" / digit, f"three/{digit}")
    assert_refused(cli("distill", *teacher, "--data", "nowhere"), "does not exist")
    assert_refused(cli("distill", *teacher, "--data", "empty"), "no images")
    assert_refused(cli("distill", *teacher, "--data", "three"), "--finetune", "--ignore-labels", "--only-these-classes")
    assert_refused(cli("train", "--model", "cifar_resnet20", "--data", "three/0"), "needs labels")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--time", "10"], "not a duration"),
        (["--time", "1m", "--epochs", 2], "Give one"),
        (["--budget", "nan"], "out of range"),
        (["--max-sram", 1.2], "needs images"),
        (["--budget", 0.001, "--data", "digits"], "one channel a layer"),
        (["--finetune"], "needs images"),
        (["--drop-gates", "--keep-gates"], "exclude each other"),
        (["--max-sram", 0.1, "--data", "digits"], "however narrow"),
        (["--std", 0], "above 0"),
        (["--mean", 1, 2], "2 values"),
        (["--input-size", 99999], "up to 4096"),
        (["--resume"], "to resume"),
    ],
)
def test_options_that_cannot_be_met(cli, teacher, words, phrase):
    assert_refused(cli("distill", *teacher, *words), phrase)


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_used_folder_is_left_alone(cli, teacher, resume):
    Path("used").mkdir()
    Path("used/model.onnx").write_text("mine")
    assert_refused(cli("distill", *teacher, "--out", "used", *resume), "already in use")
    assert [path.read_text() for path in Path("used").iterdir()] == ["mine"]
    assert_refused(cli("export", "used"), "not a finished run")


def test_durations_and_lists():
    assert [seconds_in(text) for text in ("20s", "1.5M", "1h 30m", "2min5s")] == [20, 90, 5400, 125]
    assert join_values(["--mean", "0.5", "0.4", ".3", "--seed", "1"]) == ["--mean", "0.5,0.4,.3", "--seed", "1"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--data digits --method phaseout", "Did you mean phase-out?"),
        ("--data digits --method dirac --method repvgg", "dirac and repvgg cannot be combined"),
        ("--data digits --method cut --budget 0.5", "cut keeps the network's layers"),
        ("--data digits --method cut --ignore-labels", "trains on labels"),
        ("--method phase-out", "needs images"),
    ],
)
def test_a_method_that_cannot_run(cli, teacher, words, phrase):
    assert_refused(cli("distill", *teacher, *words.split()), phrase)


def test_train_refuses_what_a_method_lacks(cli):
    words = ["train", "--data", "digits", "--model"]
    assert_refused(cli(*words, f"{NETWORKS}:Small", "--method", "kd"), "needs a teacher", "skipless distill")
    assert_refused(cli(*words, f"{NETWORKS}:skip_free", "--method", "phase-out"), "no skip")
