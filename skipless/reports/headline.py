"""What a reader sees first: accuracy, memory and time before and after, and the terminal's few lines around them."""

from dataclasses import dataclass
from typing import Any

from skipless.reports.schema import ComparisonFacts, Report, Role


@dataclass(frozen=True)
class KeyFigure:
    label: str
    before: str | None
    after: str
    change: str
    basis: str


def delivered_comparison(report: Report) -> tuple[str, ComparisonFacts | None]:
    """The last file on the way to the chip, and how it compares with the float teacher."""
    if tflite := report.get("npu", {}).get("tflite", {}).get("comparison"):
        return "TFLite", tflite
    return ("INT8", report["int8"]["comparison"]) if "int8" in report else ("float", report.get("comparison"))


def delivered_distances(report: Report) -> list[float]:
    """Of each output of the last file on the way to the chip, if they are no classes and were measured."""
    distances = report.get("fidelity", {}).get("distances", {})
    return next((distances[kind] for kind in ("TFLite", "INT8", "float") if kind in distances), [])


def loss_in_words(report: Report, opening: str = ", for") -> str:
    """The end of a sentence, or nothing if no loss was measured."""
    if metric := report.get("metric"):
        return f"{opening} {metric['result'] - metric['teacher']:+.2f} points of your metric"
    if distances := delivered_distances(report):
        return f"{opening} outputs that are off by {max(distances):.1%} of their deviation"
    if found := delivered_comparison(report)[1]:
        return f"{opening}{' an estimated' * (found['accuracy'] is None)} {0 - found['drop']:+.2f} points of accuracy"
    return ""


def memory_and_time(report: Report, name: Role) -> tuple[float, float]:
    """In KiB and milliseconds. Each network gets every rewrite that helps it, so the skips get no credit for those."""
    if "npu" not in report:
        return report[name]["peak_activation_bytes"] / 1024, report[name]["latency_ms"]
    if "optimization" in report:
        build = report["npu"][name]["best"]["chosen"]
        return build["flash_kib" if report["npu"]["sram_is_cache"] else "sram_kib"], build["milliseconds"]
    forms: list[Any] = [report["npu"][name][form] for form in ("exported", "best")]
    sizes = [
        form["chosen"]["flash_kib"] if report["npu"].get("sram_is_cache") else form["least"]["sram_kib"]
        for form in forms
    ]
    return min(sizes), min(form["chosen"]["milliseconds"] for form in forms)


def ratios(report: Report) -> tuple[float, float]:
    """Of memory and of time, to the teacher's."""
    (memory, time), (less, faster) = memory_and_time(report, "teacher"), memory_and_time(report, "result")
    return less / memory if memory else 1.0, faster / (time or 1) if "npu" in report else report["result"][
        "latency_ratio"
    ]


def memory_kind(report: Report) -> str:
    if (npu := report.get("npu")) is None:
        return "peak memory"
    return "feature memory" if npu.get("one_build") else "DRAM" if npu.get("sram_is_cache") else "SRAM"


def file_to_ship(report: Report) -> str:
    return (
        "model.int8.onnx"
        if "npu" not in report
        else "model.rknn"
        if report["target"].get("rknn")
        else "model_vela.tflite"
    )


def in_words(ratio: float, lower: str, higher: str, same: str) -> str:
    percent = round(100 * abs(1 - ratio))
    return same if not percent else f"{percent}% {lower if ratio < 1 else higher}"


def key_figures(report: Report) -> list[KeyFigure]:
    paired, npu, kind = "teacher" in report, "npu" in report, memory_kind(report)
    before, after = memory_and_time(report, "teacher" if paired else "result"), memory_and_time(report, "result")
    memory, time = ratios(report) if paired else (1.0, 1.0)
    labels = {
        "SRAM": ("SRAM", "NPU time")
        if "optimization" in report
        else ("SRAM, smallest build", "NPU time, fastest build"),
        "feature memory": ("Feature memory", "NPU time"),
        "DRAM": ("DRAM", "NPU time"),
        "peak memory": ("Peak memory in INT8", "CPU time"),
    }[kind]
    sizes, times = (
        [f"{kib:,.{int(kib < 100)}f} KiB" for kib, _ in (before, after)],
        [f"{ms:,.{2 if ms < 10 else 1}f} ms" for _, ms in (before, after)],
    )
    changes = in_words(memory, "less", "more", "the same"), in_words(time, "faster", "slower", "the same")
    bases = ("estimated", "estimated") if npu else ("analytic", "measured")
    return [
        _accuracy(report),
        *(
            KeyFigure(label, values[0] if paired else None, values[1], change * paired, basis)
            for label, values, change, basis in zip(labels, (sizes, times), changes, bases, strict=True)
        ),
    ]


def _accuracy(report: Report) -> KeyFigure:
    kind, found = delivered_comparison(report)
    suffix, result = "" if kind == "float" else f", float to {kind}", report["result"]
    if metric := report.get("metric"):
        scores = (f"{metric[name]:.2f}" for name in ("teacher", "result"))
        return KeyFigure(
            "Your metric, float to INT8", *scores, f"{metric['result'] - metric['teacher']:+.2f} points", "measured"
        )  # type: ignore[call-arg]
    if distances := delivered_distances(report):
        usual = report["fidelity"]["distances"].get("original")
        return KeyFigure(
            "Output error",
            usual and f"{max(usual):.1%}",
            f"{max(distances):.1%}",
            "the original as INT8 comes first" * bool(usual),
            "measured",
        )
    if found is None and result.get("accuracy") is not None:
        return KeyFigure("Accuracy", None, f"{result['accuracy']:.2f}%", "", "measured")
    if found is None:
        return KeyFigure("Accuracy", None, "unchanged" if result.get("exact") else "not measured", "", "")
    change = f"{0 - found['drop']:+.2f} points"
    if found["accuracy"] is None:
        return KeyFigure(f"Agreement{suffix}", None, f"{found['agreement']:.2f}%", f"{change} of accuracy", "estimated")
    return KeyFigure(
        f"Accuracy{suffix}", f"{found['teacher_accuracy']:.2f}%", f"{found['accuracy']:.2f}%", change, "measured"
    )


def measured_on(report: Report) -> str:
    """What the accuracy rests on, and what of the data was not used."""
    data, (_, found) = report.get("int8", {}).get("data") or report.get("data"), delivered_comparison(report)
    if not data:
        error = report["result"].get("error_against_teacher")
        return "" if error is None else f"The conversion is exact: the outputs differ by {error:.1e} of the largest."
    if data.get("generated"):
        return "It was fitted on generated images, so nothing is known of its accuracy on real ones."
    if metric := report.get("metric"):
        chose = ", which also had to choose among the candidates, so it may be a little high" * metric["chose"]
        return f"The score is that of {metric['name']}{chose}."
    count = f"{data['quoted']:,} " if "quoted" in data else ""
    words = f"{'Output error' if 'fidelity' in report else 'Accuracy'} is measured on {count}{data['quoted_on']}"
    words += ", which the teacher has probably seen" * ("teacher" in report and "training" in data["quoted_on"])
    if found is not None:
        low, high = found["drop_interval_95"]
        words += f"; the 95% interval of the change is {-high:+.2f} to {-low:+.2f}"
    notes = [f"Left out: {what}." for what in data.get("left_out", ())]
    if unreadable := data.get("unreadable"):
        notes.append(f"{len(unreadable)} unreadable images were left out, such as {unreadable[0]}.")
    if data.get("may_overlap"):
        notes.append("Those are not the run's own images, so the score is too high if it was fitted on some of them.")
    return " ".join([f"{words}.", *notes])


def summary_lines(report: Report) -> list[str]:
    """At most ten."""
    figures = key_figures(report)
    values = [f"{each.before} → {each.after}" if each.before else each.after for each in figures]
    labels, widest = max(len(each.label) for each in figures), max(map(len, values))
    rows = [
        f"  {each.label:{labels}}  {value:{widest}}  {', '.join(filter(None, (each.change, each.basis)))}".rstrip()
        for each, value in zip(figures, values, strict=True)
    ]
    files = f"The files and report.html are in {report['folder']}" if "folder" in report else ""
    steps = [f"Next: {step}" for step in report["next_steps"][:4]]
    return list(filter(None, [report["verdict"], *rows, measured_on(report), *steps, files]))
