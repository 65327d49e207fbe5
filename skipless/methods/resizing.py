"""Neural Rejuvenation (Qiao et al., 2019) and its relatives: score the channels, drop the weak, spend what is freed."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from skipless import ranks
from skipless.compress.allocation import peak_allowed
from skipless.compress.refitting import refitting_readers
from skipless.compress.resizer import NEW_GAMMA, Change
from skipless.compress.widths import Measure, WidthAllocator
from skipless.errors import InputError
from skipless.graph.channels import Channels
from skipless.graph.utilisation import DEAD
from skipless.methods.base import MethodContext, NotNegative, Positive, Terms
from skipless.methods.importance import SCORES, scanned
from skipless.methods.pruning import PruningMethod
from skipless.progress import log

CHECKS = 30  # Of the utilisation, before a deadline.
PUBLISHED_FALL = 0.01  # Δr
SCANNED_IMAGES = 32
RECENT_IMAGES, RECENT_VALUES = 1024, 12_000_000  # The latest inputs, on which a resize is refitted.
WARM_SURVIVORS = 0.97  # Of the budget, by default: a warm start has no dead channels to give up.

Score = Literal["gamma", "l1", "gradient"]
Penalty = Literal["adaptive", "even", "cost", "none"]
Regrowth = Literal["widen", "restart", "none"]
Rounds = Annotated[int, Field(ge=1, le=100)]
Deadline = Annotated[float, Field(gt=0, lt=1)] | None


@dataclass(eq=False, kw_only=True)
class NeuralRejuvenation(PruningMethod):
    name = "neural-rejuvenation"
    resizes = True

    score: Score = "gamma"
    penalty: Penalty = "adaptive"
    regrowth: Regrowth = "widen"
    strength: NotNegative = 5e-5  # λ, or Δλ if the penalty is adaptive.
    measure: Measure = "macs"
    threshold: Positive | None = None  # The share of the original cost that survives.
    spare: Annotated[float, Field(ge=0, le=4)] = 0.25
    by: Deadline = 1 / 3
    rounds: Rounds = 1
    rescale: bool = True
    cross: Literal["connected", "apart", "cross-attention"] = "connected"

    def check(self) -> None:
        super().check()
        if self.score != "gamma" and (self.penalty != "none" or self.by is None):
            raise InputError(
                f"A penalty works on γ, so score={self.score!r} needs penalty='none' and a deadline. Give both."
            )
        if self.cross == "cross-attention" and self.rounds > 1:
            raise InputError("Cross-attention tells only two kinds of channel apart. Give rounds=1, or another cross.")
        if self.threshold is not None and self.regrowth != "widen":
            raise InputError(
                f"{self.name} regrows nothing beyond what it had, so it takes no threshold. Give a budget."
            )

    def spare_width(self) -> float:
        return self.spare

    def after_attach(self, context: MethodContext, watched: Collection[str]) -> None:
        source = context.source
        self.find_layers(context, watched, self.score == "gamma")
        if not self.channels.layers:
            raise InputError(
                f"{self.name} goes by BatchNorm's γ, and no layer that can be resized has one. Use l1-pruning or "
                "random-out, or add residual-distillation or cut, which put BatchNorm in."
                if Channels(context.student, source.example(), watched).layers
                else f"{self.name} finds no layer to resize: adds, groups or gates tie all their channels together. "
                "Add residual-distillation or cut, or use magnitude-pruning."
            )
        peak = peak_allowed(source, context.budget, context.constraints)
        self.allocator = WidthAllocator(
            self.channels, source.cost, context.budget, peak, self.measure, context.constraints
        )
        self.goal = self._goal(WARM_SURVIVORS if context.warm else 0.5)
        self.recent: deque[Tensor] = deque()
        self.notes = {"round": 0, "survivors": self.resizer.widths(), "utilisation": 1.0} | self._new_round()
        for layer in self.resizer.layers if context.warm else ():
            if layer.scalable:  # Read by weights of equal length, a channel's γ is its effect.
                lengths = self.resizer.outgoing(layer).detach()
                self.resizer.scale(layer, (lengths / lengths.mean()).nan_to_num(1).clamp_min(1e-3))

    def watch(self) -> AbstractContextManager[Any]:
        def note(_: Any, args: tuple[Any, ...]) -> None:
            if not (args and len(x := args[0]) and torch.is_grad_enabled()):
                return
            room = max(1, min(RECENT_IMAGES, RECENT_VALUES // x[0].numel()))
            if self.recent and self.recent[0].shape[1:] != x.shape[1:]:
                self.recent.clear()
            self.recent.append(x[:room].detach().clone())
            while sum(map(len, self.recent)) > room:
                self.recent.popleft()

        return super().watch() if self._done else self.resizer.network.register_forward_pre_hook(note)

    def penalty_loss(self) -> Terms:
        if self.penalty == "none" or self._done:
            return {}
        gammas = (self.resizer.weight(layer.norm).float().abs().sum() for layer in self.resizer.layers)
        weighted = [price * each for price, each in zip(self.notes["prices"], gammas, strict=True)]
        return {"sparsity": self.notes["strength"] * torch.stack(weighted).sum()}

    def after_step(self, optimisers: Sequence[Optimizer]) -> bool:
        notes, changed = self.notes, False
        if self.cross == "apart":
            self.resizer.keep_apart(notes["survivors"])
        if self._done:
            return False
        reached = False
        if self.score == "gamma" and not 0 <= self.progress - notes["checked"] < self._interval - 1e-9:
            reached = self._look()
        while not self._done and (reached or self.progress >= self._deadline - 1e-9):
            missed = self.by is None and not reached
            if missed:
                self._explain_miss()
            if not missed or self.unfinished():
                self._resize(optimisers, self.allocator.budget if missed else self.goal)
                changed = True
            self.notes |= {"round": self.rounds if missed else self.notes["round"] + 1} | self._new_round()
            reached = False
        return changed

    def after_epoch(self) -> None:
        self.recent.clear()  # The user's images stay out of checkpoints.

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        if self.cross == "cross-attention":
            self.resizer.attend(self.notes["survivors"])

    def unfinished(self) -> str | None:
        if self.allocator.fits(widths := self.resizer.widths()):
            return None
        return (
            f"The network has not been resized yet, and costs {self.allocator.budget_for(widths):.2f} times the "
            "original. Train on to the end of the run, or use a later checkpoint."
        )

    def forks(self) -> bool:
        return self.cross == "cross-attention" and any(self.resizer.crossings(self.notes["survivors"]))

    def metrics(self) -> dict[str, Tensor]:
        metrics = {
            "utilisation": self.notes["utilisation"],
            "sparsity_lambda": self.notes["strength"] * (not self._done),
        }
        return {name: torch.tensor(value) for name, value in metrics.items() if self.score == "gamma"}

    @property
    def _done(self) -> bool:
        return self.notes["round"] >= self.rounds

    @property
    def _deadline(self) -> float:
        return 1.0 if self.by is None else self.by * (self.notes["round"] + 1) / self.rounds

    @property
    def _interval(self) -> float:
        """Δt, as a share of the run."""
        return 1 / (self.epochs or 100) if self.by is None else self.by / self.rounds / CHECKS

    def _goal(self, usual: float) -> float:
        """The share of the original cost that survives."""
        allocator, floors = self.allocator, self.allocator.floors()
        if not allocator.fits(allocator.aligned(floors)):
            raise InputError(
                f"A budget of {allocator.budget:g} is too low for {self.name}, as part of the network cannot be "
                f"resized. Give at least {_up(allocator.budget_for(allocator.aligned(floors)))}."
            )
        least, most = allocator.share(floors), min(allocator.budget, allocator.share(self.resizer.widths()))
        if self.threshold is not None and not least <= self.threshold < most:
            nearest = _up(least) if self.threshold < least else math.ceil(100 * most - 1) / 100
            cause = "part of the network cannot be resized" if self.threshold < least else "that frees nothing"
            raise InputError(
                f"{self.name} cannot work to threshold={self.threshold:g}: {cause}. The nearest is {nearest:g}."
            )
        return (self.threshold or max(least, usual * most)) if self.regrowth == "widen" else allocator.budget

    def _new_round(self) -> dict[str, Any]:
        strength = 0.0 if self.penalty == "adaptive" else self.strength
        return {"strength": strength, "prices": self._prices(self.resizer.widths()), "checked": self.progress}

    def _prices(self, widths: list[int]) -> list[float]:
        """The penalty's weight on each layer. MorphNet's is the cost of a channel."""
        return self._channel_costs(widths) if self.penalty == "cost" else [1.0] * len(widths)

    def _channel_costs(self, widths: list[int]) -> list[float]:
        """What one more channel would cost in each layer, with a mean of 1."""
        wider = ([width + (at == place) for at, width in enumerate(widths)] for place in range(len(widths)))
        extra = torch.tensor(
            [self.allocator.share(each) for each in wider], dtype=torch.float64
        ) - self.allocator.share(widths)
        return (extra / extra.mean()).tolist()

    def _scores(self) -> list[Tensor]:
        return [SCORES[self.score](self.resizer, layer) for layer in self.resizer.layers]

    def _look(self) -> bool:
        """Adapt the penalty to the utilisation. True if that has fallen far enough."""
        notes, allocator, scores = self.notes, self.allocator, self._scores()
        live, whole = _live(scores), allocator.share(self.resizer.widths())
        utilisation = allocator.share(live) / whole
        wanted = PUBLISHED_FALL if self.by is None else (1 - self.goal / whole) / CHECKS
        if self.penalty == "adaptive" and notes["utilisation"] - utilisation < wanted:
            notes["strength"] += self.strength
        notes |= {"checked": self.progress, "utilisation": utilisation, "prices": self._prices(live)}
        # One that only prunes gives its penalty all the time, though it may be within the budget from the start.
        return allocator.share(live) <= self.goal and (self.by is None or self.regrowth == "widen")

    @torch.no_grad()
    def _resize(self, optimisers: Sequence[Optimizer], share: float) -> None:
        allocator, resizer, before, scores = self.allocator, self.resizer, self.resizer.widths(), self._scores()
        x = torch.cat([*self.recent]).to(resizer.weight(resizer.layers[0].members[0])) if self.recent else None
        with ranks.together():  # Their batches and BatchNorm statistics differ.
            worth = scores
            if self.score == "l1" and x is not None:
                harms = scanned(resizer, scores, x[-SCANNED_IMAGES:])
                worth = list(map(torch.div, harms, self._channel_costs(before), strict=True))
            scores, worth = ranks.first([[each.cpu() for each in part] for part in (scores, worth)])
            speaks = not ranks.own()
        alive = [
            max(pair) for pair in zip(_live(scores), map(min, allocator.floors(), before, strict=True), strict=True)
        ]
        counts = list(map(min, allocator.strongest(worth, share), alive, strict=True))
        if self.regrowth == "none":
            widths = allocator.widened(counts, counts, allocator.aligned(alive))
            counts = list(map(min, widths, before, strict=True))
        else:
            widths = allocator.widened(counts, counts if self.regrowth == "widen" else before)
        for layer, score in zip(resizer.layers, scores, strict=True):
            if self.rescale and layer.scalable:
                gamma = resizer.weight(layer.norm).abs()
                resizer.scale(layer, (NEW_GAMMA / gamma).clamp(1, 1e4).where(score.to(gamma.device) >= DEAD, 1))
        kept = [score.topk(count).indices.sort().values for score, count in zip(scores, counts, strict=True)]
        rows = {layer.members[0]: each for layer, each in zip(resizer.layers, kept, strict=True)}
        read = widths if self.cross == "connected" else counts  # The refit may lean on new channels only then.
        with ranks.together(), nullcontext() if x is None or counts == before else refitting_readers(resizer, x, rows):
            resizer.resize(list(map(Change, kept, read, strict=True)), optimisers, self.notes["round"])
        if read != widths:
            grown = [Change(torch.arange(count), width) for count, width in zip(counts, widths, strict=True)]
            resizer.resize(grown, optimisers, self.notes["round"])
        self.notes |= {"survivors": counts, "utilisation": 1.0}
        if self.cross == "cross-attention":
            resizer.attend(counts)
        if speaks:
            log.info(
                "skipless: %s kept %d of %d channels and added %d, for %.3f times the original %s.",
                *(
                    self.name,
                    sum(counts),
                    sum(before),
                    sum(widths) - sum(counts),
                    allocator.share(widths),
                    self.measure,
                ),
            )

    def _explain_miss(self) -> None:
        log.warning(
            "skipless: %s never reached its threshold of %.2f, so %s. The nearest that it reached is %s. Give that, "
            "a larger strength or more steps, or a deadline such as by=0.33.",
            self.name,
            self.goal,
            "it only cut the network to its budget, at the end" if self.unfinished() else "the widths stayed",
            _up(self.allocator.share(_live(self._scores()))),
        )


def _live(scores: list[Tensor]) -> list[int]:
    return [max(1, count) for count in torch.stack([(score >= DEAD).sum() for score in scores]).tolist()]


def _up(share: float) -> float:
    return math.ceil(100 * share) / 100


@dataclass(eq=False, kw_only=True)
class NetworkSlimming(NeuralRejuvenation):
    """Liu et al., 2017."""

    name = "network-slimming"

    penalty: Penalty = "even"
    regrowth: Regrowth = "none"
    strength: NotNegative = 1e-4
    rescale: bool = False


@dataclass(eq=False, kw_only=True)
class MorphNet(NetworkSlimming):
    """Gordon et al., 2018."""

    name = "morphnet"

    penalty: Penalty = "cost"
    regrowth: Regrowth = "widen"


@dataclass(eq=False, kw_only=True)
class L1Pruning(NetworkSlimming):
    """Li et al., 2017."""

    name = "l1-pruning"

    score: Score = "l1"
    penalty: Penalty = "none"


@dataclass(eq=False, kw_only=True)
class RandomOut(L1Pruning):
    """Cohen et al., 2016."""

    name = "random-out"

    score: Score = "gradient"
    regrowth: Regrowth = "restart"
    rounds: Rounds = 3
