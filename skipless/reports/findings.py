"""Whether removing the skips pays, in one sentence, and what the hardware's figures add."""

from collections.abc import Sequence

from skipless.errors import name_list
from skipless.reports.figures import Report

HEADLINED = 3
CLEAR = 0.05  # A smaller change in memory or time is no reason to change a network.
CYCLES_SPREAD = 0.02  # Cycles follow how well the weights compress, and so what the quantiser was calibrated on.


def advice(report: Report) -> str:
    teacher, result = report.get("teacher"), report["result"]
    if teacher is None:
        if result["skips"] and report.get("command") == "report":
            return (
                f"This network has {result['skips']} skips, and none can be deleted with its layers left as they are."
            )
        if result["skips"]:
            return f"This network has {result['skips']} skips. skipless report on its ONNX file shows what they cost."
        return "This network is plain." if result["plain"] else "This network has no skips, but it forks."
    memory, times, figures = _costs(report)
    if not teacher["skips"] or result["skips"] >= teacher["skips"]:
        return f"Against the baseline, this network takes {figures}."
    if comparison := report.get("comparison"):
        estimated = " an estimated" if comparison["accuracy"] is None else ""
        figures += f", for{estimated} {0 - comparison['drop']:+.2f} points of accuracy"
    elif not (result.get("exact") or result.get("untrained")):
        figures += "; accuracy was not compared"
    gone = f"{teacher['skips'] - result['skips']} of the {teacher['skips']}" if result["skips"] else "them"
    subject = f"the same layers without {gone} take" if result.get("untrained") else f"the network without {gone} takes"
    return f"{_verdict(memory, *times)}: {subject} {figures}."


def _verdict(memory: float, fastest: float, slowest: float) -> str:
    """Only what holds over the whole interval of the time, so that measuring again cannot give the opposite."""
    if memory <= 1 - CLEAR:
        if fastest >= 1 + CLEAR:
            return "Remove the skips only if memory is what you lack"
        return (
            "Removing the skips pays" if slowest < 1 + CLEAR else "Removing the skips saves memory, and may cost time"
        )
    if fastest > 1 - CLEAR:
        return "Keep your skips, unless your chip cannot add"
    if slowest > 1 - CLEAR:
        return "Too close to call"
    return "Removing the skips pays" if memory < 1 + CLEAR else "Remove the skips only if time is what you lack"


def _costs(report: Report) -> tuple[float, Sequence[float], str]:
    """The ratio of memory, the interval of the ratio of time, and both in words."""
    if npu := report.get("npu"):
        # The teacher gets every rewrite that helps it, so that the skips get no credit for those.
        (sram, cycles), (least, fewest) = (_at_best(npu[name]) for name in ("teacher", "result"))
        memory, time, chip = least / sram if sram else 1.0, fewest / max(1, cycles), report["target"]["name"]
        words = f"{memory:.2f}× the SRAM at best, or {time:.2f}× the cycles at best,"
        if npu.get("sram_is_cache"):
            before, after = _dram(npu)
            memory, words = after / before, f"{after / before:.2f}× the DRAM and {time:.2f}× the cycles"
        return memory, (time * (1 - CYCLES_SPREAD), time * (1 + CYCLES_SPREAD)), f"{words} on {chip} (estimated)"
    teacher, result = report["teacher"], report["result"]
    memory, time = result["peak_activation_bytes"] / teacher["peak_activation_bytes"], result["latency_ratio"]
    words = f"{memory:.2f}× the peak memory (analytic) and {time:.2f}× the CPU time (measured)"
    return memory, result["latency_ratio_interval_99"], words


def _dram(npu: Report) -> list[float]:
    return [npu[name]["best"]["chosen"]["flash_kib"] for name in ("teacher", "result")]


def _at_best(forms: Report) -> tuple[float, int]:
    both = (forms["exported"], forms["best"])
    return min(form["least"]["sram_kib"] for form in both), min(form["chosen"]["cycles"] for form in both)


def hardware_misses(report: Report) -> list[str]:
    missed, target = list[str](), report.get("target")
    files = {"INT8": report.get("int8", {}), "TFLite": report.get("npu", {}).get("tflite", {})}
    for kind, comparison in ((kind, facts["comparison"]) for kind, facts in files.items() if "comparison" in facts):
        limit, against = report["limits"]["max_drop"], "teacher" if "teacher" in report else "float file"
        if comparison["drop"] > limit + 1e-9 and not missed:
            loses = "loses" if comparison["accuracy"] is not None else "loses an estimated"
            missed.append(
                f"the {kind} file {loses} {comparison['drop']:.2f} points against the {against}, more "
                f"than --max-drop {limit:g}"
            )
    if target and target["misfits"]:
        missed.append(f"the file does not fit {target['name']}: {name_list(target['misfits'], HEADLINED)}")
    if target and "npu" in report:
        chosen = report["npu"][target["checked"]]["best"]["chosen"]
        if chosen["cpu_operators"]:
            missed.append(f"Vela leaves operators on the CPU: {name_list(chosen['cpu_operators'], 20)}")
        if target["sram_kib"] and chosen["sram_kib"] > target["sram_kib"]:
            asked = target["sram_kib"] == report.get("limits", {}).get("max_sram")
            limit = "--max-sram is" if asked else f"{target['name']} has"
            missed.append(f"Vela needs {chosen['sram_kib']:,.1f} KiB of SRAM, and {limit} {target['sram_kib']:,g}")
    return missed


def hardware_lines(report: Report) -> list[str]:
    lines, target = [], report.get("target")
    if int8 := report.get("int8"):
        lines.append(_int8_line(report, int8["against_float"]))
        if int8.get("data", {}).get("may_overlap"):
            lines.append(
                "Those are not the run's own images, so the score is too high if it was fitted on some of them."
            )
    if (tflite := report.get("npu", {}).get("tflite", {}).get("comparison")) and tflite["accuracy"] is not None:
        lines.append(f"As TFLite, run by LiteRT, it scores {tflite['accuracy']:.2f}%.")
    if target and len(target["misfits"]) > HEADLINED:
        lines.append(f"All that does not fit: {'; '.join(target['misfits'])}.")
    if target and target["operators"] and not target["misfits"]:
        lines.append(f"Every operator is one that {target['name']} takes.")
    if target and target["padded"]:
        lines.append(
            f"{target['name']} pads channels to a multiple of {target['channel_step']}: {name_list(target['padded'])}."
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
    if npu.get("sram_is_cache"):
        sizes = " → ".join(f"{kib:,.0f}" for kib in _dram(npu))
        return (
            f"SRAM is only a cache in this mode. DRAM for weights and feature maps, by {npu['compiler']}: {sizes} KiB."
        )
    usual, best = (
        " → ".join(f"{npu[name][form]['least']['sram_kib']:,.0f}" for name in ("teacher", "result"))
        for form in ("exported", "best")
    )
    rewritten = "" if usual == best else f", and {best} KiB with the exact rewrites given to both"
    return f"Least SRAM by {npu['compiler']}: {usual} KiB as exported{rewritten}."
