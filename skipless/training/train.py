"""`skipless train`: training with no teacher. Without a method the skips stay, and the run can be a teacher."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from skipless.checkpoint.progress import read_progress, write_progress
from skipless.constraints import Constraints
from skipless.data.classes import ClassMap
from skipless.data.images import split
from skipless.data.sources import find_data
from skipless.deploy.export import to_onnx
from skipless.deploy.runtime import Session
from skipless.errors import InputError
from skipless.methods.base import Method
from skipless.methods.combining import from_specs
from skipless.nn.joints import gates_in
from skipless.nn.modes import looks_untrained
from skipless.scores import accuracy
from skipless.training import regimes
from skipless.training.clock import Clock, Spent, Stopwatch
from skipless.training.console import console
from skipless.training.course import Course
from skipless.training.delivery import add_utilisation, data_facts, run_report, write_run
from skipless.training.feed import Feed
from skipless.training.finetune import fit_head
from skipless.training.hardware import best_device, outputs_of, placed
from skipless.training.identity import data_identity, model_identity
from skipless.training.options import RunOptions
from skipless.training.run_folder import Run, check_out, opened_run
from skipless.training.subject import model_for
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
        classifier = model_for(options.model, source)
        folders, example = classifier.classes or [], classifier.preprocessing.example()
        if method is not None:
            method.init = (
                "teacher" if has_weights(options.model) and not looks_untrained(classifier.model) else "random"
            )
            method.try_on(classifier.model, example)
        options.shipping.rehearse(to_onnx(classifier.model, example, options.shipping.opset).content)
        splits = split(source, classifier.preprocessing, ClassMap(folders, "by name"), 0, 0)
        if len(splits.fit) < 2 * options.cluster.processes:
            raise InputError(f"{source.name} leaves {len(splits.fit)} images to train on. Give a few hundred or more.")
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
        feed = options.feed(splits.fit, source.mirrors)
        watch.lap("checking")
        with run.shared() as run:
            if method is not None and method.warm and classifier.new_head:  # A warm start's steps are too small for it.
                fit_head(placed(classifier.model), classifier.head, splits.fit)
            classifier.model, course = _fit(placed(classifier.model), method, feed, run, options.seed)
        watch.lap("fitting")
        with console.status("Writing and verifying the files"):
            file = to_onnx(classifier.model.cpu(), example, options.shipping.opset, classifier.about())
            report = run_report(options, "train", {"result": file}, classifier)
            (logits,), labels = outputs_of([Session(file.content).logits], splits.quote)
            assert labels is not None
            report["result"] |= {"name": options.model.name, "accuracy": accuracy(logits, labels)}
            report["result"] |= {"gates": gates_in(classifier.model)}
            report["data"], report["limits"] = data_facts(source, splits), {"budget": options.budget, "max_drop": 1.0}
            report["training"] = {"methods": sorted(options.methods), **asdict(course.clock.spent)}
            report["training"]["keeps_skips"] = method is None or method.has_skips
            add_utilisation(report, {"result": classifier.model}, splits)
            report["training"]["curves"] = {"Training": course.curve} if course.curve else {}
            shipped = options.shipping.ship(report, {"result": file.content}, splits, [logits])
            report["seconds"] = watch.lap("verifying")
            write_run(run.folder, classifier, shipped, report)
    return report


def _method(options: RunOptions) -> Method | None:
    if not options.methods and options.budget is not None:
        raise InputError("--budget needs a method that changes the network. Add one, such as --method morphnet.")
    if not options.methods:
        return None
    method = from_specs(options.specs, budget=options.budget or 1.0)
    method.chip = Constraints(options.shipping.target).chip
    if method.taught:
        raise InputError(
            f"--method {' with '.join(options.methods)} needs a teacher, and train has none. Use skipless distill "
            "--teacher MODEL, with --init random to start from random weights."
        )
    return method


def _fit(network: nn.Module, method: Method | None, feed: Feed, run: Run, seed: int) -> tuple[nn.Module, Course]:
    path, clock = run.checkpoint("model.pt"), Clock(Spent(), Spent(), run.allowance)
    if state := read_progress(path):
        clock.spent = Spent(**state["spent"])
        torch.manual_seed(seed + clock.spent.steps)
    if method is not None and state:
        network = method.restore(network, feed.images.preprocessing.example().to(best_device()), state["layout"])
    elif method is not None:
        network = method.prepare(network, feed.calibration())

    def save(live: dict[str, Any]) -> None:
        write_progress(
            path, live | {"spent": asdict(clock.spent), "layout": method and method.layout(), "curve": course.curve}
        )

    regime = regimes.default_regime(method, feed.images.small, feed.batch_size)
    where = (run.cluster, run.new_log("model"))
    course = Course("Training", placed(network), method, regime, feed, clock, *where, state.get("curve", []))
    if not course.run(state, save):
        raise InputError(
            "The loss stopped being finite. Check --mean and --std, and that the model has normalisation layers. Or go "
            f"on from the last finite checkpoint, with another --seed or --precision 32-true and {run.resuming}"
        )
    save(course.live())
    return (network if method is None else method.convert(network)), course
