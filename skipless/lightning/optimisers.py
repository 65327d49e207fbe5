"""Fitting a method's parameters into the optimiser that a user made."""

from collections.abc import Sequence

import torch
from torch import nn, optim

_KNOWN_DECAY = (optim.SGD, optim.Adam, optim.NAdam, optim.RAdam, optim.RMSprop)  # AdamW is an Adam.


def add_parameters(
    optimisers: Sequence[optim.Optimizer], module: nn.Module, student: nn.Module, extras: nn.Module
) -> None:
    groups = [group["params"] for optimiser in optimisers for group in optimiser.param_groups]
    held, current = {parameter for group in groups for parameter in group}, set(module.parameters())
    # A group of their own would not be known to the schedulers.
    groups[0] += [p for p in extras.parameters() if p.requires_grad and p not in held]
    if held.isdisjoint(student.parameters()):  # It was made for the old network, whose step size the student takes.
        old = next((group for group in groups if not current.issuperset(group)), groups[0])
        old += [p for p in student.parameters() if p.requires_grad]


@torch.no_grad()
def cancel_decay(optimiser: optim.Optimizer, exempt: set[nn.Parameter]) -> None:
    """Offset the weight decay that the coming step applies to these parameters."""
    for group in optimiser.param_groups if isinstance(optimiser, _KNOWN_DECAY) else []:
        decay = group["weight_decay"]
        for parameter in exempt.intersection(group["params"]) if decay else ():
            if parameter.grad is not None and group.get("decoupled_weight_decay"):
                parameter.div_(1 - group["lr"] * decay)
            elif parameter.grad is not None:
                parameter.grad.sub_(parameter, alpha=decay)
