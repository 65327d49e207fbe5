"""`skipless export`: a finished run's network again, for another opset, input, precision or target."""

import json
from dataclasses import replace
from pathlib import Path

from skipless.commands.exporter import Exporter
from skipless.commands.saving import DERIVED, TEACHER_FILE, data_facts, titles, write_files
from skipless.compress.calibration import MOST_IMAGES
from skipless.data.classes import match_listing
from skipless.data.images import Splits, split
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import find_data
from skipless.deploy import bundle
from skipless.deploy.export import to_onnx
from skipless.errors import InputError, first_line
from skipless.files import check_free, check_writable, locked
from skipless.reports import figures
from skipless.reports.advice import hardware_misses
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, Report
from skipless.serialization.store import MODEL_FILE, load_with_about
from skipless.training.console import console
from skipless.training.identity import data_identity
from skipless.training.run_folder import stored_identity
from skipless.zoo.heads import count_outputs


def export_run(
    folder: Path, exporter: Exporter, out: Path | None, data: str | None, max_drop: float | None, max_sram: float | None
) -> Report:
    """Write the run's own files again, or new ones in `out`. Returns the report, with the main file's facts on top."""
    _stored_report(folder)
    home = out or folder
    own = home.resolve() == folder.resolve()
    taken = () if own else (bundle.ONNX_FILE, *DERIVED, bundle.FOLDER, REPORT_FILE, PAGE_FILE)
    check_free(home, taken)
    check_writable(home)
    if data is not None and not exporter.int8:
        raise InputError("--data is for calibrating and scoring INT8. Add --int8, or drop it.")
    if max_sram is not None and not (exporter.target and exporter.target.vela):
        raise InputError("In export, --max-sram is what Vela compiles for. Add an Ethos-U --target, or drop it.")
    with locked(home), console.status("Writing and verifying the files"):
        check_free(home, taken)  # Another export may have finished there meanwhile.
        report = _stored_report(folder)
        model, about = load_with_about(folder)
        if "preprocessing" not in about:
            raise InputError(f"{folder / MODEL_FILE} is not the run's own. Write it again with --resume.")
        preprocessing = Preprocessing.from_dict(about["preprocessing"])
        file = to_onnx(model, preprocessing.example(), exporter.opset, about)
        floats = {"teacher": (folder / TEACHER_FILE).read_bytes()} if "teacher" in report else {}
        floats["result"] = file.content
        report = _current(report, floats) | {"classes": about["classes"]}
        report["result"] |= figures.file_facts(file)
        report["limits"] |= {
            name: limit for name, limit in (("max_drop", max_drop), ("max_sram", max_sram)) if limit is not None
        }
        exporter = replace(
            exporter, target=exporter.target and exporter.target.within(report["limits"].get("max_sram"))
        )
        earlier: Report = {key: report.pop(key) for key in ("int8", "npu", "target") if key in report}
        splits = None
        if exporter.int8:
            exporter.dry_run(file.content)
            splits, facts = _images(folder, report, data, preprocessing, count_outputs(model, preprocessing.example()))
        files = exporter.export(report, floats, splits)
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
        raise InputError(
            f"{folder / REPORT_FILE} is damaged ({first_line(error)}). Write it again with --resume."
        ) from error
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


def _images(
    folder: Path, report: Report, data: str | None, preprocessing: Preprocessing, outputs: int
) -> tuple[Splits, Report]:
    """The run's own splits, or those of other data."""
    used: Report = report.get("data", {})
    if (name := data or used.get("name")) is None:
        raise InputError("INT8 is calibrated on images, and this run had none. Add --data DIR.")
    try:
        source = find_data(name)
    except InputError as error:
        raise error if data else InputError(f"{error} It was the run's; say where it is now with --data DIR.") from None
    then, now = stored_identity(folder), data_identity(source)
    same = all(then.get(key, now[key]) == now[key] for key in now)
    if data is None and not same:
        raise InputError(
            f"The images in {name} have changed since the run, so some that it was fitted on might now score it. Put "
            "them back, or name the images to use with --data DIR."
        )
    labelled = source.train if source.train.classes else source.validation
    unlabelled = not labelled.classes or (same and report["result"]["accuracy"] is None)
    classes = None if unlabelled else match_listing(labelled, report["classes"], outputs, False)
    set_aside = used.get("set_aside", used.get("chosen_on")) if same else None
    splits = split(
        source, preprocessing, classes, 1, set_aside or 0, MOST_IMAGES if report["command"] == "convert" else None
    )
    if not len(splits.train):
        raise InputError(f"{source.name} leaves no images to calibrate on. Give a hundred or more.")
    return splits, data_facts(source, splits) | {"may_overlap": bool(used) and not same and splits.test_is_training}
