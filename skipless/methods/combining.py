"""Methods by name, and several as one."""

import itertools
from collections.abc import Iterable
from dataclasses import fields, replace
from pkgutil import resolve_name
from typing import Any

from skipless.catalogue import CATALOGUE
from skipless.errors import InputError, check_options, did_you_mean, name_list
from skipless.methods.base import DistillationMethod, Method
from skipless.methods.runner import MethodRunner

METHODS: dict[str, type[Method]] = {name: resolve_name(f"skipless.methods.{path}") for name, path in CATALOGUE.items()}

Spec = tuple[str, dict[str, Any]]  # A method's name and options.


def combine(*methods: Method | MethodRunner) -> MethodRunner:
    """What runs copies of these methods as one. They are left as they are."""
    given = (each for method in methods for each in (method.given if isinstance(method, MethodRunner) else [method]))
    parts = sorted(map(replace, given), key=lambda part: part.name)
    for one, other in itertools.combinations(parts, 2):
        if one.name == other.name:
            raise InputError(f"{one.name} is given twice. Give it once.")
        if shared := sorted(choice.value for choice in one.decides & other.decides):
            raise InputError(
                f"{one.name} and {other.name} cannot be combined: each decides {' and '.join(shared)}. Keep one."
            )
    for one, other in itertools.permutations(parts, 2):
        one.check_beside(other)
    _agreed("teacher", None, [part for part in parts if isinstance(part, DistillationMethod)])
    return MethodRunner(parts, _agreed("budget", 1.0, parts), _agreed("init", "auto", parts))


def named(name: str, options: dict[str, Any]) -> Method:
    if name not in METHODS:
        near = did_you_mean(name, METHODS)
        raise InputError(f"There is no method {name!r}. {near}Choose among {name_list(METHODS, 20)}.")
    check_options(name, options, [field.name for field in fields(METHODS[name]) if field.name != "teacher"])
    return METHODS[name](**options)


def from_specs(specs: Iterable[Spec], **shared: Any) -> MethodRunner:
    """The combination of these methods, each with the `shared` options that it does not set itself."""
    return combine(*(named(name, shared | options) for name, options in specs))


def from_names(names: Iterable[str], **shared: Any) -> MethodRunner:
    return from_specs(((name, {}) for name in names), **shared)


def as_specs(method: MethodRunner) -> list[Spec]:
    return [(part.name, part.options()) for part in method.given]


def _agreed(option: str, default: Any, parts: list[Any]) -> Any:
    given = {part.name: value for part in parts if (value := getattr(part, option)) != default}
    if len(set(given.values())) > 1:
        raise InputError(f"{' and '.join(given)} were each given another {option}. Give it to one of them.")
    return next(iter(given.values()), default)
