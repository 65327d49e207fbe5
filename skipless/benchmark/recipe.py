"""A comparison's recipe: its fields, and reading it with the line of any mistake."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from skipless.config import seconds_in
from skipless.errors import InputError, name_list
from skipless.methods.base import Positive
from skipless.methods.combining import Spec, from_specs, named
from skipless.settings import Section, SettingsFile
from skipless.training.optimizers import OptimizerConfig
from skipless.zoo.families import name_of, narrowed

FORMAT_VERSION = 1
LENGTHS = ("epochs", "steps", "time")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


def _spec(value: Any) -> Spec:
    """`phase-out`, or `phase-out: {per: channel}`."""
    entries = list(value.items()) if isinstance(value, dict) else [(value, None)]
    if len(entries) != 1 or not isinstance(entries[0][0], str) or not isinstance(entries[0][1], dict | None):
        raise ValueError("Write a method as its name, or as name: {option: value}")
    name, options = entries[0][0].lower().replace("_", "-"), {str(k): v for k, v in (entries[0][1] or {}).items()}
    if shared := options.keys() & {"init", "budget"}:
        raise ValueError(f"Put {name_list(sorted(shared))} beside methods, not inside one")
    if any(isinstance(option, list | dict) for option in options.values()):
        raise ValueError(f"Each option of {name} takes one value")
    named(name, options)
    return name, options


def _model(value: Any) -> Any:
    """A name, or a family of the zoo with its parts: `{family: resnet, depth: 56}`."""
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("family"), str) or any(isinstance(part, list | dict) for part in value.values()):
        raise ValueError("Write a model as its name, or as {family: resnet, part: value}")
    return name_of(value["family"], {part: given for part, given in value.items() if part != "family"})


Model = Annotated[str, BeforeValidator(_model)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, le=2**32)]], BeforeValidator(_listed), Field(min_length=1, max_length=100)
]
Numbers = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], BeforeValidator(_listed)]


class Teacher(Section):
    model: Model | None = None  # By default the recipe's.
    weights: str | None = None
    row: str | None = None  # In place of both: the row whose first seed is the teacher.


class _Training(Section):
    """What a row takes from the recipe unless it says otherwise."""

    init: Literal["teacher", "random", "dirac"] = "random"
    budget: Positive = 1.0
    optimiser: OptimizerConfig | None = None
    seeds: Seeds = [0]

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("A seed is given twice. Give each once")
        return seeds


class Row(_Training):
    name: str = ""
    model: Model = ""
    methods: Annotated[list[Annotated[Spec, BeforeValidator(_spec)]], BeforeValidator(_listed)] = []


class Scale(Section):
    """What every row shares, so that they are compared on equal terms."""

    data: str | None = None
    input_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    epochs: Positive | None = None
    steps: Count | None = None
    time: str | None = None
    batch_size: Annotated[int, Field(ge=2, le=65536)] | None = None
    held_out: Annotated[int, Field(ge=2)] = 5000  # Training images for the curves; a tenth at most.
    curve_points: Annotated[int, Field(ge=1, le=1000)] = 4

    @field_validator("time")
    @classmethod
    def _duration(cls, time: str | None) -> str | None:
        try:
            seconds = time is None or seconds_in(time)
        except ValueError as reason:
            raise ValueError(f"{time} {reason}") from None
        if not seconds:
            raise ValueError("Give a time above 0")
        return time


class Small(Scale):
    narrower: Positive | None = None  # The factor on the widths of the zoo's families.
    seeds: Seeds | None = None


class Recipe(Scale, _Training):
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    model: Model
    mean: Numbers = []
    std: Annotated[list[Positive], BeforeValidator(_listed)] = []
    flip: bool = True
    teacher: Teacher | None = None
    rows: Annotated[list[Row], Field(min_length=1, max_length=200)]
    plain_budget: Positive | None = None  # Rows that end with skips are also converted to this size.
    small: Small | None = None  # Replaces these fields for its small version.

    def scaled(self, scale: Scale) -> Recipe:
        changes = {name: getattr(scale, name) for name in scale.model_fields_set & Scale.model_fields.keys()}
        changes["rows"] = rows = [row.model_copy() for row in self.rows]
        for row in rows:
            if self.batch_size and scale.batch_size:  # Goyal et al.'s rule: the step size follows the batch size.
                row.optimiser = _scaled(row.optimiser, scale.batch_size / self.batch_size)
            if isinstance(scale, Small):
                row.seeds = list(dict.fromkeys(scale.seeds or row.seeds))
                row.model = narrowed(row.model, scale.narrower) if scale.narrower else row.model
        return self.model_copy(update=(dict.fromkeys(LENGTHS) if changes.keys() & LENGTHS else {}) | changes)


def _scaled(optimizer_config: OptimizerConfig | None, factor: float) -> OptimizerConfig | None:
    return (
        replace(optimizer_config, lr=optimizer_config.lr * factor)
        if optimizer_config and optimizer_config.lr
        else optimizer_config
    )


class RecipeFile(SettingsFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "recipe", FORMAT_VERSION)
        self.recipe = self.read(Recipe)
        for place, scale in (((), self.recipe), (("small",), self.recipe.small)):
            if len(given := [name for name in LENGTHS if getattr(scale, name, None) is not None]) > 1:
                raise self.mistake((*place, given[0]), f"{' and '.join(given)} both set the length. Keep one")
        self._complete_rows()

    def beside(self, name: str) -> str:
        """A path in the recipe is relative to its folder if it is there, else to the working folder."""
        file, colon, factory = name.partition(".py:")
        path = self.path.parent / Path(file + colon[:3]).expanduser()
        return f"{path}{colon[3:]}{factory}" if os.path.exists(path) else name  # noqa: PTH110 (It may be long.)

    def _complete_rows(self) -> None:
        recipe = self.recipe
        teacher = recipe.teacher
        names: list[str] = []
        for number, row in enumerate(recipe.rows):
            for field in {"model", *_Training.model_fields} - row.model_fields_set:
                setattr(row, field, getattr(recipe, field))
            row.name = row.name or " + ".join(name for name, _ in row.methods) or "no method"
            try:
                _check_row(row, teacher, names)
            except InputError as error:
                raise self.mistake(("rows", number), error) from None
            names.append(row.name)
        if teacher and teacher.row is not None and (teacher.row not in names or teacher.model or teacher.weights):
            raise self.mistake(("teacher", "row"), f"Give row alone, as one of {name_list(names, 20)}")


def needs_teacher(row: Row) -> bool:
    return row.init == "teacher" or from_specs(row.methods).distills


def _check_row(row: Row, teacher: Teacher | None, earlier: list[str]) -> None:
    if row.name in earlier:
        raise InputError(f"Two rows are called {row.name}. Give each a name of its own")
    method = from_specs(row.methods, init=row.init, budget=row.budget)
    if needs_teacher(row) and teacher is None:
        raise InputError(f"{row.name} needs a teacher. Add teacher: {{weights: FILE}} to the recipe")
    if needs_teacher(row) and teacher and teacher.row is not None and teacher.row not in earlier:
        raise InputError(f"{row.name} needs the teacher, so a row called {teacher.row} must come before it")
    if row.optimiser and row.optimiser.name == "muon" and not method.can_be_bare:
        raise InputError(
            f"muon is for a warm start that learns from a teacher, and {row.name} cannot. Use sgd or adamw"
        )
