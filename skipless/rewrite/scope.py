"""Which regions of a network become blocks, and why the other skips stay."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, fx

from skipless.errors import InputError, name_list
from skipless.graph.cost import macs_of
from skipless.graph.skips import skips_in
from skipless.nn.blocks import ResidualBlock
from skipless.nn.nonlinearities import DynamicOp
from skipless.rewrite.regions import CannotBePlain, LongSkip, Region, check_kind, read_block, regions_in

MOST_GROWTH = 4  # Of a region's MACs, when it is read as one chain and a shortcut.
NOT_NAMED = "it is not among the blocks that were named"


@dataclass(frozen=True)
class Scope:
    only: tuple[str, ...] = ()  # Patterns for the blocks' names.
    optional: bool = False  # Any skip may stay, so only those are read that a convolution can take in.

    def names(self, name: str) -> bool:
        """`layer1` stands for all the blocks in it."""
        return not self.only or any(fnmatchcase(name, each) or name.startswith(f"{each}.") for each in self.only)


@dataclass
class Reading:
    blocks: dict[Region, ResidualBlock] = field(default_factory=dict)
    kept: list[tuple[str, str]] = field(default_factory=list)  # The name of each other skip, and why it stays.


def read_regions(graph: fx.GraphModule, like: Tensor, scope: Scope) -> Reading:
    """The outermost regions if they can all go; where a long skip or the scope stands in the way, the innermost."""
    if scope == Scope():
        try:
            for region in (regions := regions_in(graph)):
                check_kind(region)
            return Reading({region: read_block(graph, region, like) for region in regions})
        except LongSkip:
            if not (reading := innermost(graph, like, scope)).blocks:
                raise
            return reading
    reading = innermost(graph, like, scope)
    names = [*(region.name for region in reading.blocks), *(name for name, _ in reading.kept)]
    for pattern in scope.only:
        if not any(Scope((pattern,)).names(region.name) for region in reading.blocks):
            why = [f"{name} keeps its skip, as {why}. " for name, why in reading.kept if Scope((pattern,)).names(name)]
            raise InputError(
                f"`only={pattern!r}` names no block that can be made plain. {''.join(why[:1])}The skips are "
                f"{name_list(names, 20) or 'none'}."
            )
    return reading


def innermost(graph: fx.GraphModule, like: Tensor, scope: Scope) -> Reading:
    joins, reading = {skip.join for skip in skips_in(graph)}, Reading()
    for region in (region for region in regions_in(graph, nested=True) if region.join in joins):
        try:
            check_kind(region)
            if joins.intersection(region.nodes[:-1]):
                raise LongSkip("", "it is a long skip, around other skips")
            if not scope.names(region.name):
                raise CannotBePlain("", NOT_NAMED)
            reading.blocks[region] = _worthwhile_block(graph, region, like, scope)
        except CannotBePlain as refusal:
            reading.kept.append((region.name, refusal.reason))
    return reading


def _worthwhile_block(graph: fx.GraphModule, region: Region, like: Tensor, scope: Scope) -> ResidualBlock:
    if not (macs := macs_of(region.nodes)):
        raise CannotBePlain("", "it has no convolution to take the skip in")
    block = read_block(graph, region, like)
    if scope.optional and any(isinstance(part, DynamicOp) for part in block.modules()):
        raise CannotBePlain("", "it holds a gate or a normalisation that depends on the data")
    if scope.optional and any(conv.padding_mode == "replicate" for conv in block.convs):
        raise CannotBePlain("", "it holds a max pool, which no convolution computes")
    if (
        sum(conv.weight.numel() * size for conv, size in zip(block.convs, block.sizes[1:], strict=True))
        > MOST_GROWTH * macs
    ):
        raise CannotBePlain("", "as one chain it would cost several times as much")
    return block
