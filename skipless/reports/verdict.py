"""A report in sentences, the worst news first."""

import math
import shlex

from skipless.nn.modes import EXACT
from skipless.nn.nonlinearities import gates_left
from skipless.reports.advice import advice, hardware_lines, hardware_misses
from skipless.reports.figures import Report

NOT_PLAIN = "the file is not plain: something outside the residual blocks forks or joins"
COSTS = {"macs": "MACs", "parameters": "parameters", "peak_activation_bytes": "peak memory"}


def conclude(report: Report) -> None:
    """Add the status, the summary and the one sentence that heads the page."""
    misses, tell = {
        "distill": (_distill_misses, _distill_lines),
        "convert": (_distill_misses, _distill_lines),
        "train": (_train_misses, _train_lines),
        "report": (lambda _: [], _survey_lines),
    }[report["command"]]
    own, lines = misses(report), [*tell(report), *hardware_lines(report)]
    if report["command"] in ("convert", "distill") and "npu" in report:
        lines.append(advice(report))
    if missed := [*own, *hardware_misses(report)]:
        lines.insert(0, f"LIMIT MISSED: {'; '.join(missed)}.{_way_out(report) if own else ''}")
    report["status"], report["summary"] = "limit-missed" if missed else "ok", lines + _unreadable_lines(report)
    report["verdict"] = lines[0] if missed or report["command"] == "train" else advice(report)


def _way_out(report: Report) -> str:
    gates = report["result"].get("gates") and not report["limits"].get("keep_gates") and "teacher" in report
    words = " Add --drop-gates to replace the gates by their means, or --keep-gates to accept them." if gates else ""
    if report.get("comparison", {}).get("drop", 0) <= report["limits"]["max_drop"] or report["result"]["exact"]:
        return words
    if report["command"] == "convert":
        return (
            f"{words} Give a larger --budget, or train this one: run skipless distill with the model as --teacher, "
            f"the same options and --resume --time 10m --out {shlex.quote(report['folder'])}"
        )
    wider = "" if report["training"].get("keeps_layers") else ", or give a larger --budget"
    return f"{words} Train on with --resume and a longer --time{wider}." if report["training"]["steps"] else words


def _not_plain(report: Report) -> list[str]:
    if report["result"]["plain"] or not report["result"].get("gates"):
        return [] if report["result"]["plain"] else [NOT_PLAIN]
    return [] if report["limits"].get("keep_gates") else [f"the result is {gates_left(report['result']['gates'])}"]


def ratio(report: Report, figure: str, network: str = "result") -> float:
    return report[network][figure] / report["teacher"][figure]


def costs_more(report: Report) -> bool:
    return any(ratio(report, figure) > 1 for figure in COSTS)


def _distill_misses(report: Report) -> list[str]:
    missed, comparison, limits = _not_plain(report), report.get("comparison"), report["limits"]
    kib = report["result"]["peak_activation_bytes"] / 1024
    if "npu" not in report and kib > (limits.get("max_sram") or math.inf):  # A compiler knows better.
        missed.append(f"a layer holds {kib:,.1f} KiB, more than --max-sram {limits['max_sram']:g}")
    if comparison and comparison["drop"] > limits["max_drop"] + 1e-9:
        loses = "loses" if comparison["accuracy"] is not None else "loses an estimated"
        missed.append(
            f"the result {loses} {comparison['drop']:.2f} points, more than --max-drop {limits['max_drop']:g}"
        )
    if (budget := limits["budget"]) is not None:
        ceilings = {"macs": budget, "parameters": budget} | ({"peak_activation_bytes": 1} if budget <= 1 else {})
        over = [COSTS[figure] for figure, most in ceilings.items() if ratio(report, figure) > most]
        missed += [f"the result is over --budget {budget:g} in {' and '.join(over)}"] if over else []
    if report["result"]["exact"] and report["result"]["error_against_teacher"] > EXACT:
        missed.append(f"the conversion differs from the teacher by {report['result']['error_against_teacher']:.1e}")
    return missed


def _distill_lines(report: Report) -> list[str]:
    lines = [_cost_line(report)]
    if gates := report["result"].get("gates"):
        lines.append(f"It is {gates_left(gates, len(gates))}.")
    if "same_size" in report:
        lines.append(
            f"A plain network of the teacher's size would take {_costs(report, 'same_size')}. To train it: "
            f"{report['same_size']['command']}"
        )
    if report["result"]["exact"]:
        lines.append(
            f"It is exact: its logits differ from the teacher's by {report['result']['error_against_teacher']:.1e} of "
            "the largest."
        )
    if "comparison" in report:
        lines.append(_accuracy_line(report))
    return lines


def _train_misses(report: Report) -> list[str]:
    training = report["training"]
    return _not_plain(report) if training.get("methods") and not training.get("keeps_skips") else []


def _train_lines(report: Report) -> list[str]:
    result, methods, data = report["result"], report["training"].get("methods"), report["data"]
    made = f", made plain by {' and '.join(methods)}," if methods and result["plain"] else ""
    images = f"{data['quoted']:,} {data['quoted_on']}" if "quoted" in data else data["quoted_on"]
    return [
        f"{report['name']}{made} scores {result['accuracy']:.2f}% over {len(report['classes'])} classes on {images} "
        f"after {report['training']['epochs']:.1f} epochs."
    ]


def _survey_lines(report: Report) -> list[str]:
    lines = [advice(report)]
    if report["result"]["untrained"]:
        lines.append(
            "That is this file with its shortcuts deleted, good for cost only. skipless distill trains a network that "
            "keeps the accuracy, and at --budget 1 spends the shortcuts' MACs on wider layers."
        )
        if left := report["result"]["skips"]:
            lines.append(f"The other {left} stay: later layers are shaped by what they join, as in a concatenation.")
    if len(set(report["input_shapes"])) > 1:
        lines.append(f"The inputs differ: {' and '.join(report['input_shapes'])}.")
    return lines


def _unreadable_lines(report: Report) -> list[str]:
    data = report.get("data", {})
    lines = [f"Left out: {what}." for what in data.get("left_out", ())]
    if unreadable := data.get("unreadable"):
        lines.append(f"{len(unreadable)} unreadable images were left out, such as {unreadable[0]}.")
    return lines


def _costs(report: Report, network: str) -> str:
    figures = [f"{ratio(report, figure, network):.2f}× the {name}" for figure, name in COSTS.items()]
    return f"{', '.join(figures)} and {report[network]['latency_ratio']:.2f}× the CPU time"


def _cost_line(report: Report) -> str:
    costs, kind = _costs(report, "result"), "plain network" if report["result"]["plain"] else "network"
    bigger = "bigger and slower" if report["result"]["latency_ratio"] > 1 else "bigger"
    size = f"is {bigger} than the teacher" if costs_more(report) else "is no bigger than the teacher"
    if "data" not in report:
        offer = "; with --data DIR, skipless distils one of the teacher's own size" if costs_more(report) else ""
        return f"No training was done, so this exact {kind} {size} ({costs}){offer}."
    reason = f" {report['result']['why_exact']}" if report["result"]["exact"] else ""
    return f"The result is a {kind} that {size}: {costs}.{reason}"


def _accuracy_line(report: Report) -> str:
    comparison, held_out = report["comparison"], report["data"]["quoted_on"] == "held-out training images"
    low, high = comparison["drop_interval_95"]
    change = f"{0 - comparison['drop']:+.2f} points (95% interval {-high:+.2f} to {-low:+.2f})"
    images = f"{comparison['images']:,} {report['data']['quoted_on']}"
    agreement = f"agrees with the teacher on {comparison['agreement']:.2f}%"
    if comparison["accuracy"] is None:
        scores = f"an estimated {change} over {comparison['classes']} classes, as there are no labels"
    else:
        own = f"{comparison['accuracy']:.2f}% over {comparison['classes']} classes"
        scores = f"{own} against the teacher's {comparison['teacher_accuracy']:.2f}%, {change}"
    if held_out:
        return f"It {agreement} of {images}, which the teacher has probably seen, and scores {scores}."
    return f"On {images} it scores {scores}, and {agreement}."
