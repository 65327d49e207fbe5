"""A comparison's results as JSON, a table and curves."""

import io
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from skipless.benchmark.recipe import Row
from skipless.files import as_json, write_all

FORMAT_VERSION = 1
RESULTS_FILE, TABLE_FILE, CURVES_FILE = "results.json", "table.md", "curves.png"

BenchmarkResults = dict[str, Any]


def summarised(row: Row, trials: list[dict[str, Any]]) -> dict[str, Any]:
    summary = {"name": row.name, "methods": dict(row.methods), "init": row.init}
    spreads = {figure: _over_seeds([trial[figure] for trial in trials]) for figure in ("accuracy", "held_out")}
    seconds, steps = (sum(trial[figure] for trial in trials) for figure in ("seconds", "steps"))
    return summary | spreads | {"step_ms": 1000 * seconds / max(1, steps), "trials": trials}


def write_results(folder: Path, results: BenchmarkResults) -> BenchmarkResults:
    results = {"format_version": FORMAT_VERSION, **results, "table": _table(results), "note": _note(results)}
    titles, *rows = results["table"]
    lines = [titles, ["---", *["--:"] * (len(titles) - 1)], *([_escaped(row[0]), *row[1:]] for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    with rc_context({"text.parse_math": False}):
        _curves(results).savefig(curves := io.BytesIO(), format="png", dpi=110)
    table = f"{text}\n{results['note']}\n\n![Curves]({CURVES_FILE})\n".encode()
    files = {TABLE_FILE: table, CURVES_FILE: curves.getvalue(), RESULTS_FILE: as_json(results)}
    write_all({folder / name: content for name, content in files.items()})
    return results


def _table(results: BenchmarkResults) -> list[list[str]]:
    table, first = [["Row", "Seeds", "Held-out", "Accuracy", "Skips", "MACs", "Steps", "Step"]], results["rows"][0]
    for row in results["rows"]:
        trials = row["trials"]
        diverged = sum(trial["diverged"] for trial in trials)
        table.append(
            [
                row["name"] + (f" ({diverged} diverged)" if diverged else ""),
                str(len(trials)),
                _spread(row["held_out"]),
                _spread(row["accuracy"]),
                str(max(trial["skips"] for trial in trials)),
                f"{max(trial['macs_ratio'] for trial in trials):.2f}×",
                f"{statistics.mean(trial['steps'] for trial in trials):,.0f}",
                f"{row['step_ms'] / first['step_ms']:.2f}×",
            ]
        )
    columns = {"Plain": _plain_accuracy, "Memory saved": _memory_saved, "INT8": _int8_change}
    for title, cell in columns.items():
        if any(cells := [cell(row["trials"]) for row in results["rows"]]):
            table = [[*line, text] for line, text in zip(table, [title, *cells], strict=True)]
    return table


def _plain_accuracy(trials: list[dict[str, Any]]) -> str:
    scores = [trial["plain"]["accuracy"] for trial in trials if "plain" in trial]
    return _spread(_over_seeds(scores)) if scores else ""


def _memory_saved(trials: list[dict[str, Any]]) -> str:
    saved = [trial["plain"]["memory_saved"] for trial in trials if "plain" in trial]
    return f"{min(saved):.0f}%" if saved else ""


def _int8_change(trials: list[dict[str, Any]]) -> str:
    return f"{trials[0]['int8_accuracy'] - trials[0]['accuracy']:+.2f}" if "int8_accuracy" in trials[0] else ""


def _over_seeds(values: list[float]) -> dict[str, float | None]:
    return {"mean": statistics.mean(values), "deviation": statistics.stdev(values) if len(values) > 1 else None}


def _note(results: BenchmarkResults) -> str:
    data, teacher = results["data"], results["teacher_accuracy"]
    budgets = [trial["plain"]["budget"] for row in results["rows"] for trial in row["trials"] if "plain" in trial]
    plain = "".join(
        f" Plain is the accuracy after converting at a budget of {budget:g} with no training, and the memory is the "
        "peak of the activations (analytic)."
        for budget in budgets[:1]
    )
    return (
        f"Equal {results['equal']} at batch size {results['batch_size']}. Percent, as mean ± standard deviation "
        f"over seeds: on {data['chosen_on']:,} held-out training images, which are the ones to choose by, and on "
        f"{data['quoted']:,} {data['quoted_on']}{'' if teacher is None else f', where the teacher has {teacher:.2f}'}. "
        f"MACs are relative to each row's start, and a step's time to the first row's "
        f"({results['rows'][0]['step_ms']:.1f} ms).{plain}"
    )


def _spread(figure: dict[str, Any]) -> str:
    return f"{figure['mean']:.2f}" + ("" if figure["deviation"] is None else f" ± {figure['deviation']:.2f}")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _curves(results: BenchmarkResults) -> Figure:
    """The error, on a logarithmic axis, as the rows that matter lie close together near the top of an accuracy's."""
    figure = Figure((11, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, unit in zip(panels, ("steps", "seconds"), strict=True):
        lines = []
        for number, row in enumerate(results["rows"]):
            style = {"color": colormaps["tab10"](number % 10), "linestyle": ("-", "--", ":")[number // 10 % 3]}
            for trial in row["trials"]:
                errors = [max(0.1, 100 - point["held_out"]) for point in trial["curve"]]
                (line,) = axes.plot([point[unit] for point in trial["curve"]], errors, marker=".", lw=1.2, **style)
            lines.append(line)
        axes.set(xlabel=f"Training {unit}", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "235" else "")
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("Error on held-out training images (%), one line a seed")
    figure.legend(lines, [row["name"][:48] for row in results["rows"]], loc="outside right upper", fontsize="small")
    return figure
