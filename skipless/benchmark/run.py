"""One row of a comparison at one seed."""

import hashlib
import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.api import convert
from skipless.benchmark.recipe import Row
from skipless.commands.exporter import calibration_inputs
from skipless.config import Duration
from skipless.data.images import Images, Splits
from skipless.deploy.export import to_onnx
from skipless.deploy.quantise import best_quantised
from skipless.deploy.runtime import Session
from skipless.errors import InputError, LimitMissed
from skipless.files import write_bytes
from skipless.graph.cost import graph_cost
from skipless.graph.skips import skips_in
from skipless.graph.trace import trace
from skipless.methods.base import DistillationMethod
from skipless.methods.combining import from_specs
from skipless.methods.runner import MethodRunner
from skipless.nn.folding import folded_copy
from skipless.progress import log, phase
from skipless.serialization.store import load, to_safetensors
from skipless.tasks import accuracy
from skipless.training import optimizers
from skipless.training.checkpoint import Checkpoint
from skipless.training.clock import Elapsed
from skipless.training.cluster import Cluster
from skipless.training.hardware import best_device, logits_of, outputs_of, to_device
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import Run
from skipless.training.trainer import Trainer


@dataclass(frozen=True)
class Terms:
    """What all the runs share."""

    splits: Splits
    loader: TrainLoader
    duration: Duration
    curve_points: int
    about: dict[str, Any]  # Preprocessing and classes.
    code: dict[str, str]  # A digest for each row whose model is the user's code, which may change under its name.


def method_of(row: Row, teacher: nn.Module | None) -> MethodRunner | None:
    if not row.methods:
        return None
    method = from_specs(row.methods, init=row.init, budget=row.budget)
    for part in method.methods:
        if isinstance(part, DistillationMethod):
            part.teacher = teacher
    method.logits, method.bare = True, method.can_be_bare if row.optimiser is None else row.optimiser.name == "muon"
    return method


class BenchmarkRun:
    """Its files are named after all that decides its result, so a resumed comparison repeats only what changed."""

    def __init__(self, row: Row, seed: int, terms: Terms, run: Run, teacher_digest: str | None) -> None:
        self.row, self.seed, self.terms, loader = row, seed, terms, terms.loader
        self.title = f"{row.name}, seed {seed}"
        self.optimizer_config = row.optimiser or optimizers.default_optimizer(
            method_of(row, None), loader.images.small, loader.batch_size
        )
        model = row.model if row.init != "teacher" else None
        shared = [
            loader.batch_size,
            loader.mirror,
            len(loader.images),
            asdict(terms.duration),
            terms.curve_points,
            terms.about,
        ]
        facts = [model, row.methods, row.init, row.budget, asdict(self.optimizer_config), seed, teacher_digest, shared]
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        self.checkpoint, self.model_file, code = (
            run.checkpoint(key),
            Path("models", f"{key}.safetensors"),
            terms.code.get(row.name),
        )
        if self.checkpoint.notes.get("code", code) != code:
            self.checkpoint = Checkpoint(self.checkpoint.path)
        assert run.folder is not None
        self.folder, self.checkpoint.notes["code"] = run.folder, code

    @property
    def result(self) -> dict[str, Any]:
        return self.checkpoint.notes.get("result", {})

    def fit(self, network: nn.Module, teacher: nn.Module | None, cluster: Cluster) -> None:
        loader, checkpoint, method = self.terms.loader, self.checkpoint, method_of(self.row, teacher)
        example, network = loader.images.preprocessing.example().to(best_device()), to_device(network)
        before, duration = graph_cost(trace(folded_copy(network), example)), self.terms.duration
        if method is not None:
            with phase(f"{self.title}: preparing"):
                layout, inputs = checkpoint.layout, loader.calibration()
                network = method.restore(network, example, layout) if layout else method.prepare(network, inputs)
        trainer = Trainer(self.title, to_device(network), method, self.optimizer_config, loader, cluster, checkpoint)

        def evaluate(elapsed: Elapsed) -> None:
            metrics = {} if method is None else {name: value.item() for name, value in method.logs().items()}
            checkpoint.scores.append(
                {**asdict(elapsed), "held_out": accuracy_on(network, self.terms.splits.val), **metrics}
            )

        def evaluate_if_due() -> None:
            done = trainer.clock.elapsed.of(duration) / duration.amount
            if trainer.clock.progress < 1 and done * self.terms.curve_points >= len(checkpoint.scores):
                evaluate(trainer.clock.elapsed)

        if not checkpoint.scores:
            evaluate(checkpoint.elapsed)
        torch.manual_seed(self.seed + checkpoint.elapsed.steps)  # Every row sees the same images in the same order.
        finite = trainer.fit(duration, evaluate_if_due)
        evaluate(checkpoint.elapsed)
        graph = trace(delivered := folded_copy(network), example)
        result = {
            "seed": self.seed,
            "accuracy": accuracy_on(delivered, self.terms.splits.test),
            "held_out": checkpoint.scores[-1]["held_out"],
            "diverged": not finite,
            "parameters": graph_cost(graph).parameters,
            "skips": len(skips_in(graph)),
            "macs_ratio": graph_cost(graph).macs / before.macs,
            **asdict(checkpoint.elapsed),
            "optimiser": asdict(trainer.optimizer_config),
            "model": self.model_file.as_posix(),
            "curve": checkpoint.scores,
        }
        write_bytes(self.folder / self.model_file, to_safetensors(delivered, example, self.terms.about))
        self.checkpoint = Checkpoint(checkpoint.path, notes=checkpoint.notes | {"result": result})
        self.checkpoint.save()

    def remove_skips(self, budget: float) -> None:
        """Add what a warm start of this size makes of the result, if that has skips."""
        result, loader = self.result, self.terms.loader
        if result["diverged"] or not result["skips"] or result.get("plain", {}).get("budget") == budget:
            return
        network = to_device(load(self.folder / self.model_file))
        example = loader.images.preprocessing.example().to(best_device())
        try:
            # The table shows what it loses.
            with (
                phase(f"{self.title}: removing the skips"),
                warnings.catch_warnings(action="ignore", category=LimitMissed),
            ):
                plain = convert(network, example, loader.calibration(), budget)
        except InputError as error:  # The other rows are still worth having.
            log.warning("%s cannot be made plain. %s", self.title, error)
            return
        before, after = (graph_cost(trace(each, example)) for each in (network, plain))
        result["plain"] = {
            "budget": budget,
            "accuracy": accuracy_on(plain, self.terms.splits.test),
            "macs_ratio": after.macs / before.macs,
            "memory_saved": 100 * (1 - after.peak_activations / before.peak_activations),
        }
        self.checkpoint.save()

    def quantise(self) -> None:
        """Add the accuracy of its INT8 file to the result."""
        result, splits = self.result, self.terms.splits
        if "int8_accuracy" not in result and not result["diverged"]:
            content = to_onnx(load(self.folder / self.model_file), splits.train.preprocessing.example()).content
            int8 = best_quantised(content, calibration_inputs(splits.train)).content
            (logits,), labels = outputs_of([Session(int8).logits], splits.test)
            assert labels is not None
            result["int8_accuracy"] = accuracy(logits, labels)
            self.checkpoint.save()


def accuracy_on(network: nn.Module, images: Images) -> float:
    with torch.random.fork_rng([]):  # Looking must not shift the training's random numbers.
        logits, labels = logits_of(folded_copy(network), images)
    assert labels is not None
    return accuracy(logits, labels)
