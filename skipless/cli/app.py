"""The commands. Each imports torch only when it runs, so that `--help` is instant."""

import json
import logging
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from skipless.cli import arguments as shared
from skipless.cli import views
from skipless.errors import InputError

WRONG_INPUT, LIMIT_MISSED = 2, 3

app = typer.Typer(
    help="Turn a trained residual network into a plain one, verified, as ONNX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Init(StrEnum):
    teacher = "teacher"
    dirac = "dirac"


class MethodName(StrEnum):
    residual_distillation = "residual-distillation"


@app.command()
def inspect(
    model: Annotated[str, Argument(help=shared.MODEL_HELP)],
    data: Annotated[str | None, Option(help="Images that give the input size, for a model that states none.")] = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    as_json: shared.Json = False,
) -> None:
    """List a model's skips, each with its kind and the bytes that it holds alive."""
    options = shared.model_options(model, weights, num_classes, input_size)
    from skipless.training.inspection import inspect_model

    _finish(inspect_model(options, data), as_json, views.show_inspection)


@app.command()
def distill(
    teacher: Annotated[str, Option(help=shared.MODEL_HELP)],
    data: shared.Data = None,
    budget: Annotated[
        float | None,
        Option(
            help="At most this multiple of the teacher's MACs and parameters.",
            show_default="the least within --max-drop",
        ),
    ] = None,
    max_drop: Annotated[float, Option(help="The loss of accuracy that is allowed, in points.")] = 1.0,
    time: shared.Time = None,
    epochs: shared.Epochs = None,
    method: Annotated[
        list[MethodName] | None, Option(help="How to train.", show_default="residual-distillation")
    ] = None,
    init: Annotated[Init, Option(help="Start from the teacher's weights, or run the published recipe.")] = Init.teacher,
    finetune: Annotated[bool, Option("--finetune", help="First fit the teacher to the data's classes.")] = False,
    only_these_classes: Annotated[bool, Option("--only-these-classes", help="Keep just the data's classes.")] = False,
    ignore_labels: Annotated[bool, Option("--ignore-labels", help="Treat the images as unlabelled.")] = False,
    resume: shared.Resume = False,
    out: shared.Out = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    flip: shared.Flip = True,
    seed: shared.Seed = 0,
    as_json: shared.Json = False,
) -> None:
    """Turn a trained residual network into a plain one. Without --data the result is exact, and bigger."""
    class_options = finetune + only_these_classes + ignore_labels
    if class_options > 1:
        raise InputError("--finetune, --only-these-classes and --ignore-labels exclude each other. Give one of them.")
    if data is None and (class_options or init is Init.dirac):
        raise InputError(
            f"{'That option about classes' if class_options else '--init dirac'} needs images. Add --data DIR."
        )
    if init is Init.dirac and budget is not None and budget < 1:
        raise InputError(
            "--init dirac keeps the teacher's layers, so it cannot go below --budget 1. Use --init teacher."
        )
    limits = (
        None if budget is None else shared.checked("--budget", budget),
        shared.checked("--max-drop", max_drop, zero=True),
    )
    allowance = shared.allowance(time, epochs)
    model = shared.model_options(teacher, weights, num_classes, input_size, mean, std)
    from skipless.training import distill as job
    from skipless.training.options import DistillOptions

    classes = (finetune, only_these_classes, ignore_labels)
    options = DistillOptions(model, data, out, allowance, resume, seed, flip, *limits, init.value, *classes)
    _finish(job.distill(options), as_json, views.show_run)


@app.command()
def train(
    model: Annotated[str, Option(help=shared.MODEL_HELP)],
    data: Annotated[str, Option(help=shared.DATA_HELP)],
    time: shared.Time = None,
    epochs: shared.Epochs = None,
    resume: shared.Resume = False,
    out: shared.Out = None,
    weights: shared.Weights = None,
    num_classes: shared.NumClasses = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Mean = None,
    flip: shared.Flip = True,
    seed: shared.Seed = 0,
    as_json: shared.Json = False,
) -> None:
    """Train a residual network from random weights. Its run folder can be a teacher."""
    allowance = shared.allowance(time, epochs)
    options = shared.model_options(model, weights, num_classes, input_size, mean, std)
    from skipless.training import train as job
    from skipless.training.options import RunOptions

    _finish(job.train(RunOptions(options, data, out, allowance, resume, seed, flip)), as_json, views.show_run)


@app.command()
def export(
    run_dir: Annotated[Path, Argument(help="A finished run's folder.")],
    opset: Annotated[int, Option(help="The ONNX opset, 11 to 20.")] = 13,
    out: Annotated[Path | None, Option(help="A folder for the file.", show_default="the run's own")] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a run's network as ONNX again, and check the file."""
    from skipless.training.reexport import export_run

    _finish(export_run(run_dir, opset, out), as_json, views.show_export)


def _finish(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    if result.get("status") == "limit-missed":
        raise typer.Exit(LIMIT_MISSED)


def main(words: list[str] | None = None) -> None:
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    try:
        app(shared.join_values(sys.argv[1:] if words is None else words), prog_name="skipless")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(WRONG_INPUT)
