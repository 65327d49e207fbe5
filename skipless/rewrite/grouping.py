"""Writing a chain's layers as convolutions, with their channels ordered and padded so that they fall into groups.

A carry meets none of the other channels, so in groups it costs in proportion to the width, not to its square.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import centred, conv_with
from skipless.nn.nonlinearities import Gate, Nonlinearity, contains, reindex
from skipless.rewrite.circuit import Term, undilated

LONGEST_RUN = 3


@dataclass(frozen=True)
class ChainLayer:
    """One layer. Its terms' columns are the outputs of the layer before."""

    terms: list[Term]
    bias: Tensor
    inputs: int
    nonlinearity: Nonlinearity
    own: int  # The nonlinearity is meant for so many leading outputs; the rest are carried.
    pixels: int
    alone: bool  # It computes one value, and carries nothing.

    @property
    def outputs(self) -> int:
        return len(self.bias)

    @property
    def price(self) -> int:
        """The MACs that connect one input with one output."""
        return self.pixels * max(term.weight[0, 0].numel() for term in self.terms)


def as_layers(stages: list[ChainLayer]) -> tuple[list[nn.Conv2d], list[Nonlinearity]]:
    orders = _orders(stages)
    convs = [_conv(stage, *orders[number : number + 2]) for number, stage in enumerate(stages)]
    origins = [order.where(order < stage.own, -1) for stage, order in zip(stages, orders[1:], strict=True)]
    return convs, [reindex(stage.nonlinearity, each, exact=True) for stage, each in zip(stages, origins, strict=True)]


def _orders(stages: list[ChainLayer]) -> list[Tensor]:
    """For the input and each layer's output, the channel at each place, or −1 for padding."""
    orders = [torch.arange(count) for count in (stages[0].inputs, *(stage.outputs for stage in stages))]
    if all(stage.alone for stage in stages):
        return orders
    runs = [(start, end) for start in range(len(stages)) for end in range(start + 1, len(stages) + 1)]
    options = [option for start, end in runs if end - start <= LONGEST_RUN for option in _packings(stages, start, end)]
    taken: set[int] = set()
    for saving, start, packed in sorted(options, key=lambda option: -option[0]):
        places = set(range(start, start + len(packed)))
        if saving > 0 and not places & taken:
            orders[start : start + len(packed)], taken = packed, taken | places
    return orders


def _packings(stages: list[ChainLayer], start: int, end: int) -> list[tuple[int, int, list[Tensor]]]:
    """Ways to give a run of layers common groups, each with the MACs that it saves."""
    run = stages[start:end]
    labels = _components(run)
    counts = np.stack([np.bincount(each, minlength=max(map(np.max, labels)) + 1) for each in labels], 1)
    largest, packings = counts.max(0), []
    for room in {tuple(largest.tolist()), (int(largest.max()),) * len(labels)}:
        bins, filled = list[int](), [0] * len(room)
        for count in counts.tolist():
            more = [used + added for used, added in zip(filled, count, strict=True)]
            fits = all(used <= most for used, most in zip(more, room, strict=True))
            bins.append((bins[-1] if bins else 0) + (not fits))
            filled = more if fits else count
        orders = [_binned(np.array(bins)[each], bins[-1] + 1, size) for each, size in zip(labels, room, strict=True)]
        if all(_may_reorder(stages, start + number, order) for number, order in enumerate(orders)):
            grouped = sum(stage.price * len(orders[n]) * room[n + 1] for n, stage in enumerate(run))
            padded = sum(stage.price * stage.inputs * (len(orders[0]) - stage.outputs) for stage in stages[:start][-1:])
            padded += sum(stage.price * stage.outputs * (len(orders[-1]) - stage.inputs) for stage in stages[end:][:1])
            dense = sum(stage.price * stage.inputs * stage.outputs for stage in run)
            packings.append((dense - grouped - padded, start, orders))
    return packings


def _components(run: list[ChainLayer]) -> list[np.ndarray]:
    """A label for each channel into, between and out of these layers, the same for all that are connected."""
    starts = np.cumsum([0, run[0].inputs, *(stage.outputs for stage in run)]).tolist()
    edges, nodes = [], starts[-1]
    for number, stage in enumerate(run):
        for term in stage.terms:
            groups, places = ((term.columns >= 0) & _used(term)[:, None]).nonzero().T
            edges += [torch.stack([nodes + groups, starts[number] + term.columns[groups, places]])]
            edges += [torch.stack([nodes + term.group, starts[number + 1] + term.rows])]
            nodes += len(term.columns)
    ends = torch.cat(edges, 1).numpy()
    _, labels = connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes)), directed=False)
    return np.split(labels[: starts[-1]], starts[1:-1])


def _used(term: Term) -> Tensor:
    return torch.zeros(len(term.columns), dtype=torch.bool).index_fill_(0, term.group, True)


def _binned(bins: np.ndarray, count: int, room: int) -> Tensor:
    channels = np.argsort(bins, kind="stable")
    within = np.arange(len(bins)) - np.searchsorted(bins[channels], bins[channels])
    order = np.full(count * room, -1)
    order[bins[channels] * room + within] = channels
    return torch.from_numpy(order)


def _may_reorder(stages: list[ChainLayer], place: int, order: Tensor) -> bool:
    """The block's input and output keep their order, and so do the channels that a gate reads."""
    if place in (0, len(stages)):
        return torch.equal(order, torch.arange(len(order)))
    own = stages[place - 1].own if contains(stages[place - 1].nonlinearity, Gate) else 0
    return torch.equal(order[:own], torch.arange(own))


def _conv(stage: ChainLayer, inputs: Tensor, outputs: Tensor) -> nn.Conv2d:
    row_places, column_places = (
        torch.full([len(order) + 1], -1).index_copy_(0, order[order >= 0], (order >= 0).nonzero()[:, 0])
        for order in (outputs, inputs)
    )
    placed = [(row_places[term.rows], column_places[term.columns]) for term in stage.terms]
    groups = _most_groups(stage.terms, placed, len(inputs), len(outputs))
    spatial = [term for term in stage.terms if not term.pointwise]
    alike = len({term.window.dilation for term in spatial}) == 1
    kernels = [term.weight if alike else undilated(term.weight, term.window.dilation) for term in stage.terms]
    size = tuple(map(max, zip(*(kernel.shape[2:] for kernel in kernels), strict=True)))
    weight = stage.bias.new_zeros(len(outputs), len(inputs) // groups, *size)
    for term, kernel, (rows, columns) in zip(stage.terms, kernels, placed, strict=True):
        kernel, columns = centred(kernel, size), columns[:, :, None, None]
        kernel = kernel if (columns >= 0).all() else kernel * (columns >= 0)[term.group]
        index = (columns % weight.shape[1])[term.group].expand_as(kernel)
        weight.index_add_(0, rows, weight.new_zeros(len(rows), *weight.shape[1:]).scatter_add_(1, index, kernel))
    padding = next((term.window.padding for term in spatial if term.window.padding), "zeros")
    dilation = spatial[0].window.dilation if alike else 1
    like = nn.Conv2d(1, 1, 1, stage.terms[0].window.stride, 0, dilation, 1, False, padding, "meta")  # type: ignore[arg-type]
    return conv_with(weight, F.pad(stage.bias, (0, 1))[outputs], like, groups)


def _most_groups(terms: list[Term], placed: list[tuple[Tensor, Tensor]], inputs: int, outputs: int) -> int:
    rows = torch.cat([rows for rows, _ in placed])
    pairs = list(zip(terms, placed, strict=True))
    last = torch.cat([columns.amax(1)[term.group] for term, (_, columns) in pairs])
    first = torch.cat([columns.where(columns >= 0, inputs).amin(1)[term.group] for term, (_, columns) in pairs])
    rows, ends = rows[last >= 0], torch.stack([first, last])[:, last >= 0]
    common = math.gcd(inputs, outputs)
    counts = (count for count in range(common, 0, -1) if common % count == 0)
    return next(count for count in counts if (ends // (inputs // count) == rows // (outputs // count)).all())
