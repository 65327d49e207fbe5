"""The commands. Each imports torch only when it runs, so that `--help` is instant."""

import importlib.metadata
import io
import json
import logging
import signal
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from skipless.cli import arguments as shared
from skipless.cli import views
from skipless.cli.failures import explained
from skipless.errors import InputError

WRONG_INPUT, LIMIT_MISSED = 2, 3
DEFAULT_METHOD = PUBLISHED_METHOD = "residual-distillation"

app = typer.Typer(
    help="Turn a trained residual network into a plain one, verified, as ONNX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Init(StrEnum):
    teacher = "teacher"
    random = "random"
    dirac = "dirac"


class Layout(StrEnum):
    planes = "float-nchw"
    camera = "uint8-nhwc"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"skipless {importlib.metadata.version('skipless')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@app.command()
def inspect(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)],
    data: Annotated[str | None, Option(help="Images, to score the model without each block and each skip.")] = None,
    only_these_classes: shared.OnlyTheseClasses = False,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    device: shared.Device = shared.DeviceKind.auto,
    as_json: shared.Json = False,
) -> None:
    """Show the plan: each skip, how it would go and at what cost, and what cannot go."""
    options = shared.model_options(model, weights, num_classes, input_size, mean, std)
    shared.take_device(device)
    from skipless.commands.inspect import inspect_model

    _finish(inspect_model(options, data, only_these_classes), as_json, views.show_inspection)


@app.command()
def convert(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)],
    data: shared.Data = None,
    budget: shared.Budget = None,
    max_drop: shared.MaxDrop = 1.0,
    max_sram: shared.MaxSram = None,
    drop_gates: shared.DropGates = False,
    keep_gates: shared.KeepGates = False,
    only_these_classes: shared.OnlyTheseClasses = False,
    ignore_labels: shared.IgnoreLabels = False,
    int8: shared.Int8 = False,
    target: shared.Target = None,
    opset: shared.Opset = None,
    resume: shared.Resume = False,
    out: shared.Out = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    flip: shared.Flip = True,
    seed: shared.Seed = 0,
    device: shared.Device = shared.DeviceKind.auto,
    devices: shared.Devices = "1",
    nodes: shared.Nodes = 1,
    as_json: shared.Json = False,
) -> None:
    """Make a trained residual network plain with no training: narrowed on --data, or else exact and bigger."""
    wishes = shared.limits(budget, max_drop, max_sram, drop_gates, keep_gates)
    wishes |= shared.class_options(data, only_these_classes=only_these_classes, ignore_labels=ignore_labels)
    teacher = shared.model_options(model, weights, num_classes, input_size, mean, std)
    shared.take_device(device)
    from skipless.commands import distill as job
    from skipless.commands.exporter import Exporter
    from skipless.training.cluster import Cluster
    from skipless.training.options import DistillOptions

    run = (teacher, data, out, shared.duration(None, 0), resume, seed, flip, (DEFAULT_METHOD,))
    options = DistillOptions(
        *run, Exporter.of(int8, target, opset, max_sram=max_sram), Cluster(devices, nodes), command="convert", **wishes
    )
    _finish(job.distill(options), as_json, views.show_run)


@app.command()
def distill(
    teacher: Annotated[str, Option(help=shared.MODEL_HELP)],
    data: shared.Data = None,
    budget: shared.Budget = None,
    max_drop: shared.MaxDrop = 1.0,
    max_sram: shared.MaxSram = None,
    drop_gates: shared.DropGates = False,
    keep_gates: shared.KeepGates = False,
    time: shared.Time = None,
    epochs: shared.Epochs = None,
    batch_size: shared.BatchSize = None,
    method: Annotated[list[str] | None, Option(help=shared.METHOD_HELP, show_default=DEFAULT_METHOD)] = None,
    init: Annotated[Init, Option(help="The weights to start from; dirac is the published recipe.")] = Init.teacher,
    finetune: Annotated[bool, Option("--finetune", help="First fit the teacher to the data's classes.")] = False,
    only_these_classes: shared.OnlyTheseClasses = False,
    ignore_labels: shared.IgnoreLabels = False,
    int8: shared.Int8 = False,
    target: shared.Target = None,
    opset: shared.Opset = None,
    resume: shared.Resume = False,
    out: shared.Out = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    flip: shared.Flip = True,
    seed: shared.Seed = 0,
    device: shared.Device = shared.DeviceKind.auto,
    devices: shared.Devices = "1",
    nodes: shared.Nodes = 1,
    strategy: shared.Strategy = "auto",
    precision: shared.Precision = None,
    logger: shared.Logs = shared.Logger.csv,
    as_json: shared.Json = False,
) -> None:
    """Turn a trained residual network into a plain one. Without --data the result is exact, and bigger."""
    wishes = shared.limits(budget, max_drop, max_sram, drop_gates, keep_gates)
    wishes |= shared.class_options(
        data, finetune=finetune, only_these_classes=only_these_classes, ignore_labels=ignore_labels
    )
    methods = shared.methods(method)
    training = f"--init {init}" if init is not Init.teacher else set(methods) - {DEFAULT_METHOD} and "That --method"
    if data is None and training:
        raise InputError(f"{training} needs images. Add --data DIR.")
    if init is Init.dirac and PUBLISHED_METHOD not in methods:
        methods += (PUBLISHED_METHOD,)
    if init is Init.dirac and budget is not None and budget < 1:
        raise InputError(
            "--init dirac keeps the teacher's layers, so it cannot go below --budget 1. Use --init teacher."
        )
    duration = shared.duration(time, epochs)
    model = shared.model_options(teacher, weights, num_classes, input_size, mean, std)
    shared.take_device(device)
    from skipless.commands import distill as job
    from skipless.commands.exporter import Exporter
    from skipless.training.cluster import Cluster
    from skipless.training.options import DistillOptions

    run = (model, data, out, duration, resume, seed, flip, methods or (DEFAULT_METHOD,))
    cluster = Cluster(devices, nodes, strategy, precision, logger is shared.Logger.tensorboard)
    options = DistillOptions(
        *run, Exporter.of(int8, target, opset, max_sram=max_sram), cluster, batch_size, init=init.value, **wishes
    )
    _finish(job.distill(options), as_json, views.show_run)


@app.command()
def train(
    model: Annotated[str, Option(help=shared.MODEL_HELP)],
    data: Annotated[str, Option(help=shared.DATA_HELP)],
    method: Annotated[list[str] | None, Option(help=shared.METHOD_HELP, show_default="keep the skips")] = None,
    budget: Annotated[
        float | None,
        Option(help="With a --method: at most this multiple of the MACs and parameters.", show_default="1"),
    ] = None,
    time: shared.Time = None,
    epochs: shared.Epochs = None,
    batch_size: shared.BatchSize = None,
    int8: shared.Int8 = False,
    target: shared.Target = None,
    opset: shared.Opset = None,
    resume: shared.Resume = False,
    out: shared.Out = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    flip: shared.Flip = True,
    seed: shared.Seed = 0,
    device: shared.Device = shared.DeviceKind.auto,
    devices: shared.Devices = "1",
    nodes: shared.Nodes = 1,
    strategy: shared.Strategy = "auto",
    precision: shared.Precision = None,
    logger: shared.Logs = shared.Logger.csv,
    as_json: shared.Json = False,
) -> None:
    """Train without a teacher: a --method that removes the skips gives a plain result, and none gives a teacher."""
    budget = None if budget is None else shared.checked("--budget", budget)
    duration = shared.duration(time, epochs)
    options = shared.model_options(model, weights, num_classes, input_size, mean, std)
    shared.take_device(device)
    from skipless.commands import train as job
    from skipless.commands.exporter import Exporter
    from skipless.training.cluster import Cluster
    from skipless.training.options import RunOptions

    run = (options, data, out, duration, resume, seed, flip, shared.methods(method))
    cluster = Cluster(devices, nodes, strategy, precision, logger is shared.Logger.tensorboard)
    result = job.train(RunOptions(*run, Exporter.of(int8, target, opset), cluster, batch_size, budget))
    _finish(result, as_json, views.show_run)


@app.command()
def compare(
    recipe: Annotated[Path, Argument(help="A YAML file that names the model, the data and the rows to compare.")],
    data: Annotated[str | None, Option(help="In place of the recipe's data.")] = None,
    weights: Annotated[Path | None, Option(help="The teacher's weights, in place of the recipe's.")] = None,
    time: Annotated[str | None, Option(help="Equal time for each run, in place of the recipe's length.")] = None,
    epochs: Annotated[float | None, Option(help="Equal epochs, in place of the recipe's length.")] = None,
    small: Annotated[bool, Option("--small", help="Run the recipe's small version.")] = False,
    int8: Annotated[bool, Option("--int8", help="Also show what INT8 changes, for each row's first seed.")] = False,
    resume: Annotated[bool, Option("--resume", help="Run only what --out, or this recipe's latest, lacks.")] = False,
    out: shared.Out = None,
    device: shared.Device = shared.DeviceKind.auto,
    as_json: shared.Json = False,
) -> None:
    """Compare methods over seeds, on the same images for equal steps or equal time."""
    duration = shared.duration(time, epochs)
    shared.take_device(device)
    from skipless.benchmark.compare import CompareOptions, compare_methods

    options = CompareOptions(recipe, data, weights, duration, small, out, resume, int8)
    _finish(compare_methods(options), as_json, views.show_results)


@app.command()
def export(
    run_dir: Annotated[Path, Argument(help="A finished run's folder.")],
    int8: shared.Int8 = False,
    target: shared.Target = None,
    opset: shared.Opset = None,
    layout: Annotated[
        Layout, Option("--input", help="uint8-nhwc puts the normalisation into the graph.")
    ] = Layout.planes,
    data: Annotated[str | None, Option(help="Images for INT8.", show_default="the run's")] = None,
    max_drop: Annotated[
        float | None, Option(help="The loss allowed to INT8, in points.", show_default="the run's")
    ] = None,
    max_sram: Annotated[float | None, Option(help="The KiB that Vela may use.", show_default="the run's")] = None,
    out: Annotated[Path | None, Option(help="A folder for the files.", show_default="the run's own")] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a run's network for a chip's tool chain, and check the files."""
    limit = None if max_drop is None else shared.checked("--max-drop", max_drop, zero=True)
    sram = None if max_sram is None else shared.checked("--max-sram", max_sram)
    from skipless.commands.export import export_run
    from skipless.commands.exporter import Exporter

    result = export_run(run_dir, Exporter.of(int8, target, opset, layout is Layout.camera), out, data, limit, sram)
    _finish(result, as_json, views.show_export)


@app.command()
def report(
    file: Annotated[Path, Argument(help="Any ONNX file.")],
    baseline: Annotated[
        Path | None, Option(help="Another to compare.", show_default="the file without its skips")
    ] = None,
    target: shared.Target = None,
    input_size: Annotated[str | None, Option(help="224 or 192x256, for a file with dynamic shapes.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the report.", show_default="a fresh one in runs/")] = None,
    as_json: shared.Json = False,
) -> None:
    """Show what an ONNX file costs, and what removing its skips would gain."""
    size = shared.input_size(input_size)
    from skipless.reports.onnx_report import report_in_folder

    _finish(report_in_folder(file, baseline, target, size, out), as_json, views.show_run)


def _finish(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    if result.get("status") == "limit-missed":
        raise typer.Exit(LIMIT_MISSED)


def main(words: list[str] | None = None) -> None:
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's file name must not fail the summary of a finished run.
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop counts as Ctrl-C.
    try:
        app(shared.join_values(sys.argv[1:] if words is None else words), prog_name="skipless")
    except Exception as error:
        if (message := explained(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(WRONG_INPUT)
    finally:
        signal.signal(signal.SIGTERM, before)
