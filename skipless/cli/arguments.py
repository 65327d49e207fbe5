"""The options that commands share, and how their text is read."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from skipless.catalogue import CATALOGUE
from skipless.errors import InputError
from skipless.training.clock import NUMBER, Duration, seconds_in

if TYPE_CHECKING:
    from skipless.zoo.models import ModelOptions

LARGEST_SIDE = 4096
MODEL_HELP = "A timm name, torchvision:NAME, cifar_resnet20, file.py:factory, package.module:factory or a run's folder."
METHOD_HELP = f"Repeat it to combine methods: {', '.join(CATALOGUE)}."
DATA_HELP = "DIR/{train,val}/<class>/, DIR/<class>/, a flat folder, Parquet files, or digits, cifar10 or cifar100."

Data = Annotated[str | None, Option(help=DATA_HELP)]
Out = Annotated[Path | None, Option(help="The run's folder.", show_default="a fresh runs/<model>-<n>")]
Weights = Annotated[Path | None, Option(help="Safetensors, a state dict or a Lightning checkpoint.")]
NumClasses = Annotated[
    int | None, Option(min=2, max=1_000_000, help="The model's outputs.", show_default="from the weights")
]
InputSize = Annotated[
    str | None, Option(help="224, 192x256 for height and width, or 3x192x256.", show_default="the model's")
]
Mean = Annotated[str | None, Option(help="One value, or one a channel.", show_default="the model's, else ImageNet's")]
Time = Annotated[str | None, Option(help="Total time for gradient steps: 20s, 10m, 1h30m.", show_default="10m")]
Epochs = Annotated[float | None, Option(help="Total passes over the training images, in place of --time.")]
BatchSize = Annotated[
    int | None, Option(min=2, max=65536, help="Images a step, on each device.", show_default="24 to 128")
]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out, or with this model's latest.")]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds new weights, the order of images and augmentation.")]
Flip = Annotated[bool, Option(help="Mirror training images. Turn it off where left and right matter.")]
Int8 = Annotated[bool, Option("--int8", help="Also write model.int8.onnx, calibrated on training images.")]
Target = Annotated[
    str | None, Option(help="ethos-u55-128, ethos-u65-256, ethos-u85-256, rknn, tensorrt, generic or a YAML file.")
]
Opset = Annotated[int | None, Option(help="The ONNX opset, 11 to 20.", show_default="13")]
Budget = Annotated[
    float | None,
    Option(
        help="At most this multiple of the teacher's MACs and parameters.", show_default="the least within --max-drop"
    ),
]
MaxDrop = Annotated[float, Option(help="The loss of accuracy that is allowed, in points.")]
MaxSram = Annotated[
    float | None, Option(help="KiB of SRAM, by the --target's compiler; without one, of any layer's tensors.")
]
DropGates = Annotated[bool, Option("--drop-gates", help="Replace gates (squeeze-and-excitation) by their means.")]
KeepGates = Annotated[bool, Option("--keep-gates", help="Accept a skip-free result that still has gates.")]
OnlyTheseClasses = Annotated[bool, Option("--only-these-classes", help="Keep just the data's classes.")]
IgnoreLabels = Annotated[bool, Option("--ignore-labels", help="Treat the images as unlabelled.")]
Devices = Annotated[
    str, Option(help="On each node: a number, auto, or GPUs such as 0,2.", envvar="LOCAL_WORLD_SIZE", show_envvar=False)
]
Nodes = Annotated[int, Option(min=1, help="Machines that share the run.", envvar="GROUP_WORLD_SIZE", show_envvar=False)]
Strategy = Annotated[str, Option(help="Lightning's: auto, ddp or ddp_find_unused_parameters_true.")]
Precision = Annotated[
    str | None, Option(help="Of training: 32-true, bf16-mixed or 16-mixed.", show_default="bfloat16 where it is faster")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of the summary.")]


class Logger(StrEnum):
    csv = "csv"
    tensorboard = "tensorboard"


class DeviceKind(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    mps = "mps"


Device = Annotated[
    DeviceKind, Option(case_sensitive=False, help="Where networks run. auto takes CUDA if there is one.")
]
Logs = Annotated[Logger, Option("--logger", help="Each loss term goes to logs/ as CSV, and to TensorBoard if named.")]


def take_device(device: DeviceKind) -> None:
    from skipless.training.hardware import use_device

    use_device(device.value)


def duration(time: str | None, epochs: float | None) -> Duration | None:
    if time is not None and epochs is not None:
        raise InputError("--time and --epochs both set the length of training. Give one of them.")
    if epochs is not None:
        return Duration(checked("--epochs", epochs, zero=True), "epochs")
    return None if time is None else Duration(seconds_in(time, "--time"), "seconds")


def methods(names: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip().lower().replace("_", "-") for listed in names or () for name in listed.split(","))


def checked(option: str, value: float, zero: bool = False) -> float:
    if not (0 < value < math.inf or (zero and value == 0)):
        raise InputError(f"{option} {value:g} is out of range. Give a number {'of 0 or more' if zero else 'above 0'}.")
    return value


def limits(
    budget: float | None, max_drop: float, max_sram: float | None, drop_gates: bool, keep_gates: bool
) -> dict[str, Any]:
    if drop_gates and keep_gates:
        raise InputError("--drop-gates and --keep-gates exclude each other. Give one of them.")
    return {
        "budget": None if budget is None else checked("--budget", budget),
        "max_drop": checked("--max-drop", max_drop, zero=True),
        "max_sram": None if max_sram is None else checked("--max-sram", max_sram),
        "drop_gates": drop_gates,
        "keep_gates": keep_gates,
    }


def class_options(data: str | None, **flags: bool) -> dict[str, Any]:
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} exclude each other. Give one of them.")
    if given and data is None:
        raise InputError(f"{given[0]} needs images. Add --data DIR.")
    return flags


def model_options(
    name: str,
    weights: Path | None,
    classes: int | None,
    size: str | None,
    mean: str | None = None,
    std: str | None = None,
) -> ModelOptions:
    shape, means, deviations = input_size(size), _values("--mean", mean), _values("--std", std)
    for deviation in deviations or ():
        checked("--std", deviation)
    from skipless.zoo.models import ModelOptions

    sides, channels = (None, None) if shape is None else ((shape[-2], shape[-1]), shape[0] if shape[2:] else None)
    return ModelOptions(name, weights, classes, sides, means, deviations, channels)


def join_values(words: list[str]) -> list[str]:
    """Read `--mean 0.5 0.5 0.5` as `--mean 0.5,0.5,0.5`."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] in (["--mean"], ["--std"]) and re.fullmatch(rf"-?{NUMBER},?", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def input_size(text: str | None) -> tuple[int, ...] | None:
    """Height and width, after the channels if those are given."""
    if text is None:
        return None
    parts = re.split(r"\s*[x×,*]\s*|\s+", text.lower().strip("[]() "))
    sides = tuple(int(part) if re.fullmatch(r"\d{1,6}", part) else 0 for part in parts)
    sides = sides[1:] if len(sides) == 4 and sides[0] == 1 else sides  # A batch of one.
    if len(sides) > 3 or min(sides) < 1 or max(sides) > LARGEST_SIDE or sides[:-2] > (4,):
        raise InputError(
            f"--input-size {text} is not a size up to {LARGEST_SIDE}. Give 224, 192x256 for height and width, or "
            "3x192x256 with the channels first."
        )
    return sides * 2 if len(sides) == 1 else sides


def _values(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(float(part) for part in re.split(r"[\s,]+", text.strip("[](), ")))
    except ValueError:
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise InputError(f"{option} {text} is not a list of numbers. Write it as {option} 0.5,0.5,0.5.")
    return values
