"""Magnitude pruning (Han et al., 2015), and dense-sparse-dense training (Han et al., 2017)."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from skipless.compress.resizer import Change
from skipless.errors import InputError
from skipless.methods.base import MethodContext, Share
from skipless.methods.pruning import PruningMethod


@dataclass(eq=False, kw_only=True)
class MagnitudePruning(PruningMethod):
    """Between two shares of the run, each layer's smallest weights are held at zero."""

    name = "magnitude-pruning"

    sparsity: Share = 0.5
    begin: Share = 1 / 3
    until: Share = 1.0

    def check(self) -> None:
        super().check()
        if self.sparsity == 1:
            raise InputError(f"{self.name} would leave no weights at sparsity=1. Give less, such as 0.9.")
        if self.begin >= self.until:
            raise InputError(
                f"{self.name} cannot have begin={self.begin:g} and until={self.until:g}. Give a later until."
            )

    def suits_muon(self) -> bool:
        return False  # Its steps mix a layer's weights, which a mask would then cut apart.

    def after_attach(self, context: MethodContext, watched: Collection[str]) -> None:
        self.find_layers(context, watched)
        layers = [layer for layer in context.student.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        # The first layer and depthwise ones have few weights, and need them all.
        self.masked = [layer for layer in layers[1:] if layer.weight.shape[1] > 1 and layer.weight.requires_grad]
        self.notes, self.zeros = {"phase": "dense"}, list[Tensor]()

    def advance(self) -> None:
        """The pruned weights are those that are zero, so no mask needs to be stored."""
        self.zeros = [layer.weight == 0 for layer in self.masked] if self.notes["phase"] == "sparse" else []

    @torch.no_grad()
    def after_step(self, optimisers: Sequence[Optimizer]) -> bool:
        for layer, zeros in zip(self.masked, self.zeros, strict=False):
            layer.weight.masked_fill_(zeros, 0)
        changed = False
        if self.notes["phase"] == "dense" and self.progress >= self.begin:
            for layer in self.masked:
                weight = layer.weight.contiguous()
                layer.weight.mul_(prune.L1Unstructured(self.sparsity).compute_mask(weight, torch.ones_like(weight)))
            self.notes["phase"] = "sparse"
            while self.until == 1 and self._drop_loose_channels(optimisers):
                changed = True
        if self.notes["phase"] == "sparse" and self.progress >= self.until < 1:
            self.notes["phase"] = "dense again"
        self.advance()
        return changed

    def unfinished(self) -> str | None:
        waiting = self.until == 1 and self.notes["phase"] == "dense"
        return "The network has not been pruned yet. Train on, or use a later checkpoint." if waiting else None

    def _drop_loose_channels(self, optimisers: Sequence[Optimizer]) -> bool:
        """Those with no inputs or no outputs left."""
        resizer, changes = self.resizer, []
        for layer in resizer.layers:
            joined = resizer.weight(layer.members[0]).flatten(1).any(1) & (resizer.outgoing(layer) > 0)
            kept = joined.nonzero()[:, 0] if joined.any() else torch.arange(len(joined), device=joined.device)
            changes.append(Change(kept, len(kept)))
        if narrower := [change.width for change in changes] != resizer.widths():
            resizer.resize(changes, optimisers)
        return narrower


@dataclass(eq=False, kw_only=True)
class DSD(MagnitudePruning):
    """The pruned weights come back, from zero."""

    name = "dsd"

    sparsity: Share = 0.3
    until: Share = 2 / 3
