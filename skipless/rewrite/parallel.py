"""Folding parallel linear branches, such as RepVGG's and MobileOne's, into one convolution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from skipless.graph.operators import ADD, is_a, is_per_channel, is_spatial
from skipless.graph.trace import common_owner, computed, layer, readers, sources
from skipless.nn.convs import bias_of, block_diagonal, centred, conv_with, identity_kernel, is_centred
from skipless.rewrite.reading import Reader
from skipless.rewrite.replacing import Replacement, rewritten


@dataclass(frozen=True)
class _Sum:
    """Branches of one tensor, each with at most one convolution, and then only scales, shifts and adds."""

    fork: fx.Node
    nodes: list[fx.Node]  # Each after its inputs; the last is the final add.

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [conv for conv in map(layer, self.nodes) if isinstance(conv, nn.Conv2d)]


def has_parallel_branches(graph: fx.GraphModule) -> bool:
    """Whether any sum is more than a convolution and a shortcut, which is read as a residual block."""
    return any(sum(map(kind, found.nodes)) > 1 for found in _sums(graph) for kind in (_is_join, is_spatial))


@torch.no_grad()
def fold_branches(model: nn.Module, graph: fx.GraphModule, example: Tensor) -> nn.Module:
    """The traced `model` with each sum as one convolution. Only the modules that own a sum are rewritten."""

    def find(part: fx.GraphModule) -> list[Replacement]:
        return [(found.fork, found.nodes[-1], _as_one(part, found, example)) for found in reversed(_sums(part))]

    return rewritten(model, graph, {common_owner(found.nodes) for found in _sums(graph)}, find, "folded", example)


def _is_join(node: fx.Node) -> bool:
    return is_a(node, ADD) and len(sources(node)) == 2 and not node.kwargs


def _sums(graph: fx.GraphModule) -> list[_Sum]:
    """The largest sums, last first."""
    found: list[_Sum] = []
    for node in reversed(list(computed(graph))):
        if _is_join(node) and not any(node in other.nodes for other in found):
            forks, nodes = _upstream(node)
            if len(forks) == 1 and _fit_one_kernel((whole := _Sum(forks.pop(), nodes)).convs):
                found.append(whole)
    return found


def _upstream(node: fx.Node) -> tuple[set[fx.Node], list[fx.Node]]:
    """Where the linear paths into this node start, and the nodes on them."""
    forks: set[fx.Node] = set()
    nodes: list[fx.Node] = []
    for source in sources(node):
        linear = _is_join(source) or is_per_channel(source) or isinstance(layer(source), nn.Conv2d)
        # Nothing may precede a convolution: its padding would see the shift.
        if linear and len(readers(source)) == 1 and not isinstance(layer(node), nn.Conv2d):
            earlier_forks, earlier = _upstream(source)
            forks, nodes = forks | earlier_forks, nodes + earlier
        else:
            forks.add(source)
    return forks, [*nodes, node]


def _fit_one_kernel(convs: list[nn.Conv2d]) -> bool:
    dilations = {conv.dilation for conv in convs if conv.kernel_size != (1, 1)}
    shapes = {(conv.stride, conv.out_channels) for conv in convs}
    return len(shapes) == 1 and len(dilations) <= 1 and all(map(is_centred, convs))


def _as_one(graph: fx.GraphModule, found: _Sum, like: Tensor) -> nn.Conv2d:
    convs = found.convs
    widest = max(convs, key=lambda conv: math.prod(conv.kernel_size))
    size = tuple(map(max, zip(*(conv.kernel_size for conv in convs), strict=True)))
    groups = math.gcd(*(conv.groups for conv in convs))
    blank = like.new_zeros(widest.out_channels, widest.in_channels // groups, *size)
    result = conv_with(blank, blank.new_zeros(len(blank)), widest, groups)
    values = {found.fork: (identity_kernel(result), bias_of(result))}
    for node in found.nodes:
        conv, (kernel, bias) = layer(node), values[sources(node)[0]]
        if isinstance(conv, nn.Conv2d):
            merged = [block_diagonal(list(rows.chunk(conv.groups // groups))) for rows in conv.weight.chunk(groups)]
            values[node] = centred(torch.cat(merged), size), bias_of(conv)
        elif _is_join(node):
            other_kernel, other_bias = values[sources(node)[1]]
            values[node] = kernel + other_kernel, bias + other_bias
        else:
            scale, shift = Reader(graph, like).scale_and_shift(node)
            values[node] = kernel * scale.view(-1, 1, 1, 1), bias * scale + shift
    return conv_with(*values[found.nodes[-1]], widest, groups)
