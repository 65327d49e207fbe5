"""The shape of a student: which blocks merge or go, how wide each layer is, and what that costs."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from torch import nn

from skipless.compress.factoring import GROUP
from skipless.graph.cost import Cost
from skipless.nn.blocks import PlainBlock, ResidualBlock, SkipBlock
from skipless.nn.convs import conv_with, is_depthwise
from skipless.nn.nonlinearities import Gate, contains, reindex
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.exact import cheapest_exact_block, exact_block
from skipless.serialization import migrations


@dataclass(frozen=True)
class BlockPlan:
    """Neighbouring teacher blocks that become one plain block, which takes the last one's place."""

    paths: tuple[str, ...]
    widths: tuple[int, ...]  # Of the hidden layers.
    groups: tuple[int, ...]  # Of each convolution.
    carries: int | None = None  # How many of a hidden layer's channels carry the input, if the shape fixes that.
    reads: int | None = None  # How many channels it takes from the group before, if not all.
    inputs: tuple[int, ...] = ()  # Which of the teacher's those are, once it is fitted.
    filters: int | None = None  # If a split convolution is factored, the spatial filters for each GROUP of channels.
    exact: bool = False  # The block is converted exactly, and is not fitted.
    keeps_skip: bool = False  # It is only narrowed.
    outputs: tuple[int, ...] = ()  # If it keeps its skip, the teacher's channels that it gives out, if not all.


Plan = list[BlockPlan]  # A block that is in no group is deleted.


def as_stored(plan: Plan) -> list[dict[str, Any]]:
    return [asdict(block_plan) for block_plan in plan]


def from_stored(stored: list[dict[str, Any]], teacher: BlockGraph) -> Plan:
    current = [migrations.block_plan(each, len(teacher.block(each["paths"][0]).convs)) for each in stored]
    return TypeAdapter(Plan).validate_python(current)


def written(plan: Plan) -> dict[str, tuple[int, ...]]:
    """The teacher's channels that a block gives out, for those that do not give all."""
    read = {block_plan.paths[-1]: after.inputs for block_plan, after in pairwise(plan) if after.reads}
    return read | {block_plan.paths[-1]: block_plan.outputs for block_plan in plan if block_plan.outputs}


def starts_depthwise(first_block: ResidualBlock) -> bool:
    """Whether the first convolution stays depthwise, with a carry beside each of its channels."""
    first, *later = first_block.convs
    cheap = first.kernel_size != (1, 1) or (len(later) > 1 and later[0].kernel_size == (1, 1))
    return bool(later) and is_depthwise(first) and cheap and not contains(first_block.nonlinearities[0], Gate)


def tied_group_size(first_block: ResidualBlock, level: int) -> int:
    """If this hidden convolution keeps its groups, and so the channels of the layer before, the size of one; else 0."""
    conv = first_block.convs[level]
    inner = int(starts_depthwise(first_block)) < level < len(first_block.convs) - 1
    return conv.in_channels // conv.groups if inner and conv.groups > 1 and conv.in_channels == conv.out_channels else 0


def unit_of(first_block: ResidualBlock) -> int:
    """Hidden channels are kept or dropped in runs of this many."""
    return math.lcm(*(tied_group_size(first_block, level) or 1 for level in range(len(first_block.convs))))


def gated_levels(first_block: ResidualBlock) -> set[int]:
    """The hidden layers that keep all of the teacher's channels, as a gate reads them."""
    levels = {
        level for level, nonlinearity in enumerate(first_block.nonlinearities[:-1]) if contains(nonlinearity, Gate)
    }
    for level in [*range(len(first_block.convs)), *reversed(range(len(first_block.convs)))]:
        if tied_group_size(first_block, level) and levels & {level - 1, level}:
            levels |= {level - 1, level}
    return levels


def plan_block(
    teacher: BlockGraph, paths: tuple[str, ...], width: int, split: bool = False, filters: int | None = None
) -> BlockPlan:
    """With `split`, a bottleneck's middle convolution has one group of own channels and one of carries."""
    first_block = teacher.block(paths[0])
    if len(first_block.convs) == 1:
        return BlockPlan(paths, (), (exact_block(first_block).convs[0].groups,))
    first, whole, unit = first_block.convs[0], gated_levels(first_block), unit_of(first_block)
    carries = width // 2 if split else unit * math.ceil(min(first.in_channels, width // 2) / unit) if whole else None
    widths = [
        conv.out_channels + (carries or 0) if level in whole else width for level, conv in enumerate(first_block.convs)
    ]
    groups = [
        widths[level] // size if (size := tied_group_size(first_block, level)) else 1 for level in range(len(widths))
    ]
    if starts_depthwise(first_block):
        widths[0], groups[0] = 2 * first.in_channels, first.in_channels
    if split:
        groups[1] = 2
    return BlockPlan(paths, tuple(widths[:-1]), tuple(groups), carries, filters=filters)


class PlannedConv(NamedTuple):
    like: nn.Conv2d | None  # Whose kernel size and stride it has; None for a 1×1.
    inputs: int
    outputs: int
    groups: int
    pixels: int  # In its output.

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, *(self.like.kernel_size if self.like else (1, 1))


def planned_convs(first_block: ResidualBlock, block_plan: BlockPlan, writes: int | None = None) -> list[PlannedConv]:
    like = first_block.convs
    channels = [block_plan.reads or like[0].in_channels, *block_plan.widths, writes or like[-1].out_channels]
    sizes = channels[:-1], channels[1:], block_plan.groups, first_block.sizes[1:]
    convs = list(map(PlannedConv, like, *sizes, strict=True))
    if block_plan.filters:
        groups = convs[1].inputs // GROUP
        between = groups * block_plan.filters
        convs[1:2] = convs[1]._replace(outputs=between, groups=groups), convs[1]._replace(like=None, inputs=between)
    return convs


def block_cost(teacher: BlockGraph, block_plan: BlockPlan, writes: int | None = None) -> Cost:
    first_block = teacher.block(block_plan.paths[0])
    convs = planned_convs(first_block, block_plan, writes)
    weights = [math.prod(conv.weight_shape) for conv in convs]
    tensors = [convs[0].inputs * first_block.sizes[0], *(conv.outputs * conv.pixels for conv in convs)]
    gates = [part for part in first_block.between.modules() if isinstance(part, Gate)]
    return Cost(
        macs=sum(count * conv.pixels for count, conv in zip(weights, convs, strict=True)) + sum(g.macs for g in gates),
        parameters=sum(weights)
        + sum(conv.outputs for conv in convs)
        + sum(p.numel() for gate in gates for p in gate.parameters()),
        peak_activations=max(map(sum, pairwise(tensors))),
    )


def writes_of(plan: Plan) -> list[int | None]:
    reads = [*(block_plan.reads for block_plan in plan[1:]), None]
    return [len(block_plan.outputs) or read for block_plan, read in zip(plan, reads, strict=False)]


def streams_into(plan: Plan) -> list[int | None]:
    """For each block, how many channels a narrowed stream brings to it."""
    return [None, *(len(block_plan.outputs) or None for block_plan in plan)][: len(plan)]


def blank_student(teacher: BlockGraph, plan: Plan) -> nn.Module:
    """The planned architecture, with zeros for stored weights to replace."""
    blocks: dict[str, nn.Module] = {}
    for block_plan, reads, writes in zip(plan, streams_into(plan), writes_of(plan), strict=True):
        first_block, block_plan = (
            teacher.block(block_plan.paths[0]),
            replace(block_plan, reads=block_plan.reads or reads),
        )
        if not block_plan.widths:  # It is exact, or one convolution, which takes in its shortcut at no cost.
            blocks[block_plan.paths[-1]] = cheapest_exact_block(first_block)
            continue
        planned, zeros = planned_convs(first_block, block_plan, writes), first_block.convs[0].weight.new_zeros
        convs = [conv_with(zeros(each.weight_shape), zeros(each.outputs), each.like, each.groups) for each in planned]
        nonlinearities = [*first_block.nonlinearities[:-1], teacher.block(block_plan.paths[-1]).nonlinearities[-1]]
        if block_plan.filters:
            nonlinearities.insert(1, None)
        sized = [
            reindex(nonlinearity, torch.arange(each.outputs))
            for nonlinearity, each in zip(nonlinearities, planned, strict=True)
        ]
        if block_plan.keeps_skip:
            inputs, outputs, shortcut = planned[0].inputs, planned[-1].outputs, first_block.shortcut
            projection = conv_with(zeros(outputs, inputs, 1, 1), zeros(outputs)) if shortcut.mixes else None
            blocks[block_plan.paths[-1]] = SkipBlock(PlainBlock.of(convs, sized[:-1]), projection, shortcut, sized[-1])
        else:
            blocks[block_plan.paths[-1]] = PlainBlock.of(convs, sized)
    return teacher.with_blocks(blocks)


def random_student(teacher: BlockGraph, plan: Plan) -> nn.Module:
    """The planned architecture with random weights: good for cost and latency only."""
    network = blank_student(teacher, plan).cpu()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
    return network
