"""The commands. Each imports torch only once its options are checked, so that `--help` and mistakes are instant."""

import importlib.metadata
import io
import json
import logging
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from skipless import api
from skipless.cli import views
from skipless.cli.failures import explained
from skipless.cli.options import as_flags, join_values, with_options
from skipless.cli.terminal import showing_progress
from skipless.config import NUMBERED, Config
from skipless.errors import option_spelling
from skipless.interrupts import interrupt
from skipless.paths import check_file, check_named

WRONG_INPUT, LIMIT_MISSED = 2, 3
MODEL = (
    "FILE.onnx, FILE.tflite, a timm name, torchvision:NAME, cifar_resnet20, file.py:factory, package.module:factory or "
    "a run's folder."
)
DATA = "DIR/{train,val}/<class>/, DIR/<class>/, a flat folder, Parquet files, FILE.npy, or digits, cifar10 or cifar100."

Model = Annotated[str, Argument(help=MODEL)]
Data = Annotated[str | None, Option(help=DATA)]
Json = Annotated[bool, Option("--json", help="Print JSON in place of the summary.")]

app = typer.Typer(
    help="Remove the skip connections from a trained network, and deliver it verified for an edge chip.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
@with_options(api.InspectOptions.__annotations__)
def inspect(model: Model, data: Data = None, as_json: Json = False, **options: Any) -> None:
    """Show each skip, how it would go and at what cost. With --data, score the model without each."""
    _finish(api.inspect(model, data, **options), as_json, views.show_inspection)


@app.command()
@with_options(api.OptimizeOptions.__annotations__)
def optimize(model: Model, data: Data = None, as_json: Json = False, **options: Any) -> None:
    """Fit a trained network to the chip --target, as INT8, and remove only the skips that pay."""
    config = _numbered(model, data, options)
    from skipless.commands.optimize import optimize

    _finish(optimize(config, data).report, as_json, views.show_report)


@app.command()
@with_options(api.ConvertOptions.__annotations__)
def convert(model: Model, data: Data = None, as_json: Json = False, **options: Any) -> None:
    """Make a trained residual network plain with no training: narrowed on --data, or else exact and bigger."""
    config = _numbered(model, data, options | {"epochs": 0})
    from skipless.commands.distill import distill

    _finish(distill(config, data, "convert").report, as_json, views.show_report)


@app.command()
@with_options(api.DistillOptions.__annotations__)
def distill(
    teacher: Annotated[str, Option(help=MODEL)], data: Data = None, as_json: Json = False, **options: Any
) -> None:
    """Make a trained residual network plain, and train it. Without --data the result is exact, and bigger."""
    config = _numbered(teacher, data, options)
    from skipless.commands.distill import distill

    _finish(distill(config, data).report, as_json, views.show_report)


@app.command()
@with_options(api.TrainOptions.__annotations__)
def train(
    model: Annotated[str, Option(help=MODEL)],
    data: Annotated[str, Option(help=DATA)],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train without a teacher: a --method that removes the skips gives a plain result, and none gives a teacher."""
    config = _numbered(model, data, options)
    from skipless.commands.train import train

    _finish(train(config, data).report, as_json, views.show_report)


@app.command()
@with_options(["weights", "time", "epochs", "int8", "resume", "out", "device"])
def compare(
    recipe: Annotated[Path, Argument(help="A YAML file that names the model, the data and the rows to compare.")],
    data: Data = None,
    small: Annotated[bool, Option("--small", help="Run the recipe's small version.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compare methods over seeds, on the same images for equal steps or equal time. Options override the recipe."""
    config = _numbered(recipe.stem, data, options)
    check_file(recipe, "the recipe as a YAML file")
    from skipless.benchmark.compare import compare_methods

    _finish(compare_methods(recipe, config, data, small), as_json, views.show_results)


@app.command()
@with_options(api.ExportOptions.__annotations__)
def export(model: Model, data: Data = None, as_json: Json = False, **options: Any) -> None:
    """Write a network as it is for a chip's tool chain. A run's folder brings its data and limits, and is the --out."""
    config = _numbered(model, data, options)
    from skipless.commands.export import export

    _finish(export(config, data), as_json, views.show_report)


@app.command()
@with_options(["target", "input_size", "outputs", "out"])
def report(
    file: Annotated[Path, Argument(help="Any ONNX or TFLite file.")],
    baseline: Annotated[Path | None, Option(help="Another to compare.", show_default="it, without skips")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show what a model file costs, and what removing its skips would gain."""
    config = _numbered(file, None, options)
    check_named(baseline and str(baseline))
    from skipless.commands.report import report

    _finish(report(config, baseline), as_json, views.show_report)


def _numbered(model: str | Path, data: str | None, options: dict[str, Any]) -> Config:
    """A command always writes its files."""
    return Config.read(model, options | {"out": options["out"] or NUMBERED}).with_paths_checked(data)


def _finish[R: Mapping[str, Any]](result: R, as_json: bool, show: Callable[[R], None]) -> None:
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
    try:
        with ExitStack() as stack, showing_progress(), option_spelling.set(as_flags):
            for number in (signal.SIGINT, signal.SIGTERM):  # A scheduler's stop counts as Ctrl-C.
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
            app(join_values(sys.argv[1:] if words is None else words), prog_name="skipless")
    except Exception as error:
        if (message := explained(error)) is None:
            raise
        print(f"Error: {as_flags(message)}", file=sys.stderr)
        sys.exit(WRONG_INPUT)
