"""One size of student: its start, its training and its checkpoint."""

import copy
import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.compress.allocation import Constraints
from skipless.data.images import Images
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.methods.base import Method
from skipless.methods.combining import Spec, from_specs
from skipless.methods.part import Decision
from skipless.nn.folding import folded_copy
from skipless.rewrite.block_graph import BlockGraph
from skipless.serialization.migrations import first_layout
from skipless.tasks import Comparison, compare, divergence
from skipless.training import optimizers
from skipless.training.checkpoint import read_progress, write_progress
from skipless.training.clock import Clock, Duration, Elapsed
from skipless.training.console import progress_bar, say
from skipless.training.hardware import best_device, logits_of, to_device
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import Run
from skipless.training.trainer import Trainer, with_extras


@dataclass(frozen=True)
class SearchContext:
    """What all the students of a run share."""

    block_graph: BlockGraph
    methods: list[Spec]
    init: str
    loader: TrainLoader
    choose: Images
    answers: Tensor  # The teacher's logits on `choose`.
    run: Run
    seed: int
    chip: Constraints
    drop_gates: bool


class Student:
    """Everything that `--resume` needs is in `state`, which is written as one file."""

    def __init__(self, lesson: SearchContext, budget: float) -> None:
        self.lesson, self.budget, self.title = lesson, budget, f"Student at {budget:g}×"
        self.path = lesson.run.checkpoint(f"student-{budget:g}.pt")
        self.state: dict[str, Any] = read_progress(self.path) or {"spent": asdict(Elapsed()), "candidates": []}

    @property
    def spent(self) -> Elapsed:
        return Elapsed(**self.state["spent"])

    @property
    def score(self) -> Comparison | None:
        """Of the best weights so far, on the images for choosing."""
        return Comparison(**self.state["best"]["score"]) if "score" in self.state.get("best", {}) else None

    def best(self) -> nn.Module:
        method, trained = self._rebuilt()
        return method.convert(trained.network)

    def learn(self, share: float, elsewhere: Elapsed) -> None:
        """Start if need be, then train on `share` of what is left of the run's duration."""
        duration = self.lesson.run.duration
        if self.state.get("finished") == asdict(duration):
            return
        torch.manual_seed(self.lesson.seed + self.spent.steps)
        if "best" not in self.state:
            self._start()
        start = Elapsed(**self.state["live"]["start"]) if "live" in self.state else self.spent
        left = duration.amount - (elsewhere + start).of(duration)
        end = replace(duration, amount=start.of(duration) + share * left)
        if "live" in self.state or left > 0.01 * duration.amount:
            self._train(start, end)
        if self.score is None:  # Its skips or channels never went, as it had no steps or they diverged.
            method, trained = self._rebuilt()
            method.end()
            self._offer(method, trained, "with its skips cut" if method.decider(Decision.SKIPS) else "pruned at once")
        self.state.pop("live", None)
        self._save(finished=asdict(duration))

    def _start(self) -> None:
        method, began = self._method(), time.perf_counter()
        with progress_bar(f"{self.title}, {'warm start' if method.warm else 'start'}") as show:
            network = method.build(
                self.lesson.block_graph, self.lesson.block_graph, self.lesson.loader.calibration(), show
            )
        self.state["start_seconds"] = time.perf_counter() - began
        self.state["layout"], trained = method.layout(), to_device(with_extras(network, method))
        if method.why_unfinished(network):
            self.state["best"] = {"weights": copy.deepcopy(trained.state_dict()), "divergence": math.inf}
        else:
            self._offer(method, trained, "untrained")
        self._save()

    def _train(self, start: Elapsed, end: Duration) -> None:
        (method, trained), clock = self._rebuilt(), Clock(self.spent, start, end)
        curve = self.state.setdefault("curve", [])
        loader = self.lesson.loader
        optimizer_config = optimizers.default_optimizer(method, loader.images.small, loader.batch_size)
        where = (self.lesson.run.cluster, self.lesson.run.new_log(self.path.stem))
        course = Trainer(
            f"{self.title}, training", trained.network, method, optimizer_config, loader, clock, *where, curve
        )

        def save(live: dict[str, Any]) -> None:
            self._save(spent=asdict(clock.spent), live={"start": asdict(clock.start), **live})

        finite = course.run(self.state.get("live"), save)
        self.state["spent"] = asdict(clock.spent)
        if not finite:
            say(f"{self.title}: the loss stopped being finite, so the earlier weights stay.")
            return
        before = self.state["best"]["weights"]
        self._offer(
            method, trained, f"after {clock.spent.epochs:.1f} epochs at step size {course.optimizer_config.lr:.1e}"
        )
        if method.bare:
            # Over a few hundred steps, noise can outweigh what was learnt; half the way has a quarter of its harm.
            with torch.no_grad():
                for name, parameter in trained.named_parameters():
                    parameter.lerp_(before[name].to(parameter), 0.5)
            self._offer(method, trained, "averaged with its start")

    def _offer(self, method: Method, trained: Any, when: str) -> None:
        """Keep these weights if their held-out loss is the least so far: KD, or cross-entropy if nothing teaches."""
        logits, labels = logits_of(trained.network, self.lesson.choose)
        score = compare(self.lesson.answers, logits, labels)
        distance = divergence(logits, self.lesson.answers).nan_to_num(1e9).item()
        figures = f"{score.agreement:.1f}% agreement and divergence {distance:.3g} on {score.images} held-out images"
        say(f"{self.title}, {when}: {figures}.")
        example = self.lesson.choose.preprocessing.example().to(best_device())
        self.state["candidates"].append(
            {
                "budget": self.budget,
                "macs_ratio": graph_cost(trace(folded_copy(trained.network), example)).macs
                / self.lesson.block_graph.cost.macs,
                "weights": when,
                "divergence": distance,
                "drop": score.drop,
                "agreement": score.agreement,
            }
        )
        if labels is not None and not method.distills:
            distance = F.cross_entropy(logits, labels).nan_to_num(1e9).item()
        if "best" not in self.state or distance < self.state["best"]["divergence"]:
            weights = copy.deepcopy(trained.state_dict())
            self.state["best"] = {"weights": weights, "score": asdict(score), "divergence": distance}
            self.state["best"]["parts"] = method.states()

    def _method(self) -> Method:
        method = from_specs(self.lesson.methods, init=self.lesson.init, budget=self.budget)
        method.logits, method.bare = True, method.can_be_bare
        method.constraints, method.drop_gates = self.lesson.constraints, self.lesson.drop_gates
        return method

    def _rebuilt(self) -> tuple[Method, Any]:
        method = self._method()
        method.recall(self.state.get("layout") or first_layout(self.lesson.init, self.state.get("plan", [])))
        trained = to_device(with_extras(method.build(self.lesson.block_graph, self.lesson.block_graph, None), method))
        method.load_states(self.state["best"].get("parts", {}))
        trained.load_state_dict(self.state["best"]["weights"])
        return method, trained

    def _save(self, **changes: Any) -> None:
        self.state |= changes
        write_progress(self.path, self.state)
