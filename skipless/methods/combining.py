"""Methods by name, and several as one."""

import itertools
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from skipless.errors import InputError, did_you_mean, some
from skipless.methods.base import Method, Taught
from skipless.methods.cut import Cut
from skipless.methods.dirac import Dirac
from skipless.methods.kd import KD
from skipless.methods.lit import LIT
from skipless.methods.masking import DSD, MagnitudePruning
from skipless.methods.phase_out import PhaseOut
from skipless.methods.repvgg import MergedRepVGG, QARepVGG, RepVGG
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.methods.resizing import L1Pruning, MorphNet, NetworkSlimming, NeuralRejuvenation, RandomOut
from skipless.methods.tailor import Tailor

METHODS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (
        *(ResidualDistillation, PhaseOut, Dirac, RepVGG, QARepVGG, MergedRepVGG, KD, LIT, Tailor, Cut),
        *(NeuralRejuvenation, NetworkSlimming, MorphNet, L1Pruning, RandomOut, MagnitudePruning, DSD),
    )
}

Spec = tuple[str, dict[str, Any]]  # A method's name and options.


class _Combined(Method):
    name = "the combination"


def combine(*methods: Method) -> Method:
    """One new Method that does what all of these do. They are left as they are."""
    parts = sorted((replace(part) for method in methods for part in method.parts), key=lambda part: part.name)
    for one, other in itertools.combinations(parts, 2):
        if one.name == other.name:
            raise InputError(f"{one.name} is given twice. Give it once.")
        if shared := sorted(choice.value for choice in one.makes & other.makes):
            raise InputError(
                f"{one.name} and {other.name} cannot be combined: each decides {' and '.join(shared)}. Keep one."
            )
    for one, other in itertools.permutations(parts, 2):
        one.check_beside(other)
    _agreed("teacher", None, [part for part in parts if isinstance(part, Taught)])
    whole = _Combined(budget=_agreed("budget", 1.0, parts), init=_agreed("init", "auto", parts))
    whole.parts = parts
    whole.check()
    return whole


def named(name: str, options: dict[str, Any]) -> Method:
    if name not in METHODS:
        near = did_you_mean(name, METHODS)
        raise InputError(f"There is no method {name!r}. {near}Choose among {some(METHODS, 20)}.")
    known = [field.name for field in fields(METHODS[name]) if field.name != "teacher"]
    if unknown := options.keys() - known:
        raise InputError(f"{name} has no option {some(sorted(unknown))}. It takes {some(known, 20)}.")
    return METHODS[name](**options)


def from_specs(specs: Iterable[Spec], **shared: Any) -> Method:
    """The combination of these methods, each with the `shared` options that it does not set itself."""
    return combine(*(named(name, shared | options) for name, options in specs))


def as_specs(method: Method) -> list[Spec]:
    return [(part.name, part.options()) for part in method.parts]


def _agreed(option: str, default: Any, parts: list[Any]) -> Any:
    given = {part.name: value for part in parts if (value := getattr(part, option)) != default}
    if len(set(given.values())) > 1:
        raise InputError(f"{' and '.join(given)} were each given another {option}. Give it to one of them.")
    return next(iter(given.values()), default)
