"""Phasing out (Monti, Tootoonian and Cao, 2018): a block computes `F(x) + (1 − α)·x`, and α is driven to 1.

A trained branch is useless without its skip, so from trained weights α leads from the whole block to its warm start.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from skipless.compress.plan import Plan
from skipless.errors import InputError
from skipless.methods.base import NotNegative, Share, TeacherlessMethod, Terms
from skipless.methods.fading import Fading
from skipless.nn.fading import Fade
from skipless.rewrite.block_graph import BlockGraph

SNAP = 0.99  # An α that gets this far is 1 from then on.


@dataclass(eq=False, kw_only=True)
class PhaseOut(Fading, TeacherlessMethod):
    """With `multiplier`, α descends `L + λ·(α − 1) + damping/2·(α − 1)²` and the schedule is only its deadline."""

    name = "phase-out"

    per: Literal["network", "block", "channel"] = "block"
    schedule: Literal["linear", "cosine", "blockwise"] = "linear"
    begin: Share = 0.0
    until: Share = 0.5
    multiplier: bool = True
    rate: NotNegative = 1e-3  # η
    damping: NotNegative = 0.0

    def check(self) -> None:
        super().check()
        if self.begin >= self.until:
            raise InputError(
                f"phase-out cannot have begin={self.begin:g} and until={self.until:g}. Give a later until."
            )
        if (self.per, self.schedule) == ("network", "blockwise"):
            raise InputError("phase-out cannot go block by block with one α for the network. Give per='block'.")

    def start(self, source: BlockGraph) -> nn.Module:
        return self.faded(source, self._fades())

    def fades_to_warm_start(self) -> bool:
        return not self.published

    def around(self, source: BlockGraph, plan: Plan, fitted: nn.Module) -> nn.Module:
        return self.cross_faded(source, plan, fitted, self._fades())

    def _fades(self) -> Callable[[int], Fade]:
        shared = Fade(1, self.multiplier)
        if self.per == "network":
            return lambda _: shared
        return lambda channels: Fade(channels if self.per == "channel" else 1, self.multiplier)

    def deadline(self, position: int) -> float:
        done = min(1.0, max(0.0, (self.progress - self.begin) / (self.until - self.begin)))
        if self.schedule == "blockwise":
            return done * len(self.fades) - position
        return done if self.schedule == "linear" else (1 - math.cos(math.pi * done)) / 2

    @torch.no_grad()
    def advance(self) -> None:
        super().advance()
        for fade in self.fades:
            fade.floor.masked_fill_(fade.alpha >= SNAP, 1)
            if fade.learned is not None:
                fade.learned.copy_(fade.alpha)
                fade.multiplier.add_(fade.learned - 1, alpha=self.rate)

    def penalty_loss(self) -> Terms:
        if not self.multiplier:
            return {}
        gaps = torch.cat([fade.alpha for fade in self.fades]) - 1
        return {"constraint": (gaps * (self._multipliers() + self.damping / 2 * gaps)).sum()}

    def metrics(self) -> dict[str, Tensor]:
        return super().metrics() | ({"lambda": self._multipliers().float().mean()} if self.multiplier else {})

    def _multipliers(self) -> Tensor:
        return torch.cat([fade.multiplier for fade in self.fades])


@dataclass(eq=False, kw_only=True)
class PublishedPhaseOut(PhaseOut):
    """The option under a name of its own, for the command line."""

    name = "published-phase-out"

    published: bool = True
