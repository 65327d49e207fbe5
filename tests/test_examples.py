import subprocess
import sys
from pathlib import Path

from skipless.deploy.structure import read_structure

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_lightning_project(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "lightning_project.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "the network is plain" in done.stderr and "val_accuracy" in done.stderr
    assert read_structure((tmp_path / "digits-plain.onnx").read_bytes()).plain
