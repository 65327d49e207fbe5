"""`skipless train`: training with no teacher. Without a method the skips stay, and the run can be a teacher."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from skipless.commands.saving import add_utilisation, data_facts, run_report, write_run
from skipless.data.classes import ClassMap
from skipless.data.images import split
from skipless.data.sources import find_data
from skipless.deploy.export import to_onnx
from skipless.deploy.runtime import Session
from skipless.errors import InputError
from skipless.methods.base import Method
from skipless.methods.combining import from_specs
from skipless.nn.modes import looks_untrained
from skipless.nn.nonlinearities import gates_in
from skipless.targets.limits import TargetLimits
from skipless.tasks import accuracy
from skipless.training import optimizers
from skipless.training.checkpoint import read_progress, write_progress
from skipless.training.clock import Clock, Elapsed, Stopwatch
from skipless.training.console import console
from skipless.training.finetune import fit_head
from skipless.training.hardware import best_device, outputs_of, to_device
from skipless.training.identity import data_identity, model_identity
from skipless.training.loader import TrainLoader
from skipless.training.options import RunOptions
from skipless.training.run_folder import Run, check_out, opened_run
from skipless.training.trainer import Trainer
from skipless.zoo.matching import classifier_for
from skipless.zoo.models import has_weights


def train(options: RunOptions) -> dict[str, Any]:
    """Run the job and return its report."""
    torch.manual_seed(options.seed)
    options.cluster.take_place()
    watch = Stopwatch()
    with console.status("Checking the model and the data"):
        method = _method(options)
        check_out(options)
        source = find_data(str(options.data))
        classifier = classifier_for(options.model, source)
        folders, example = classifier.classes or [], classifier.preprocessing.example()
        if method is not None:
            method.init = (
                "teacher" if has_weights(options.model) and not looks_untrained(classifier.model) else "random"
            )
            method.try_on(classifier.model, example)
        options.exporter.dry_run(to_onnx(classifier.model, example, options.exporter.opset).content)
        splits = split(source, classifier.preprocessing, ClassMap(folders, "by name"), 0, 0)
        if len(splits.train) < 2 * options.cluster.processes:
            raise InputError(
                f"{source.name} leaves {len(splits.train)} images to train on. Give a few hundred or more."
            )
    identity = {
        "command": "train",
        "--model": options.model.name,
        "--method": sorted(options.methods),
        "--budget": options.budget,
        **model_identity(options.model, classifier.model),
        **data_identity(source),
        "preprocessing": classifier.preprocessing.as_dict(),
    }
    with opened_run(options, identity) as run:
        loader = options.loader(splits.train, source.mirrors)
        watch.lap("checking")
        with run.shared() as run:
            if method is not None and method.warm and classifier.new_head:  # A warm start's steps are too small for it.
                fit_head(to_device(classifier.model), classifier.head, splits.train)
            classifier.model, course = _fit(to_device(classifier.model), method, loader, run, options.seed)
        watch.lap("fitting")
        with console.status("Writing and verifying the files"):
            file = to_onnx(classifier.model.cpu(), example, options.exporter.opset, classifier.about())
            report = run_report(options, "train", {"result": file}, classifier)
            (logits,), labels = outputs_of([Session(file.content).logits], splits.test)
            assert labels is not None
            report["result"] |= {"name": options.model.name, "accuracy": accuracy(logits, labels)}
            report["result"] |= {"gates": gates_in(classifier.model)}
            report["data"], report["limits"] = data_facts(source, splits), {"budget": options.budget, "max_drop": 1.0}
            report["training"] = {"methods": sorted(options.methods), **asdict(course.clock.spent)}
            report["training"]["keeps_skips"] = method is None or method.has_skips
            add_utilisation(report, {"result": classifier.model}, splits)
            report["training"]["curves"] = {"Training": course.curve} if course.curve else {}
            shipped = options.exporter.export(report, {"result": file.content}, splits, [logits])
            report["seconds"] = watch.lap("verifying")
            write_run(run.folder, classifier, shipped, report)
    return report


def _method(options: RunOptions) -> Method | None:
    if not options.methods and options.budget is not None:
        raise InputError("--budget needs a method that changes the network. Add one, such as --method morphnet.")
    if not options.methods:
        return None
    method = from_specs(options.specs, budget=options.budget or 1.0)
    method.constraints = TargetLimits(options.exporter.target).constraints
    if method.distills:
        raise InputError(
            f"--method {' with '.join(options.methods)} needs a teacher, and train has none. Use skipless distill "
            "--teacher MODEL, with --init random to start from random weights."
        )
    return method


def _fit(
    network: nn.Module, method: Method | None, loader: TrainLoader, run: Run, seed: int
) -> tuple[nn.Module, Trainer]:
    path, clock = run.checkpoint("model.pt"), Clock(Elapsed(), Elapsed(), run.duration)
    if state := read_progress(path):
        clock.spent = Elapsed(**state["spent"])
        torch.manual_seed(seed + clock.spent.steps)
    if method is not None and state:
        network = method.restore(network, loader.images.preprocessing.example().to(best_device()), state["layout"])
    elif method is not None:
        network = method.prepare(network, loader.calibration())

    def save(live: dict[str, Any]) -> None:
        write_progress(
            path, live | {"spent": asdict(clock.spent), "layout": method and method.layout(), "curve": course.curve}
        )

    optimizer_config = optimizers.default_optimizer(method, loader.images.small, loader.batch_size)
    where = (run.cluster, run.new_log("model"))
    course = Trainer(
        "Training", to_device(network), method, optimizer_config, loader, clock, *where, state.get("curve", [])
    )
    if not course.run(state, save):
        raise InputError(
            "The loss stopped being finite. Check --mean and --std, and that the model has normalisation layers. Or go "
            f"on from the last finite checkpoint, with another --seed or --precision 32-true and {run.resuming}"
        )
    save(course.live())
    return (network if method is None else method.convert(network)), course
