"""`skipless export`: a network as it is, for another opset, input, precision or target."""

import json
import operator
from pathlib import Path
from typing import Any

from skipless.commands.exporter import Exporter
from skipless.commands.inputs import matched_classes
from skipless.commands.saving import DERIVED, TEACHER_FILE, data_facts, save_run, scored_report, write_files
from skipless.commands.teacher_check import check_on_data
from skipless.compress.calibration import MOST_IMAGES
from skipless.config import NUMBERED, OPTIONS, Config
from skipless.data.classes import match_listing
from skipless.data.images import Splits, split
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import TENSORS, find_data
from skipless.deploy import bundle
from skipless.deploy.interface import Interface
from skipless.errors import InputError, first_line, name_list
from skipless.files import RUNS, check_free, check_writable, fresh_folder, locked
from skipless.progress import phase
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, new_report
from skipless.reports.schema import DataFacts, Report, Role
from skipless.reports.verdict import conclude
from skipless.serialization import migrations
from skipless.serialization.store import MODEL_FILE, load_with_about
from skipless.training.hardware import using_device
from skipless.training.identity import data_identity
from skipless.training.run_folder import stored_identity
from skipless.zoo.models import Classifier, open_teacher
from skipless.zoo.names import is_file

WRITTEN = (bundle.ONNX_FILE, *DERIVED, bundle.FOLDER, REPORT_FILE, PAGE_FILE)


def export(config: Config, data: Any) -> Report:
    """The report, with the main file's facts on top."""
    exporter, model = Exporter.of(config.export, config.budget.max_sram), config.model.source
    if config.budget.max_sram is not None and not (exporter.target and exporter.target.has_compiler):
        raise InputError("In export, `max_sram` is for a compiler. Add a `target` that has one, or drop it.")
    is_run = (
        isinstance(model, str) and (Path(model).is_dir() or ("/" in model and ":" not in model)) and not is_file(model)
    )
    with using_device(config.devices.device):
        report = _export_run(Path(config.model.name), config, data) if is_run else _export_model(config, exporter, data)
    result = report["result"]
    report.update({"plain": result["plain"], "skips": result["skips"], "opset": result["opset"]})
    report.update(
        {
            "error_against_pytorch": result["error_against_pytorch"],
            "file": str(Path(report["folder"], bundle.ONNX_FILE)),
        }
    )
    return report


def _export_model(config: Config, exporter: Exporter, data: Any) -> Report:
    if (out := config.output.out) is None:
        raise InputError("export writes files. Name a folder for them with `out`.")
    check_free(out, (*WRITTEN, MODEL_FILE))
    check_writable(RUNS if out == NUMBERED else out)
    if data is None and exporter.int8:
        raise InputError("INT8, which an Ethos-U target needs too, is calibrated on images. Add `data`.")
    with phase("Writing and verifying the files"):
        source, splits = None if data is None else find_data(data), None
        model = open_teacher(config.model, source)
        if source is not None:
            classes = matched_classes(model, source, config)
            splits = _checked(split(source, model.preprocessing, classes, 0, 0, MOST_IMAGES), source.name)
            check_on_data(model, splits, classes, config)
        report, files = scored_report(config, "export", model, exporter, source, splits)
        with locked(out := fresh_folder(config.model.short_name) if out == NUMBERED else out):
            check_free(out, (*WRITTEN, MODEL_FILE))  # Another export may have finished there meanwhile.
            save_run(out, model, files, report)
    return report


def _export_run(folder: Path, config: Config, data: Any) -> Report:
    """Write the run's own files again, or new ones in `out`."""
    _stored_report(folder)
    if fixed := sorted(f"`{name}`" for name in config.given if OPTIONS[name][0] in ("model", "labels")):
        raise InputError(f"{folder} is a run, whose network and input are fixed. Drop {name_list(fixed)}.")
    home = folder if config.output.out in (None, NUMBERED) else config.output.out or folder
    own = home.resolve() == folder.resolve()
    check_free(home, () if own else WRITTEN)
    check_writable(home)
    with locked(home), phase("Writing and verifying the files"):
        check_free(home, () if own else WRITTEN)  # Another export may have finished there meanwhile.
        stored, (network, about) = _stored_report(folder), load_with_about(folder)
        if "preprocessing" not in about:
            raise InputError(f"{folder / MODEL_FILE} is not the run's own. Write it again with `resume=True`.")
        model = Classifier(
            network,
            Preprocessing.from_dict(about["preprocessing"]),
            about["classes"],
            interface=Interface.in_about(about),
        )
        if stored.pop("optimization", None) and own:
            raise InputError(f"{folder} holds the files that optimize chose. Name another folder with `out`.")
        exporter = Exporter.of(config.export, config.budget.max_sram or stored.get("limits", {}).get("max_sram"))
        if data is not None and not exporter.int8:
            raise InputError("`data` is for calibrating and scoring INT8. Add `int8=True`, or drop it.")
        file = exporter.to_onnx(model)
        floats: dict[Role, bytes] = {"teacher": (folder / TEACHER_FILE).read_bytes()} if "teacher" in stored else {}
        floats["result"] = file.content
        earlier = {key: stored.pop(key) for key in ("int8", "npu", "target", "metric") if key in stored}
        stored = migrations.report(stored, folder, lambda: dict(new_report("export", floats)))
        stored["limits"] |= {name: getattr(config.budget, name) for name in config.given & {"max_drop", "max_sram"}}
        report: Report = stored | {"classes": model.classes}
        report["result"].update({"opset": file.opset, "error_against_pytorch": file.error})
        exporter.dry_run(file.content)
        splits, facts = _images(folder, report, data, model) if exporter.int8 else (None, None)
        files = exporter.export(report, floats, splits)
        if facts is not None:
            report["int8"]["data"] = facts
        this_export = report.copy()  # Its status is not about the run's training, nor about files of earlier exports.
        write_files(home, files, report, earlier if own else {})
    if report["status"] == "ok":
        return report
    this_export["folder"] = report["folder"]
    conclude(this_export, hardware_only=True)
    return report | {key: this_export[key] for key in ("status", "verdict", "next_steps")}  # type: ignore[return-value]


def _stored_report(folder: Path) -> Any:
    if not (folder / REPORT_FILE).is_file() or not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a finished run's folder. Give the folder that distill or train printed.")
    try:
        report = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
        operator.index(report["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / REPORT_FILE} is damaged ({first_line(error)}). Write it again with `resume=True`."
        ) from error
    return report


def _images(folder: Path, report: Report, data: Any, model: Classifier) -> tuple[Splits, DataFacts]:
    """The run's own splits, or those of other data."""
    used = report.get("data", {})
    if data is None and (used.get("name", TENSORS) == TENSORS or used.get("generated")):
        raise InputError("INT8 is calibrated on images, and this run had no folder of them. Add `data`.")
    try:
        source = find_data(used["name"] if data is None else data)
    except InputError as error:
        raise (
            error if data is not None else InputError(f"{error} It was the run's; say where it is now with `data`.")
        ) from None
    if source.shape not in (None, model.preprocessing.shape) or not (source.shape or model.preprocessing.known):
        raise InputError(f"The run took tensors of {model.preprocessing}. Give such tensors as `data`.")
    then, now = stored_identity(folder), data_identity(source)
    same = all(then.get(key, now[key]) == now[key] for key in now)
    if data is None and not same:
        raise InputError(
            f"The images in {source.name} have changed since the run, so some that it was fitted on might now score "
            "it. Put them back, or name the images to use with `data`."
        )
    labelled = source.train if source.train.classes else source.validation
    unlabelled = not (labelled.classes and model.classifies) or (same and report["result"]["accuracy"] is None)
    classes = None if unlabelled else match_listing(labelled, model.classes, model.outputs, False)
    if used.get("generated"):  # These images are real.
        used = report["data"] = {}
    set_aside = used.get("set_aside", used.get("chosen_on", 0)) if same else 0
    most = MOST_IMAGES if report["command"] in ("convert", "export", "optimize") else None
    splits = _checked(split(source, model.preprocessing, classes, 1, set_aside, most), source.name)
    return splits, {**data_facts(source, splits), "may_overlap": bool(used) and not same and splits.test_is_training}


def _checked(splits: Splits, name: str) -> Splits:
    if not len(splits.train):
        raise InputError(f"{name} leaves no images to calibrate on. Give a hundred or more.")
    return splits
