"""The sentences and tables of a report by `optimize`."""

from collections.abc import Iterator
from typing import Any

from skipless.reports.headline import in_words, loss_in_words, memory_kind
from skipless.reports.schema import Report


def outcome(report: Report) -> str:
    facts, chip = report["optimization"], report["target"]["name"]
    before, after = facts["original"], facts["delivered"]
    if after == before:
        int8 = loss_in_words(report, ". INT8 gives")
        return f"Keep your model as it is: nothing within the limit on accuracy gains 5% on {chip}{int8}."
    skips = (
        f"{after['skips_removed']} of {report['teacher']['skips']} skips removed"
        if after["skips_removed"]
        else "No skip removed"
    )
    return f"{skips}: {_against(after, before, report)} on {chip}{loss_in_words(report)}."


def _against(own: dict[str, Any], other: dict[str, Any], report: Report) -> str:
    kinds = (memory_kind(report).replace("DRAM", "SRAM"), "cycles") if "npu" in report else ("peak memory", "MACs")
    memory = in_words(
        own["sram_kib"] / (other["sram_kib"] or 1), *(f"{word} {kinds[0]}" for word in ("less", "more", "the same"))
    )
    time = in_words(
        own["cycles"] / (other["cycles"] or 1), *(f"{word} {kinds[1]}" for word in ("fewer", "more", "the same"))
    )
    return f"{memory} and {time}"


def loss_text(report: Report, loss: float) -> str:
    return f"{loss:.2f}× the original's INT8 error" if "fidelity" in report else f"{loss:.2f} points"


def optimization_findings(report: Report) -> Iterator[str]:
    facts = report["optimization"]
    after, rival = facts["delivered"], facts["rival"]
    if after["skips_removed"]:
        yield (
            f"With every skip kept, the best network found ({rival['title']}) takes {rival['sram_kib']:,.0f} KiB and "
            f"{rival['cycles'] / 1e6:,.2f} M cycles, for an estimated loss of {loss_text(report, rival['loss'])}. "
            f"Against that, removing skips gives {_against(after, rival, report)}, for "
            f"{loss_text(report, after['loss'])}."
        )
    if after["blocks_narrowed"]:
        yield f"{after['blocks_narrowed']} blocks keep their skips and are narrowed."
    if after["weight_levels"] < 127:
        yield f"Some weights are whole numbers within ±{after['weight_levels']}, which compress better."
    if after["gelu"]:
        yield "GELU stands in for SiLU, as the chip runs it in one step."
    yield f"The peak is at {after['estimate']['peak']}."


def candidate_table(report: Report) -> list[list[str]]:
    rows = [["Candidate", "Skips removed", "Narrowed", "SRAM", "Cycles", "Flash", "Loss", ""]]
    for each in report["optimization"]["candidates"]:
        title = each["title"] + " (delivered)" * (each == report["optimization"]["delivered"])
        counts = str(each["skips_removed"]), str(each["blocks_narrowed"])
        costs = f"{each['sram_kib']:,.0f} KiB", f"{each['cycles'] / 1e6:,.2f} M", f"{each['flash_kib']:,.0f} KiB"
        basis = "cost model" if not each["confirmed"] else "compiled" if "npu" in report else "analytic"
        rows.append([title, *counts, *costs, f"{each['loss']:.2f}{'×' * ('fidelity' in report)}", basis])
    return rows
