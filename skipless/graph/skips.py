"""Finding the skips in an unmodified network."""

import math
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor, fx, nn

from skipless.graph.operators import (
    ADD,
    AVERAGE,
    CONCATENATE,
    CONV,
    UPSAMPLING,
    concatenated,
    is_a,
    is_linear,
    is_per_channel,
    is_spatial,
)
from skipless.graph.topology import Kind, find_forks, find_skip_paths, nodes_between
from skipless.graph.trace import computed, owners, sources, trace


@dataclass(frozen=True)
class Skip:
    """One shortcut: where it forks and joins, its kind, and the block that owns it."""

    block: str
    kind: str  # identity, projection, zero-padding, pooling, upsampling or concatenation
    shape: tuple[int, ...]  # Of the tensor that it holds alive, for one image.
    bytes: int  # The size of that tensor in the example's type.
    fork: fx.Node = field(repr=False, compare=False)
    join: fx.Node = field(repr=False, compare=False)
    branch: list[fx.Node] = field(repr=False, compare=False)
    shortcut: list[fx.Node] = field(repr=False, compare=False)


def find_skips(model: nn.Module, example: Tensor) -> list[Skip]:
    """Every skip of `model`, in the order in which they join."""
    return skips_in(trace(model, example), example.element_size())


def skips_in(graph: fx.GraphModule, element_size: int = 4) -> list[Skip]:
    skips, joins = [], forks(graph)
    for found in find_skip_paths(computed(graph), joins, sources, _operator_kind):
        fork, join, shape = found.fork, found.join, found.fork.meta["shape"][1:]
        kind = _kind(found.shortcut, fork, join) if found.adds else "concatenation"
        size = math.prod(shape) * element_size
        skips.append(Skip(block_name(found.branch, join), kind, shape, size, fork, join, found.branch, found.shortcut))
    return skips


def _operator_kind(node: fx.Node) -> Kind:
    if is_a(node, CONCATENATE):
        return "concatenate"
    if is_a(node, UPSAMPLING):
        return "spatial"
    if is_linear(node):
        return "spatial" if is_spatial(node) else "linear"
    return "add" if is_a(node, ADD) else "other"


def forks(graph: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """For each node that joins computed tensors, the last tensor that all its paths pass through."""
    _reuse_concatenations(graph)
    dominators = find_forks(computed(graph), sources)

    def tensor_before(node: fx.Node) -> fx.Node:
        return dominators[node] if dominators[node].meta["shape"] is not None else tensor_before(dominators[node])

    return {node: tensor_before(node) for node in dominators if len(sources(node)) > 1}


def _reuse_concatenations(graph: fx.GraphModule) -> None:
    """Write `cat(a, b, c)` as `cat(cat(a, b), c)` where that exists, so that a DenseNet's layers are blocks."""
    earlier: dict[tuple[fx.Node, ...], fx.Node] = {}
    for node in computed(graph):
        if is_a(node, CONCATENATE) and node.args and isinstance(node.args[0], list | tuple):
            parts = node.meta.setdefault("parts", concatenated(node))
            if (before := earlier.get(parts[:-1])) is not None and before.meta["shape"][2:] == node.meta["shape"][2:]:
                node.update_arg(0, [before, parts[-1]])
            earlier[parts] = node


def between(fork: fx.Node, end: fx.Node) -> set[fx.Node]:
    return nodes_between(fork, end, sources)


def _kind(shortcut: list[fx.Node], fork: fx.Node, join: fx.Node) -> str:
    if any(is_a(node, CONV) for node in shortcut):
        return "projection"
    if any(is_a(node, UPSAMPLING) for node in shortcut):
        return "upsampling"
    if all(map(is_per_channel, shortcut)) or fork.meta["shape"][1:2] > join.meta["shape"][1:2]:  # Or a slice of it.
        return "identity"
    if fork.meta["shape"][1:2] < join.meta["shape"][1:2]:
        return "zero-padding"
    return "pooling" if fork.meta["shape"] != join.meta["shape"] or is_a(shortcut[0], AVERAGE) else "identity"


def block_name(branch: list[fx.Node], join: fx.Node) -> str:
    if owners(join) and is_a(join, ADD):
        return owners(join)[-1]
    # The join is in the top-level forward, as in every network that `load` returns, or in the next layer's.
    layers = [str(node.target) for node in branch if node.op == "call_module" and is_a(node, CONV)]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*(name.split(".") for name in layers), strict=False))
    return ".".join(parts[0] for parts in shared) or next(iter(layers), join.name)
