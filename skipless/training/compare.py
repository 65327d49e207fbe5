"""`skipless compare`: methods × seeds on the same images, for equal steps or equal time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.checkpoint.store import load
from skipless.data.classes import ClassMap, match_classes
from skipless.data.images import FEWEST_IMAGES, split
from skipless.data.sources import Source, find_data
from skipless.errors import InputError
from skipless.scores import accuracy
from skipless.training import regimes
from skipless.training.clock import Allowance, seconds_in
from skipless.training.console import console, say
from skipless.training.delivery import data_facts
from skipless.training.feed import Feed
from skipless.training.hardware import logits_of
from skipless.training.identity import code_digest, data_identity, weights_digest
from skipless.training.options import RunOptions
from skipless.training.recipe import Recipe, RecipeFile, Row, Scale, Teacher, needs_teacher
from skipless.training.run_folder import check_out, opened_run
from skipless.training.standings import summarised, write_standings
from skipless.training.subject import labelled_classes, model_for
from skipless.training.teacher_check import check_teacher, sample_of
from skipless.training.trial import Terms, Trial, method_of
from skipless.zoo.models import Classifier, ModelOptions, open_teacher
from skipless.zoo.names import is_factory


@dataclass(frozen=True)
class CompareOptions:
    recipe: Path
    data: str | None = None
    weights: Path | None = None
    allowance: Allowance | None = None
    small: bool = False
    out: Path | None = None
    resume: bool = False
    int8: bool = False


def compare_methods(options: CompareOptions) -> dict[str, Any]:
    """Run what the recipe asks for and has no result yet, and return the standings."""
    place = RunOptions(ModelOptions(options.recipe.stem), out=options.out, resume=options.resume)
    with console.status("Checking the recipe, the models and the data"):
        file = RecipeFile(options.recipe)
        check_out(place)
        contest = _Contest(file, options)
    recipe, terms, rows = contest.recipe, contest.terms, []
    teacher = None if contest.teacher is None else contest.teacher.model
    identity = {"command": "compare", **data_identity(contest.source)}
    with opened_run(replace(place, allowance=terms.allowance), identity) as run:
        for row in recipe.rows:
            results = []
            for seed in row.seeds:
                trial = Trial(
                    row, seed, terms, run, weights_digest(teacher) if teacher and needs_teacher(row) else None
                )
                if trial.result is None:
                    trial.run(contest.network(row, seed, teacher), teacher)
                if recipe.plain_budget is not None:
                    trial.remove_skips(recipe.plain_budget)
                if options.int8 and seed == row.seeds[0]:
                    trial.quantise()
                assert trial.result is not None
                say(f"{trial.title}: {trial.result['held_out']:.2f}% on held-out training images.")
                results.append(trial.result)
            if recipe.teacher and recipe.teacher.row == row.name:
                teacher = load(run.folder / results[0]["model"])
            rows.append(summarised(row, results))
        standings = {
            "recipe": str(options.recipe),
            "folder": str(run.folder),
            "equal": "time" if terms.allowance.unit == "seconds" else "steps",
            "batch_size": terms.feed.batch_size,
            "data": data_facts(contest.source, terms.splits),
            "teacher_accuracy": None if teacher is None else accuracy(*logits_of(teacher, terms.splits.quote)),  # type: ignore[arg-type]
            "rows": rows,
        }
        return write_standings(run.folder, standings)


class _Contest:
    """A recipe whose data, teacher and rows have all been checked."""

    def __init__(self, file: RecipeFile, options: CompareOptions) -> None:
        self.file, self.recipe = file, _with_options(file, options)
        recipe, self.teacher = self.recipe, None
        with self._at("data", given=options.data):
            self.source: Source = find_data(options.data or file.beside(str(recipe.data)))
            folders = labelled_classes(self.source)
        classes = ClassMap(folders, "by name")
        if recipe.teacher is not None and recipe.teacher.row is None:
            with self._at("teacher", given=options.weights):
                self.teacher = self._opened_teacher(recipe.teacher, options.weights)
                classes = match_classes(folders, self.teacher.classes, self.teacher.outputs, False)
        with self._at("model"):
            lead = self.teacher or model_for(self._model(recipe.model), self.source)
        self.preprocessing, about = lead.preprocessing, lead.about() | {"classes": classes.names}
        code = self._checked_rows()
        splits = split(self.source, self.preprocessing, classes, 0.1, recipe.held_out)
        if len(splits.fit) < FEWEST_IMAGES:
            raise InputError(
                f"{self.source.name} leaves {len(splits.fit)} images to train on. Give a few hundred or more."
            )
        if self.teacher is not None:
            check_teacher(self.teacher, sample_of(splits.fit))
        feed = Feed(
            splits.fit, recipe.batch_size or regimes.batch_size(splits.fit.small), recipe.flip and self.source.mirrors
        )
        self.terms = Terms(splits, feed, _allowance(recipe, feed), recipe.curve_points, about, code)

    def network(self, row: Row, seed: int, teacher: nn.Module | None) -> nn.Module:
        torch.manual_seed(seed)
        if row.init == "teacher" and teacher is not None:
            return copy.deepcopy(teacher)
        fields = self.preprocessing
        options = replace(self._model(row.model), input_size=fields.size, mean=fields.mean, std=fields.std)
        return model_for(options, self.source).model

    def _checked_rows(self) -> dict[str, str]:
        """The digests of the user's own models."""
        teacher, code = None if self.teacher is None else self.teacher.model, {}
        for number, row in enumerate(self.recipe.rows):
            with self._at("rows", number):
                network = self.network(row, 0, teacher)
                if is_factory(row.model):
                    code[row.name] = code_digest(network, self.preprocessing.example())
                if (method := method_of(row, teacher)) is not None:
                    method.try_on(network, self.preprocessing.example())
            if self.recipe.teacher and self.recipe.teacher.row == row.name:
                teacher = network
        return code

    def _opened_teacher(self, teacher: Teacher, weights: Path | None) -> Classifier:
        weights = weights or (Path(self.file.beside(teacher.weights)) if teacher.weights else None)
        return open_teacher(replace(self._model(teacher.model or self.recipe.model), weights=weights), self.source)

    def _model(self, name: str) -> ModelOptions:
        recipe = self.recipe
        size = (recipe.input_size, recipe.input_size) if recipe.input_size else None
        return ModelOptions(
            self.file.beside(name), None, None, size, tuple(recipe.mean) or None, tuple(recipe.std) or None
        )

    @contextmanager
    def _at(self, *place: Any, given: object = None) -> Iterator[None]:
        """Add the recipe's line to an error, unless the value was `given` on the command line."""
        try:
            yield
        except InputError as error:
            raise error if given else self.file.mistake(place, error) from None


def _with_options(file: RecipeFile, options: CompareOptions) -> Recipe:
    recipe = file.recipe
    if options.small:
        if recipe.small is None:
            raise InputError(f"{file.path} has no small version. Add a field small, or drop --small.")
        try:
            recipe = recipe.scaled(recipe.small)
        except InputError as error:
            raise file.mistake(("small", "narrower"), error) from None
    if (allowance := options.allowance) is not None:
        if not allowance.amount:
            raise InputError(f"{allowance} leaves nothing to compare. Give more than 0.")
        by_time = allowance.unit == "seconds"
        recipe = recipe.scaled(Scale(time=f"{allowance.amount:f}s") if by_time else Scale(epochs=allowance.amount))
    if options.weights and (recipe.teacher is None or recipe.teacher.row is not None):
        models = [row.model for row in recipe.rows if recipe.teacher and row.name == recipe.teacher.row]
        recipe = recipe.model_copy(update={"teacher": Teacher(model=next(iter(models), None))})
    if not (options.data or recipe.data):
        raise file.mistake((), "The recipe names no data. Add a field data, or give --data DIR")
    if not (recipe.epochs or recipe.steps or recipe.time):
        raise file.mistake((), "The recipe has no length. Add one of the fields epochs, steps and time")
    return recipe


def _allowance(recipe: Recipe, feed: Feed) -> Allowance:
    if recipe.time is not None:
        return Allowance(seconds_in(recipe.time, "time"), "seconds")
    return Allowance(recipe.epochs or (recipe.steps or 0) * feed.epochs_per_step, "epochs")
