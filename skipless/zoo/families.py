"""The residual families, and their names: `FAMILY` or `FAMILY,part=value,…`."""

from typing import Any, get_args

from pydantic import ValidationError

from skipless.errors import InputError, did_you_mean, name_list
from skipless.zoo.design import Design

_A = {"layout": "imagenet", "depth": 50, "block": "bottleneck", "shortcut": "projection", "stem": "7x7"}
_B = _A | {"downsampling": "3x3"}
_C = _B | {"stem": "deep"}
_D = _C | {"shortcut": "pool-projection"}
_PRE = {"order": "pre-activation"}
_WIDE = {"shortcut": "projection", "wide_stem": False}
_PYRAMID = {"depth": 110, "order": "single-relu", "shortcut": "pool", "widths": "additive"}

FAMILIES: dict[str, dict[str, Any]] = {
    "resnet": {},
    **{f"cifar_resnet{depth}": {"depth": depth} for depth in (20, 32, 44, 56, 110)},
    "preact-resnet": _PRE,
    "single-relu-resnet": {"order": "single-relu"},
    "resnet-a": _A,
    "resnet-b": _B,
    "resnet-c": _C,
    "resnet-d": _D,
    "blurpool": _D | {"downsampling": "blur"},
    "space-to-depth": _D | {"stem": "space-to-depth"},
    "skipinit": _PRE | {"start": "skipinit"},
    "rezero": _PRE | {"start": "rezero"},
    "wide-resnet": _PRE | _WIDE | {"depth": 28, "width": 10, "dropout": 0.3},
    "pyramidnet": _PYRAMID,
    "multiplicative-pyramidnet": _PYRAMID | {"widths": "multiplicative", "alpha": 4.75},
    "stochastic-depth": {"depth": 110, "shortcut": "pool", "dropping": "branch"},
    "pyramiddrop": _PYRAMID | {"dropping": "branch"},
    "pyramidsepdrop": _PYRAMID | {"dropping": "separate"},
    "resnext": _B | _WIDE | {"block": "resnext", "width": 2, "expansion": 2},
    "densenet": _PRE | {"depth": 40, "block": "dense", "downsampling": "pool"},
    "shake-shake": _WIDE | {"depth": 26, "block": "shake-shake", "width": 2},
}


def is_family(name: str) -> bool:
    return name.partition(",")[0].strip().lower() in FAMILIES


def design_of(name: str) -> Design:
    family, given = _parsed(name)
    if unknown := [part for part in given if part not in Design.model_fields]:
        near = did_you_mean(unknown[0], Design.model_fields)
        raise InputError(f"There is no part {unknown[0]!r}. {near}The parts are {name_list(Design.model_fields, 30)}.")
    try:
        design = Design.model_validate(FAMILIES[family] | given)
    except ValidationError as error:
        part, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"].replace("Input should be", "Give")
        near = did_you_mean(given[part], get_args(Design.model_fields[part].annotation))
        raise InputError(f"{family} cannot take {part}={given[part]}. {near}{reason}.") from None
    for option, need in design.idle_options().items():
        if option in given:
            raise InputError(f"{option} does nothing in this network. Drop it, or give {need}.")
    design.check()
    return design


def name_of(family: str, parts: dict[Any, Any]) -> str:
    return ",".join([family, *(f"{part}={value}" for part, value in parts.items())])


def narrowed(name: str, factor: float) -> str:
    """The same network with so many times its width."""
    if not is_family(name):
        raise InputError(f"{name} is no family of the zoo, so it has no width to change. Drop narrower.")
    family, given = _parsed(name)
    return name_of(family, given | {"width": f"{design_of(name).width * factor:g}"})


def _parsed(name: str) -> tuple[str, dict[str, str]]:
    family, *pairs = (word.strip() for word in name.lower().split(","))
    given: dict[str, str] = {}
    for pair in filter(None, pairs):
        part, _, value = (word.strip() for word in pair.partition("="))
        if not value or (part := part.replace("-", "_")) in given:
            raise InputError(f"Cannot read {pair!r} in {name}. Give each part once, as in {family},depth=56,width=2.")
        given[part] = value.replace("_", "-").replace("×", "x")
    return family, given
