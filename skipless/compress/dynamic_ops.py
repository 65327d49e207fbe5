"""Constants in the place of what a plain network cannot compute: gates, and LayerNorm beside a carry."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.graph.trace import computed
from skipless.nn.blocks import ResidualBlock
from skipless.nn.convs import bias_of, conv_with, folded, only_scales
from skipless.nn.modes import noise_like
from skipless.nn.nonlinearities import DynamicOp, Gate, Normaliser, compose, layers_of
from skipless.nn.statistics import channel_statistics
from skipless.rewrite.block_graph import BlockGraph, block_graph_of

BATCHES = 16
Affine = tuple[Tensor, Tensor]


@torch.no_grad()
def freeze_dynamic_ops(
    teacher: BlockGraph, batches: Sequence[Tensor], kinds: tuple[type[DynamicOp], ...]
) -> BlockGraph:
    """The network with each op of these kinds as its mean effect on the batches; with none, as a placeholder."""
    dynamic_ops = [part for part in teacher.model.modules() if isinstance(part, kinds)]
    if not dynamic_ops:
        return teacher
    example = torch.zeros(next(computed(teacher.graph)).meta["shape"], dtype=teacher.dtype, device=teacher.device)
    inputs = [batch.to(teacher.dtype, copy=True) for batch in batches[:BATCHES]] or [example.clone()]
    statistics = channel_statistics(teacher.model, [part.inner for part in dynamic_ops], inputs)
    affines: dict[nn.Module, Affine] = {}
    for part in dynamic_ops:
        noted = statistics[part.inner]
        if isinstance(part, Gate):
            scale = F.pad(noted.output_mean.expand(part.channels), (0, part.carried), value=1.0)
            shift = torch.zeros_like(scale)
        else:
            assert isinstance(part, Normaliser)
            scale = (noted.output_variance / (noted.input_variance + 1e-12)).sqrt() * _signs(part, noted.input_mean)
            shift = noted.output_mean - scale * noted.input_mean
        affines[part] = (scale if batches else torch.full_like(scale, 0.5)).to(example), shift.to(example)
    swaps = {id(part): _scaling(*affine) for part, affine in affines.items()}
    swaps |= {id(block): _folded(block, affines) for block in map(teacher.block, teacher.nodes)}
    model = copy.deepcopy(teacher.model, swaps).eval().requires_grad_(False)
    return replace(block_graph_of(model, example, teacher.cost), original=teacher.reference, replaced=kinds)


def _signs(normaliser: Normaliser, like: Tensor) -> Tensor:
    """Whether each channel's output rises with its input."""
    x = noise_like(like.new_empty(1 + 256 // math.prod(normaliser.size), len(like), *normaliser.size))
    y = normaliser(x.to(next(normaliser.parameters(), x)))
    return (x * (y - y.mean((0, 2, 3), keepdim=True))).mean((0, 2, 3)).sign().to(like)


def _scaling(scale: Tensor, shift: Tensor) -> nn.Module:
    return conv_with(scale.view(-1, 1, 1, 1), shift, groups=len(scale))


def _folded(block: ResidualBlock, affines: dict[nn.Module, Affine]) -> ResidualBlock:
    convs, nonlinearities, sizes = copy.deepcopy(block.convs), [], list(block.sizes)
    for level, nonlinearity in enumerate(block.nonlinearities):
        kept: list[nn.Module] = []
        for part in layers_of(nonlinearity):
            if part not in affines:
                kept.append(copy.deepcopy(part))
            elif kept:
                convs[level + 1] = _reading(convs[level + 1], *affines[part])
            else:
                convs[level] = folded(convs[level], *affines[part])
        nonlinearities.append(compose(kept))
    if (
        len(convs) > 1 and nonlinearities[-2] is None and only_scales(last := convs[-1])
    ):  # It only followed the dynamic op.
        convs[-2:] = [folded(convs[-2], last.weight.flatten(), bias_of(last))]
        del nonlinearities[-2], sizes[-1]
    return ResidualBlock(
        convs, nonlinearities, copy.deepcopy(block.shortcut), block.signed_input, block.input_size, sizes
    )


def _reading(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> nn.Conv2d:
    """`conv(scale · x + shift)`, away from the borders."""
    scales, shifts = (
        values.view(conv.groups, -1, 1, 1).repeat_interleave(conv.out_channels // conv.groups, 0)
        for values in (scale, shift)
    )
    return conv_with(conv.weight * scales, bias_of(conv) + (conv.weight * shifts).sum((1, 2, 3)), conv, conv.groups)
