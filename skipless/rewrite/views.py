"""Following values through views, slices, shuffles and pads, by running those on a tensor of numbered places."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skipless.rewrite.circuit import Pair, Sum

_PADDINGS = ("zeros", "reflect", "replicate", "circular")
_WIDEST_PAD = 16


class Unreadable(Exception):
    """The reason, as the end of a sentence about a block."""


@dataclass(frozen=True)
class Planes:
    """A feature map, perhaps padded."""

    sum: Sum
    axis: int = 1  # Of the channels.
    offsets: Pair = (0, 0)  # Where its first pixel lies in `sum`.
    padding: str | None = None


@dataclass(frozen=True)
class View:
    sum: Sum
    places: Any = (
        None  # In the node's own shape, where each value is in `sum`, from 1; 0 is a zero. None: all in place.
    )

    @classmethod
    def of(cls, total: Sum, axis: int) -> View:
        return cls(total) if axis == 1 else cls(total, cls(total).numbered().movedim(1, axis))

    def numbered(self) -> Any:
        if self.places is not None:
            return self.places
        shape = (1, self.sum.channels, *self.sum.size)
        return torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).view(shape)

    def planes(self) -> Planes:
        if self.places is None:
            return Planes(self.sum)
        height, width = self.sum.size
        for axis in (1, 3) if self.places.ndim == 4 else ():
            places = self.places.movedim(axis, 1)[0].long() - 1
            channels, pixels = places // (height * width), (places % (height * width)).where(places >= 0, -1).amax(0)
            picked = channels.amax((1, 2))
            if not ((channels == picked.view(-1, 1, 1)) | (places < 0)).all():
                continue
            if (picked < 0).all():
                return Planes(Sum([], self.sum.bias.new_zeros(len(picked)), (len(pixels), pixels.shape[1])), axis)
            rows, columns = (pixels // width).amax(1), (pixels % width).where(pixels >= 0, -1).amax(0)
            (top, down, first), (left, across, second) = _line(rows, height), _line(columns, width)
            return Planes(self.sum.picked(picked).resampled((down, across)), axis, (top, left), first or second)
        raise Unreadable("it rearranges pixels into channels or other shapes")


def _line(positions: Tensor, length: int) -> tuple[int, int, str | None]:
    """The offset, step and padding mode with which these positions are read along one side."""
    count, inside = len(positions), torch.arange(length)
    for step in range(1, length + 1):
        if torch.equal(positions, inside[::step]):
            return 0, step, None
    for before, padding in itertools.product(range(min(count - length, _WIDEST_PAD) + 1), _PADDINGS):
        margins = before, count - length - before
        if padding in ("zeros", "replicate") or max(margins) < length:
            padded = F.pad(inside[None] + 1.0, margins, padding.replace("zeros", "constant"))[0] - 1
            if torch.equal(padded.long(), positions):
                return -before, 1, padding
    raise Unreadable("it crops or shifts its feature map")
