"""Tailor (Weng et al., 2023): one skip goes every few epochs, from the input side, under the teacher's logits."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from skipless.methods.base import Decision, DistillationMethod, Positive, Share, Terms
from skipless.methods.distances import square_error
from skipless.methods.fading import Fading
from skipless.methods.teacher_runner import ForwardPair
from skipless.nn.fading import Fade
from skipless.nn.modes import tensors_in
from skipless.rewrite.block_graph import BlockGraph


@dataclass(eq=False, kw_only=True)
class Tailor(Fading, DistillationMethod):
    name = "tailor"
    decides = frozenset({Decision.SKIPS, Decision.OUTPUTS})

    every: Positive = 3.0  # Epochs; less where the last skip would otherwise go after `until`.
    until: Share = 0.5
    weight: Share = 0.35

    def start(self, source: BlockGraph) -> nn.Module:
        return self.faded(source, lambda _: Fade(1, learned=False))

    def deadline(self, position: int) -> float:
        gap = min(self.until / len(self.fades), self.every / self.epochs if self.epochs else math.inf)
        return float(self.progress >= gap * (position + 1) - 1e-9)

    def distillation_loss(self, pair: ForwardPair) -> Terms:
        pairs = zip(tensors_in(pair.output), tensors_in(pair.teacher_output), strict=True)
        errors = torch.stack([square_error(output.float(), answer) for output, answer in pairs])
        return {"logits": self.weight * errors.mean()}

    def task_weight(self) -> float:
        return 1 - self.weight
