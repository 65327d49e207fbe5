"""The end of a run: verifying the files that a user gets, and writing them."""

import shlex
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.checkpoint.store import MODEL_FILE, to_safetensors
from skipless.data.images import Splits
from skipless.data.sources import Source
from skipless.deploy.export import Exported
from skipless.deploy.report import REPORT_FILE
from skipless.errors import InputError
from skipless.files import write_bytes, write_json
from skipless.graph.anatomy import Anatomy
from skipless.methods.plan import blank_student, candidate_plans
from skipless.training.options import DistillOptions
from skipless.zoo.models import Classifier

ONNX_FILE = "model.onnx"


def write_run(folder: Path, result: Classifier, files: dict[str, Exported], report: dict[str, Any]) -> None:
    """The report goes last, so that one never stands beside files that it does not describe."""
    weights = to_safetensors(result.model, result.preprocessing.example(), result.about())
    report["folder"], report["preprocessing"] = str(folder), result.preprocessing.as_dict()
    (folder / REPORT_FILE).unlink(missing_ok=True)
    write_bytes(folder / MODEL_FILE, weights)
    for name, file in files.items():
        write_bytes(folder / name, file.content)
    write_json(folder / REPORT_FILE, report)


def data_facts(source: Source, splits: Splits) -> dict[str, Any]:
    return {
        "name": source.name,
        "fitted_on": len(splits.fit),
        "chosen_on": len(splits.choose),
        "quoted_on": "held-out training images" if splits.quote_is_training else "validation images",
        "unreadable": splits.unreadable,
    }


def same_size_network(anatomy: Anatomy) -> nn.Module | None:
    """The architecture that `--budget 1` would train, with random weights: good for cost and latency only."""
    try:
        network = blank_student(anatomy, candidate_plans(anatomy, 1.0)[0])
    except InputError:
        return None
    with torch.random.fork_rng([]):
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
    return network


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
    }
    words += [word for name, value in values.items() if value for word in (name, str(value))]
    return shlex.join([*words, *(name for name, given in flags.items() if given), "--budget", "1", "--time", "10m"])
