"""One size of student: its start, its training and its checkpoint."""

import copy
import math
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.compress.allocation import Constraints
from skipless.compress.plan import Plan, as_stored
from skipless.config import Duration, TrainConfig
from skipless.data.images import Images
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.methods.combining import from_names
from skipless.methods.runner import MethodRunner
from skipless.nn.folding import folded_copy
from skipless.nn.modes import evaluating, tensors_in
from skipless.progress import log, progress_bar
from skipless.rewrite.block_graph import BlockGraph
from skipless.tasks import Classification, Comparison, Score, Task
from skipless.training.clock import Elapsed
from skipless.training.loader import TrainLoader
from skipless.training.optimizers import default_optimizer
from skipless.training.run_folder import Run

if TYPE_CHECKING:
    from skipless.training.cluster import Cluster


@dataclass(frozen=True)
class SearchContext:
    """What all the students of a run share."""

    teacher: BlockGraph
    task: Task
    config: TrainConfig
    constraints: Constraints
    drop_gates: bool
    loader: TrainLoader
    val: Images
    run: Run
    cluster: Cluster | None  # None if there are no steps to take.

    @cached_property
    def teacher_outputs(self) -> list[Tensor]:
        return self.outputs(self.teacher.model)[0]

    def outputs(self, network: nn.Module) -> tuple[list[Tensor], Tensor | None]:
        """On the validation images, with their labels."""
        outputs, labels = [], []
        with evaluating(network):
            for pixels, batch_labels in self.val.batches():
                x = self.val.normalise(pixels).to(self.teacher.device, self.teacher.dtype, copy=True)
                outputs.append([torch.atleast_1d(y).cpu() for y in tensors_in(network(x))])
                labels += [] if batch_labels is None else [batch_labels]
        joined = [torch.cat(each) for each in zip(*outputs, strict=True)]
        return ranks.first((joined, torch.cat(labels) if labels else None))


class GivenStart(NamedTuple):
    """A network that is fitted already, in the place of a warm start."""

    title: str
    key: str  # Names its checkpoint.
    plan: Plan
    network: nn.Module


class Student:
    def __init__(self, context: SearchContext, ratio: float, given: GivenStart | None = None) -> None:
        self.context, self.ratio, self.given = context, ratio, given
        self.title = given.title if given else f"Student at {ratio:g}×"
        self.name = f"student-{given.key if given else format(ratio, 'g')}"
        self.checkpoint = context.run.checkpoint(self.name)

    @property
    def score(self) -> Score | None:
        """Of the best weights so far, on the validation images."""
        if "score" not in (best := self.checkpoint.best):
            return None
        return Score(best["loss"], best.get("summary", ""), best["score"] and Comparison(**best["score"]))

    def best(self) -> nn.Module:
        method, trained = self._rebuilt()
        return method.convert(trained.network)

    def fit(self, share: float, elsewhere: Elapsed) -> None:
        """Start if need be, then train on `share` of what is left of the run's duration."""
        duration, checkpoint = self.context.run.duration, self.checkpoint
        if checkpoint.finished == asdict(duration):
            return
        torch.manual_seed(self.context.config.seed + checkpoint.elapsed.steps)
        if not checkpoint.best:
            self._start()
        if not checkpoint.live:
            checkpoint.start = checkpoint.elapsed
        left = duration.amount - (elsewhere + checkpoint.start).of(duration)
        if checkpoint.live or left > 0.01 * duration.amount:
            self._train(replace(duration, amount=checkpoint.start.of(duration) + share * left))
        if self.score is None:  # Its skips or channels never went, as it had no steps or they diverged.
            method, trained = self._rebuilt()
            method.end()
            self._keep_if_best(
                method,
                trained,
                "pruned at once" if method.resized else "with its skips cut" if method.keeper else "untrained",
            )
        checkpoint.live, checkpoint.finished = {}, asdict(duration)
        checkpoint.save()

    def _start(self) -> None:
        method, began, teacher = self._method(), time.perf_counter(), self.context.teacher
        with progress_bar(f"{self.title}, {'warm start' if method.warm else 'start'}") as show:
            if self.given is None:
                network = method.build(teacher, teacher, self.context.loader.calibration(), show)
            else:
                method.plan = as_stored(self.given.plan)
                (network := method.build(teacher, teacher, None)).load_state_dict(self.given.network.state_dict())
        self.checkpoint.notes["start_seconds"] = time.perf_counter() - began
        self.checkpoint.layout, trained = method.layout(), method.with_extras(network).to(teacher.device)
        if method.why_unfinished(network):
            self.checkpoint.best = {"weights": copy.deepcopy(trained.state_dict()), "loss": math.inf}
        else:
            self._keep_if_best(method, trained, "untrained")
        self.checkpoint.save()

    def _train(self, end: Duration) -> None:
        from skipless.training.trainer import Trainer  # Lightning takes seconds to import.

        (method, trained), context, loader = self._rebuilt(), self.context, self.context.loader
        assert context.cluster is not None
        optimizer_config = default_optimizer(method, loader.images.small, loader.batch_size)
        where = (context.cluster, self.checkpoint, context.run.new_log(self.name))
        trainer = Trainer(f"{self.title}, training", trained.network, method, optimizer_config, loader, *where)
        if not trainer.fit(end):
            log.warning("%s: the loss stopped being finite, so the earlier weights stay.", self.title)
            return
        before, epochs = self.checkpoint.best["weights"], self.checkpoint.elapsed.epochs
        start_was_scored = self.score is not None
        self._keep_if_best(method, trained, f"after {epochs:.1f} epochs at step size {trainer.optimizer_config.lr:.1e}")
        if not method.bare or method.resized:
            return
        # Over a few hundred steps, noise can outweigh what was learnt; half the way has a quarter of its harm.
        steps_back = {"averaged with its start": 0.5} | ({} if start_was_scored else {"untrained": 1.0})
        for when, share in steps_back.items():
            with torch.no_grad():
                for name, parameter in trained.named_parameters():
                    parameter.lerp_(before[name].to(parameter), share)
            self._keep_if_best(method, trained, when)

    def _keep_if_best(self, method: MethodRunner, trained: Any, when: str) -> None:
        """By the task's loss on the validation images, or by cross-entropy if nothing teaches."""
        context, teacher = self.context, self.context.teacher
        outputs, labels = context.outputs(trained.network)
        score = context.task.score(context.teacher_outputs, outputs, labels)
        log.info("%s, %s: %s.", self.title, when, score.summary)
        if (found := score.comparison) is not None:
            macs = graph_cost(trace(folded_copy(trained.network), teacher.example())).macs
            sizes = {"budget": self.ratio, "macs_ratio": macs / teacher.cost.macs, "weights": when}
            self.checkpoint.scores.append(
                sizes | {"divergence": score.loss, "drop": found.drop, "agreement": found.agreement}
            )
        loss = (
            score.loss
            if labels is None or method.distills
            else F.cross_entropy(outputs[0], labels).nan_to_num(1e9).item()
        )
        if loss < self.checkpoint.best.get("loss", math.inf):
            self.checkpoint.best = {"weights": copy.deepcopy(trained.state_dict()), "parts": method.states()}
            self.checkpoint.best |= {"loss": loss, "summary": score.summary, "score": found and asdict(found)}

    def _method(self) -> MethodRunner:
        method = from_names(self.context.config.methods, init=self.context.config.init, budget=self.ratio)
        method.logits = isinstance(self.context.task, Classification)
        method.bare = method.can_be_bare
        method.constraints, method.drop_gates = self.context.constraints, self.context.drop_gates
        return method

    def _rebuilt(self) -> tuple[MethodRunner, Any]:
        method, teacher = self._method(), self.context.teacher
        assert self.checkpoint.layout is not None
        method.recall(self.checkpoint.layout)
        trained = method.with_extras(method.build(teacher, teacher, None)).to(teacher.device)
        method.load_states(self.checkpoint.best.get("parts", {}))
        trained.load_state_dict(self.checkpoint.best["weights"])
        return method, trained
