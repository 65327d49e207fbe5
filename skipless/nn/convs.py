"""Building and reading convolutions."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def pair(value: object) -> tuple[int, int]:
    return cast(tuple[int, int], value)


class UnevenConv2d(nn.Conv2d):
    """It pads more after the map than before it, as TensorFlow's strided convolutions do."""

    margins: tuple[int, int, int, int]  # Left, right, top and bottom.

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.pad(x, self.margins), self.weight, self.bias, self.stride, groups=self.groups)


def margins_of(conv: nn.Conv2d) -> tuple[int, ...]:
    return conv.margins if isinstance(conv, UnevenConv2d) else tuple(conv._reversed_padding_repeated_twice)


def centre_of(conv: nn.Conv2d) -> tuple[int, int]:
    """The row and the column of the tap that lies on the output's pixel."""
    if isinstance(conv, UnevenConv2d):
        return conv.margins[2], conv.margins[0]
    return conv.kernel_size[0] // 2, conv.kernel_size[1] // 2


def trimmed(conv: nn.Conv2d, size: tuple[int, int]) -> nn.Conv2d:
    """The same convolution for a map of this size, without the leading taps that only centre its kernel."""
    used, centre = conv.weight.flatten(0, 1).any(0), centre_of(conv)
    top, left = (min(own, int(used.any(1 - axis).int().argmax())) for axis, own in enumerate(centre))
    if not (is_centred(conv) and conv.dilation == (1, 1) and (top or left)):
        return conv
    weight, margins = conv.weight[:, :, top:, left:], list[int]()
    for side, stride, taps, own, cut in zip(size, conv.stride, weight.shape[2:], centre, (top, left), strict=True):
        margins[:0] = own - cut, max(0, (math.ceil(side / stride) - 1) * stride + taps - side - (own - cut))
    return _uneven(weight, bias_of(conv), conv, conv.groups, tuple(margins))


def _uneven(weight: Tensor, bias: Tensor, like: nn.Conv2d, groups: int, margins: tuple[int, ...]) -> nn.Conv2d:
    kernel, stride = pair(weight.shape[2:]), pair(like.stride)
    conv = UnevenConv2d(weight.shape[1] * groups, len(weight), kernel, stride, groups=groups, device="meta")
    conv.margins = cast(tuple[int, int, int, int], margins)
    return _holding(conv, weight, bias)


def conv_with(weight: Tensor, bias: Tensor, like: nn.Conv2d | None = None, groups: int = 1) -> nn.Conv2d:
    """A convolution with these values, and the stride, dilation and padding of `like`."""
    if isinstance(like, UnevenConv2d) and weight.shape[2:] == like.kernel_size:
        return _uneven(weight, bias, like, groups, like.margins)
    stride, dilation = (pair(like.stride), pair(like.dilation)) if like else ((1, 1), (1, 1))
    kernel = pair(weight.shape[2:])
    padding = (dilation[0] * (kernel[0] // 2), dilation[1] * (kernel[1] // 2))
    conv = nn.Conv2d(weight.shape[1] * groups, len(weight), kernel, stride, padding, dilation, groups, device="meta")
    conv.padding_mode = like.padding_mode if like else "zeros"
    return _holding(conv, weight, bias)


def _holding(conv: nn.Conv2d, weight: Tensor, bias: Tensor) -> nn.Conv2d:
    conv.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    conv.bias = nn.Parameter(bias.detach().clone())
    return conv


def new_conv(like: nn.Conv2d, kernel: tuple[int, int] | None = None) -> nn.Conv2d:
    """A convolution of this geometry with He's random weights and no bias."""
    weight = nn.init.kaiming_normal_(like.weight.new_empty(*like.weight.shape[:2], *kernel or like.kernel_size))
    conv = conv_with(weight, bias_of(like), like, like.groups)
    conv.bias = None
    return conv


def is_centred(conv: nn.Conv2d) -> bool:
    """Whether it pads with zeros as `conv_with` does."""
    padding = tuple(step * (side // 2) for step, side in zip(conv.dilation, conv.kernel_size, strict=True))
    odd = all(side % 2 for side in conv.kernel_size)
    return odd and conv.padding_mode == "zeros" and conv.padding in (padding, "same")


def is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.in_channels == conv.out_channels == conv.groups


def only_scales(conv: nn.Conv2d) -> bool:
    return is_depthwise(conv) and conv.kernel_size == conv.stride == (1, 1)


def identity_kernel(like: nn.Conv2d) -> Tensor:
    """δ: it passes on as many channels of each group as the input and the output both have."""
    return nn.init.dirac_(like.weight.new_empty(like.weight.shape), like.groups)


def centred(kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """The kernel in the middle of a larger one."""
    rows, columns = ((wanted - side) // 2 for wanted, side in zip(size, kernel.shape[2:], strict=True))
    return F.pad(kernel, (columns, columns, rows, rows))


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
    """A kernel for `like` that applies `matrix` to the centre pixel, or to the mean of what it spans of a stride."""
    kernel = matrix.new_zeros(*matrix.shape, *like.kernel_size)
    top, left = centre_of(like)
    height, width = like.stride if pooled and like.dilation == (1, 1) else (1, 1)
    height, width = min(height, like.kernel_size[0] - top), min(width, like.kernel_size[1] - left)
    kernel[:, :, top : top + height, left : left + width] = matrix[:, :, None, None] / (height * width)
    return kernel


def folded(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> nn.Conv2d:
    """`scale · conv(x) + shift`, per channel, as one convolution."""
    weight, bias = conv.weight * scale.view(-1, 1, 1, 1), bias_of(conv) * scale + shift
    return conv_with(weight.to(conv.weight), bias.to(conv.weight), conv, conv.groups)
