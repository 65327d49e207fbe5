"""Constants in the place of what a plain network cannot compute: gates, and LayerNorm beside a carry."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.graph.anatomy import Anatomy, anatomy_of
from skipless.graph.trace import computed
from skipless.nn.blocks import ResidualBlock
from skipless.nn.convs import bias_of, conv_with, folded, only_scales
from skipless.nn.joints import Gate, Normaliser, Scaler, joint_of, parts_of
from skipless.nn.modes import noise_like
from skipless.nn.statistics import channel_statistics

BATCHES = 16
Affine = tuple[Tensor, Tensor]


@torch.no_grad()
def with_stand_ins(anatomy: Anatomy, batches: Sequence[Tensor], kinds: tuple[type[Scaler], ...]) -> Anatomy:
    """The network with each scaler of these kinds as its mean effect on the batches; with none, as a placeholder."""
    scalers = [part for part in anatomy.model.modules() if isinstance(part, kinds)]
    if not scalers:
        return anatomy
    example = torch.zeros(next(computed(anatomy.graph)).meta["shape"], dtype=anatomy.dtype, device=anatomy.device)
    inputs = [batch.to(anatomy.dtype, copy=True) for batch in batches[:BATCHES]] or [example.clone()]
    statistics = channel_statistics(anatomy.model, [part.inner for part in scalers], inputs)
    affines: dict[nn.Module, Affine] = {}
    for part in scalers:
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
    swaps |= {id(block): _folded(block, affines) for block in map(anatomy.block, anatomy.nodes)}
    model = copy.deepcopy(anatomy.model, swaps).eval().requires_grad_(False)
    return replace(anatomy_of(model, example, anatomy.cost), original=anatomy.truth, replaced=kinds)


def _signs(normaliser: Normaliser, like: Tensor) -> Tensor:
    """Whether each channel's output rises with its input."""
    x = noise_like(like.new_empty(1 + 256 // math.prod(normaliser.size), len(like), *normaliser.size))
    y = normaliser(x.to(next(normaliser.parameters(), x)))
    return (x * (y - y.mean((0, 2, 3), keepdim=True))).mean((0, 2, 3)).sign().to(like)


def _scaling(scale: Tensor, shift: Tensor) -> nn.Module:
    return conv_with(scale.view(-1, 1, 1, 1), shift, groups=len(scale))


def _folded(block: ResidualBlock, affines: dict[nn.Module, Affine]) -> ResidualBlock:
    convs, joints, sizes = copy.deepcopy(block.convs), [], list(block.sizes)
    for level, joint in enumerate(block.joints):
        kept: list[nn.Module] = []
        for part in parts_of(joint):
            if part not in affines:
                kept.append(copy.deepcopy(part))
            elif kept:
                convs[level + 1] = _reading(convs[level + 1], *affines[part])
            else:
                convs[level] = folded(convs[level], *affines[part])
        joints.append(joint_of(kept))
    if len(convs) > 1 and joints[-2] is None and only_scales(last := convs[-1]):  # It only followed the scaler.
        convs[-2:] = [folded(convs[-2], last.weight.flatten(), bias_of(last))]
        del joints[-2], sizes[-1]
    return ResidualBlock(convs, joints, copy.deepcopy(block.shortcut), block.signed_input, block.input_size, sizes)


def _reading(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> nn.Conv2d:
    """`conv(scale · x + shift)`, away from the borders."""
    scales, shifts = (
        values.view(conv.groups, -1, 1, 1).repeat_interleave(conv.out_channels // conv.groups, 0)
        for values in (scale, shift)
    )
    return conv_with(conv.weight * scales, bias_of(conv) + (conv.weight * shifts).sum((1, 2, 3)), conv, conv.groups)
