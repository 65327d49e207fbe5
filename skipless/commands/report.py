"""`skipless report`: any ONNX file beside a baseline or, if it has skips, beside its own layers without them."""

from pathlib import Path

from skipless.deploy.cutting import without_skips
from skipless.deploy.graphs import Graph
from skipless.deploy.loading import load_onnx
from skipless.deploy.quantise import quantised_for_timing
from skipless.deploy.structure import read_structure
from skipless.files import RUNS, check_free, check_writable, fresh_folder, locked
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, Report, new_report
from skipless.reports.page import write_report
from skipless.reports.verdict import conclude
from skipless.targets.target import fit_of, open_target


def report(
    path: str | Path,
    baseline: str | Path | None = None,
    target: str | Path | None = None,
    input_size: int | tuple[int, ...] | None = None,
    out: str | Path | None = None,
) -> Report:
    """The figures of an ONNX file. With `out`, they are also written to that folder as a page and as JSON."""
    if out is not None:
        check_free(Path(out), (PAGE_FILE, REPORT_FILE))
        check_writable(Path(out))
    chip, size = (
        None if target is None else open_target(target),
        (input_size,) * 2 if isinstance(input_size, int) else input_size,
    )
    given, checked = load_onnx(Path(path), size), "result"
    files, titles = {"result": given.simplified}, {"result": "This file"}
    if baseline is not None:
        files, titles = (
            {"teacher": load_onnx(Path(baseline), size).simplified} | files,
            {"teacher": "Baseline"} | titles,
        )
    elif (left := read_structure(cut := without_skips(given.simplified)).skips) < (
        skips := read_structure(given.simplified).skips
    ):
        files, checked = {"teacher": given.simplified, "result": cut}, "teacher"
        titles = {
            "teacher": "This file",
            "result": f"Without {skips - left} of {skips} skips" if left else "Without skips",
        }
    shapes = ["×".join(map(str, graph.shapes[graph.inputs[0]])) for graph in map(Graph, files.values())]
    facts: Report = new_report("report", files) | {"titles": titles, "input_shapes": shapes}
    facts["name"] = Path(path).name + ("" if baseline is None else f" against {Path(baseline).name}")
    facts["result"]["untrained"] = checked == "teacher"
    if chip is not None:
        facts["target"] = chip.model_dump() | fit_of(given.given, given.simplified, chip) | {"checked": checked}
    if chip is not None and chip.vela is not None:
        from skipless.targets.sweep import compile_all  # Needs the extra `npu`.

        facts["npu"] = compile_all({name: quantised_for_timing(content) for name, content in files.items()}, chip)[0]
    conclude(facts)
    if out is not None:
        with locked(Path(out)):
            check_free(Path(out), (PAGE_FILE, REPORT_FILE))  # Another may have finished there meanwhile.
            write_report(Path(out), facts | {"folder": str(out)})
    return facts


def report_in_folder(
    path: Path, baseline: Path | None, target: str | None, size: tuple[int, ...] | None, out: Path | None
) -> Report:
    """As `report`, in a fresh folder under runs/ if there is no `out`."""
    if out is None:
        check_writable(RUNS)
    facts = report(path, baseline, target, size, out)
    facts["folder"] = str(out or fresh_folder(f"{path.stem}-report"))
    if out is None:
        write_report(Path(facts["folder"]), facts)
    return facts
