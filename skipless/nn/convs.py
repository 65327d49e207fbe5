"""Building and reading convolutions."""

from typing import cast

import torch
from torch import Tensor, nn


def pair(value: object) -> tuple[int, int]:
    return cast(tuple[int, int], value)


def conv_with(weight: Tensor, bias: Tensor, like: nn.Conv2d | None = None, groups: int = 1) -> nn.Conv2d:
    """A convolution with these values, the stride and dilation of `like`, and padding that keeps it centred."""
    stride, dilation = (pair(like.stride), pair(like.dilation)) if like else ((1, 1), (1, 1))
    kernel = pair(weight.shape[2:])
    padding = (dilation[0] * (kernel[0] // 2), dilation[1] * (kernel[1] // 2))
    conv = nn.Conv2d(weight.shape[1] * groups, len(weight), kernel, stride, padding, dilation, groups, device="meta")
    conv.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    conv.bias = nn.Parameter(bias.detach().clone())
    return conv


def bias_of(conv: nn.Conv2d) -> Tensor:
    return conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias


def block_diagonal(kernels: list[Tensor]) -> Tensor:
    """One kernel that applies each of these to its own run of channels."""
    whole = kernels[0].new_zeros(sum(map(len, kernels)), sum(k.shape[1] for k in kernels), *kernels[0].shape[2:])
    row = column = 0
    for kernel in kernels:
        whole[row : row + len(kernel), column : column + kernel.shape[1]] = kernel
        row, column = row + len(kernel), column + kernel.shape[1]
    return whole


def dense_weight(conv: nn.Conv2d) -> Tensor:
    """The kernel as an ungrouped convolution would hold it."""
    return block_diagonal(list(conv.weight.chunk(conv.groups)))


def pointwise_kernel(matrix: Tensor, like: nn.Conv2d, pooled: bool = False) -> Tensor:
    """A kernel for `like` that applies `matrix` to the centre pixel, or to the mean over a stride."""
    kernel = matrix.new_zeros(*matrix.shape, *like.kernel_size)
    top, left = like.kernel_size[0] // 2, like.kernel_size[1] // 2
    height, width = like.stride if pooled else (1, 1)
    kernel[:, :, top : top + height, left : left + width] = matrix[:, :, None, None] / (height * width)
    return kernel


def folded(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> nn.Conv2d:
    """`scale · conv(x) + shift`, per channel, as one convolution."""
    return conv_with(conv.weight * scale.view(-1, 1, 1, 1), bias_of(conv) * scale + shift, conv, conv.groups)
