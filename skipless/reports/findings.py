"""The details behind a verdict, in sentences."""

from collections.abc import Iterator
from typing import Literal

from skipless.errors import name_list
from skipless.nn.nonlinearities import gates_left
from skipless.reports.headline import delivered_distances, measured_on
from skipless.reports.optimization import optimization_findings
from skipless.reports.schema import Report, Role

type CostName = Literal["macs", "parameters", "peak_activation_bytes"]
COSTS: dict[CostName, str] = {"macs": "MACs", "parameters": "parameters", "peak_activation_bytes": "peak memory"}


def cost_ratio(report: Report, figure: CostName, network: Role = "result") -> float:
    return report[network][figure] / report["teacher"][figure]


def findings(report: Report) -> Iterator[str]:
    result = report["result"]
    if "exact" in result:
        kind = "plain network" if result["plain"] else "network"
        size = "bigger" if any(cost_ratio(report, figure) > 1 for figure in COSTS) else "no bigger"
        yield f"The result is a {kind} that is {size} than the teacher: {_costs(report, 'result')}."
        yield from filter(None, [result.get("why_exact")])
    if "optimization" in report:
        yield from optimization_findings(report)
    if kept := result.get("kept"):
        yield f"These skips stay: {'; '.join(f'{each["block"]}, as {each["why"]}' for each in kept)}."
    if distances := delivered_distances(report):
        facts = report["fidelity"]
        usual = [f" (the original as INT8: {each:.1%})" for each in facts["distances"].get("original", ())]
        parts = map("{} {:.1%}{}".format, facts["outputs"], distances, usual or [""] * len(distances), strict=True)
        yield f"Each output's error, as a share of its deviation: {'; '.join(parts)}."
    if gates := result.get("gates"):
        yield f"It is {gates_left(gates, len(gates))}."
    if "same_size" in report:
        yield f"A plain network of the teacher's size would take {_costs(report, 'same_size')}."
    if result.get("untrained") and result["skips"]:
        yield f"{result['skips']} skips stay, as later layers are shaped by what they join, as in a concatenation."
    if len(set(report.get("input_shapes", ()))) > 1:
        yield f"The inputs differ: {' and '.join(report['input_shapes'])}."
    if found := report.get("comparison"):
        scores = (
            ""
            if found["accuracy"] is None
            else f" scores {found['accuracy']:.2f}% against the teacher's {found['teacher_accuracy']:.2f}%, and"
        )
        yield (
            f"Over {found['classes']} classes the float file{scores} agrees with the teacher on "
            f"{found['agreement']:.2f}%."
        )
    yield from _hardware(report)
    yield from filter(None, [measured_on(report)])


def _costs(report: Report, network: Role) -> str:
    figures = [f"{cost_ratio(report, figure, network):.2f}× the {name}" for figure, name in COSTS.items()]
    return f"{', '.join(figures)} and {report[network]['latency_ratio']:.2f}× the CPU time"


def _hardware(report: Report) -> Iterator[str]:
    target, npu = report.get("target"), report.get("npu", {})
    if "against_float" in (int8 := report.get("int8", {})):
        own = int8["against_float"]
        change = f"{0 - own['drop']:+.2f} points"
        if own["accuracy"] is None:
            yield f"As INT8 it agrees with the float file on {own['agreement']:.2f}% ({change}, estimated)."
        else:
            teacher = f"; the INT8 teacher scores {int8['teacher']['accuracy']:.2f}%" if "teacher" in int8 else ""
            yield f"As INT8 it scores {own['accuracy']:.2f}%, {change} against the float file{teacher}."
    if target and target["misfits"]:
        yield f"All that does not fit: {'; '.join(target['misfits'])}."
    elif target and target["operators"] and "optimization" not in report:
        yield f"Every operator is one that {target['name']} takes."
    if target and target["padded"]:
        yield (
            f"{target['name']} pads channels to a multiple of {target['channel_step']}: {name_list(target['padded'])}."
        )
    if arena := npu.get("tflite", {}).get("micro_arena_bytes"):
        yield f"On a chip with no NPU, TFLite Micro needs an arena of {arena / 1024:,.0f} KiB for model.tflite."
    if found := npu.get("simulated"):
        yield (
            f"In the simulator of {npu['compiler']}, the outputs for {found['images']} images have a cosine of "
            f"{found['cosine']:.4f} with the INT8 ONNX file's."
        )
    if npu.get("sram_is_cache"):
        yield "SRAM is only a cache in this memory mode. Weights and feature maps are in DRAM."
    elif "teacher" in npu and "optimization" not in report and not npu.get("one_build"):
        usual, best = (
            " → ".join(f"{npu[name][form]['least']['sram_kib']:,.0f}" for name in ("teacher", "result"))
            for form in ("exported", "best")
        )
        rewritten = "" if usual == best else f", and {best} KiB with the exact rewrites given to both"
        yield f"Least SRAM by {npu['compiler']}: {usual} KiB as exported{rewritten}."
