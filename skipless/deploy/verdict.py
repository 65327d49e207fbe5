"""A distillation's report in sentences, the worst news first."""

from typing import Any

from skipless.nn.modes import EXACT

Report = dict[str, Any]
COSTS = {"macs": "MACs", "parameters": "parameters", "peak_activation_bytes": "peak memory"}


def ratio(report: Report, figure: str, network: str = "result") -> float:
    return report[network][figure] / report["teacher"][figure]


def costs_more(report: Report) -> bool:
    return any(ratio(report, figure) > 1 for figure in COSTS)


def missed_limits(report: Report) -> list[str]:
    missed, comparison, limits = [], report.get("comparison"), report["limits"]
    if not report["result"]["plain"]:
        missed.append("the file is not plain: something outside the residual blocks forks or joins")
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


def verdict(report: Report) -> list[str]:
    lines = []
    if missed := missed_limits(report):
        advice = (
            " Train on with --resume and a longer --time, or give a larger --budget."
            if report["training"]["steps"]
            else ""
        )
        lines.append(f"LIMIT MISSED: {'; '.join(missed)}.{advice}")
    lines.append(_cost_line(report))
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
    return lines + unreadable_lines(report)


def unreadable_lines(report: Report) -> list[str]:
    unreadable = report.get("data", {}).get("unreadable")
    return [f"{len(unreadable)} unreadable images were left out, such as {unreadable[0]}."] if unreadable else []


def _costs(report: Report, network: str) -> str:
    figures = [f"{ratio(report, figure, network):.2f}× the {name}" for figure, name in COSTS.items()]
    return f"{', '.join(figures)} and {ratio(report, 'latency_ms', network):.2f}× the CPU time"


def _cost_line(report: Report) -> str:
    costs, kind = _costs(report, "result"), "plain network" if report["result"]["plain"] else "network"
    bigger = "bigger and slower" if ratio(report, "latency_ms") > 1 else "bigger"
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
