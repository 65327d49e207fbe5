"""Figures on ONNX files, as `report.json` holds them."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnxruntime

from skipless.deploy.export import Exported
from skipless.deploy.runtime import Session, measure_latency
from skipless.deploy.structure import read_structure
from skipless.scores import Comparison

FORMAT_VERSION = 1
REPORT_FILE = "report.json"
BASIS = {
    **dict.fromkeys(("skips", "parameters", "macs", "peak_activation_bytes"), "analytic"),
    **dict.fromkeys(("accuracy", "agreement", "drop", "latency_ms"), "measured"),
}


def new_report(command: str, files: Mapping[str, Exported]) -> dict[str, Any]:
    """The structure, cost and latency of each file, under its key."""
    latencies = measure_latency([Session(file.content) for file in files.values()])
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "command": command, "status": "ok", "summary": []}
    for (name, file), latency in zip(files.items(), latencies, strict=True):
        structure = read_structure(file.content)
        report[name] = {
            "plain": structure.plain,
            "skips": structure.skips,
            "parameters": structure.cost.parameters,
            "macs": structure.cost.macs,
            "peak_activation_bytes": structure.cost.peak_activations,
            "latency_ms": latency.median_ms,
            "latency_quartiles_ms": latency.quartiles_ms,
            "accuracy": None,
            **file_facts(file),
        }
    runtime = f"ONNX Runtime {onnxruntime.__version__}, one {platform.machine()} thread, one image"
    return report | {"basis": dict(BASIS), "runtime": runtime}


def file_facts(file: Exported) -> dict[str, Any]:
    return {"opset": file.opset, "error_against_pytorch": file.error}


def add_comparison(report: dict[str, Any], comparison: Comparison) -> None:
    report["comparison"] = asdict(comparison) | {"drop_interval_95": comparison.interval}
    report["teacher"]["accuracy"], report["result"]["accuracy"] = comparison.teacher_accuracy, comparison.accuracy
    if comparison.accuracy is None:
        report["basis"]["drop"] = "estimated"
