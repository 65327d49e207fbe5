"""Sampling the pixels of calibration feature maps as rows for a regression."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.compress.calibration import STORED
from skipless.nn.convs import margins_of, pair


class Pixels:
    """A fixed random choice of `per_image` of a map's `pixels`, new for each batch."""

    def __init__(self, batch_sizes: Sequence[int], pixels: int, per_image: int) -> None:
        generator = torch.Generator().manual_seed(pixels)
        self.chosen = [torch.randperm(pixels, generator=generator)[:per_image] for _ in batch_sizes]
        self.ends = list(itertools.accumulate(size * len(self.chosen[0]) for size in batch_sizes))

    def of_batch(self, number: int, maps: Tensor, conv: nn.Conv2d | None = None) -> Tensor:
        """The chosen pixels of one batch or, with `conv`, the patches that it reads there, tap after tap."""
        kernel, stride, dilation = ((1, 1),) * 3
        if conv is not None:
            kernel, stride, dilation = map(pair, (conv.kernel_size, conv.stride, conv.dilation))
            if any(padding := margins_of(conv)):
                maps = F.pad(maps, padding, conv.padding_mode.replace("zeros", "constant"))
        chosen = self.chosen[number].to(maps.device)[:, None, None]
        width = math.ceil((maps.shape[3] - dilation[1] * (kernel[1] - 1)) / stride[1])
        ys = chosen // width * stride[0] + torch.arange(kernel[0], device=maps.device)[:, None] * dilation[0]
        xs = chosen % width * stride[1] + torch.arange(kernel[1], device=maps.device) * dilation[1]
        picked = maps.movedim(1, -1).flatten(1, 2).index_select(1, (ys * maps.shape[3] + xs).flatten())
        return picked.view(len(maps) * len(chosen), -1)

    def of(self, batches: Iterable[Tensor], conv: nn.Conv2d | None = None, enough: float = math.inf) -> Tensor:
        """The rows of as many batches as give `enough`."""
        ends = self.ends[: 1 + sum(end < enough for end in self.ends)]
        rows = torch.empty(0)
        for number, (end, maps) in enumerate(zip(ends, batches, strict=False)):
            part = self.of_batch(number, maps, conv)
            if not number:
                rows = part.new_empty(ends[-1], part.shape[1], dtype=STORED)
            rows[end - len(part) : end] = part
        return rows


def as_matrix(kernel: Tensor) -> Tensor:
    """The matrix that turns rows of patches into a convolution's outputs."""
    return kernel.movedim(1, -1).flatten(1).T.float()


def as_kernel(matrix: Tensor, like: nn.Conv2d) -> Tensor:
    return matrix.T.reshape(matrix.shape[1], *like.kernel_size, -1).movedim(-1, 1)


def features_of(channels: Tensor, among: int, taps: int) -> Tensor:
    """Where these channels are in a row."""
    return (torch.arange(taps, device=channels.device)[:, None] * among + channels).flatten()
