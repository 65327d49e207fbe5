"""The page's charts, as SVG whose colours follow the page's theme."""

import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from skipless.reports.schema import Report, Role
from skipless.reports.tables import npu_forms

# Stand-ins for the page's CSS variables.
INK, GRID, TEACHER, RESULT, SKIP, OTHER = (f"#01020{number}" for number in range(6))
_VARIABLES = {INK: "ink", GRID: "rule", TEACHER: "teacher", RESULT: "result", SKIP: "skip", OTHER: "other"}
_STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **{"axes.edgecolor": GRID, "grid.color": GRID, "axes.grid": True, "axes.axisbelow": True, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "font.size": 9.5, "font.family": "sans-serif"},
    **{"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "skipless"},
}
_COLOURS: dict[Role, str] = {"teacher": TEACHER, "result": RESULT}


def svg(draw: Callable[[Figure, Report], None], report: Report) -> str:
    with rc_context(_STYLE):
        figure = Figure((9.6, 3.1), layout="constrained")
        draw(figure, report)
        figure.savefig(file := io.StringIO(), format="svg", transparent=True)
    text = re.sub(r"<metadata>.*?</metadata>| xmlns(:\w+)?=\"[^\"]*\"", "", file.getvalue(), flags=re.DOTALL)
    text = re.sub(r'(id="|#)(?=[a-z]+\w*[_\d]\w*["\)])', rf"\1{draw.__name__}-", text[text.index("<svg") :])
    return re.sub("|".join(_VARIABLES), lambda colour: f"var(--{_VARIABLES[colour[0]]})", text)


def _networks(report: Report) -> list[Role]:
    return [name for name in _COLOURS if name in report]


def memory(figure: Figure, report: Report) -> None:
    names = _networks(report)
    for name, axes in zip(names, figure.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True):
        live, waiting = (
            np.array([layer[key] for layer in report[name]["layers"]]) / 1024 for key in ("live", "waiting")
        )
        axes.stairs(live - waiting, fill=True, color=_COLOURS[name])
        if waiting.any():
            axes.stairs(live, baseline=live - waiting, fill=True, color=SKIP, label="Held for a skip")
            axes.legend(loc="upper right")
        axes.set(title=f"{report['titles'][name]}: peak {live.max():,.1f} KiB", xlabel="Layer", xlim=(0, len(live)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].set_ylabel("Live INT8 activations (KiB)")
    figure.axes[0].set_ylim(0, 1.2 * max(report[name]["peak_activation_bytes"] for name in names) / 1024)


def sweep(figure: Figure, report: Report) -> None:
    axes, limit = figure.subplots(), report["target"]["sram_kib"]
    for title, form in npu_forms(report).items():
        colour = RESULT if any(form is each for each in report["npu"]["result"].values()) else TEACHER
        points = np.array([(point["sram_kib"], point["cycles"] / 1e6) for point in form["sweep"]])
        style = {"linestyle": "--", "marker": "s", "markerfacecolor": "none"} if form["rewrites"] else {"marker": "o"}
        axes.plot(*points.T, color=colour, label=title, **style)  # type: ignore[arg-type]
    if limit and limit < 1.5 * axes.get_xlim()[1]:
        axes.axvline(limit, color=SKIP, linestyle=":", label="The target's SRAM")
    axes.set(xlabel="SRAM (KiB)", ylabel="Cycles (millions)", xlim=(0, None))
    figure.legend(loc="outside right upper")


def frontier(figure: Figure, report: Report) -> None:
    facts, (left, right) = report["optimization"], figure.subplots(1, 2, sharex=True)
    kinds = {
        "The original": (TEACHER, "*", [facts["original"]]),
        "Every skip kept": (SKIP, "s", [each for each in facts["candidates"][1:] if not each["skips_removed"]]),
        "Some skips removed": (RESULT, "o", [each for each in facts["candidates"] if each["skips_removed"]]),
    }
    for axes, name, scale in ((left, "cycles", 1e-6), (right, "loss", 1)):
        for label, (colour, marker, own) in kinds.items():
            if own:
                x, y = [each["sram_kib"] for each in own], [scale * each[name] for each in own]
                faces = [colour if each["confirmed"] else "none" for each in own]
                axes.scatter(
                    x, y, 45 + 75 * (marker == "*"), marker=marker, facecolors=faces, edgecolors=colour, label=label
                )
        best = facts["delivered"]
        axes.scatter(best["sram_kib"], scale * best[name], 230, facecolors="none", edgecolors=INK, label="Delivered")
        if limit := report["limits"]["max_sram"]:
            axes.axvline(limit, color=INK, linestyle=":", label="The aim")
        axes.margins(0.12)
        axes.set(xlabel="SRAM (KiB)", ylim=(0, None))
    right.axhline(facts["allowed_loss"], color=INK, linestyle=":")
    left.set(ylabel="Cycles (millions)" if "npu" in report else "MACs (millions)", xlim=(0, None))
    right.set_ylabel("Error, to the original's as INT8" if "fidelity" in report else "Points lost")
    figure.legend(*left.get_legend_handles_labels(), loc="outside right upper")


def graphs(figure: Figure, report: Report) -> None:
    """Layers in file order, with an arc wherever one reads more than the layer before it."""
    names = _networks(report)
    figure.set_figheight(1.25 * len(names))
    for name, axes in zip(names, figure.subplots(len(names), squeeze=False)[:, 0], strict=True):
        layers, turn = report[name]["layers"], np.linspace(0, np.pi, 16)
        for at, layer in enumerate(layers):
            for source in layer["reads"]:
                height, span = min(1.0, (at - source - 1) / 5) ** 0.5, at - source
                x, y = source + span * (1 - np.cos(turn)) / 2, height * np.sin(turn)
                axes.plot(x, y, color=SKIP if height else OTHER, linewidth=1.2)
        kinds = [
            (SKIP, "D") if len(each["reads"]) > 1 else (_COLOURS[name], "s") if "Conv" in each["op"] else (OTHER, ".")
            for each in layers
        ]
        for colour, marker in set(kinds):
            places = [at for at, kind in enumerate(kinds) if kind == (colour, marker)]
            axes.plot(places, [0] * len(places), marker, color=colour, markersize=min(7, 450 / len(layers)))
        axes.set_title(f"{report['titles'][name]}: {len(layers) - 1} layers, {report[name]['skips']} skips", loc="left")
        axes.set(ylim=(-0.3, 1.1), xlim=(-1, len(layers)))
        axes.set_axis_off()


def training(figure: Figure, report: Report) -> None:
    axes, curves = figure.subplots(), report["training"]["curves"]
    for (title, curve), colour in zip(curves.items(), (RESULT, SKIP, TEACHER, OTHER), strict=False):
        axes.plot(*np.array(curve).T, color=colour, label=title, marker="." if len(curve) < 20 else "")
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    figure.legend(loc="outside right upper")


def candidates(figure: Figure, report: Report) -> None:
    axes, tried = figure.subplots(), report["training"]["candidates"]
    for kind, marker, colour in (
        ("untrained", "o", OTHER),
        ("after", "s", RESULT),
        ("averaged", "^", SKIP),
        ("with", "x", SKIP),
    ):
        if own := [each for each in tried if each["weights"].startswith(kind)]:
            label = "Trained" if kind == "after" else own[0]["weights"].capitalize()
            costs = [each.get("macs_ratio", each["budget"]) for each in own]
            axes.plot(costs, [-each["drop"] for each in own], marker, color=colour, label=label)
    axes.plot([1], [0], "*", color=TEACHER, markersize=12, label="Teacher")
    if report["result"]["exact"]:
        axes.plot(
            [report["result"]["macs"] / report["teacher"]["macs"]], [0], "D", color=RESULT, label="Exact conversion"
        )
    axes.axhline(-report["limits"]["max_drop"], color=SKIP, linestyle=":", label="The allowed loss")
    low, high = axes.get_xlim()
    axes.set(
        xlabel="MACs, as a multiple of the teacher's",
        ylabel="Change in accuracy (points)",
        xlim=(low - 0.1, high + 0.1),
    )
    figure.legend(loc="outside right upper")
