"""A model as the commands take it: architecture, weights, preprocessing and class names."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from skipless.config import ModelConfig
from skipless.data.preprocessing import IMAGENET, Preprocessing, for_channels
from skipless.data.sources import DataSource
from skipless.data.tensors import Tensors
from skipless.deploy.interface import Interface
from skipless.errors import InputError
from skipless.graph.trace import check_runs, trace
from skipless.importers.files import import_file, traceable
from skipless.nn.copying import standard_copy
from skipless.nn.modes import looks_untrained, tensors_in
from skipless.serialization.weights import load_weights, read_weights, weights_for
from skipless.tasks import Classification, task_for
from skipless.zoo.heads import Head, count_outputs, find_head, reset_head
from skipless.zoo.names import NamedModel, build, is_factory, is_file, is_in_zoo, is_run

USUAL_SIZE = 224


@dataclass
class Classifier:
    model: nn.Module
    preprocessing: Preprocessing
    classes: list[str] | None
    new_head: bool = False  # Its last layer is not the one that its weights came with.
    guessed: bool = False  # Nobody has stated the normalisation that these weights were trained with.
    interface: Interface | None = None  # If it came from a model file.

    @property
    def output_sizes(self) -> list[int]:
        return [y.numel() for y in self._example_outputs()]

    @property
    def classifies(self) -> bool:
        return isinstance(task_for(self._example_outputs()), Classification)

    def _example_outputs(self) -> list[torch.Tensor]:
        example = self.preprocessing.example().to(next(self.model.parameters(), torch.empty(0)).device)
        return tensors_in(check_runs(self.model, example))

    @property
    def outputs(self) -> int:
        return count_outputs(self.model, self.preprocessing.example())

    @property
    def head(self) -> Head:
        return find_head(self.model, self.preprocessing.example())

    def about(self) -> dict[str, Any]:
        interface = {} if self.interface is None else {"interface": asdict(self.interface)}
        return {"preprocessing": self.preprocessing.as_dict(), "classes": self.classes, **interface}


def open_model(config: ModelConfig, source: DataSource | None, pretrained: bool) -> Classifier:
    if is_file(config.source):
        built = _from_file(config)
    elif config.outputs:
        raise InputError("`outputs` names tensors in an ONNX or TFLite file. Give such a file, or drop it.")
    elif config.weights is None:
        downloads = pretrained and not is_factory(config.source)
        built = build(config.source, pretrained, None if downloads else config.num_classes)
    else:
        built = _with_weights(config, config.weights)
    if built.interface is None:
        preprocessing = _preprocessing(config, built, source)
    else:
        preprocessing = _file_preprocessing(config, built, built.interface, source)
    if preprocessing.known:
        preprocessing = replace(
            preprocessing, resize=config.resize or preprocessing.resize, bgr=config.bgr or preprocessing.bgr
        )
    model = standard_copy(built.model).float().cpu().eval()
    if is_factory(config.source) or not isinstance(config.source, str):
        model = traceable(model, preprocessing.example())
    model = _for_channels_last(model, preprocessing)
    stated = built.preprocessing.get("mean") is not None and config.weights is None
    guessed = not (stated or config.mean or config.std)
    return Classifier(model, preprocessing, built.classes, guessed=guessed, interface=built.interface)


def has_weights(config: ModelConfig) -> bool:
    """Whether it comes with weights of the user's own."""
    return (
        config.weights is not None
        or not isinstance(config.source, str)
        or is_run(config.source)
        or is_file(config.source)
    )


def open_teacher(config: ModelConfig, source: DataSource | None) -> Classifier:
    """As `open_model`, refusing one that has never been trained."""
    teacher = open_model(config, source, pretrained=True)
    # A factory that loads its own weights gives the same ones twice.
    doubtful = config.weights is None and is_factory(config.source)
    untrained = (looks_untrained(teacher.model) and not teacher.interface) or (
        config.weights is None and is_in_zoo(config.source)
    )
    if untrained or (doubtful and _differs(teacher.model, open_model(config, source, True).model)):
        raise InputError(
            f"{config.name} has random weights, so it has nothing to teach. Give trained ones with `weights`, or "
            f"train it first: `skipless.train({config.name!r}, data=DIR)`"
        )
    if config.num_classes is not None and config.num_classes != teacher.outputs:
        raise InputError(
            f"{config.name} has {teacher.outputs} outputs, not {config.num_classes}. Drop `num_classes`; `finetune` "
            "fits a teacher to the classes of `data`."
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


def _from_file(config: ModelConfig) -> NamedModel:
    if config.weights is not None:
        raise InputError(f"{config.name} holds its own weights. Drop `weights`.")
    imported = import_file(Path(config.name), config.input_size, config.outputs)
    about = imported.about
    return NamedModel(imported.model, about.get("preprocessing", {}), about.get("classes"), imported.interface)


def _file_preprocessing(
    config: ModelConfig, built: NamedModel, interface: Interface, source: DataSource | None
) -> Preprocessing:
    """A file has no BatchNorm statistics by which a guess could be checked, so none is made."""
    shape, stated = interface.planar_shape, built.preprocessing
    for part in (source.train, source.validation) if source else ():
        if isinstance(part, Tensors) and part.inputs.shape[1:] != shape:
            given = (
                part.inputs.squeeze(2) if len(interface.input_shape) == 3 == part.inputs.shape[2] + 2 else part.inputs
            )
            if given.shape[1:] != interface.input_shape[1:] or not interface.channels_last:
                wanted = "×".join(map(str, interface.input_shape[1:]))
                raise InputError(f"The data's inputs are not of the shape that {config.name} takes. Give {wanted}.")
            part.inputs = np.moveaxis(given, -1, 1).reshape(-1, *shape, copy=False)
    mean, std = config.mean or stated.get("mean"), config.std or stated.get("std")
    if mean and std and shape[0] in (1, 3):
        return _preprocessing(
            replace(config, input_size=None),
            replace(built, preprocessing={**stated, "mean": mean, "std": std, "size": shape[1:]}),
            None,
        )
    if source is not None and source.shape is None:
        raise InputError(
            f"{config.name} does not say how its input is made from a picture. Give `mean` and `std`, for pixels of 0 "
            "to 1: `mean=0.5, std=0.5` gives −1 to 1, and `mean=0, std=0.003922` gives 0 to 255. Or give `data` a .npy "
            "file of inputs."
        )
    return Preprocessing.unknown(shape)


def _with_weights(config: ModelConfig, path: Path) -> NamedModel:
    stored = read_weights(path)
    built = build(config.source, False, config.num_classes)
    weights = weights_for(built.model, stored, path)
    heads = [(name, module) for name, module in built.model.named_modules() if isinstance(module, Head)]
    if heads and (trained := weights.get(f"{heads[-1][0]}.weight")) is not None:
        head = heads[-1][1]
        if len(trained) != len(head.weight) and config.num_classes in (None, len(trained)):
            reset_head(head, len(trained))
            built.classes = None
    load_weights(built.model, weights, path)
    return built


def _preprocessing(config: ModelConfig, built: NamedModel, source: DataSource | None) -> Preprocessing:
    stated, size = built.preprocessing if built.preprocessing.get("mean", ()) is not None else {}, config.input_size
    if source is not None and source.shape is not None:
        if size not in (None, source.shape, source.shape[1:]):
            raise InputError(
                f"The data's inputs are {'×'.join(map(str, source.shape))}. Drop `input_size` or `example`."
            )
        if not ("mean" in stated or config.mean or config.std) or source.shape[0] not in (1, 3):
            return Preprocessing.unknown(source.shape)
        size = source.shape
    channels = next((conv.in_channels for conv in built.model.modules() if isinstance(conv, nn.Conv2d)), 3)
    channels = built.interface.planar_shape[0] if built.interface else channels
    if size is not None and size[2:] and size[0] == channels not in (1, 3) and source is None:
        return Preprocessing.unknown(size)
    channels = 1 if channels == 1 else 3
    if size is not None and size[:-2] not in ((), (channels,)):
        raise InputError(
            f"{config.name} takes images of {channels} channels, not {size[0]}. Give `input_size` just the height and "
            "width."
        )
    fields: dict[str, Any] = {
        "mean": IMAGENET[0],
        "std": IMAGENET[1],
        "size": built.preprocessing.get("size"),
        **stated,
    }
    for name, given in (("mean", config.mean), ("std", config.std)):
        if given is not None and len(given) not in (1, channels):
            raise InputError(
                f"`{name}` has {len(given)} values for a model with {channels} channels. Give one a channel."
            )
        fields[name] = for_channels(tuple(given or fields[name]), channels)
    native = source.common_size() if source is not None else None
    fallback = native if native is not None and max(native) <= USUAL_SIZE else (USUAL_SIZE, USUAL_SIZE)
    fields["size"] = tuple(size[-2:] if size else fields["size"] or fallback)
    if size is not None and size[-2:] == native and not (source and source.shape):
        fields["crop_fraction"] = 1.0  # Pictures of just the size that was asked for need no crop.
    return Preprocessing.from_dict(fields)
