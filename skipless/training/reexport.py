"""`skipless export`: a finished run's network as ONNX again."""

import json
from pathlib import Path
from typing import Any

from skipless.checkpoint.store import load_with_about
from skipless.data.preprocessing import Preprocessing
from skipless.deploy.export import to_onnx
from skipless.deploy.report import REPORT_FILE, file_facts
from skipless.deploy.structure import read_structure
from skipless.errors import InputError
from skipless.files import write_bytes, write_json
from skipless.training.delivery import ONNX_FILE


def export_run(folder: Path, opset: int, out: Path | None) -> dict[str, Any]:
    """Write the run's own `model.onnx` again, or a new one in `out`."""
    if not (folder / REPORT_FILE).is_file():
        raise InputError(f"{folder} is not a finished run's folder. Give the folder that distill or train printed.")
    path = (out or folder) / ONNX_FILE
    own = path.resolve() == (folder / ONNX_FILE).resolve()
    if not own and path.exists():
        raise InputError(f"{path} exists, and was not changed. Give --out a new folder.")
    model, about = load_with_about(folder)
    file = to_onnx(model, Preprocessing.from_dict(about["preprocessing"]).example(), opset, about)
    structure = read_structure(file.content)
    write_bytes(path, file.content)
    if own:
        report = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
        report["result"] |= file_facts(file)
        write_json(folder / REPORT_FILE, report)
    return {"file": str(path), "plain": structure.plain, "skips": structure.skips, **file_facts(file)}
