"""The manual's commands and code, as they are written, on small stand-ins for the files that they name.

A block marked `sh` or `python` runs. One marked `bash` takes hours or a cluster, so its options are only parsed.
"""

import copy
import functools
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch
import typer
from conftest import NETWORKS
from helpers import ROOT
from projects import Module, loader

import skipless
from skipless.cli.app import app, main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    split = (shlex.split(line.removesuffix("&&"), comments=True) for line in lines)
    return [words[words.index("skipless") + 1 :] for words in split if "skipless" in words]


def pages_with(find, language):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page, language)], ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def project(teacher, digit_folders, tmp_path_factory):
    """A run's folder comes before timm's names, so a small one can stand for resnet50."""
    root = tmp_path_factory.mktemp("project")
    words = ["train", "--model", *teacher[1:], "--data", digit_folders, "--epochs", 0, "--out", root / "resnet50"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, words)))
    shutil.copytree(root / "resnet50", root / "runs/resnet50-1")
    shutil.copy(root / "resnet50/model.onnx", root / "resnet.onnx")
    (root / "model.py").write_text(f"{NETWORKS.read_text(encoding='utf-8')}\nbuild = Small", encoding="utf-8")
    torch.save({"state_dict": skipless.load(root / "resnet50").state_dict()}, root / "best.ckpt")
    (root / "photos").symlink_to(digit_folders)
    return root


@pytest.mark.journey
@pages_with(commands, "sh")
def test_commands_run(page, cli, project):
    shutil.copytree(project, ".", symlinks=True, dirs_exist_ok=True)
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text, encoding="utf-8")  # Its first line is a comment with its name.
    for words in commands(page, "sh"):
        briefly = ["--time", "2s"] if words[0] in ("distill", "train", "compare") and "--time" not in words else []
        result = cli(*words, *briefly)
        # Two seconds of training may miss a limit on accuracy, by a little. No other limit may be missed.
        lost = re.fullmatch(
            r"LIMIT MISSED: (the [\w ]+ loses (an estimated )?[0-4]\.\d+ points[^;]*;? ?)+",
            result.out.partition("\n")[0],
        )
        assert result.out and (result.status == 0 or (result.status == 3 and lost)), (words, result.out, result.err)
        for folder in re.findall(r"report.html are in (.*)", result.out):
            assert Path(folder, "report.html").exists()


@pages_with(commands, "bash")
def test_long_commands_have_real_options(page):
    for name, *words in commands(page, "bash"):
        assert any(COMMANDS[name].make_context(name, words).params.values())


@pytest.mark.journey
@pages_with(blocks, "python")
def test_code_runs(page, trained, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = functools.partial(pytorch_lightning.Trainer, max_epochs=1, devices=1, log_every_n_steps=1)
    for code in blocks(page, "python"):
        names = {"model": trained, "module": Module(copy.deepcopy(trained).train()), "Trainer": trainer}
        names |= dict.fromkeys(("loader", "train_loader", "val_loader"), loader(digits[0]))
        exec(code, names := names | {"skipless": skipless, "torch": torch})
        assert "plain" not in names or skipless.find_skips(names["plain"], names.get("example", digits[1][0])) == []


def test_every_option_and_file_that_is_named_exists():
    options = {name for command in COMMANDS.values() for each in command.params for name in each.opts}
    options |= {
        "--help",
        "--version",
        "--no-flip",
        "--resnet50",
        "--models",
        "--coco128",
        "--hypothesis-profile",
    }  # The last four are other programs'.
    for page in PAGES:
        text = re.sub(r"(?ms)^```(ba)?sh.*?^```", "", page.read_text(encoding="utf-8"))
        assert set(re.findall(r"(?<=[`\[ ])--[a-z][\w-]+", text)) <= options, page
        for path in re.findall(r"`((?:recipes|examples|skipless|tests)/[\w./-]+\.\w+)`", text):
            assert (ROOT / path).exists(), page


def test_the_reference_is_current():
    lines = runpy.run_path(ROOT / "recipes/reference.py")["lines"]()
    assert "\n".join(lines) + "\n" == (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_the_manual_builds_strictly(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    assert (tmp_path / "cli/index.html").exists()
