"""Neural Rejuvenation (Qiao et al., 2019) and its relatives: score the channels, drop the weak, spend what is freed."""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from skipless import ranks
from skipless.errors import InputError
from skipless.graph.channels import Channels
from skipless.graph.utilisation import DEAD
from skipless.methods.channel_scores import SCORES, scanned
from skipless.methods.part import NotNegative, Positive, Setting, Terms
from skipless.methods.reclaiming import Reclaiming
from skipless.methods.rewiring import NEW_GAMMA, Change
from skipless.narrowing.allocation import peak_allowed
from skipless.narrowing.widths import Measure, Room

CHECKS = 30  # Of the utilisation, before a deadline.
FADING = 0.5  # The share of the time to a deadline in which the weakest channels are faded out.
PUBLISHED_FALL = 0.01  # Δr
SCANNED_IMAGES = 32

Score = Literal["gamma", "l1", "gradient"]
Penalty = Literal["adaptive", "even", "cost", "none"]
Regrowth = Literal["widen", "restart", "none"]
Rounds = Annotated[int, Field(ge=1, le=100)]
Deadline = Annotated[float, Field(gt=0, lt=1)] | None

log = logging.getLogger("skipless")


@dataclass(eq=False, kw_only=True)
class NeuralRejuvenation(Reclaiming):
    name = "neural-rejuvenation"
    resizes = True

    score: Score = "gamma"
    penalty: Penalty = "adaptive"
    regrowth: Regrowth = "widen"
    strength: NotNegative = 5e-5  # λ, or Δλ if the penalty is adaptive.
    measure: Measure = "macs"
    threshold: Positive | None = None  # The share of the original cost that survives; by default half the budget.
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

    def settle_in(self, setting: Setting, watched: Collection[str]) -> None:
        source = setting.source
        self.find_layers(setting, watched, self.score == "gamma")
        if not self.channels.layers:
            raise InputError(
                f"{self.name} goes by BatchNorm's γ, and no layer that can be resized has one. Use l1-pruning or "
                "random-out, or add residual-distillation or cut, which put BatchNorm in."
                if Channels(setting.student, source.example(), watched).layers
                else f"{self.name} finds no layer to resize: adds, groups or gates tie all their channels together. "
                "Add residual-distillation or cut, or use magnitude-pruning."
            )
        peak = peak_allowed(source, setting.budget, setting.chip)
        self.room = Room(self.channels, source.cost, setting.budget, peak, self.measure, setting.chip)
        self.goal = self._goal()
        self.input: Tensor | None = None  # The latest, for the sensitivity scan.
        self.notes = {"round": 0, "survivors": self.wiring.widths(), "utilisation": 1.0} | self._new_round()
        for layer in self.wiring.layers if setting.warm else ():
            if layer.scalable:  # Read by weights of equal length, a channel's γ is its effect.
                lengths = self.wiring.outgoing(layer).detach()
                self.wiring.scale(layer, (lengths / lengths.mean()).nan_to_num(1).clamp_min(1e-3))

    def watch(self) -> AbstractContextManager[Any]:
        def note(_: Any, args: tuple[Any, ...]) -> None:
            self.input = args[0][:SCANNED_IMAGES].detach().clone() if args else None

        return self.wiring.network.register_forward_pre_hook(note) if self.score == "l1" else super().watch()

    def own_terms(self) -> Terms:
        if self.penalty == "none" or self._done:
            return {}
        gammas = (self.wiring.weight(layer.norm).float().abs().sum() for layer in self.wiring.layers)
        weighted = [price * each for price, each in zip(self.notes["prices"], gammas, strict=True)]
        return {"sparsity": self.notes["strength"] * torch.stack(weighted).sum()}

    def after_step(self, optimisers: Sequence[Optimizer]) -> bool:
        notes, changed = self.notes, False
        if self.cross == "apart":
            self.wiring.keep_apart(notes["survivors"])
        if self._done:
            return False
        if self.by is not None and self.score == "gamma" and notes["staying"]:
            self._fade()
        reached, notes["stepped"] = False, self.progress
        if self.score == "gamma" and not 0 <= self.progress - notes["checked"] < self._interval - 1e-9:
            reached = self._look()
        while not self._done and (reached or self.progress >= self._deadline - 1e-9):
            missed = self.by is None and not reached
            if missed:
                self._explain_miss()
            if not missed or self.unfinished():
                self._resize(optimisers, self.room.budget if missed else self.goal)
                changed = True
            self.notes |= {"round": self.rounds if missed else self.notes["round"] + 1} | self._new_round()
            reached = False
        return changed

    def take_state(self, state: dict[str, Any]) -> None:
        super().take_state(state)
        if self.cross == "cross-attention":
            self.wiring.attend(self.notes["survivors"])

    def unfinished(self) -> str | None:
        if self.room.fits(widths := self.wiring.widths()):
            return None
        return (
            f"The network has not been resized yet, and costs {self.room.budget_for(widths):.2f} times the original. "
            "Train on to the end of the run, or use a later checkpoint."
        )

    def forks(self) -> bool:
        return self.cross == "cross-attention" and any(self.wiring.crossings(self.notes["survivors"]))

    def figures(self) -> dict[str, Tensor]:
        figures = {
            "utilisation": self.notes["utilisation"],
            "sparsity_lambda": self.notes["strength"] * (not self._done),
        }
        return {name: torch.tensor(value) for name, value in figures.items() if self.score == "gamma"}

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

    def _goal(self) -> float:
        """The share of the original cost that survives."""
        room, floors = self.room, self.room.floors()
        if not room.fits(room.aligned(floors)):
            raise InputError(
                f"A budget of {room.budget:g} is too low for {self.name}, as part of the network cannot be resized. "
                f"Give at least {_up(room.budget_for(room.aligned(floors)))}."
            )
        least, most = room.share(floors), min(room.budget, room.share(self.wiring.widths()))
        if self.threshold is not None and not least <= self.threshold < most:
            nearest = _up(least) if self.threshold < least else math.ceil(100 * most - 1) / 100
            cause = "part of the network cannot be resized" if self.threshold < least else "that frees nothing"
            raise InputError(
                f"{self.name} cannot work to threshold={self.threshold:g}: {cause}. The nearest is {nearest:g}."
            )
        return (self.threshold or max(least, most / 2)) if self.regrowth == "widen" else room.budget

    def _new_round(self) -> dict[str, Any]:
        strength = 0.0 if self.penalty == "adaptive" else self.strength
        when = dict.fromkeys(("checked", "stepped"), self.progress)
        return {"strength": strength, "prices": self._prices(self.wiring.widths()), "staying": [], **when}

    def _prices(self, widths: list[int]) -> list[float]:
        """The penalty's weight on each layer. MorphNet's is the cost of a channel."""
        return self._channel_costs(widths) if self.penalty == "cost" else [1.0] * len(widths)

    def _channel_costs(self, widths: list[int]) -> list[float]:
        """What one more channel would cost in each layer, with a mean of 1."""
        wider = ([width + (at == place) for at, width in enumerate(widths)] for place in range(len(widths)))
        extra = torch.tensor([self.room.share(each) for each in wider], dtype=torch.float64) - self.room.share(widths)
        return (extra / extra.mean()).tolist()

    def _scores(self) -> list[Tensor]:
        return [SCORES[self.score](self.wiring, layer) for layer in self.wiring.layers]

    def _look(self) -> bool:
        """Adapt the penalty to the utilisation. True if that has fallen far enough."""
        notes, room, scores = self.notes, self.room, self._scores()
        live, whole = _live(scores), room.share(self.wiring.widths())
        utilisation = room.share(live) / whole
        wanted = PUBLISHED_FALL if self.by is None else (1 - self.goal / whole) / CHECKS
        if self.penalty == "adaptive" and notes["utilisation"] - utilisation < wanted:
            notes["strength"] += self.strength
        notes |= {"checked": self.progress, "utilisation": utilisation, "prices": self._prices(live)}
        if self.by is not None and self._deadline - self.progress <= FADING * self.by / self.rounds:
            notes["staying"] = room.strongest(scores, self.goal)
        # One that only prunes gives its penalty all the time, though it may be within the budget from the start.
        return room.share(live) <= self.goal and (self.by is None or self.regrowth == "widen")

    def _fade(self) -> None:
        """A short run's penalty kills too few channels, so the weakest are brought to zero by the deadline."""
        left, before = (self._deadline - progress for progress in (self.progress, self.notes["stepped"]))
        factor = min(1.0, left / before) if left > 0 and before > 0 else 0.0
        for layer, count, score in zip(self.wiring.layers, self.notes["staying"], self._scores(), strict=True):
            self.wiring.scale(layer, torch.full_like(score, factor).index_fill(0, score.topk(count).indices, 1), False)

    @torch.no_grad()
    def _resize(self, optimisers: Sequence[Optimizer], share: float) -> None:
        room, wiring, before, scores = self.room, self.wiring, self.wiring.widths(), self._scores()
        with ranks.together():  # Their batches and BatchNorm statistics differ.
            worth = scores
            if self.input is not None:
                worth = list(
                    map(torch.div, scanned(wiring, scores, self.input), self._channel_costs(before), strict=True)
                )
            scores, worth = ranks.first([[each.cpu() for each in part] for part in (scores, worth)])
            speaks = not ranks.own()
        alive = [max(pair) for pair in zip(_live(scores), map(min, room.floors(), before, strict=True), strict=True)]
        counts = list(map(min, room.strongest(worth, share), alive, strict=True))
        if self.regrowth == "none":
            widths = room.widened(counts, counts, room.aligned(alive))
            counts = list(map(min, widths, before, strict=True))
        else:
            widths = room.widened(counts, counts if self.regrowth == "widen" else before)
        for layer, score in zip(wiring.layers, scores, strict=True):
            if self.rescale and layer.scalable:
                gamma = wiring.weight(layer.norm).abs()
                wiring.scale(layer, (NEW_GAMMA / gamma).clamp(1, 1e4).where(score.to(gamma.device) >= DEAD, 1))
        kept = [score.topk(count).indices.sort().values for score, count in zip(scores, counts, strict=True)]
        wiring.resize(list(map(Change, kept, widths, strict=True)), optimisers, self.notes["round"])
        self.notes |= {"survivors": counts, "utilisation": 1.0}
        if self.cross == "cross-attention":
            wiring.attend(counts)
        if speaks:
            log.info(
                "skipless: %s kept %d of %d channels and added %d, for %.3f times the original %s.",
                *(self.name, sum(counts), sum(before), sum(widths) - sum(counts), room.share(widths), self.measure),
            )

    def _explain_miss(self) -> None:
        log.warning(
            "skipless: %s never reached its threshold of %.2f, so %s. The nearest that it reached is %s. Give that, "
            "a larger strength or more steps, or a deadline such as by=0.33.",
            self.name,
            self.goal,
            "it only cut the network to its budget, at the end" if self.unfinished() else "the widths stayed",
            _up(self.room.share(_live(self._scores()))),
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
