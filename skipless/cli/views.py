"""Results in the terminal."""

from collections import Counter
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from skipless.cli.options import as_flags
from skipless.reports.headline import summary_lines
from skipless.reports.schema import Inspection, Report
from skipless.reports.tables import utilisation_table

BYTES = ("bytes_float32", "bytes_int8")

_console = Console(markup=False, highlight=False, emoji=False)


def show_report(report: Report) -> None:
    _line("\n".join(summary_lines(report)))


def show_inspection(facts: Inspection) -> None:
    skips = facts["skips"]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(skip["kind"] for skip in skips).items())
    _line(f"{facts['model']} at {_shape(facts['input'])} has {len(skips)} skips{f': {kinds}' if kinds else ''}.")
    blocks, lesions = facts["blocks"], facts.get("lesions")
    held = [["Block", "Kind", "Holds alive", "Bytes (float32)", "Bytes (INT8)"]]
    held += [
        [skip["block"], skip["kind"], _shape(skip["shape"]), *(f"{skip[key]:,}" for key in BYTES)] for skip in skips
    ]
    plan = [["Block", "How it goes", "Exact MACs", *(["Deleted", "Skip cut"] if lesions else [])]]
    for block in blocks:
        scores = [lesions["blocks"].get(block["path"], {}).get(name) for name in ("deleted", "cut")] if lesions else []
        macs = "" if block["exact_macs"] is None else f"{block['exact_macs'] / 1e6:,.1f} M"
        plan.append([block["name"], block["how"], macs, *("" if each is None else f"{each:.1f}%" for each in scores)])
    for rows in (held, plan):
        if rows[1:]:
            _figures(rows, range(2, len(rows[0])))
    if facts["utilisation"]:
        _figures([row[:-1] for row in utilisation_table(facts["utilisation"])], range(1, 4))
    if lesions:
        _line(
            f"Deleted and Skip cut are the {lesions['measure']} over {lesions['classes']} classes on "
            f"{lesions['images']:,} {lesions['scored_on']}; the whole network has {lesions['whole']:.1f}%."
        )
    _line(
        f"{facts['macs'] / 1e6:,.1f} M MACs, {facts['parameters']:,} parameters, "
        f"{_kib(facts['peak_activation_bytes'])} of activations at the peak in INT8 (all analytic)."
    )
    if skips and not blocks and not facts["obstacle"]:
        _line("Its branches fold into one convolution each.")
    kind = "converted" if facts.get("kept") else "skip-free" if facts["gates"] else "plain"
    exact = f"The exact {kind} network takes {(facts['exact_macs'] or 0) / facts['macs']:.2f}× the MACs."
    _line(as_flags(facts["obstacle"] or exact))
    for each in facts.get("kept", ()):
        _line(f"{each['block']} keeps its skip, as {each['why']}.")
    if gates := facts["gates"]:
        _line(f"{len(gates)} gates stay unless --drop-gates replaces them by their means: {', '.join(gates)}.")
    if chip := facts.get("target"):
        rows = [
            [each["block"], f"{each['kib']:,.0f} KiB" if each["kib"] else "", each["advice"]] for each in chip["skips"]
        ]
        _figures([["Skip", "Needs", f"On {chip['name']}"], *rows], range(1, 2))
        _line(
            f"The peak is about {chip['sram_kib']:,.0f} KiB, at {chip['peak']}. Without the skips that pay it could be "
            f"about {chip['least_kib']:,.0f} KiB (estimated; skipless optimize has the compiler confirm it)."
        )
    for note in facts.get("notes", ()):
        _line(as_flags(note))


def show_results(results: dict[str, Any]) -> None:
    _figures(results["table"], range(1, len(results["table"][0])))
    _line(f"{results['note']} The table and the curves are in {results['folder']}")


def _figures(rows: list[list[str]], right: range) -> None:
    table = _table(rows[0], right)
    table.collapse_padding, table.pad_edge, table.padding = True, False, (0, 1, 0, 0)
    for number in right:
        table.columns[number].min_width = max(len(row[number]) for row in rows[1:])
    for row in rows[1:]:
        table.add_row(*row)
    _console.print(table)


def _table(titles: list[str], right: range) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(titles):
        table.add_column(title, justify="right" if position in right else "left", overflow="fold")
    return table


def _line(text: str) -> None:
    _console.print(text, soft_wrap=True)


def _shape(shape: list[int]) -> str:
    return "×".join(map(str, shape))


def _kib(size: int) -> str:
    return f"{size / 1024:,.1f} KiB"
