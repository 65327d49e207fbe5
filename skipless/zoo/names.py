"""What a MODEL argument names."""

import difflib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from skipless.deploy.interface import Interface
from skipless.errors import InputError, first_line, name_list
from skipless.nn.copying import standard_copy
from skipless.paths import MODEL_SUFFIXES
from skipless.serialization.store import MODEL_FILE, load_with_about
from skipless.zoo.chains import DIRACNET, REPVGG, diracnet, repvgg
from skipless.zoo.families import FAMILIES, design_of, is_family
from skipless.zoo.residual import ResNet

CHAINS: dict[str, Callable[..., nn.Module]] = {
    **{f"repvgg-{variant}": partial(repvgg, variant) for variant in REPVGG},
    **{f"diracnet-{depth}": partial(diracnet, depth) for depth in DIRACNET},
}
FORMS = (
    "FILE.onnx, FILE.tflite, a timm name, torchvision:NAME, a zoo name such as cifar_resnet20, file.py:factory or an "
    "earlier run's folder"
)


@dataclass
class NamedModel:
    model: nn.Module
    preprocessing: dict[str, Any] = field(default_factory=dict)  # The fields that the model's configuration states.
    classes: list[str] | None = None
    interface: Interface | None = None  # If it came from a model file.


def build(name: str | nn.Module, pretrained: bool, classes: int | None = None) -> NamedModel:
    """The named model, with `classes` outputs if that is given, else with its published weights if `pretrained`."""
    options = {} if classes is None else {"num_classes": classes}
    if not isinstance(name, str):
        return _module(name)
    if is_in_zoo(name):
        design = design_of(name) if is_family(name) else None
        model, side = (ResNet(design, classes), design.side) if design else (CHAINS[name.lower()](**options), 224)
        return NamedModel(model, {"size": (side, side), "crop_fraction": 0.875 if side == 224 else 1.0})
    if name.startswith("torchvision:"):
        return _torchvision(name.removeprefix("torchvision:"), pretrained, options)
    if is_run(name):
        model, about = load_with_about(name)
        return NamedModel(model, about.get("preprocessing", {}), about.get("classes"), Interface.in_about(about))
    if is_factory(name):
        return _factory(name, options)
    return _timm(name, pretrained, options)


def is_run(name: str) -> bool:
    return Path(name, MODEL_FILE).exists()


def is_file(name: object) -> bool:
    return isinstance(name, str) and Path(name).suffix.lower() in MODEL_SUFFIXES and not is_run(name)


def is_in_zoo(name: object) -> bool:
    return isinstance(name, str) and (is_family(name) or name.lower() in CHAINS) and not is_run(name)


def is_factory(name: object) -> bool:
    return (
        isinstance(name, str)
        and ":" in name
        and not name.startswith(("torchvision:", "hf-hub:", "local-dir:"))
        and not (is_run(name) or is_file(name))
    )


def _timm(name: str, pretrained: bool, options: dict[str, Any]) -> NamedModel:
    import timm

    known = {*timm.list_models(), *timm.list_pretrained()}
    if name not in known and ":" not in name:
        if Path(name).exists():
            raise InputError(
                f"{name} is not a finished run's folder. MODEL is {FORMS}; a weights file goes to `weights`."
            )
        raise _unknown(name.partition(",")[0], [*known, *FAMILIES, *CHAINS])
    return _described(
        _downloading(name, lambda: timm.create_model(name, pretrained=pretrained, **options)), not options
    )


def _module(model: nn.Module) -> NamedModel:
    """A copy of it. One that timm made says how its images are prepared."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module, or {FORMS}.")
    model, config = standard_copy(model), getattr(model, "pretrained_cfg", {})
    if "crop_pct" not in config:
        return NamedModel(model)
    last = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    return _described(model, len(last.weight) == config["num_classes"])


def _described(model: Any, has_own_classes: bool) -> NamedModel:
    """By timm's configuration."""
    config = model.pretrained_cfg
    preprocessing = {
        "size": config["input_size"][1:],
        "mean": config["mean"],
        "std": config["std"],
        "crop_fraction": config["crop_pct"],
        "interpolation": config["interpolation"],
        "resize": {"squash": "stretch", "border": "letterbox"}.get(config.get("crop_mode"), "crop"),
    }
    names = config.get("label_names") or (_imagenet_ids() if config["num_classes"] == 1000 else None)
    return NamedModel(model, preprocessing, names if has_own_classes else None)


def _torchvision(name: str, pretrained: bool, options: dict[str, Any]) -> NamedModel:
    from torchvision import models

    if name not in models.list_models(models):
        raise _unknown(f"torchvision:{name}", [f"torchvision:{known}" for known in models.list_models(models)])
    weights = models.get_model_weights(name).DEFAULT
    model = _downloading(name, lambda: models.get_model(name, weights=weights if pretrained else None, **options))
    preset = weights.transforms()
    preprocessing = {
        "size": (preset.crop_size[0],) * 2,
        "mean": preset.mean,
        "std": preset.std,
        # The default weights' tighter crop suits them alone; other weights were most likely tested the classic way.
        "crop_fraction": preset.crop_size[0] / preset.resize_size[0] if pretrained else 0.875,
        "interpolation": preset.interpolation.value,
    }
    return NamedModel(model, preprocessing, None if options else _imagenet_ids())


def named_callable(name: str, form: str) -> Any:
    """What `file.py:name` or `package.module:name` names."""
    home, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(home)) if home.lower().endswith(".py") else _import_module(home)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {home}: {first_line(error)}. {form}.") from error
    factory = getattr(module, attribute, None)
    if not callable(factory):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(
            f"{home} has no function or class called {attribute}. It defines {name_list(own, 8) or 'none'}."
        )
    return factory


def _factory(name: str, options: dict[str, Any]) -> NamedModel:
    factory = named_callable(name, f"MODEL is {FORMS}")
    try:
        takes_classes = "num_classes" in inspect.signature(factory).parameters
        model = factory if isinstance(factory, nn.Module) else factory(**options if takes_classes else {})
    except Exception as error:
        raise InputError(
            f"{name}() failed: {first_line(error)}. Give a factory that needs no arguments, or only `num_classes`."
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name}() returned {type(model).__name__}. The factory must return a torch.nn.Module.")
    config = getattr(model, "pretrained_cfg", {})
    return NamedModel(model, {key: config[key] for key in ("mean", "std") if key in config})


def _import_module(name: str) -> Any:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(file: Path) -> Any:
    sys.path.append(str(file.resolve().parent))  # It may import its neighbours.
    spec = importlib.util.spec_from_file_location(f"skipless_user_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _downloading(name: str, create: Callable[[], Any]) -> Any:
    try:
        return create()
    except Exception as error:
        raise InputError(
            f"Cannot get pretrained weights for {name}: {first_line(error)}. Give them with `weights`."
        ) from error


def _imagenet_ids() -> list[str]:
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_names())


def _unknown(name: str, known: list[str]) -> InputError:
    near = difflib.get_close_matches(name.lower(), known, 4)
    return InputError(f"Unknown model {name}. {f'Did you mean {name_list(near)}? ' if near else ''}MODEL is {FORMS}.")
