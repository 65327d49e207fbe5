"""The stretches of a traced network that fork and join again, each as one ResidualBlock."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, fx, nn

from skipless.errors import InputError, first_line
from skipless.graph.operators import ACTIVATION, ADD, ATTENTION, UPSAMPLING, is_a, label
from skipless.graph.skips import between, block_name, forks
from skipless.graph.trace import common_owner, computed, full_path, owners, readers, section
from skipless.nn.blocks import ResidualBlock, Shortcut
from skipless.nn.modes import EXACT, noise_like, relative_error
from skipless.nn.nonlinearities import layers_of
from skipless.rewrite.circuit import Sum, Term, Value, Window
from skipless.rewrite.linearize import CannotCarry, linearize
from skipless.rewrite.reading import Reader, activation_of
from skipless.rewrite.views import Unreadable


@dataclass(frozen=True, eq=False)
class Region:
    fork: fx.Node
    nodes: list[fx.Node]  # After the fork, in order, up to the last join.

    @property
    def join(self) -> fx.Node:
        return self.nodes[-1]

    @cached_property
    def activation(self) -> nn.Module | None:
        """The one after the join, if it is known. Any other stays outside the block."""
        after = readers(self.join)
        return activation_of(after[0]) if len(after) == 1 and is_a(after[0], ACTIVATION) else None

    @property
    def end(self) -> fx.Node:
        return self.join if self.activation is None else readers(self.join)[0]

    @property
    def owner(self) -> str:
        return next(reversed(owners(self.join)), "") if is_a(self.join, ADD) else common_owner(self.nodes)

    @property
    def name(self) -> str:
        return full_path(self.join, self.owner) or block_name(self.nodes, self.join)


class CannotBePlain(InputError):
    """`reason` ends a sentence about the region."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class LongSkip(CannotBePlain):
    """It spans whole parts of the network, which may hold blocks of their own."""


def regions_in(graph: fx.GraphModule, nested: bool = False) -> list[Region]:
    """The outermost ones, or with `nested` all, in the order of their joins."""
    order = {node: position for position, node in enumerate(computed(graph))}
    regions: list[Region] = []
    inside: set[fx.Node] = set()
    for join, fork in reversed(forks(graph).items()):
        if nested or join not in inside:
            regions.insert(0, Region(fork, sorted(between(fork, join), key=order.__getitem__)))
            inside |= set(regions[0].nodes)
    return regions


@torch.no_grad()
def read_block(graph: fx.GraphModule, region: Region, like: Tensor) -> ResidualBlock:
    """The block that computes what this region's nodes do, in the type of `like`."""
    check_kind(region)
    try:
        start, total = Reader(graph, like).read(region.fork, region.nodes)
        branch, shortcut = _split_shortcut(start, total)
        convs, nonlinearities, sizes = linearize(branch.as_value(layers_of(region.activation)))
        block = ResidualBlock(convs, nonlinearities, shortcut, start.signed, start.size, sizes)
        x = noise_like(like.new_empty(region.fork.meta["shape"]))
        x = x if start.signed else x.relu()
        if relative_error(block(x), section(graph, [region.fork], region.end)(x.clone())) > EXACT:
            raise Unreadable("it pads, pools or scales in a way that is not the same at every pixel")
    except (Unreadable, CannotCarry, RuntimeError, TypeError) as reason:
        raise CannotBePlain(
            f"Cannot make {region.name} plain: {first_line(reason)}. skipless converts blocks of convolutions, pools, "
            "normalisation, activations and gates. Replace that layer, name the other blocks with `only`, or use "
            "skipless optimize.",
            first_line(reason),
        ) from reason
    return block


def check_kind(region: Region) -> None:
    if others := [node for node in region.nodes if is_a(node, {"conv1d", "conv3d"})]:
        raise CannotBePlain(
            f"{label(others[0])} is not two-dimensional, and skipless converts only blocks of Conv2d. For a "
            "sequence, give the model as an ONNX file, or use Conv2d with kernels of height 1 on an input of height 1.",
            "it is not two-dimensional",
        )
    attention = [node for node in region.nodes if is_a(node, ATTENTION)]
    if attention or (len(region.fork.meta["shape"]) == 3 and any(is_a(node, {"linear"}) for node in region.nodes)):
        what = f"holds attention ({label(attention[0])})" if attention else "works on tokens"
        raise CannotBePlain(
            f"{region.name} {what}, as a transformer does, and that has no plain form. Give a convolutional network.",
            f"it {what}",
        )
    if upsampling := [node for node in region.nodes if is_a(node, UPSAMPLING)]:
        raise LongSkip(
            f"{label(region.join)} joins a long skip across {label(upsampling[-1])}, as in a U-Net or a feature "
            "pyramid, and one chain cannot hold maps of two sizes. Give the encoder alone.",
            "it is a long skip, between maps of two sizes",
        )
    if {len(region.fork.meta["shape"]), len(region.join.meta["shape"] or ())} != {4}:
        raise LongSkip(
            f"{label(region.join)} joins tensors that are no feature maps. Give the convolutional part.",
            "it joins tensors that are no feature maps",
        )
    inside = set(region.nodes)
    if shared := [node for node in region.nodes[:-1] if not set(readers(node)) <= inside]:
        raise LongSkip(
            f"{label(shared[0])} is read outside its block {region.name} too. Take outputs from the ends of blocks.",
            "a tensor in it is read outside it too",
        )


def _split_shortcut(start: Value, total: Sum) -> tuple[Sum, Shortcut]:
    """The branch, and as the shortcut all that only resamples the input and mixes its channels."""
    routes = [(term, _resampling(start, term)) for term in total.terms]
    short = sorted(((term, first) for term, first in routes if first), key=lambda route: route[0].weight.shape[1])
    short = [route for route in short[: len(routes) - 1] if route[1].window == short[0][1].window]
    matrix, bias = total.bias.new_zeros(total.channels, start.channels), torch.zeros_like(total.bias)
    for term, first in short:
        own = term.matrix(total.channels)
        matrix += own if first is term else own @ first.matrix(term.source.channels)
        bias.index_add_(0, term.rows, term.bias)
    shrinks = math.ceil(start.size[0] / total.size[0]), math.ceil(start.size[1] / total.size[1])
    window = short[0][1].window if short else Window(shrinks)
    others = [term for term in total.terms if not any(term is other for other, _ in short)]
    return replace(total, terms=others), Shortcut(matrix, bias, window.stride, window.averages)


def _resampling(start: Value, term: Term) -> Term | None:
    """If this term is a shortcut, the one in it that reads the input."""
    if term.source is start:
        return term if term.pointwise or term.window.averages else None
    made = term.source.made
    if term.pointwise and term.window.stride == (1, 1) and made and not (term.source.parts or made.shifted):
        simple = len(made.terms) == 1 and made.terms[0].weight.shape[1] == 1 and made.terms[0].source is start
        return _resampling(start, made.terms[0]) if simple else None
    return None
