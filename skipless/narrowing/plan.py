"""The shape of a student: which blocks merge or go, how wide each layer is, and what that costs."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from skipless.graph.anatomy import Anatomy
from skipless.graph.cost import Cost
from skipless.graph.exact import exact_block
from skipless.nn.blocks import PlainBlock, ResidualBlock
from skipless.nn.convs import conv_with, is_depthwise
from skipless.nn.joints import Gate, holds, rearranged


@dataclass(frozen=True)
class Group:
    """Neighbouring teacher blocks that become one plain block, which takes the last one's place."""

    paths: tuple[str, ...]
    widths: tuple[int, ...]  # Of the hidden layers.
    groups: tuple[int, ...]  # Of each convolution.
    carries: int | None = None  # How many of a hidden layer's channels carry the input, if the shape fixes that.
    reads: int | None = None  # How many channels it takes from the group before, if not all.
    inputs: tuple[int, ...] = ()  # Which of the teacher's those are, once it is fitted.


Plan = list[Group]  # A block that is in no group is deleted.


def as_stored(plan: Plan) -> list[dict[str, Any]]:
    return [asdict(group) for group in plan]


def from_stored(stored: list[dict[str, Any]], anatomy: Anatomy) -> Plan:
    plan = []
    for group in stored:
        if "width" in group:  # Formats 1 and 2: one width, and no groups.
            depth = len(anatomy.block(group["paths"][0]).convs)
            group = {"paths": group["paths"], "widths": [group["width"]] * (depth - 1), "groups": [1] * depth}
        plan.append(Group(**{key: tuple(value) if isinstance(value, list) else value for key, value in group.items()}))  # type: ignore[arg-type]
    return plan


def written(plan: Plan) -> dict[str, tuple[int, ...]]:
    """The teacher's channels that a block gives out, for those that do not give all."""
    return {group.paths[-1]: after.inputs for group, after in pairwise(plan) if after.reads}


def spreads(lead: ResidualBlock) -> bool:
    """Whether the first convolution stays depthwise, with a carry beside each of its channels."""
    first, *later = lead.convs
    cheap = first.kernel_size != (1, 1) or (len(later) > 1 and later[0].kernel_size == (1, 1))
    return bool(later) and is_depthwise(first) and cheap and not holds(lead.joints[0], Gate)


def tie(lead: ResidualBlock, level: int) -> int:
    """If this hidden convolution keeps its groups, and so the channels of the layer before, the size of one; else 0."""
    conv = lead.convs[level]
    inner = int(spreads(lead)) < level < len(lead.convs) - 1
    return conv.in_channels // conv.groups if inner and conv.groups > 1 and conv.in_channels == conv.out_channels else 0


def unit_of(lead: ResidualBlock) -> int:
    """Hidden channels are kept or dropped in runs of this many."""
    return math.lcm(*(tie(lead, level) or 1 for level in range(len(lead.convs))))


def whole_levels(lead: ResidualBlock) -> set[int]:
    """The hidden layers that keep all of the teacher's channels, as a gate reads them."""
    levels = {level for level, joint in enumerate(lead.joints[:-1]) if holds(joint, Gate)}
    for level in [*range(len(lead.convs)), *reversed(range(len(lead.convs)))]:
        if tie(lead, level) and levels & {level - 1, level}:
            levels |= {level - 1, level}
    return levels


def group_of(anatomy: Anatomy, paths: tuple[str, ...], width: int, split: bool = False) -> Group:
    """With `split`, a bottleneck's middle convolution has one group of own channels and one of carries."""
    lead = anatomy.block(paths[0])
    if len(lead.convs) == 1:
        return Group(paths, (), (exact_block(lead).convs[0].groups,))
    first, whole, unit = lead.convs[0], whole_levels(lead), unit_of(lead)
    carries = width // 2 if split else unit * math.ceil(min(first.in_channels, width // 2) / unit) if whole else None
    widths = [conv.out_channels + (carries or 0) if level in whole else width for level, conv in enumerate(lead.convs)]
    groups = [widths[level] // size if (size := tie(lead, level)) else 1 for level in range(len(widths))]
    if spreads(lead):
        widths[0], groups[0] = 2 * first.in_channels, first.in_channels
    if split:
        groups[1] = 2
    return Group(paths, tuple(widths[:-1]), tuple(groups), carries)


def group_cost(anatomy: Anatomy, group: Group, writes: int | None = None) -> Cost:
    lead = anatomy.block(group.paths[0])
    channels = _channels(lead, group, writes)
    weights = [
        math.prod(conv.kernel_size) * channels[level] * channels[level + 1] // group.groups[level]
        for level, conv in enumerate(lead.convs)
    ]
    tensors = [count * size for count, size in zip(channels, lead.sizes, strict=True)]
    gates = [part for part in lead.between.modules() if isinstance(part, Gate)]
    return Cost(
        macs=sum(count * size for count, size in zip(weights, lead.sizes[1:], strict=True))
        + sum(g.macs for g in gates),
        parameters=sum(weights) + sum(channels[1:]) + sum(p.numel() for gate in gates for p in gate.parameters()),
        peak_activations=max(map(sum, pairwise(tensors))),
    )


def writes_of(plan: Plan) -> list[int | None]:
    return [*(group.reads for group in plan[1:]), None][: len(plan)]


def blank_student(anatomy: Anatomy, plan: Plan) -> nn.Module:
    """The planned architecture, with zeros for stored weights to replace."""
    blocks = {}
    for group, writes in zip(plan, writes_of(plan), strict=True):
        lead = anatomy.block(group.paths[0])
        if not group.widths:  # One convolution takes in its shortcut at no cost.
            blocks[group.paths[-1]] = exact_block(lead)
            continue
        channels, zeros = _channels(lead, group, writes), lead.convs[0].weight.new_zeros
        convs = [
            conv_with(zeros(outputs, inputs // groups, *conv.kernel_size), zeros(outputs), conv, groups)
            for conv, groups, (inputs, outputs) in zip(lead.convs, group.groups, pairwise(channels), strict=True)
        ]
        joints = [*lead.joints[:-1], anatomy.block(group.paths[-1]).joints[-1]]
        sized = [rearranged(joint, torch.arange(count)) for joint, count in zip(joints, channels[1:], strict=True)]
        blocks[group.paths[-1]] = PlainBlock.of(convs, sized)
    return anatomy.with_blocks(blocks)


def random_student(anatomy: Anatomy, plan: Plan) -> nn.Module:
    """The planned architecture with random weights: good for cost and latency only."""
    network = blank_student(anatomy, plan).cpu()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
    return network


def _channels(lead: ResidualBlock, group: Group, writes: int | None) -> list[int]:
    return [group.reads or lead.convs[0].in_channels, *group.widths, writes or lead.convs[-1].out_channels]
