"""How each kind of run is optimised: batch size, optimiser and step-size schedule."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from skipless.training.hardware import best_device


@dataclass(frozen=True)
class Regime:
    optimiser: torch.optim.Optimizer
    lr: float
    schedule: Callable[[float], float]  # From the share of the run that is done to the share of `lr`.
    uses_labels: bool = True
    train_mode: bool = True


def batch_size(small: bool, published: bool = False) -> int:
    gpu = best_device().type == "cuda"
    if small:
        return 128 if published or gpu else 64
    return 64 if gpu else 24


def warm_up_and_decay(progress: float) -> float:
    return min(1.0, 0.1 + progress / 0.03) * (1 - progress)


def from_scratch(parameters: Iterable[tuple[str, nn.Parameter]], small: bool, batch: int) -> Regime:
    lr = 0.1 * batch / 128
    return Regime(_sgd(parameters, lr, 5e-4 if small else 1e-4), lr, warm_up_and_decay)


def fine_tuning(network: nn.Module, small: bool) -> Regime:
    lr = 1e-3 if small else 1e-4
    return Regime(torch.optim.AdamW(network.parameters(), lr, fused=True), lr, warm_up_and_decay)


def published(parameters: Iterable[tuple[str, nn.Parameter]], small: bool, batch: int) -> Regime:
    """Residual Distillation's, as its authors' scripts set it, with the milestones as shares of the run."""
    lr, decay, milestones = (0.1, 5e-4, (0.5, 0.75)) if small else (0.2 * batch / 512, 1e-4, (0.25, 0.5, 0.75))
    return Regime(_sgd(parameters, lr, decay), lr, lambda done: math.prod(0.1 for mark in milestones if done >= mark))


def _sgd(parameters: Iterable[tuple[str, nn.Parameter]], lr: float, decay: float) -> torch.optim.SGD:
    decayed: list[nn.Parameter] = []
    dirac: list[nn.Parameter] = []
    for name, parameter in parameters:
        (dirac if name.endswith((".a", ".b")) else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed, "weight_decay": decay}, {"params": dirac}]
    return torch.optim.SGD(groups, lr, momentum=0.9, nesterov=True, foreach=True)
