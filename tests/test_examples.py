"""Each example at a small size, outside the checkout and with skipless installed from a wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import linked
from helpers import ROOT
from PIL import Image

from skipless.data.preprocessing import Preprocessing
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure

pytestmark = pytest.mark.journey


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment that finds the wheel's files before the checkout's."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "skipless", source / "skipless")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    path = os.pathsep.join(map(str, (site / "bin", Path(sys.executable).parent, os.environ["PATH"])))
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": path}
    where = [sys.executable, "-c", "import skipless; print(skipless.__file__)"]
    assert subprocess.check_output(where, cwd=site.parent, env=environment, text=True).startswith(str(site))
    return environment


@pytest.fixture
def run(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "my examples"))

    def command(*words):
        done = subprocess.run(list(map(str, words)), env=installed, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return command


def is_plain(path):
    return read_structure(Path(path).read_bytes()).plain


def test_lightning_project(run):
    assert "val_accuracy" in run("python", "lightning_project.py").stderr and is_plain("digits-plain.onnx")


def test_plain_loop(run):
    assert float(re.search(r"plain: ([\d.]+)%", run("python", "plain_loop.py").stdout)[1]) > 90
    assert is_plain("digits-plain.onnx")


def test_photos_to_npu(run, shared_data):
    linked(shared_data / "imagenette", Path("photos"), 25)
    for folder in (folder for part in Path("photos").iterdir() for folder in sorted(part.iterdir())[3:]):
        shutil.rmtree(folder)
    photos = sorted(Path("photos").glob("val/*/*"))
    Image.open(photos[0]).resize((301, 198)).save("wide.jpg")
    run("photos_to_npu/run.sh", "photos", photos[0], "--input-size", 64, "--time", "5s")
    report, int8 = json.loads(Path("runs/photos/report.json").read_bytes()), Path("runs/photos/model.int8.onnx")
    assert is_plain(int8) and report["result"]["macs"] <= report["teacher"]["macs"]
    assert Path("runs/photos/model_vela.tflite").exists()
    assert not report["npu"]["result"]["best"]["chosen"]["cpu_operators"]

    blocked = "import runpy, sys; sys.modules.update(torch=None, skipless=None, onnx=None); sys.argv.pop(0)"
    script = ["python", "-c", f"{blocked}; runpy.run_path(sys.argv[0], run_name='__main__')"]
    printed = run(*script, "photos_to_npu/classify.py", int8, *photos, "wide.jpg").stdout
    *answers, (_, name, chance) = (line.split("\t") for line in printed.splitlines())
    right = sum(Path(photo).parent.name == answer for photo, answer, _ in answers)
    assert 100 * right / len(photos) == pytest.approx(report["int8"]["result"]["accuracy"], abs=1.5) and right > 37
    ours = Preprocessing.from_dict(report["preprocessing"])
    x = ours.normalise(torch.tensor(ours.pixels(Image.open("wide.jpg"))).permute(2, 0, 1))[None]
    wanted = Session(int8.read_bytes()).logits(x).softmax(1)[0, report["classes"].index(name)]
    assert float(chance[:-1]) == pytest.approx(100 * wanted.item(), abs=1)


def test_segmentation(run):
    log = run("segmentation/run.sh", "--data.count=700").stderr
    before, after = map(float, re.search(r"is plain\..*val_iou ([\d.]+) → (\d\.\d+)", log).groups())
    assert before > 0.5 and after > before - 0.02 and is_plain("segmenter.onnx")
    configs = ["--config", "segmentation/config.yaml", "--config", "segmentation/plain.yaml"]
    Path("trainer.yaml").write_text("trainer: {callbacks: [skipless.ResidualDistillation], devices: 1}")
    again = run("python", "segmentation/main.py", "validate", "-c", "trainer.yaml", "--ckpt_path", "plain/last.ckpt")
    assert float(re.search(r"val_iou\D+([\d.]+)", again.stdout)[1]) == pytest.approx(after, abs=1e-3)
    longer = ["--data.count=700", "--trainer.max_epochs=7", "--ckpt_path", "plain/last.ckpt"]
    assert "is plain" in run("python", "segmentation/main.py", "fit", *configs, *longer).stderr


def test_foreign_checkpoint(run):
    run("foreign_checkpoint/run.sh", "--time", "3s")
    report = json.loads(Path("runs/reader/report.json").read_bytes())
    assert is_plain("runs/reader/model.onnx") and report["result"]["macs"] <= report["teacher"]["macs"]
    assert report["comparison"]["agreement"] > 97 and report["basis"]["drop"] == "estimated"
    assert (report["preprocessing"]["size"], report["comparison"]["classes"]) == ([12, 10], 10)


def test_detector(run, shared_data):
    run("detector/run.sh", shared_data / "models/yolox-nano.onnx", shared_data / "coco128", "run")
    report = json.loads(Path("run/report.json").read_text(encoding="utf-8"))
    assert report["metric"]["teacher"] > 38 and report["metric"]["result"] > 35
    assert report["npu"]["result"]["best"]["chosen"]["cpu_operators"] == []
