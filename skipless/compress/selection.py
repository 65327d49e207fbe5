"""Which of a layer's input channels it can best do without: group Optimal Brain Surgeon."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from skipless import ranks

ROUNDS = 16


def prune_in_rounds(
    covariance: Tensor,
    weights: Tensor,
    members: Tensor,
    count: int,
    first: tuple[int, int | None] = (0, None),
    rounds: int = ROUNDS,
) -> Iterator[tuple[Tensor, float]]:
    """Remove units in rounds until `count` are left, yielding the rest and the squared error that was added.

    The outputs are `features·weights`, and the features that stay are refitted. Row i of `members` lists the features
    of unit i. `first` is a number of units at the start and how many of those must stay, if that is fixed; both kinds
    then shrink in step.
    """
    order, size = members.flatten(), members.shape[1]
    inverse, weights = torch.cholesky_inverse(torch.linalg.cholesky(covariance[order][:, order])), weights[order]
    units, error = torch.arange(len(members), device=members.device), 0.0
    per_round, (boundary, quota) = math.ceil((len(units) - count) / rounds), first
    yield units, error
    while (n := len(units)) > count:
        own = inverse.view(n, size, n, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        grouped = weights.reshape(n, size, -1)
        harm = (grouped * (grouped / own if size == 1 else torch.linalg.solve(own, grouped))).sum((1, 2))
        left = max(count, n - per_round)
        if quota is None:
            kept = harm.topk(left).indices
        else:
            early = int((units < boundary).sum())
            share = min(early, max(round(left * quota / count), left - (n - early)))
            kept = torch.cat([harm[:early].topk(share).indices, early + harm[early:].topk(left - share).indices])
        stays = torch.zeros(n, dtype=torch.bool, device=units.device).index_fill_(0, kept, True)
        staying, gone = (side.repeat_interleave(size).nonzero()[:, 0] for side in (stays, ~stays))
        leaving = inverse[gone]
        coupling = leaving[:, staying]
        update, change = torch.linalg.solve(leaving[:, gone], torch.cat([coupling, weights[gone]], 1)).tensor_split(
            [len(staying)], 1
        )
        error += (weights[gone] * change).sum().item()
        weights = weights[staying].addmm_(coupling.T, change, alpha=-1)
        inverse = inverse[staying].index_select(1, staying).addmm_(coupling.T, update, alpha=-1)
        units = units[stays]
        yield units, error


def select_units(
    covariance: Tensor, weights: Tensor, members: Tensor, count: int, first: tuple[int, int | None] = (0, None)
) -> Tensor:
    *_, (units, _) = prune_in_rounds(covariance, weights, members, count, first)
    return ranks.first(units)


def units_of(channels: int, taps: int, unit: int, device: torch.device) -> Tensor:
    """The features of each run of `unit` channels, in rows that hold tap after tap."""
    return torch.arange(taps * channels, device=device).view(taps, -1, unit).transpose(0, 1).flatten(1)
