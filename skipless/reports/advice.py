"""Whether removing the skips pays, in one sentence, and what the hardware's figures add."""

from skipless.errors import some
from skipless.reports.figures import Report

HEADLINED = 3
CLEAR = 0.05  # A smaller change in memory or time is no reason to change a network.


def advice(report: Report) -> str:
    teacher, result = report.get("teacher"), report["result"]
    if teacher is None:
        if result["skips"]:
            return f"This network has {result['skips']} skips. skipless report on its ONNX file shows what they cost."
        return "This network is plain." if result["plain"] else "This network has no skips, but it forks."
    memory, time, figures = _costs(report)
    if not teacher["skips"] or result["skips"] >= teacher["skips"]:
        return f"Against the baseline, this network takes {figures}."
    if comparison := report.get("comparison"):
        estimated = " an estimated" if comparison["accuracy"] is None else ""
        figures += f", for{estimated} {0 - comparison['drop']:+.2f} points of accuracy"
    subject = "the same layers without them take" if result.get("untrained") else "the network without them takes"
    gains, losses = (min(memory, time) <= 1 - CLEAR), (max(memory, time) >= 1 + CLEAR)
    if not gains:
        return f"Keep your skips, unless your chip cannot add: {subject} {figures}."
    if losses:
        return f"Remove the skips only if {'memory' if memory < 1 else 'time'} is what you lack: {subject} {figures}."
    return f"Removing the skips pays: {subject} {figures}."


def _costs(report: Report) -> tuple[float, float, str]:
    """The ratios of memory and of time, and both in words."""
    if npu := report.get("npu"):
        # The teacher gets every rewrite that helps it, so that the skips get no credit for those.
        (sram, cycles), (least, fewest) = (_at_best(npu[name]) for name in ("teacher", "result"))
        memory, time, chip = least / sram if sram else 1.0, fewest / max(1, cycles), report["target"]["name"]
        return memory, time, f"{memory:.2f}× the SRAM at best, or {time:.2f}× the cycles at best, on {chip} (estimated)"
    teacher, result = report["teacher"], report["result"]
    memory, time = result["peak_activation_bytes"] / teacher["peak_activation_bytes"], result["latency_ratio"]
    words = f"{memory:.2f}× the peak memory (analytic) and {time:.2f}× the CPU time (measured)"
    low, high = result["latency_ratio_interval_99"]
    return memory, 1.0 if low <= 1 <= high else time, words


def _at_best(forms: Report) -> tuple[float, int]:
    both = (forms["exported"], forms["best"])
    return min(form["least"]["sram_kib"] for form in both), min(form["chosen"]["cycles"] for form in both)


def hardware_misses(report: Report) -> list[str]:
    missed, target = [], report.get("target")
    if comparison := report.get("int8", {}).get("comparison"):
        limit, against = report["limits"]["max_drop"], "teacher" if "teacher" in report else "float file"
        if comparison["drop"] > limit + 1e-9:
            loses = "loses" if comparison["accuracy"] is not None else "loses an estimated"
            missed.append(
                f"the INT8 file {loses} {comparison['drop']:.2f} points against the {against}, more "
                f"than --max-drop {limit:g}"
            )
    if target and target["misfits"]:
        missed.append(f"the file does not fit {target['name']}: {some(target['misfits'], HEADLINED)}")
    if target and "npu" in report:
        chosen = report["npu"][target["checked"]]["best"]["chosen"]
        if chosen["cpu_operators"]:
            missed.append(f"Vela leaves operators on the CPU: {some(chosen['cpu_operators'], 20)}")
        if target["sram_kib"] and chosen["sram_kib"] > target["sram_kib"]:
            missed.append(
                f"Vela needs {chosen['sram_kib']:,.0f} KiB of SRAM, and {target['name']} has {target['sram_kib']:,g}"
            )
    return missed


def hardware_lines(report: Report) -> list[str]:
    lines, target = [], report.get("target")
    if int8 := report.get("int8"):
        lines.append(_int8_line(report, int8["against_float"]))
    if target and len(target["misfits"]) > HEADLINED:
        lines.append(f"All that does not fit: {'; '.join(target['misfits'])}.")
    if target and not target["misfits"]:
        lines.append(f"Every operator is one that {target['name']} takes.")
    if target and target["padded"]:
        lines.append(
            f"{target['name']} pads channels to a multiple of {target['channel_step']}: {some(target['padded'])}."
        )
    if "teacher" in report.get("npu", {}):
        lines.append(_npu_line(report["npu"]))
    return lines


def _int8_line(report: Report, own: Report) -> str:
    change = f"{0 - own['drop']:+.2f} points"
    if own["accuracy"] is None:
        return f"As INT8 it agrees with the float file on {own['agreement']:.2f}% ({change}, estimated)."
    line = f"As INT8 it scores {own['accuracy']:.2f}%, {change} against the float file"
    return line + (
        f"; the INT8 teacher scores {report['int8']['teacher']['accuracy']:.2f}%." if "teacher" in report else "."
    )


def _npu_line(npu: Report) -> str:
    usual, best = (
        " → ".join(f"{npu[name][form]['least']['sram_kib']:,.0f}" for name in ("teacher", "result"))
        for form in ("exported", "best")
    )
    rewritten = "" if usual == best else f", and {best} KiB with the exact rewrites given to both"
    return f"Least SRAM by {npu['compiler']}: {usual} KiB as exported{rewritten}."
