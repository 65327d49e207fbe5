"""The limits that a report misses, each with a way out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from skipless.errors import name_list
from skipless.nn.modes import EXACT
from skipless.nn.nonlinearities import gates_left
from skipless.reports.findings import COSTS, CostName, cost_ratio
from skipless.reports.headline import delivered_distances
from skipless.reports.schema import ComparisonFacts, Report
from skipless.tasks import FAR, FIDELITY

LEAST_COSINE = 0.9  # Rounding alone does not take two runtimes so far apart.


class Miss(NamedTuple):
    what: str
    way_out: str


def _loses(found: ComparisonFacts | None, report: Report) -> str | None:
    if found is None or found["drop"] <= (limit := report["limits"]["max_drop"]) + 1e-9:
        return None
    against = "teacher" if "teacher" in report else "float file"
    estimated = " an estimated" * (found["accuracy"] is None)
    return f"loses{estimated} {found['drop']:.2f} points against the {against}, more than `max_drop={limit:g}`"


def _recover_accuracy(report: Report) -> str:
    training = report.get("training", {})
    if report["command"] == "optimize":
        train = (
            "Train it, with `resume=True` and a longer `time`"
            if training
            else "Train it, with `resume=True, time='5m'`"
        )
        other = "a larger `max_sram`" if report["limits"]["max_sram"] else "a smaller `max_drop`, for more margin"
        return f"{train}, or give {other}."
    if report["command"] == "convert":
        resume = f"`resume=True, time='10m', out={report.get('folder')!r}`"
        return f"Give a larger `budget`, or train this one: run skipless distill with the same options and {resume}"
    longer = "Train on with `resume=True` and a longer `time`" if "folder" in report else "Give a longer `time`"
    return longer + ("." if training.get("keeps_layers") else ", or give a larger `budget`.")


def network_misses(report: Report) -> Iterator[Miss]:
    result, limits, training = report["result"], report.get("limits", {}), report.get("training", {})
    if report["command"] == "optimize":
        yield from _optimization_misses(report)
        return
    if not training.get("methods", "teacher" in report and "limits" in report) or training.get("keeps_skips"):
        return
    if (gates := result.get("gates")) and not limits.get("keep_gates"):
        choice = "Add `drop_gates=True` to replace the gates by their means, or `keep_gates=True` to accept them."
        yield Miss(
            f"the result is {gates_left(gates)}", choice if "teacher" in report else "Use a model without gates."
        )
    if (kept := result.get("kept")) and not limits.get("only"):
        yield Miss(
            f"the result is not plain: {len(kept)} skips stay ({name_list(each['block'] for each in kept)})",
            "Name the blocks to convert with `only` to accept that, or use skipless optimize.",
        )
    elif not (result["plain"] or gates or limits.get("only")):
        yield Miss(
            "the file is not plain: something outside the residual blocks forks or joins",
            "See the graphs in report.html.",
        )
    if "teacher" not in report:
        return
    kib = result["peak_activation_bytes"] / 1024
    if "npu" not in report and kib > (limits.get("max_sram") or math.inf):  # A compiler knows better.
        yield Miss(
            f"a layer holds {kib:,.1f} KiB, more than `max_sram={limits['max_sram']:g}`", "Give a smaller `input_size`."
        )
    if loses := _loses(report.get("comparison"), report):
        yield Miss(f"the result {loses}", _recover_accuracy(report))
    if (worst := max(report.get("fidelity", {}).get("distances", {}).get("float", [0]))) > FAR:
        yield Miss(f"an output is off by {worst:.0%} of its deviation", _recover_accuracy(report))
    if (budget := limits["budget"]) is not None:
        ceilings: dict[CostName, float] = {"macs": budget, "parameters": budget}
        ceilings["peak_activation_bytes"] = 1 if budget <= 1 else math.inf
        if over := [COSTS[figure] for figure, most in ceilings.items() if cost_ratio(report, figure) > most]:
            yield Miss(f"the result is over `budget={budget:g}` in {' and '.join(over)}", "Give a larger `budget`.")
    if result["exact"] and result["error_against_teacher"] > EXACT:
        yield Miss(
            f"the conversion differs from the teacher by {result['error_against_teacher']:.1e}",
            "Check its accuracy on `data`.",
        )


def _optimization_misses(report: Report) -> Iterator[Miss]:
    if "optimization" not in report:  # It has been exported anew.
        return
    limits, after, distances = report["limits"], report["optimization"]["delivered"], delivered_distances(report)
    if metric := report.get("metric"):
        if (drop := metric["teacher"] - metric["result"]) > limits["max_drop"]:
            what = f"the INT8 file loses {drop:.2f} points of your metric, more than `max_drop={limits['max_drop']:g}`"
            yield Miss(what, "Allow more with `max_drop`, or calibrate on more typical images.")
    elif distances:
        outputs = zip(
            distances, report["fidelity"]["distances"]["original"], report["fidelity"]["outputs"], strict=True
        )
        ratio, name = max((own / (usual + 1e-12), name) for own, usual, name in outputs)
        if ratio > FIDELITY:
            what = f"{name} is {ratio:.2f} times as far off as in the original's INT8 file, more than {FIDELITY}"
            yield Miss(what, "Give more images, or a `metric` that says what matters.")
    if after["flash_kib"] > (limits["max_flash"] or math.inf):
        what = f"the weights take {after['flash_kib']:,.0f} KiB, more than `max_flash={limits['max_flash']:g}`"
        yield Miss(what, "Give a larger `max_drop`, or start from a smaller model.")
    if "npu" not in report and after["sram_kib"] > (limits["max_sram"] or math.inf):
        yield Miss(
            f"a layer holds {after['sram_kib']:,.1f} KiB, more than `max_sram={limits['max_sram']:g}`",
            _lower_peak(report),
        )


def _lower_peak(report: Report) -> str:
    if "optimization" not in report:
        return "Run skipless optimize with that `max_sram` and `target`, or give a smaller `input_size`."
    peak = report["optimization"]["delivered"]["estimate"]["peak"]
    return f"{peak} sets the peak. A smaller `input_size` would lower it, and a larger `max_drop` or a `time` might."


def hardware_misses(report: Report) -> Iterator[Miss]:
    target, float_missed = report.get("target"), "limits" in report and _loses(report.get("comparison"), report)
    files = {
        "INT8": report.get("int8", {}).get("comparison"),
        "TFLite": report.get("npu", {}).get("tflite", {}).get("comparison"),
    }
    losses = [f"the {kind} file {loses}" for kind, found in files.items() if (loses := _loses(found, report))]
    if losses and "metric" not in report:
        original = "optimization" in report and not report["result"]["plan"]
        trainable = "teacher" in report and not (report["result"].get("exact") or original)
        quantised = "Allow more with `max_drop`, or calibrate on more typical images."
        yield Miss(losses[0], _recover_accuracy(report) if trainable or float_missed else quantised)
    if target and target["misfits"]:
        yield Miss(
            f"the file does not fit {target['name']}: {name_list(target['misfits'], 3)}",
            "Replace those layers in the model.",
        )
    if target and "npu" in report:
        chosen = report["npu"][target["checked"]]["best"]["chosen"]
        compiler = report["npu"]["compiler"].partition(" ")[0]
        if report["npu"].get("simulated", {}).get("cosine", 1) < LEAST_COSINE:
            yield Miss(
                f"in its simulator, {compiler}'s file does not compute what the INT8 file does",
                "Do not ship it. Compile model.onnx with the toolkit's own quantiser.",
            )
        if chosen["cpu_operators"]:
            yield Miss(
                f"{compiler} leaves operators on the CPU: {name_list(chosen['cpu_operators'], 20)}",
                "Replace those layers in the model.",
            )
        if target["sram_kib"] and chosen["sram_kib"] > target["sram_kib"]:
            asked = target["sram_kib"] == report.get("limits", {}).get("max_sram")
            limit = "`max_sram` is" if asked else f"{target['name']} has"
            way_out = _lower_peak(report)
            yield Miss(
                f"{compiler} needs {chosen['sram_kib']:,.1f} KiB of SRAM, and {limit} {target['sram_kib']:,g}", way_out
            )
