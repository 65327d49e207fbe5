"""Judging a report: its status, one sentence of verdict, and what to do next."""

import math
from collections.abc import Iterator

from skipless.errors import option_spelling
from skipless.reports.findings import findings
from skipless.reports.headline import file_to_ship, in_words, loss_in_words, memory_kind, ratios
from skipless.reports.misses import hardware_misses, network_misses
from skipless.reports.optimization import outcome
from skipless.reports.schema import Report

UNVERIFIED = "ACCURACY UNVERIFIED, as there were no images. "
CLEAR = 0.05  # A smaller change in memory or time is no reason to change a network.
CYCLES_SPREAD = 0.02  # Cycles follow how well the weights compress, and so what the quantiser was calibrated on.


def conclude(report: Report, hardware_only: bool = False) -> None:
    """Add the status, the verdict, the next steps and the findings."""
    missed, spell = (
        [*(() if hardware_only else network_misses(report)), *hardware_misses(report)],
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
        yield f"Ship {file_to_ship(report)}. handover/ has its input's scales and a test input."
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
