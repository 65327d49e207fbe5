"""`skipless report`: any model file beside a baseline or, if it has skips, beside its own layers without them."""

from dataclasses import asdict
from pathlib import Path

import torch

from skipless.config import NUMBERED, Config
from skipless.deploy.cutting import without_skips
from skipless.deploy.export import to_onnx
from skipless.deploy.graphs import Graph
from skipless.deploy.loading import LoadedOnnx, load_onnx
from skipless.deploy.quantise import quantised_for_timing
from skipless.deploy.structure import read_structure
from skipless.files import RUNS, as_json, check_free, check_writable, fresh_folder, locked, write_all
from skipless.importers.files import import_file
from skipless.reports.figures import PAGE_FILE, REPORT_FILE, new_report
from skipless.reports.page import page
from skipless.reports.schema import Report, Role
from skipless.reports.verdict import conclude
from skipless.targets import rockchip
from skipless.targets.target import fit_of, open_target


def report(config: Config, baseline: Path | None) -> Report:
    path, size, out = Path(config.model.name), config.model.input_size, config.output.out
    if out is not None:
        check_free(out, (PAGE_FILE, REPORT_FILE))
        check_writable(RUNS if out == NUMBERED else out)
    chip = None if config.export.target is None else open_target(config.export.target)
    given = _loaded(path, size, config.model.outputs)
    files: dict[Role, bytes] = {"result": given.simplified}
    titles: dict[Role, str] = {"result": "This file"}
    checked: Role = "result"
    if baseline is not None:
        files, titles = {"teacher": _loaded(baseline, size, ()).simplified, **files}, {"teacher": "Baseline", **titles}
    elif (cut := without_skips(given.simplified)) is not None:
        skips, left = (read_structure(each).skips for each in (given.simplified, cut))
        files, checked = {"teacher": given.simplified, "result": cut}, "teacher"
        titles = {
            "teacher": "This file",
            "result": f"Without {skips - left} of {skips} skips" if left else "Without skips",
        }
    facts = new_report("report", files)
    facts["input_shapes"] = ["×".join(map(str, graph.shapes[graph.inputs[0]])) for graph in map(Graph, files.values())]
    facts["name"], facts["titles"] = path.name + ("" if baseline is None else f" against {baseline.name}"), titles
    facts["result"]["untrained"] = checked == "teacher"
    if chip is not None:
        facts["target"] = chip.model_dump() | fit_of(given.given, given.simplified, chip) | {"checked": checked}
    if chip is not None and chip.vela is not None:
        from skipless.targets.sweep import compile_all  # Needs the extra `npu`.

        facts["npu"] = compile_all({name: quantised_for_timing(content) for name, content in files.items()}, chip)[0]
    if chip is not None and chip.rknn is not None:
        int8 = {name: quantised_for_timing(content) for name, content in files.items()}
        facts["npu"] = rockchip.compile_all(int8, chip.rknn)[0]
    conclude(facts)
    if out is not None:
        with locked(out := fresh_folder(f"{path.stem}-report") if out == NUMBERED else out):
            check_free(out, (PAGE_FILE, REPORT_FILE))  # Another may have finished there meanwhile.
            facts["folder"] = str(out)
            write_all({out / PAGE_FILE: page(facts), out / REPORT_FILE: as_json(facts)})
    return facts


def _loaded(path: Path, size: tuple[int, ...] | None, outputs: tuple[str, ...]) -> LoadedOnnx:
    if path.suffix.lower() != ".tflite":
        return load_onnx(path, size, outputs)
    interface = (imported := import_file(path, size, outputs)).interface
    content = to_onnx(
        imported.model, torch.zeros(1, *interface.planar_shape), about={"interface": asdict(interface)}
    ).content
    return LoadedOnnx(content, content)
