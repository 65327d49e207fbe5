"""Figures on ONNX files, as `report.json` holds them."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from typing import cast

import onnxruntime
from torch import Tensor

from skipless.deploy.structure import read_structure
from skipless.deploy.timing import measure_latency
from skipless.reports.schema import ComparisonFacts, Latency, Network, Report, Role
from skipless.serialization.migrations import REPORT_VERSION
from skipless.tasks import Comparison, distances

REPORT_FILE, PAGE_FILE = "report.json", "report.html"
BASIS = {
    **dict.fromkeys(("skips", "parameters", "macs", "peak_activation_bytes", "layers"), "analytic"),
    **dict.fromkeys(("accuracy", "agreement", "drop", "latency_ms", "int8"), "measured"),
    "npu": "estimated",
}


def new_report(command: str, files: Mapping[Role, bytes]) -> Report:
    """The structure, cost and latency of each file, under its role."""
    runtime = f"ONNX Runtime {onnxruntime.__version__}, one {platform.machine()} thread, one image"
    report = Report(
        format_version=REPORT_VERSION, command=command, status="ok", summary=[], basis=dict(BASIS), runtime=runtime
    )
    for name, latency in latency_facts(files).items():
        structure = read_structure(files[name])
        report[name] = Network(
            plain=structure.plain,
            skips=structure.skips,
            parameters=structure.cost.parameters,
            macs=structure.cost.macs,
            peak_activation_bytes=structure.cost.peak_activations,
            layers=[asdict(layer) for layer in structure.layers],
            accuracy=None,
            **latency,
        )
    return report


def latency_facts(files: Mapping[Role, bytes]) -> dict[Role, Latency]:
    return {
        name: {
            "latency_ms": latency.median_ms,
            "latency_quartiles_ms": latency.quartiles_ms,
            "latency_ratio": latency.ratio,
            "latency_ratio_interval_99": latency.ratio_interval_99,
        }
        for name, latency in zip(files, measure_latency(list(files.values())), strict=True)
    }


def comparison_facts(comparison: Comparison) -> ComparisonFacts:
    return cast(ComparisonFacts, asdict(comparison) | {"drop_interval_95": comparison.interval})


def has_accuracy(report: Report) -> bool:
    """Whether the outputs are classes, and there are real images to score them on."""
    return "fidelity" not in report and not report.get("data", {}).get("generated")


def add_distances(report: Report, teacher: Tensor, files: Mapping[str, Tensor]) -> None:
    """If the outputs are no classes, how far each file's are from the teacher's. A row holds all of an image's."""
    if "fidelity" in report and not report.get("data", {}).get("generated"):
        sizes = list(report["fidelity"]["outputs"].values())
        for kind, rows in files.items():
            report["fidelity"]["distances"][kind] = distances(list(teacher.split(sizes, 1)), list(rows.split(sizes, 1)))


def add_comparison(report: Report, comparison: Comparison) -> None:
    report["comparison"] = comparison_facts(comparison)
    report["teacher"]["accuracy"], report["result"]["accuracy"] = comparison.teacher_accuracy, comparison.accuracy
    if comparison.accuracy is None:
        report["basis"]["drop"] = "estimated"
