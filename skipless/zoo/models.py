"""A model as the commands take it: architecture, weights, preprocessing and class names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.data.preprocessing import IMAGENET, Preprocessing, for_channels
from skipless.data.sources import DataSource
from skipless.errors import InputError
from skipless.graph.trace import check_runs, trace
from skipless.nn.copying import standard_copy
from skipless.nn.modes import looks_untrained
from skipless.serialization.weights import load_weights, read_weights, weights_for
from skipless.zoo.heads import Head, count_outputs, find_head, reset_head
from skipless.zoo.names import NamedModel, build, is_factory, is_in_zoo, is_run

USUAL_SIZE = 224


@dataclass(frozen=True)
class ModelOptions:
    name: str
    weights: Path | None = None
    num_classes: int | None = None
    input_size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: int | None = None  # As the user states them. The model decides.

    @property
    def short_name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", Path(self.name.rpartition(":")[2]).name)[:80] or "model"


@dataclass
class Classifier:
    model: nn.Module
    preprocessing: Preprocessing
    classes: list[str] | None
    new_head: bool = False  # Its last layer is not the one that its weights came with.
    guessed: bool = False  # Nobody has stated the normalisation that these weights were trained with.

    @property
    def outputs(self) -> int:
        return count_outputs(self.model, self.preprocessing.example())

    @property
    def head(self) -> Head:
        return find_head(self.model, self.preprocessing.example())

    def about(self) -> dict[str, Any]:
        return {"preprocessing": self.preprocessing.as_dict(), "classes": self.classes}


def open_model(options: ModelOptions, source: DataSource | None, pretrained: bool) -> Classifier:
    if options.weights is None:
        downloads = pretrained and not is_factory(options.name)
        built = build(options.name, pretrained, None if downloads else options.num_classes)
    else:
        built = _with_weights(options, options.weights)
    preprocessing = _preprocessing(options, built, source)
    model = _for_channels_last(standard_copy(built.model).float().cpu().eval(), preprocessing)
    stated = "mean" in built.preprocessing and options.weights is None
    guessed = not (stated or options.mean or options.std)
    return Classifier(model, preprocessing, built.classes, guessed=guessed)


def has_weights(options: ModelOptions) -> bool:
    """Whether it comes with weights of the user's own."""
    return options.weights is not None or is_run(options.name)


def open_teacher(options: ModelOptions, source: DataSource | None) -> Classifier:
    """As `open_model`, refusing one that has never been trained."""
    teacher = open_model(options, source, pretrained=True)
    # A factory that loads its own weights gives the same ones twice.
    doubtful = options.weights is None and is_factory(options.name)
    untrained = looks_untrained(teacher.model) or (options.weights is None and is_in_zoo(options.name))
    if untrained or (doubtful and _differs(teacher.model, open_model(options, source, True).model)):
        raise InputError(
            f"{options.name} has random weights, so it has nothing to teach. Give trained ones with --weights FILE, or "
            f"train it first: skipless train --model {options.name} --data DIR"
        )
    if options.num_classes not in (None, teacher.outputs):
        raise InputError(
            f"{options.name} has {teacher.outputs} outputs, not {options.num_classes}. Drop --num-classes; --finetune "
            "fits a teacher to the classes of --data."
        )
    return teacher


def _for_channels_last(model: nn.Module, preprocessing: Preprocessing) -> nn.Module:
    """The model or, if it calls `view` on a feature map, which fails in the faster layout, its trace."""
    example = preprocessing.example()
    try:
        check_runs(standard_copy(model).to(memory_format=torch.channels_last), example)
    except InputError:
        return trace(model, example)
    return model


def _differs(one: nn.Module, other: nn.Module) -> bool:
    return not all(torch.equal(a, b.to(a)) for a, b in zip(one.parameters(), other.parameters(), strict=True))


def _with_weights(options: ModelOptions, path: Path) -> NamedModel:
    stored = read_weights(path)
    built = build(options.name, False, options.num_classes)
    weights = weights_for(built.model, stored, path)
    heads = [(name, module) for name, module in built.model.named_modules() if isinstance(module, Head)]
    if heads and (trained := weights.get(f"{heads[-1][0]}.weight")) is not None:
        head = heads[-1][1]
        if len(trained) != len(head.weight) and options.num_classes in (None, len(trained)):
            reset_head(head, len(trained))
            built.classes = None
    load_weights(built.model, weights, path)
    return built


def _preprocessing(options: ModelOptions, built: NamedModel, source: DataSource | None) -> Preprocessing:
    channels = next((conv.in_channels for conv in built.model.modules() if isinstance(conv, nn.Conv2d)), 3)
    channels = 1 if channels == 1 else 3
    if options.channels not in (None, channels):
        raise InputError(
            f"{options.name} takes images of {channels} channels, not {options.channels}. Give --input-size just the "
            "height and width."
        )
    fields: dict[str, Any] = {"mean": IMAGENET[0], "std": IMAGENET[1], **built.preprocessing}
    for name, given in (("mean", options.mean), ("std", options.std)):
        if given is not None and len(given) not in (1, channels):
            raise InputError(
                f"--{name} has {len(given)} values for a model with {channels} channels. Give one a channel."
            )
        fields[name] = for_channels(tuple(given or fields[name]), channels)
    native = source.common_size() if source is not None else None
    fallback = native if native is not None and max(native) <= USUAL_SIZE else (USUAL_SIZE, USUAL_SIZE)
    fields["size"] = tuple(options.input_size or fields.get("size", fallback))
    if options.input_size is not None and options.input_size == native:
        fields["crop_fraction"] = 1.0  # Pictures of just the size that was asked for need no crop.
    return Preprocessing.from_dict(fields)
