"""`skipless train`: training with no teacher. Without a method the skips stay, and the run can be a teacher."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from skipless import ranks
from skipless.commands.exporter import Exporter
from skipless.commands.saving import save_run, scored_report
from skipless.commands.session import session
from skipless.config import Config
from skipless.data.classes import ClassMap
from skipless.data.images import split
from skipless.data.sources import find_data
from skipless.errors import InputError
from skipless.methods.combining import from_names
from skipless.methods.runner import MethodRunner
from skipless.nn.modes import looks_untrained
from skipless.progress import phase
from skipless.reports.result import Result
from skipless.targets.limits import TargetLimits
from skipless.training.checkpoint import Checkpoint
from skipless.training.clock import Stopwatch
from skipless.training.cluster import Cluster
from skipless.training.finetune import fit_head
from skipless.training.hardware import best_device, to_device
from skipless.training.identity import data_identity, model_identity
from skipless.training.loader import TrainLoader
from skipless.training.optimizers import default_optimizer
from skipless.training.run_folder import Run, opened_run
from skipless.training.trainer import Trainer
from skipless.zoo.matching import classifier_for
from skipless.zoo.models import has_weights


def train(config: Config, data: Any) -> Result:
    watch, names = Stopwatch(), sorted(config.train.methods)
    with session(config) as cluster:
        with phase("Checking the model and the data"):
            exporter = Exporter.of(config.export)
            method, source = _method(config, exporter), find_data(data)
            classifier = classifier_for(config.model, source)
            if method is not None:
                method.init = (
                    "teacher" if has_weights(config.model) and not looks_untrained(classifier.model) else "random"
                )
                method.try_on(classifier.model, classifier.preprocessing.example())
            exporter.dry_run(exporter.to_onnx(classifier).content)
            splits = split(source, classifier.preprocessing, ClassMap(classifier.classes or [], "by name"), 0, 0)
            if len(splits.train) < 2 * cluster.processes:
                raise InputError(
                    f"{source.name} leaves {len(splits.train)} images to train on. Give a few hundred or more."
                )
        identity = {"command": "train", **model_identity(config.model, classifier.model), **data_identity(source)}
        identity["preprocessing"] = classifier.preprocessing.as_dict()
        options = {"model": config.model.name, "method": names, "budget": config.budget.ratio}
        with opened_run(config, identity, options, cluster.leads) as run:
            loader = TrainLoader.of(splits.train, config.train, source.mirrors)
            watch.lap("checking")
            with cluster.launched():
                run = ranks.first(run)
                if (
                    method is not None and method.warm and classifier.new_head
                ):  # A warm start's steps are too small for it.
                    fit_head(to_device(classifier.model), classifier.head, splits.train)
                network, checkpoint = _fit(to_device(classifier.model), method, loader, run, cluster, config.train.seed)
            watch.lap("fitting")
            with phase("Writing and verifying the files"):
                result = replace(classifier, model=network.cpu())
                report, files = scored_report(config, "train", result, exporter, source, splits)
                report["training"] = {
                    "methods": names,
                    **asdict(checkpoint.elapsed),  # type: ignore[typeddict-item]
                    "keeps_skips": method is None or method.has_skips,
                    "curves": {"Training": checkpoint.curve} if checkpoint.curve else {},
                }
                report["seconds"] = watch.lap("verifying")
                save_run(run.folder, result, files, report)
    return Result(result.model, method.block_plans if method else [], report, files)


def _method(config: Config, exporter: Exporter) -> MethodRunner | None:
    names, ratio = config.train.methods, config.budget.ratio
    if not names and ratio is not None:
        raise InputError("`budget` needs a method that changes the network. Add one, such as `method='morphnet'`.")
    if not names:
        return None
    method = from_names(names, budget=ratio or 1.0)
    method.constraints, method.guided = TargetLimits(exporter.target).constraints, False
    if method.distills:
        raise InputError(
            f"The method {' with '.join(names)} needs a teacher, and train has none. Use `skipless.distill(MODEL)`, "
            "with `init='random'` to start from random weights."
        )
    return method


def _fit(
    network: nn.Module, method: MethodRunner | None, loader: TrainLoader, run: Run, cluster: Cluster, seed: int
) -> tuple[nn.Module, Checkpoint]:
    if (checkpoint := run.checkpoint("model")).live:
        torch.manual_seed(seed + checkpoint.elapsed.steps)
    if method is not None and checkpoint.layout:
        network = method.restore(network, loader.images.preprocessing.example().to(best_device()), checkpoint.layout)
    elif method is not None:
        network = method.prepare(network, loader.calibration())
    optimizer_config = default_optimizer(method, loader.images.small, loader.batch_size)
    trainer = Trainer("Training", network, method, optimizer_config, loader, cluster, checkpoint, run.new_log("model"))
    if not trainer.fit(run.duration):
        way_out = (
            " Or go on from the last finite checkpoint, with another `seed` or `precision='32-true'` and "
            f"{run.resuming}"
        )
        raise InputError(
            "The loss stopped being finite. Check `mean` and `std`, and that the model has normalisation layers."
            + way_out * (run.folder is not None)
        )
    trainer.save()
    return (network if method is None else method.convert(network)), checkpoint
