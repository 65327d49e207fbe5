"""Judging a report: the limits that it misses, one sentence of verdict, and what to do next."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from skipless.errors import name_list, option_spelling
from skipless.nn.modes import EXACT
from skipless.nn.nonlinearities import gates_left
from skipless.reports.findings import COSTS, CostName, cost_ratio, findings
from skipless.reports.headline import delivered_distances, in_words, loss_in_words, memory_kind, ratios
from skipless.reports.optimization import outcome
from skipless.reports.schema import ComparisonFacts, Report
from skipless.tasks import FAR, FIDELITY

UNVERIFIED = "ACCURACY UNVERIFIED, as there were no images. "
CLEAR = 0.05  # A smaller change in memory or time is no reason to change a network.
CYCLES_SPREAD = 0.02  # Cycles follow how well the weights compress, and so what the quantiser was calibrated on.


class Miss(NamedTuple):
    what: str
    way_out: str


def conclude(report: Report, hardware_only: bool = False) -> None:
    """Add the status, the verdict, the next steps and the findings."""
    missed, spell = (
        [*(() if hardware_only else _network_misses(report)), *_hardware_misses(report)],
        option_spelling.get(),
    )
    judgement = outcome(report) if "optimization" in report else judge(report)
    report["status"] = "limit-missed" if missed else "ok"
    verdict = f"LIMIT MISSED: {'; '.join(each.what for each in missed)}." if missed else judgement
    report["verdict"] = spell(UNVERIFIED * _is_unverified(report) + verdict)
    steps = dict.fromkeys(each.way_out for each in missed) or _next_steps(report)
    report["next_steps"] = [spell(step) for step in steps]
    report["summary"] = [report["verdict"], *map(spell, [*[judgement] * bool(missed), *findings(report)])]


def _is_unverified(report: Report) -> bool:
    return bool(report.get("data", {}).get("generated")) and "metric" not in report


def judge(report: Report) -> str:
    """Whether removing the skips pays."""
    teacher, result = report.get("teacher"), report["result"]
    if teacher is None:
        return _alone(report)
    (memory, time), kind = ratios(report), memory_kind(report)
    changes = [
        in_words(memory, f"less {kind}", f"more {kind}", f"the same {kind}"),
        in_words(time, "faster", "slower", "as fast"),
    ]
    signs = [(ratio > 1.005) - (ratio < 0.995) for ratio in (memory, time)]
    # The smallest build and the fastest are different ones.
    joiner = ", but " if signs[0] * signs[1] < 0 else " or " if kind == "SRAM" and signs == [-1, -1] else " and "
    figures = joiner.join(changes[:: -1 if time < memory and signs[1] < signs[0] else 1])
    figures += f" on {report['target']['name']}" if "npu" in report else " on this CPU"
    if loss := loss_in_words(report):
        figures += loss
    elif not (result.get("exact") or result.get("untrained")):
        figures += "; accuracy was not compared"
    if result["skips"] >= teacher["skips"]:
        return f"Against the baseline: {figures}."
    times = (
        (time * (1 - CYCLES_SPREAD), time * (1 + CYCLES_SPREAD))
        if "npu" in report
        else result["latency_ratio_interval_99"]
    )
    left = f", with {result['skips']} of the {teacher['skips']} skips left" * bool(result["skips"])
    return f"{_advice(memory, *times)}: {figures}{left}."


def _advice(memory: float, fastest: float, slowest: float) -> str:
    """Only what holds over the whole interval of the time, so that measuring again cannot give the opposite."""
    if memory <= 1 - CLEAR:
        if fastest >= 1 + CLEAR:
            return "Removing the skips is a trade-off"
        return (
            "Removing the skips pays" if slowest < 1 + CLEAR else "Removing the skips saves memory, and may cost time"
        )
    if fastest > 1 - CLEAR:
        return "Keep your skips, unless your chip cannot add"
    if slowest > 1 - CLEAR:
        return "Too close to call"
    return "Removing the skips pays" if memory < 1 + CLEAR else "Removing the skips is a trade-off"


def _alone(report: Report) -> str:
    result, methods = report["result"], report.get("training", {}).get("methods")
    state = (
        "is plain"
        if result["plain"]
        else f"has {result['skips']} skips"
        if result["skips"]
        else "has no skips, but forks"
    )
    if report["command"] == "report":
        stuck = ", and none can be deleted with its layers left as they are" * bool(result["skips"])
        return f"This network {state}{stuck}."
    state += f", by {' and '.join(methods)}" if methods and result["plain"] else ""
    if result["accuracy"] is None:
        return f"{report['name']} {state}."
    trained = f" after {report['training']['epochs']:.1f} epochs" if "training" in report else ""
    return (
        f"{report['name']} {state}, and scores {result['accuracy']:.2f}% over {len(report['classes'] or ())} "
        f"classes{trained}."
    )


def _next_steps(report: Report) -> Iterator[str]:
    result = report["result"]
    if _is_unverified(report):
        yield "Run it again with `data`, a few hundred of your own images, to fit on those and verify the accuracy."
    if "optimization" in report:
        yield f"Ship {'model_vela.tflite' if 'npu' in report else 'model.int8.onnx'}. handover/ has its input's scales and a test input."
        return
    if "same_size" in report:
        yield f"For a plain network of the teacher's own size, run {report['same_size']['command']}"
    if result.get("untrained"):
        yield (
            "These are the same layers with their shortcuts deleted, good for cost only. skipless distill keeps the "
            "accuracy."
        )
    elif "teacher" not in report and result["skips"] and "folder" in report and report["command"] != "report":
        yield f"To remove the skips, run `skipless.distill({report['folder']!r}, data=DIR, budget=1)`"
    if "target" not in report:
        yield "For an NPU's SRAM and time, add `target='ethos-u55-128'` or your own chip."
    elif "tflite" in report.get("npu", {}):
        chosen, least = (report["npu"]["result"]["best"][build]["sram_kib"] for build in ("chosen", "least"))
        yield (
            f"model_vela.tflite is the fastest build, and takes {chosen:,.0f} KiB of SRAM. handover/ has its input's "
            "scales and a test input."
        )
        if least < chosen * (1 - CLEAR):
            yield (
                "For the smallest build, export the run with "
                f"`target={report['target']['name']!r}, max_sram={math.ceil(least)}`."
            )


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
        return f"{train}, or give {'a larger `max_sram`' if report['limits']['max_sram'] else 'a smaller `max_drop`, for more margin'}."
    if report["command"] == "convert":
        resume = f"`resume=True, time='10m', out={report.get('folder')!r}`"
        return f"Give a larger `budget`, or train this one: run skipless distill with the same options and {resume}"
    longer = "Train on with `resume=True` and a longer `time`" if "folder" in report else "Give a longer `time`"
    return longer + ("." if training.get("keeps_layers") else ", or give a larger `budget`.")


def _network_misses(report: Report) -> Iterator[Miss]:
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
            what = f"{name} is {ratio:.2f} times as far from the teacher's as in the original's INT8 file, more than {FIDELITY}"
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
    return f"{peak} sets the peak. A smaller `input_size` would lower it, and a larger `max_drop` or a `time` to train might."


def _hardware_misses(report: Report) -> Iterator[Miss]:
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
        if chosen["cpu_operators"]:
            yield Miss(
                f"Vela leaves operators on the CPU: {name_list(chosen['cpu_operators'], 20)}",
                "Replace those layers in the model.",
            )
        if target["sram_kib"] and chosen["sram_kib"] > target["sram_kib"]:
            asked = target["sram_kib"] == report.get("limits", {}).get("max_sram")
            limit = "`max_sram` is" if asked else f"{target['name']} has"
            way_out = _lower_peak(report)
            yield Miss(
                f"Vela needs {chosen['sram_kib']:,.1f} KiB of SRAM, and {limit} {target['sram_kib']:,g}", way_out
            )
