"""How each kind of run is optimised: batch size, optimiser and step-size schedule."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import ConfigDict, with_config
from torch import nn

from skipless import ranks
from skipless.methods.base import NotNegative, Positive, Share, undecayed
from skipless.methods.runner import MethodRunner
from skipless.training.hardware import best_device


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class OptimizerConfig:
    """The fields are those of a recipe's `optimiser`."""

    name: Literal["sgd", "adamw", "muon"]
    lr: Positive | None = None  # Muon's is probed if there is none.
    weight_decay: NotNegative = 0.0
    momentum: Share = 0.9
    nesterov: bool = True
    schedule: Literal["linear", "cosine", "steps"] = "linear"
    milestones: tuple[Share, ...] = (0.5, 0.75)  # As shares of the run.
    factor: Positive = 0.1

    def __post_init__(self) -> None:
        if self.lr is None and self.name != "muon":
            raise ValueError(f"{self.name} needs a step size. Add lr")

    def share(self, progress: float) -> float:
        """Of the step size, when so much of the run is done."""
        if self.schedule == "steps":
            return math.prod(self.factor for mark in self.milestones if progress >= mark)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return min(1.0, 0.1 + progress / 0.03) * (1 - progress)

    def optimiser(self, trained: nn.Module) -> torch.optim.Optimizer:
        assert self.lr is not None
        exempt = undecayed(trained)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained.parameters() if p not in exempt], "weight_decay": self.weight_decay},
            {"params": [p for p in trained.parameters() if p in exempt], "weight_decay": 0},
        ]
        if self.name == "adamw":
            return torch.optim.AdamW([group for group in groups if group["params"]], self.lr, fused=True)
        return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.nesterov and self.momentum > 0, fused=True)


def default_batch_size(small: bool, published: bool = False) -> int:
    """For each rank."""
    gpu = best_device().type == "cuda"
    if small:
        return 128 if published or gpu else 64
    return 24 if not gpu else 128 if torch.cuda.get_device_properties(best_device()).total_memory > 30e9 else 64


def default_optimizer(method: MethodRunner | None, small: bool, batch: int) -> OptimizerConfig:
    batch *= ranks.count()
    if method is not None and method.init == "dirac":
        return published(small, batch)
    if method is None or (method.keeps_skips and not method.warm):
        return OptimizerConfig("sgd", 0.1 * batch / 128, 5e-4 if small else 1e-4)
    if not method.warm or method.keeper:
        return OptimizerConfig("adamw", 5e-3 if small else 5e-4, 0.05)
    if method.bare:
        return OptimizerConfig("muon")
    # Matched blocks hold a warm start in place; labels and logits alone let large steps undo it.
    return OptimizerConfig("adamw", (1.5e-3 if method.matches_blocks else 1e-4) * (1 if small else 0.1))


def fine_tuning(small: bool) -> OptimizerConfig:
    return OptimizerConfig("adamw", 1e-3 if small else 1e-4, 0.01)


def published(small: bool, batch: int) -> OptimizerConfig:
    """Residual Distillation's, as its authors' scripts set it."""
    lr, decay, milestones = (0.1, 5e-4, (0.5, 0.75)) if small else (0.2 * batch / 512, 1e-4, (0.25, 0.5, 0.75))
    return OptimizerConfig("sgd", lr, decay, schedule="steps", milestones=milestones)
