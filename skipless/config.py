"""Every option, declared once for Python and the command line: its default, its help, and how its value is read."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from skipless.catalogue import CATALOGUE
from skipless.errors import InputError, check_options, name_list
from skipless.paths import check_data, check_named, check_weights, target_file

if TYPE_CHECKING:
    from torch import nn

NUMBER = r"(\d+\.?\d*|\.\d+)"
LARGEST_SIDE = 4096
NUMBERED = Path("runs", "*")  # As `out`: the next free runs/<model>-<n>, or the latest one to resume.
PRECISIONS = {name.partition("-")[0]: name for name in ("32-true", "bf16-mixed", "16-mixed")}


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Literal["seconds", "epochs"]


def seconds_in(value: str | float) -> float:
    if not isinstance(value, str):
        return _not_negative(value)
    units = rf"(?:{NUMBER}h)?(?:{NUMBER}m(?:in)?)?(?:{NUMBER}s)?"
    if not (match := 0 < len(value.strip()) < 40 and re.fullmatch(units, value.lower().replace(" ", ""))):
        raise ValueError("is not a duration. Give a number with its unit, such as 20s, 10m or 1h30m")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError("is out of range. Give a number above 0")
    return float(value)


def _not_negative(value: float, most: float = 1e300) -> float:
    if not 0 <= value <= most:
        raise ValueError("is out of range. Give a number of 0 or more")
    return float(value)


def _integer(least: int, most: int) -> Callable[[int], int]:
    def read(value: int) -> int:
        if not least <= operator.index(value) <= most:
            raise ValueError(f"is out of range. Give {least} to {most:,}")
        return int(value)

    return read


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if (choice := str(value).lower()) not in choices:
            raise ValueError(f"is not supported. Give {name_list(choices, 10)}")
        return choice

    return read


def _precision(value: str | int) -> str:
    return _one_of(*PRECISIONS.values())(PRECISIONS.get(str(value), str(value)))


def _method_names(value: str | list[str]) -> tuple[str, ...]:
    listed = value if isinstance(value, str) else ",".join(value)
    return tuple(name.strip().lower().replace("_", "-") for name in listed.split(",") if listed)


def _names(value: str | Sequence[str]) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise TypeError
    return names


def _function(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and ":" in value)):
        raise ValueError("names no function. Give file.py:function")
    return value


def _input_size(value: Any) -> tuple[int, ...]:
    """Height and width, after the channels if those are given."""
    text = str(value) if isinstance(value, str | int) else "x".join(map(str, value))
    parts = re.split(r"\s*[x×,*]\s*|\s+", text.lower().strip("[]() "))
    sides = tuple(int(part) if re.fullmatch(r"\d{1,6}", part) else 0 for part in parts)
    sides = sides[1:] if len(sides) == 4 and sides[0] == 1 else sides  # A batch of one.
    if len(sides) > 3 or min(sides) < 1 or max(sides) > LARGEST_SIDE or sides[:-2] > (4,):
        raise ValueError(
            f"is not a size up to {LARGEST_SIDE}. Give 224, 192x256 for height and width, or 3x192x256 with the "
            "channels first"
        )
    return sides * 2 if len(sides) == 1 else sides


def _numbers(value: Any) -> tuple[float, ...]:
    parts = re.split(r"[\s,]+", value.strip("[](), ")) if isinstance(value, str) else value
    try:
        values = (float(parts),) if isinstance(parts, int | float) else tuple(map(float, parts))
    except ValueError:
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise ValueError("is not a list of numbers. Give one, or one a channel, such as 0.5,0.5,0.5")
    return values


def _option(default: Any, help: str, read: Callable[[Any], Any] = bool, shown: str = "", keyword: str = "") -> Any:
    """`shown` describes the default. `keyword` is the option's name, if that is not the field's."""
    return field(default=default, metadata={"help": help, "read": read, "shown": shown, "keyword": keyword})


@dataclass(frozen=True)
class ModelConfig:
    source: str | nn.Module = ""
    weights: Path | None = _option(None, "Safetensors, a state dict or a Lightning checkpoint.", Path)
    num_classes: int | None = _option(None, "The model's outputs.", _integer(2, 10**6), "from the weights")
    input_size: tuple[int, ...] | None = _option(
        None, "224, 192x256 for height and width, or 3x192x256.", _input_size, "the model's"
    )
    mean: tuple[float, ...] | None = _option(
        None, "What is subtracted from the pixels: one value, or one a channel.", _numbers, "the model's or ImageNet's"
    )
    std: tuple[float, ...] | None = _option(
        None, "What they are then divided by.", lambda value: tuple(map(_positive, _numbers(value))), "likewise"
    )
    resize: Literal["crop", "stretch", "letterbox"] | None = _option(
        None,
        "How a picture gets the model's size: crop, stretch or letterbox.",
        _one_of("crop", "stretch", "letterbox"),
        "the model's, or crop",
    )
    bgr: bool = _option(False, "The model takes blue, green and red, in that order.")
    outputs: tuple[str, ...] = _option((), "End a model file at the tensors of these names.", _names, "its own")

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else type(self.source).__name__

    @property
    def short_name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", Path(self.name.rpartition(":")[2]).name)[:80] or "model"


@dataclass(frozen=True)
class LabelConfig:
    finetune: bool = _option(False, "First fit the teacher to the data's classes.")
    only_these_classes: bool = _option(False, "Keep just the outputs for the data's classes.")
    ignore_labels: bool = _option(False, "Treat the images as unlabelled.")


@dataclass(frozen=True)
class Budget:
    """The limits that a result must meet."""

    ratio: float | None = _option(
        None,
        "At most this multiple of the model's MACs and parameters.",
        _positive,
        "the least within `max_drop`; in train, 1",
        "budget",
    )
    max_drop: float = _option(
        1.0, "The loss of accuracy that is allowed, in points.", lambda value: _not_negative(value, math.inf)
    )
    max_sram: float | None = _option(
        None, "KiB of SRAM, by the target's compiler; without one, of any layer's tensors.", _positive
    )
    drop_gates: bool = _option(False, "Replace gates (squeeze-and-excitation) by their means.")
    keep_gates: bool = _option(False, "Accept a result that has no skips but still has gates.")
    only: tuple[str, ...] = _option(
        (), "Remove only these blocks' skips: layer1, layer2.0, 'blocks.[01].*'.", _names, "all"
    )
    max_flash: float | None = _option(None, "KiB of compiled weights.", _positive)
    minimize: str | None = _option(None, "sram or cycles.", _one_of("sram", "cycles"), "sram; with `max_sram`, cycles")
    metric: str | Callable[..., float] | None = _option(
        None,
        "file.py:function, which takes a model's predict function and returns your own score in points.",
        _function,
    )


@dataclass(frozen=True)
class TrainConfig:
    time: float | None = _option(
        None, "Total time for gradient steps: 20s, 10m, 1h30m.", seconds_in, "10m; in optimize, none"
    )
    epochs: float | None = _option(None, "Total passes over the training images, in place of `time`.", _not_negative)
    batch_size: int | None = _option(None, "Images a step, on each device.", _integer(2, 65536), "24 to 128")
    methods: tuple[str, ...] = _option(
        (),
        f"One or several of {', '.join(CATALOGUE)}.",
        _method_names,
        "the first; in train, none, which keeps the skips",
        "method",
    )
    init: str = _option(
        "teacher",
        "The weights to start from: teacher, random, or dirac for the published recipe.",
        _one_of("teacher", "random", "dirac"),
    )
    flip: bool = _option(True, "Mirror training images. Turn it off where left and right matter.")
    seed: int = _option(0, "Seeds new weights, the order of images and augmentation.", _integer(0, 2**32))

    @property
    def duration(self) -> Duration | None:
        """None: that of the resumed run, else ten minutes."""
        if self.epochs is not None:
            return Duration(self.epochs, "epochs")
        return None if self.time is None else Duration(self.time, "seconds")


@dataclass(frozen=True)
class DeviceConfig:
    device: str = _option(
        "auto",
        "Where networks run: cpu, cuda or mps. auto takes CUDA if it can.",
        _one_of("auto", "cpu", "cuda", "mps"),
    )
    devices: str | None = _option(None, "On each node: a number, auto, or GPUs such as 0,2.", str, "1, or torchrun's")
    nodes: int | None = _option(None, "Machines that share the run.", _integer(1, 10**5), "1, or torchrun's")
    strategy: str = _option("auto", "Lightning's: auto, ddp or ddp_find_unused_parameters_true.", str)
    precision: str | None = _option(
        None, "Of training: 32-true, bf16-mixed or 16-mixed.", _precision, "bfloat16 where it is faster"
    )


@dataclass(frozen=True)
class ExportConfig:
    int8: bool = _option(False, "Also make model.int8.onnx, calibrated on training images.")
    target: str | None = _option(
        None, "ethos-u55-128, ethos-u65-256, ethos-u85-256, rk3588, rknn, tensorrt, generic or a YAML file.", str
    )
    opset: int | None = _option(None, "The ONNX opset, 11 to 20.", operator.index, "13")
    input: str = _option(
        "float-nchw", "uint8-nhwc puts the normalisation into the files.", _one_of("float-nchw", "uint8-nhwc")
    )


@dataclass(frozen=True)
class OutputConfig:
    out: Path | None = _option(None, "The folder for the files.", Path, "a fresh one in runs/")
    resume: bool = _option(False, "Go on with the run in `out`. A command without one takes this model's latest.")
    logger: str = _option(
        "csv", "tensorboard writes TensorBoard's files beside the CSV in logs/.", _one_of("csv", "tensorboard")
    )


GROUPS = {
    "model": ModelConfig,
    "labels": LabelConfig,
    "budget": Budget,
    "train": TrainConfig,
    "devices": DeviceConfig,
    "export": ExportConfig,
    "output": OutputConfig,
}
OPTIONS: dict[str, tuple[str, Field[Any]]] = {  # By keyword, with its group.
    each.metadata["keyword"] or each.name: (group, each)
    for group, kind in GROUPS.items()
    for each in fields(kind)
    if each.metadata
}
_EXCLUSIVE = (("time", "epochs"), ("drop_gates", "keep_gates"), ("finetune", "only_these_classes", "ignore_labels"))


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    labels: LabelConfig
    budget: Budget
    train: TrainConfig
    devices: DeviceConfig
    export: ExportConfig
    output: OutputConfig
    given: frozenset[str]  # The keywords that were not left to their defaults.

    @classmethod
    def read(cls, model: Any, keywords: Mapping[str, Any], command: str = "", known: Any = OPTIONS) -> Config:
        """Check a command's keywords, of which those that are None count as not given."""
        check_options(command, keywords, list(known))
        given = {name: value for name, value in keywords.items() if value is not None}
        values: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
        values["model"]["source"] = str(model) if isinstance(model, Path) else model
        for name, value in given.items():
            group, declared = OPTIONS[name]
            try:
                values[group][declared.name] = declared.metadata["read"](value)
            except (ValueError, TypeError) as error:
                reason = (
                    error if isinstance(error, ValueError) else f"is of the wrong type. {declared.metadata['help']}"
                )
                raise InputError(f"`{name}={value!r}` {str(reason).rstrip('.')}.") from None
        for names in _EXCLUSIVE:
            if len(both := [f"`{name}`" for name in names if given.get(name, False) is not False]) > 1:
                raise InputError(f"{' and '.join(both)} exclude each other. Give one of them.")
        return cls(**{group: kind(**values[group]) for group, kind in GROUPS.items()}, given=frozenset(given))

    def with_paths_checked(self, data: Any = None) -> Config:
        check_named(self.model.source)
        check_named(self.budget.metric)
        check_data(data)
        if self.model.weights is not None:
            check_weights(self.model.weights)
        if self.export.target is not None:
            target_file(self.export.target)
        return self
