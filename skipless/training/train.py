"""`skipless train`: a residual network from random weights, which can then be a teacher."""

from dataclasses import asdict, replace
from typing import Any

import torch

from skipless.checkpoint.manifest import describe
from skipless.checkpoint.progress import read_progress, write_progress
from skipless.data.classes import ClassMap
from skipless.data.images import Splits, split
from skipless.data.sources import class_names, find_data
from skipless.deploy.export import to_onnx
from skipless.deploy.report import new_report
from skipless.deploy.runtime import Session
from skipless.deploy.verdict import unreadable_lines
from skipless.errors import InputError
from skipless.graph.trace import trace
from skipless.scores import accuracy
from skipless.training import regimes
from skipless.training.clock import Clock, Spent
from skipless.training.console import console
from skipless.training.delivery import ONNX_FILE, data_facts, write_run
from skipless.training.feed import Feed
from skipless.training.fit import fit
from skipless.training.hardware import outputs_of, placed
from skipless.training.options import RunOptions
from skipless.training.run_folder import Run, check_out, data_digest, opened_run
from skipless.zoo.heads import reset_head
from skipless.zoo.models import Classifier, open_model


def train(options: RunOptions) -> dict[str, Any]:
    """Run the job and return its report."""
    torch.manual_seed(options.seed)
    with console.status("Checking the model and the data"):
        check_out(options)
        source = find_data(str(options.data))
        folders = class_names(source.train)
        if len(folders) < 2 or (source.validation and not class_names(source.validation)):
            raise InputError(f"Training needs labels for two or more classes. Give {source.name} one folder a class.")
        if options.model.num_classes not in (None, len(folders)):
            raise InputError(
                f"{source.name} has {len(folders)} classes, not {options.model.num_classes}. Drop --num-classes."
            )
        classifier = open_model(
            replace(options.model, num_classes=None if options.model.weights else len(folders)),
            source,
            pretrained=False,
        )
        if classifier.outputs != len(folders):
            reset_head(classifier.head, len(folders))
        classifier.classes, example = folders, classifier.preprocessing.example()
        describe(trace(classifier.model, example))  # Better to learn now that it cannot be saved.
        splits = split(source, classifier.preprocessing, ClassMap(folders, "by name"), 0, 0)
        if len(splits.fit) < 2:
            raise InputError(f"{source.name} leaves {len(splits.fit)} images to train on. Give a few hundred or more.")
    identity = {
        "command": "train",
        "--model": options.model.name,
        "set of images": data_digest(source),
        "preprocessing": classifier.preprocessing.as_dict(),
    }
    with opened_run(options, identity) as run:
        spent = _fit(classifier, splits, options.flip and source.mirrors, run, options.seed)
        with console.status("Writing and verifying the ONNX file"):
            file = to_onnx(classifier.model.cpu(), example, about=classifier.about())
            report = new_report("train", {"result": file})
            (logits,), labels = outputs_of([Session(file.content).logits], splits.quote)
            assert labels is not None
            report["result"] |= {"name": options.model.name, "accuracy": accuracy(logits, labels)}
            report["data"], report["training"] = data_facts(source, splits), asdict(spent)
            report["summary"] = [
                f"{options.model.name} scores {report['result']['accuracy']:.2f}% over {len(folders)} classes on "
                f"{len(labels):,} {report['data']['quoted_on']} after {spent.epochs:.1f} epochs.",
                *unreadable_lines(report),
            ]
            write_run(run.folder, classifier, {ONNX_FILE: file}, report)
    return report


def _fit(classifier: Classifier, splits: Splits, mirror: bool, run: Run, seed: int) -> Spent:
    network, path = placed(classifier.model), run.checkpoint("model.pt")
    feed = Feed(splits.fit, regimes.batch_size(splits.fit.small), mirror)
    regime = regimes.from_scratch(network.named_parameters(), splits.fit.small, feed.batch_size)
    clock = Clock(Spent(), Spent(), run.allowance)
    if state := read_progress(path):
        network.load_state_dict(state["weights"])
        regime.optimiser.load_state_dict(state["optimiser"])
        clock.spent = Spent(**state["spent"])
        torch.manual_seed(seed + clock.spent.steps)

    def save() -> None:
        write_progress(
            path,
            {"weights": network.state_dict(), "optimiser": regime.optimiser.state_dict(), "spent": asdict(clock.spent)},
        )

    if not fit("Training", network, regime, feed, clock, save):
        raise InputError(
            "The loss stopped being finite. Check --mean and --std, and that the model has normalisation layers."
        )
    save()
    return clock.spent
