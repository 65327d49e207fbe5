"""The end of a run: verifying the files that a user gets, and writing them."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from skipless.compress.allocation import Constraints, even_plan
from skipless.compress.plan import random_student
from skipless.data.images import Splits
from skipless.data.sources import DataSource
from skipless.deploy import bundle
from skipless.deploy.export import Exported
from skipless.errors import InputError
from skipless.files import as_json, write_all
from skipless.memory import release_memory
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, Report, file_facts, new_report
from skipless.reports.page import page
from skipless.reports.verdict import conclude
from skipless.rewrite.block_graph import BlockGraph
from skipless.serialization.store import MODEL_FILE, to_safetensors
from skipless.training.console import say
from skipless.training.hardware import device_name, utilisation_on
from skipless.training.options import DistillOptions, RunOptions
from skipless.zoo.models import Classifier

TEACHER_FILE = "teacher.onnx"
DERIVED = (bundle.INT8_FILE, bundle.TFLITE_FILE, bundle.VELA_FILE)


def titles(report: Report) -> dict[str, str]:
    known = {"teacher": "Teacher", "result": "Result", "same_size": "Same size"}
    return {name: title for name, title in known.items() if name in report}


def run_report(options: RunOptions, command: str, files: dict[str, Exported], result: Classifier) -> Report:
    report = new_report(command, {name: file.content for name, file in files.items()})
    for name, file in files.items():
        report[name] |= file_facts(file)
    return report | {"name": options.model.name, "device": device_name(), "titles": titles(report), **result.about()}


def write_run(folder: Path, result: Classifier, files: dict[str, bytes], report: Report) -> None:
    weights = to_safetensors(result.model, result.preprocessing.example(), result.about())
    release_memory()
    finished = all((folder / name).exists() for name in (MODEL_FILE, REPORT_FILE))
    earlier = {}
    if finished and (folder / MODEL_FILE).read_bytes() == weights:
        with suppress(ValueError):  # A damaged report is what --resume mends.
            earlier = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
    write_files(folder, files | {MODEL_FILE: weights}, report, earlier)


def write_files(folder: Path, files: dict[str, bytes], report: Report, earlier: Report) -> None:
    """The report goes last, so that one never stands beside files that it does not describe.

    `earlier` is the folder's report if the weights are unchanged; the files that it describes and that are not written
    again then stay.
    """
    kept, about = dict[str, bytes](), {key: report[key] for key in ("preprocessing", "classes")}
    for keys, names in ((("int8",), DERIVED[:1]), (("target", "npu"), DERIVED[1:])):
        if keys[0] not in report and keys[-1] in earlier and all((folder / name).exists() for name in names):
            report |= {key: earlier[key] for key in keys}
            kept |= {name: (folder / name).read_bytes() for name in names}
    report["folder"] = str(folder)
    conclude(report)
    files = files | bundle.bundle(kept | files, about) | {PAGE_FILE: page(report), REPORT_FILE: as_json(report)}
    # An export must leave a finished run finished, whenever it is stopped.
    outdated = [folder / REPORT_FILE, folder / PAGE_FILE] if MODEL_FILE in files else []
    for name in DERIVED:
        if name not in kept | files and (folder / name).exists():
            say(f"{folder / name} no longer matches the run, and is removed. skipless export writes it again.")
            outdated += [folder / name, *folder.glob(f"{bundle.FOLDER}/{name}.*put.npy")]
    write_all({folder / name: content for name, content in files.items()}, outdated)


def data_facts(source: DataSource, splits: Splits) -> dict[str, Any]:
    return {
        "name": source.name,
        "fitted_on": len(splits.train.readable()),
        "set_aside": len(splits.val),
        "chosen_on": len(splits.val.readable()),
        "quoted": len(splits.test.readable()),
        "quoted_on": "held-out training images" if splits.test_is_training else "validation images",
        "unreadable": splits.unreadable,
        "left_out": [part.left_out for part in (source.train, source.validation) if part.left_out],
    }


def add_utilisation(report: Report, networks: dict[str, nn.Module], splits: Splits) -> None:
    for name, network in networks.items():
        report[name]["utilisation"] = utilisation_on(network, splits.train)


def same_size_network(block_graph: BlockGraph) -> nn.Module | None:
    """The architecture that `--budget 1` would train, with random weights: good for cost and latency only."""
    try:
        return random_student(block_graph, even_plan(block_graph, 1.0, Constraints()))
    except InputError:
        return None


def same_size_command(options: DistillOptions) -> str:
    model, words = options.model, ["skipless", "distill", "--teacher", options.model.name]
    values = {
        "--weights": model.weights,
        "--num-classes": model.num_classes,
        "--input-size": model.input_size and "x".join(map(str, model.input_size)),
        "--mean": model.mean and ",".join(map(str, model.mean)),
        "--std": model.std and ",".join(map(str, model.std)),
        "--data": options.data or "DIR",
    }
    flags = {
        "--finetune": options.finetune,
        "--only-these-classes": options.only_these_classes,
        "--ignore-labels": options.ignore_labels,
        "--drop-gates": options.drop_gates,
        "--keep-gates": options.keep_gates,
    }
    words += [word for name, value in values.items() if value for word in (name, str(value))]
    return shlex.join([*words, *(name for name, given in flags.items() if given), "--budget", "1", "--time", "10m"])
