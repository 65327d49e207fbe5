"""`skipless compare`: methods × seeds on the same images, for equal steps or equal time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.benchmark.recipe import Recipe, RecipeFile, Row, Scale, Teacher, needs_teacher
from skipless.benchmark.results import BenchmarkResults, summarised, write_results
from skipless.benchmark.run import BenchmarkRun, Terms, accuracy_on, method_of
from skipless.commands.saving import data_facts
from skipless.commands.session import session
from skipless.commands.teacher_check import check_teacher, sample_of
from skipless.config import Config, Duration, ModelConfig, seconds_in
from skipless.data.classes import ClassMap, match_classes
from skipless.data.images import FEWEST_IMAGES, split
from skipless.data.sources import DataSource, find_data
from skipless.errors import InputError
from skipless.progress import log, phase
from skipless.serialization.store import load
from skipless.training import optimizers
from skipless.training.identity import code_digest, data_identity, weights_digest
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import opened_run
from skipless.zoo.matching import classifier_for, labelled_classes
from skipless.zoo.models import Classifier, open_teacher
from skipless.zoo.names import is_factory


def compare_methods(path: Path, config: Config, data: str | None, small: bool) -> BenchmarkResults:
    """Run what the recipe asks for and has no result yet. The other arguments override the recipe."""
    file = RecipeFile(path)
    with session(config) as cluster:
        with phase("Checking the recipe, the models and the data"):
            benchmark = _Benchmark(file, _overridden(file, config, data, small), data, config.model.weights)
        recipe, terms, rows = benchmark.recipe, benchmark.terms, []
        teacher = None if benchmark.teacher is None else benchmark.teacher.model
        with opened_run(config, {"command": "compare", **data_identity(benchmark.source)}, {}) as run:
            assert run.folder is not None
            for row in recipe.rows:
                results, digest = [], weights_digest(teacher) if teacher and needs_teacher(row) else None
                for seed in row.seeds:
                    one = BenchmarkRun(row, seed, terms, run, digest)
                    if not one.result:
                        one.fit(benchmark.network(row, seed, teacher), teacher, cluster)
                    if recipe.plain_budget is not None:
                        one.remove_skips(recipe.plain_budget)
                    if config.export.int8 and seed == row.seeds[0]:
                        one.quantise()
                    log.info("%s: %.2f%% on held-out training images.", one.title, one.result["held_out"])
                    results.append(one.result)
                if recipe.teacher and recipe.teacher.row == row.name:
                    teacher = load(run.folder / results[0]["model"])
                rows.append(summarised(row, results))
            facts = {
                "recipe": str(path),
                "folder": str(run.folder),
                "equal": "time" if terms.duration.unit == "seconds" else "steps",
                "batch_size": terms.loader.batch_size,
                "data": data_facts(benchmark.source, terms.splits),
                "teacher_accuracy": None if teacher is None else accuracy_on(teacher, terms.splits.test),
                "rows": rows,
            }
            return write_results(run.folder, facts)


class _Benchmark:
    """A recipe whose data, teacher and rows have all been checked."""

    def __init__(self, file: RecipeFile, recipe: Recipe, data: str | None, weights: Path | None) -> None:
        self.file, self.recipe, self.teacher = file, recipe, None
        with self._at("data", given=data):
            self.source: DataSource = find_data(data or file.beside(str(recipe.data)))
            folders = labelled_classes(self.source)
        classes = ClassMap(folders, "by name")
        if recipe.teacher is not None and recipe.teacher.row is None:
            with self._at("teacher", given=weights):
                self.teacher = self._opened_teacher(recipe.teacher, weights)
                classes = match_classes(folders, self.teacher.classes, self.teacher.outputs, False)
        with self._at("model"):
            lead = self.teacher or classifier_for(self._model(recipe.model), self.source)
        self.preprocessing, about = lead.preprocessing, lead.about() | {"classes": classes.names}
        code = self._checked_rows()
        splits = split(self.source, self.preprocessing, classes, 0.1, recipe.held_out)
        if len(splits.train) < FEWEST_IMAGES:
            raise InputError(
                f"{self.source.name} leaves {len(splits.train)} images to train on. Give a few hundred or more."
            )
        if self.teacher is not None:
            check_teacher(self.teacher, sample_of(splits.train))
        loader = TrainLoader(
            splits.train,
            recipe.batch_size or optimizers.default_batch_size(splits.train.small),
            recipe.flip and self.source.mirrors,
        )
        self.terms = Terms(splits, loader, _duration(recipe, loader), recipe.curve_points, about, code)

    def network(self, row: Row, seed: int, teacher: nn.Module | None) -> nn.Module:
        torch.manual_seed(seed)
        if row.init == "teacher" and teacher is not None:
            return copy.deepcopy(teacher)
        fields = self.preprocessing
        options = replace(self._model(row.model), input_size=fields.size, mean=fields.mean, std=fields.std)
        return classifier_for(options, self.source).model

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

    def _model(self, name: str) -> ModelConfig:
        recipe = self.recipe
        size = (recipe.input_size, recipe.input_size) if recipe.input_size else None
        return ModelConfig(
            self.file.beside(name), None, None, size, tuple(recipe.mean) or None, tuple(recipe.std) or None
        )

    @contextmanager
    def _at(self, *place: Any, given: object = None) -> Iterator[None]:
        """Add the recipe's line to an error, unless the value was `given` on the command line."""
        try:
            yield
        except InputError as error:
            raise error if given else self.file.mistake(place, error) from None


def _overridden(file: RecipeFile, config: Config, data: str | None, small: bool) -> Recipe:
    recipe = file.recipe
    if small:
        if recipe.small is None:
            raise InputError(f"{file.path} has no small version. Add a field small, or drop `small`.")
        try:
            recipe = recipe.scaled(recipe.small)
        except InputError as error:
            raise file.mistake(("small", "narrower"), error) from None
    if (duration := config.train.duration) is not None:
        if not duration.amount:
            raise InputError("A length of 0 leaves nothing to compare. Give more than 0.")
        by_time = duration.unit == "seconds"
        recipe = recipe.scaled(Scale(time=f"{duration.amount:f}s") if by_time else Scale(epochs=duration.amount))
    if config.model.weights and (recipe.teacher is None or recipe.teacher.row is not None):
        models = [row.model for row in recipe.rows if recipe.teacher and row.name == recipe.teacher.row]
        recipe = recipe.model_copy(update={"teacher": Teacher(model=next(iter(models), None))})
    if not (data or recipe.data):
        raise file.mistake((), "The recipe names no data. Add a field data, or give `data`")
    if not (recipe.epochs or recipe.steps or recipe.time):
        raise file.mistake((), "The recipe has no length. Add one of the fields epochs, steps and time")
    return recipe


def _duration(recipe: Recipe, loader: TrainLoader) -> Duration:
    if recipe.time is not None:
        return Duration(seconds_in(recipe.time), "seconds")
    return Duration(recipe.epochs or (recipe.steps or 0) * loader.epochs_per_step, "epochs")
