"""Sampling the pixels of calibration feature maps as rows for a regression."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import pair

ROWS_PER_FEATURE = 40
FEWEST_ROWS = 32_768
MOST_VALUES = 150_000_000


class Pixels:
    """A fixed random choice of pixels in each batch, enough to fit `features` weights an output."""

    def __init__(self, batch_sizes: Sequence[int], pixels: int, features: int) -> None:
        rows = min(max(FEWEST_ROWS, ROWS_PER_FEATURE * features), MOST_VALUES // features)
        # Thin samples of large maps would spend their time computing pixels that are never read.
        per_image = min(pixels, max(math.ceil(rows / sum(batch_sizes)), pixels // 16))
        generator = torch.Generator().manual_seed(features)
        self.chosen: list[Tensor] = []
        self.rows = 0
        for size in batch_sizes:
            if self.rows < rows:
                self.chosen.append(torch.randperm(pixels, generator=generator)[:per_image])
                self.rows += size * per_image

    def of_batch(self, number: int, maps: Tensor, conv: nn.Conv2d | None = None) -> Tensor:
        """The chosen pixels of one batch or, with `conv`, the patches that it reads to compute them."""
        kernel, stride, dilation, padding = ((1, 1), (1, 1), (1, 1), (0, 0))
        if conv is not None:
            kernel, stride, dilation, padding = map(pair, (conv.kernel_size, conv.stride, conv.dilation, conv.padding))
        chosen = self.chosen[number].to(maps.device)[:, None, None]
        width = math.ceil(maps.shape[3] / stride[1])
        ys = chosen // width * stride[0] + torch.arange(kernel[0], device=maps.device)[:, None] * dilation[0]
        xs = chosen % width * stride[1] + torch.arange(kernel[1], device=maps.device) * dilation[1]
        if any(padding):
            maps = F.pad(maps, (padding[1], padding[1], padding[0], padding[0]))
        return maps.movedim(1, -1)[:, ys, xs].movedim(-1, 2).flatten(2).flatten(0, 1)

    def of(self, batches: Iterable[Tensor], conv: nn.Conv2d | None = None) -> Tensor:
        rows, filled = torch.empty(0), 0
        for number, maps in zip(range(len(self.chosen)), batches, strict=False):
            part = self.of_batch(number, maps, conv)
            if not filled:
                rows = part.new_empty(self.rows, part.shape[1], dtype=torch.float32)
            rows[filled : filled + len(part)] = part
            filled += len(part)
        return rows
