"""The end of a run: verifying the files that a user gets, and writing them."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from skipless.commands.exporter import Exporter
from skipless.config import Config
from skipless.data.images import Images, Splits
from skipless.data.sources import DataSource
from skipless.deploy import bundle
from skipless.deploy.export import Exported
from skipless.deploy.runtime import Session
from skipless.files import as_json, write_all
from skipless.graph.utilisation import utilisation
from skipless.memory import release_memory
from skipless.nn.nonlinearities import gates_in
from skipless.progress import log
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, new_report
from skipless.reports.page import page
from skipless.reports.schema import DataFacts, Report, Role
from skipless.reports.verdict import conclude
from skipless.serialization.store import MODEL_FILE, to_safetensors
from skipless.tasks import accuracy
from skipless.training.hardware import device_name, outputs_of
from skipless.zoo.models import Classifier

TEACHER_FILE = "teacher.onnx"
DERIVED = (bundle.INT8_FILE, bundle.TFLITE_FILE, bundle.VELA_FILE, bundle.RKNN_FILE)
TITLES: dict[Role, str] = {"teacher": "Teacher", "result": "Result", "same_size": "Same size"}


def run_report(config: Config, command: str, files: Mapping[Role, Exported], result: Classifier) -> Report:
    report = new_report(command, {name: file.content for name, file in files.items()})
    for name, file in files.items():
        report[name].update({"opset": file.opset, "error_against_pytorch": file.error})
    report.update(
        {"name": config.model.name, "device": device_name(), "titles": {name: TITLES[name] for name in files}}
    )
    report.update({"preprocessing": result.preprocessing.as_dict(), "classes": result.classes})
    if not result.classifies:
        sizes = result.output_sizes
        names = result.interface.output_names if result.interface else [f"output{at}" for at in range(len(sizes))]
        report["fidelity"] = {"outputs": dict(zip(names, sizes, strict=True)), "distances": {}}
    return report


def scored_report(
    config: Config,
    command: str,
    result: Classifier,
    exporter: Exporter,
    source: DataSource | None,
    splits: Splits | None,
) -> tuple[Report, dict[str, bytes]]:
    """The files and the report of a network that has no teacher."""
    file, logits = exporter.to_onnx(result), list[Tensor]()
    report = run_report(config, command, {"result": file}, result)
    report["result"].update({"name": config.model.name, "gates": gates_in(result.model)})
    report["limits"] = {
        "budget": config.budget.ratio,
        "max_drop": config.budget.max_drop,
        "max_sram": config.budget.max_sram,
    }
    if source is not None and splits is not None:
        logits, labels = outputs_of([Session(file.content).logits], splits.test)
        report["result"]["accuracy"] = None if labels is None else accuracy(logits[0], labels)
        add_data(report, source, splits, {"result": result.model})
    return report, exporter.export(report, {"result": file.content}, splits, logits)


def save_run(folder: Path | None, result: Classifier, files: dict[str, bytes], report: Report) -> None:
    if folder is None:
        conclude(report)
        return
    weights = to_safetensors(result.model, result.preprocessing.example(), result.about())
    release_memory()
    finished = all((folder / name).exists() for name in (MODEL_FILE, REPORT_FILE))
    earlier = {}
    if finished and (folder / MODEL_FILE).read_bytes() == weights:
        with suppress(ValueError):  # A damaged report is what resuming mends.
            earlier = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
    write_files(folder, files | {MODEL_FILE: weights}, report, earlier)


def write_files(folder: Path, files: dict[str, bytes], report: Report, earlier: Mapping[str, Any]) -> None:
    """The report goes last, so that one never stands beside files that it does not describe.

    `earlier` is the folder's report if the weights are unchanged; the files that it describes and that are not written
    again then stay.
    """
    kept, about = dict[str, bytes](), {"preprocessing": report["preprocessing"], "classes": report["classes"]}
    compiled = DERIVED[3:] if earlier.get("target", {}).get("rknn") else DERIVED[1:3]
    for keys, names in ((("int8",), DERIVED[:1]), (("target", "npu"), compiled)):
        if keys[0] not in report and keys[-1] in earlier and all((folder / name).exists() for name in names):
            report.update({key: earlier[key] for key in keys})  # type: ignore[typeddict-item]
            kept |= {name: (folder / name).read_bytes() for name in names}
    report["folder"] = str(folder)
    conclude(report)
    files = (
        files
        | bundle.bundle(kept | files, about, _memories(report))
        | {PAGE_FILE: page(report), REPORT_FILE: as_json(report)}
    )
    # An export must leave a finished run finished, whenever it is stopped.
    outdated = [folder / REPORT_FILE, folder / PAGE_FILE] if MODEL_FILE in files else []
    for name in DERIVED:
        if name not in kept | files and (folder / name).exists():
            log.warning("%s no longer matches the run, and is removed. skipless export writes it again.", folder / name)
            outdated += [folder / name, *folder.glob(f"{bundle.FOLDER}/{name}.*put*.npy")]
            if name == bundle.TFLITE_FILE:
                firmware = folder / bundle.FOLDER / bundle.FIRMWARE_FOLDER
                outdated += [*firmware.glob("model.h"), *firmware.glob("*put*.bin")]
    write_all({folder / name: content for name, content in files.items()}, outdated)


def _memories(report: Report) -> dict[str, int]:
    if "tflite" not in (npu := report.get("npu", {})):
        return {}
    sizes = {"npu_sram_bytes": math.ceil(1024 * npu["result"]["best"]["chosen"]["sram_kib"])}
    return sizes | ({"micro_arena_bytes": arena} if (arena := npu["tflite"].get("micro_arena_bytes")) else {})


def data_facts(source: DataSource, splits: Splits) -> DataFacts:
    return {
        "name": source.name,
        "fitted_on": len(splits.train.readable()),
        "set_aside": len(splits.val),
        "chosen_on": len(splits.val.readable()),
        "quoted": len(splits.test.readable()),
        "quoted_on": "held-out training images" if splits.test_is_training else "validation images",
        "unreadable": splits.unreadable,
        "left_out": [part.left_out for part in (source.train, source.validation) if part.left_out],
        **({"generated": True} if source.generated else {}),
    }


def add_data(report: Report, source: DataSource, splits: Splits, networks: Mapping[Role, nn.Module]) -> None:
    report["data"] = data_facts(source, splits)
    for name, network in networks.items():
        report[name]["utilisation"] = utilisation_on(network, splits.train)


def utilisation_on(network: nn.Module, images: Images) -> list[dict[str, Any]]:
    """A few images have pixels enough to show which channels vary."""
    few = images.part(slice(32 if images.small else 8))
    return utilisation(network, images.preprocessing.example(), list(few.inputs()))
