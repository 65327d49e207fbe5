"""Figures on ONNX files, as `report.json` holds them."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnxruntime

from skipless.deploy.export import Exported
from skipless.deploy.structure import read_structure
from skipless.deploy.timing import measure_latency
from skipless.tasks import Comparison

FORMAT_VERSION = 2
REPORT_FILE, PAGE_FILE = "report.json", "report.html"
BASIS = {
    **dict.fromkeys(("skips", "parameters", "macs", "peak_activation_bytes", "layers"), "analytic"),
    **dict.fromkeys(("accuracy", "agreement", "drop", "latency_ms", "int8"), "measured"),
    "npu": "estimated",
}

Report = dict[str, Any]


def new_report(command: str, files: Mapping[str, bytes]) -> Report:
    """The structure, cost and latency of each file, under its key."""
    report: Report = {"format_version": FORMAT_VERSION, "command": command, "status": "ok", "summary": []}
    for name, latency in latency_facts(files).items():
        report[name] = structure_facts(files[name]) | latency | {"accuracy": None}
    runtime = f"ONNX Runtime {onnxruntime.__version__}, one {platform.machine()} thread, one image"
    return report | {"basis": dict(BASIS), "runtime": runtime}


def structure_facts(content: bytes) -> dict[str, Any]:
    structure = read_structure(content)
    return {
        "plain": structure.plain,
        "skips": structure.skips,
        "parameters": structure.cost.parameters,
        "macs": structure.cost.macs,
        "peak_activation_bytes": structure.cost.peak_activations,
        "layers": [asdict(layer) for layer in structure.layers],
    }


def latency_facts(files: Mapping[str, bytes]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "latency_ms": latency.median_ms,
            "latency_quartiles_ms": latency.quartiles_ms,
            "latency_ratio": latency.ratio,
            "latency_ratio_interval_99": latency.ratio_interval_99,
        }
        for name, latency in zip(files, measure_latency(list(files.values())), strict=True)
    }


def file_facts(file: Exported) -> dict[str, Any]:
    return {"opset": file.opset, "error_against_pytorch": file.error}


def comparison_facts(comparison: Comparison) -> dict[str, Any]:
    return asdict(comparison) | {"drop_interval_95": comparison.interval}


def add_comparison(report: Report, comparison: Comparison) -> None:
    report["comparison"] = comparison_facts(comparison)
    report["teacher"]["accuracy"], report["result"]["accuracy"] = comparison.teacher_accuracy, comparison.accuracy
    if comparison.accuracy is None:
        report["basis"]["drop"] = "estimated"
