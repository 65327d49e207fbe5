"""`skipless export`: a finished run's network again, for another opset, input, precision or target."""

import json
from contextlib import nullcontext
from pathlib import Path

from skipless.checkpoint.store import MODEL_FILE, load_with_about
from skipless.data.classes import match_classes
from skipless.data.images import Splits, split
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import find_data
from skipless.deploy import bundle
from skipless.deploy.export import to_onnx
from skipless.errors import InputError, gist
from skipless.files import check_writable
from skipless.reports import figures
from skipless.reports.advice import hardware_misses
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, Report
from skipless.training.console import console
from skipless.training.delivery import DERIVED, TEACHER_FILE, data_facts, titles, write_files
from skipless.training.run_folder import locked
from skipless.training.shipping import Shipping
from skipless.zoo.heads import count_outputs


def export_run(folder: Path, shipping: Shipping, out: Path | None, data: str | None, max_drop: float | None) -> Report:
    """Write the run's own files again, or new ones in `out`. Returns the report, with the main file's facts on top."""
    report, home = _stored_report(folder), out or folder
    own = home.resolve() == folder.resolve()
    names = (bundle.ONNX_FILE, *DERIVED, bundle.FOLDER, REPORT_FILE, PAGE_FILE)
    if taken := [path for path in (home / name for name in names) if not own and path.exists()]:
        raise InputError(f"{taken[0]} exists, and was not changed. Give --out a new folder.")
    check_writable(home)
    if data is not None and not shipping.int8:
        raise InputError("--data is for calibrating and scoring INT8. Add --int8, or drop it.")
    with locked(folder) if own else nullcontext(), console.status("Writing and verifying the files"):
        model, about = load_with_about(folder)
        if "preprocessing" not in about:
            raise InputError(f"{folder / MODEL_FILE} is not the run's own. Write it again with --resume.")
        preprocessing = Preprocessing.from_dict(about["preprocessing"])
        file = to_onnx(model, preprocessing.example(), shipping.opset, about)
        floats = {"teacher": (folder / TEACHER_FILE).read_bytes()} if "teacher" in report else {}
        floats["result"] = file.content
        report = _current(report, floats) | {"classes": about["classes"]}
        report["result"] |= figures.file_facts(file)
        report["limits"] |= {} if max_drop is None else {"max_drop": max_drop}
        earlier: Report = {key: report.pop(key) for key in ("int8", "npu", "target") if key in report}
        splits = None
        if shipping.int8:
            shipping.rehearse(file.content)
            splits, facts = _images(report, data, preprocessing, count_outputs(model, preprocessing.example()))
        files = shipping.ship(report, floats, splits)
        if splits is not None:
            report["int8"]["data"] = facts
        # The exit status is about this export, not about the run's training.
        status = "limit-missed" if hardware_misses(report) else "ok"
        write_files(home, files, report, earlier if own else {})
    main = {key: report["result"][key] for key in ("plain", "skips", "opset", "error_against_pytorch")}
    return report | main | {"file": str(home / bundle.ONNX_FILE), "status": status}


def _stored_report(folder: Path) -> Report:
    if not (folder / REPORT_FILE).is_file() or not (folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} is not a finished run's folder. Give the folder that distill or train printed.")
    try:
        report = json.loads((folder / REPORT_FILE).read_text(encoding="utf-8"))
        newer = report["format_version"] > figures.FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / REPORT_FILE} is damaged ({gist(error)}). Write it again with --resume.") from error
    if newer:
        raise InputError(f"A newer skipless made {folder}. Upgrade to export it.")
    return dict(report)


def _current(report: Report, floats: dict[str, bytes]) -> Report:
    """The report in today's format. Format 1 had no layers, ratios, titles or name, and in `train` no limits."""
    if report["format_version"] == 1:
        for name, latency in figures.latency_facts(floats).items():
            report[name] |= figures.structure_facts(floats[name]) | latency
        report |= {"titles": titles(report), "name": report[next(iter(floats))]["name"]}
        report |= {"format_version": 2, "basis": figures.BASIS | report["basis"]}
        report.setdefault("limits", {"budget": None, "max_drop": 1.0})
    return report


def _images(report: Report, data: str | None, preprocessing: Preprocessing, outputs: int) -> tuple[Splits, Report]:
    """The run's own splits, or those of other data."""
    used: Report = report.get("data", {})
    if (name := data or used.get("name")) is None:
        raise InputError("INT8 is calibrated on images, and this run had none. Add --data DIR.")
    try:
        source = find_data(name)
    except InputError as error:
        raise error if data else InputError(f"{error} It was the run's; say where it is now with --data DIR.") from None
    folders = source.train.classes or source.validation.classes
    unlabelled = not folders or (data is None and report["result"]["accuracy"] is None)
    classes = None if unlabelled else match_classes(folders, report["classes"], outputs, False)
    splits = split(source, preprocessing, classes, 0.2, used.get("chosen_on", 0))
    if not len(splits.fit):
        raise InputError(f"{source.name} leaves no images to calibrate on. Give a hundred or more.")
    return splits, data_facts(source, splits)
