"""The commands as functions. Each imports torch only when it is called."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from skipless.config import Config
from skipless.errors import InputError, LimitMissed
from skipless.paths import check_named
from skipless.progress import log
from skipless.reports.headline import summary_lines
from skipless.reports.result import Result

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import Dataset

    from skipless.reports.schema import Inspection, Report

type Model = str | Path | nn.Module
type Data = str | Path | Tensor | Dataset[Any] | Iterable[Any]


class _ModelOptions(TypedDict, total=False):
    weights: str | Path | None
    num_classes: int | None
    input_size: int | Sequence[int] | str | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: Literal["crop", "stretch", "letterbox"] | None
    bgr: bool
    outputs: str | Sequence[str]
    device: Literal["auto", "cpu", "cuda", "mps"]
    target: str | Path | None


class _FileOptions(TypedDict, total=False):
    out: str | Path | None
    int8: bool
    opset: int | None


class _RunOptions(_ModelOptions, _FileOptions, total=False):
    budget: float | None
    resume: bool
    flip: bool
    seed: int
    devices: int | str
    nodes: int


class InspectOptions(_ModelOptions, total=False):
    only_these_classes: bool


class _LimitOptions(InspectOptions, total=False):
    ignore_labels: bool
    max_drop: float
    max_sram: float | None


class ExportOptions(_LimitOptions, _FileOptions, total=False):
    input: Literal["float-nchw", "uint8-nhwc"]


class ConvertOptions(_LimitOptions, _RunOptions, total=False):
    drop_gates: bool
    keep_gates: bool
    only: str | Sequence[str]


class OptimizeOptions(_LimitOptions, total=False):
    max_flash: float | None
    minimize: Literal["sram", "cycles"] | None
    metric: str | Callable[..., float] | None
    time: str | float | None
    batch_size: int | None
    flip: bool
    seed: int
    opset: int | None
    out: str | Path | None
    resume: bool


class TrainOptions(_RunOptions, total=False):
    time: str | float | None
    epochs: float | None
    batch_size: int | None
    method: str | Sequence[str] | None
    strategy: str
    precision: str | None
    logger: Literal["csv", "tensorboard"]


class DistillOptions(ConvertOptions, TrainOptions, total=False):
    init: Literal["teacher", "random", "dirac"]
    finetune: bool


def distill(
    teacher: Model, data: Data | None = None, *, example: Tensor | None = None, **options: Unpack[DistillOptions]
) -> Result:
    """Turn a trained residual network into a plain one, train it on `data`, and verify the files.

    Without `data` the result is exact, and bigger. With `epochs=0` it is what the command `skipless convert` gives.
    """
    config = _config("distill", teacher, data, example, options, DistillOptions)
    from skipless.commands.distill import distill

    _announce((result := distill(config, data)).report)
    return result


def optimize(
    model: Model, data: Data | None = None, *, example: Tensor | None = None, **options: Unpack[OptimizeOptions]
) -> Result:
    """Find the best INT8 network for the chip `target`, removing only the skips that pay, and verify its files.

    It takes no gradient steps unless it is given `time`. Without `data` its accuracy is unverified.
    """
    config = _config("optimize", model, data, example, options, OptimizeOptions)
    from skipless.commands.optimize import optimize

    _announce((result := optimize(config, data)).report)
    return result


def train(model: Model, data: Data, *, example: Tensor | None = None, **options: Unpack[TrainOptions]) -> Result:
    """Train with no teacher. With a `method` that removes the skips the result is plain; with none it can teach."""
    config = _config("train", model, data, example, options, TrainOptions)
    from skipless.commands.train import train

    _announce((result := train(config, data)).report)
    return result


def export(
    model: Model, data: Data | None = None, *, example: Tensor | None = None, **options: Unpack[ExportOptions]
) -> Report:
    """Write a network as it is for a chip's tool chain, check the files, and return their report.

    A run's folder brings its own data and limits, and gets the files unless there is an `out`. Other models need `out`.
    """
    config = _config("export", model, data, example, options, ExportOptions)
    from skipless.commands.export import export

    _announce(facts := export(config, data))
    return facts


def inspect(
    model: Model, data: Data | None = None, *, example: Tensor | None = None, **options: Unpack[InspectOptions]
) -> Inspection:
    """List each skip, how it would go and at what cost. With `data`, score the model without each block and skip.

    With `target`, show where the peak of SRAM is, and which skips would pay.
    """
    config = _config("inspect", model, data, example, options, InspectOptions)
    from skipless.commands.inspect import inspect

    return inspect(config, data)


def convert(
    model: nn.Module,
    example: Tensor,
    data: Tensor | Dataset[Any] | Iterable[Any] | None = None,
    budget: float | None = None,
    max_drop: float = 1.0,
    *,
    target: str | Path | None = None,
    max_sram: float | None = None,
    drop_gates: bool = False,
    keep_gates: bool = False,
) -> nn.Module:
    """A plain copy of a model with any outputs, in eval mode, with no gradient steps and no files.

    Without `data` it is exact. With it the copy is narrowed to `budget` times the model's cost, or else to the cheapest
    size whose estimated loss on a held-out half of the inputs is within `max_drop`.
    """
    limits = {"budget": budget, "max_drop": max_drop, "max_sram": max_sram, "target": target}
    config = Config.read(model, limits | {"drop_gates": drop_gates, "keep_gates": keep_gates, "epochs": 0})
    from skipless.commands.convert import convert

    plain, missed = convert(model, example, data, config)
    for message in missed:
        warnings.warn(message, LimitMissed, stacklevel=2)
    return plain


def report(
    path: str | Path,
    baseline: str | Path | None = None,
    target: str | Path | None = None,
    input_size: int | tuple[int, ...] | None = None,
    out: str | Path | None = None,
    outputs: str | Sequence[str] | None = None,
) -> Report:
    """What an ONNX or TFLite file costs, beside a `baseline` file or its own layers without their skips.

    With `out`, the report is also written to that folder as a page and as JSON.
    """
    config = Config.read(str(path), {"target": target, "input_size": input_size, "out": out, "outputs": outputs})
    config.with_paths_checked()
    check_named(baseline and str(baseline))
    from skipless.commands.report import report

    return report(config, None if baseline is None else Path(baseline))


def _config(command: str, model: Model, data: Any, example: Tensor | None, options: Any, known: Any) -> Config:
    config = Config.read(model, options, command, known.__annotations__).with_paths_checked(data)
    if example is None:
        return config
    if len(shape := tuple(getattr(example, "shape", ()))) != 4 or "input_size" in config.given:
        raise InputError(
            "`example` is a batch of inputs, such as torch.zeros(1, 3, 224, 224), in place of `input_size`."
        )
    return replace(config, model=replace(config.model, input_size=shape[1:]))


def _announce(report: Report) -> None:
    log.info("%s", "\n".join(summary_lines(report)))
    if report["status"] != "ok":
        warnings.warn(report["verdict"], LimitMissed, stacklevel=3)
