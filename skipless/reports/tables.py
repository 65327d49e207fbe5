"""A report's figures as rows of text, for the terminal and the page alike."""

from collections.abc import Callable, Mapping
from typing import Any

from skipless.reports.headline import memory_kind
from skipless.reports.schema import Report

Table = list[list[str]]  # The first row holds the titles, and the last column each figure's basis.

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "skips": ("Skips", str),
    "accuracy": ("Accuracy", "{:.2f}%".format),
    "parameters": ("Parameters", "{:,}".format),
    "macs": ("MACs", lambda value: f"{value / 1e6:,.2f} M"),
    "peak_activation_bytes": ("Peak activations (INT8)", lambda value: f"{value / 1024:,.1f} KiB"),
    "latency_ms": ("CPU latency", "{:.2f} ms".format),
}
_KIB = "{:,.0f} KiB".format
_NPU: list[tuple[str, str, Callable[[Any], str]]] = [
    ("SRAM", "sram_kib", _KIB),
    ("cycles", "cycles", lambda value: f"{value / 1e6:,.3f} M"),
    ("time", "milliseconds", "{:,.2f} ms".format),
    ("flash or DRAM", "flash_kib", _KIB),
    ("external traffic", "external_traffic_kib", _KIB),
    ("operators on the CPU", "cpu_operators", lambda value: str(len(value))),
]


def cost_table(report: Report) -> Table:
    names, int8 = list(report["titles"]), report.get("int8", {})
    rows = [["", *report["titles"].values(), ""]]

    def add(title: str, source: Mapping[Any, Any], figure: str, written: Callable[[Any], str], basis: str) -> None:
        values = [source.get(name, {}).get(figure) for name in names]
        if any(value is not None for value in values):
            rows.append([title, *("" if value is None else written(value) for value in values), basis])

    for figure, (title, written) in _FIGURES.items():
        add(title, report, figure, written, report["basis"][figure])
        add(f"{title} as INT8", int8, figure, written, "measured")
    if len(names) > 1:
        later = {name: report[name] for name in names[1:]}
        add("CPU time ratio (99%)", later, "latency_ratio_interval_99", "{0[0]:.2f} to {0[1]:.2f}".format, "measured")
    return rows


def utilisation_table(layers: list[dict[str, Any]]) -> Table:
    whole = {"layer": "All", **{name: sum(layer[name] for layer in layers) for name in ("channels", "live")}}
    rows = [
        [
            each["layer"],
            f"{each['channels']:,}",
            f"{each['live']:,}",
            f"{each['live'] / each['channels']:.0%}",
            "measured",
        ]
        for each in (*layers, whole)
    ]
    return [["Layer", "Channels", "Live", "Utilisation", ""], *rows]


def npu_forms(report: Report) -> dict[str, dict[str, Any]]:
    """Each compiled form of each network, by its title."""
    return {
        title + suffix: report["npu"][name][form]
        for name, title in report["titles"].items()
        for form, suffix in (("exported", ""), ("rewritten", ", pool split"))
        if report["npu"].get(name, {}).get(form)
    }


def npu_table(report: Report) -> Table:
    forms = npu_forms(report)
    builds = [
        ("Smallest build", "least", _NPU[:3]),
        ("Chosen build" if "optimization" in report else "Fastest build", "chosen", _NPU),
    ]
    if memory_kind(report) != "SRAM":
        title = "With SRAM as a cache" if report["npu"].get("sram_is_cache") else "Compiled"
        builds = [(title, "chosen", _NPU)]
    renamed = {"SRAM": "feature memory", "flash or DRAM": "weights"} if report["npu"].get("one_build") else {}
    rows = [
        [
            f"{build}: {renamed.get(title, title)}",
            *(written(form[point][figure]) for form in forms.values()),
            "estimated",
        ]
        for build, point, figures in builds
        for title, figure, written in figures
    ]
    return [[report["target"]["name"], *forms, ""], *rows]
