"""A k×k convolution as two: a few spatial filters for each small group of channels, and a 1×1 that mixes them.

A carry needs one tap of a kernel and pays for all. Factored, it pays for two or three.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.compress.pixels import Pixels

GROUP = 8  # Channels that are filtered together. Vector units work on eight at a time.
FILTERS = (16, 24, 32, 40)  # For each group.
ROWS = 4096


@dataclass(frozen=True)
class SpatialFactors:
    """Each group's filters, the most useful first. On the calibration images their outputs are white."""

    filters: Tensor  # Groups × filters × GROUP × the kernel's size.
    mixing: Tensor  # Groups × filters × outputs.
    worth: Tensor  # For each place in that order, the error of leaving it out of every group.

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """The grouped kernel, and the matrix from its outputs to the convolution's."""
        return self.filters[:, :count].flatten(0, 1), self.mixing[:, :count].flatten(0, 1)

    def error(self, count: int) -> float:
        return self.worth[count:].sum().item()


def spatial_factors(
    kernel: Tensor, like: nn.Conv2d, maps: Iterator[Tensor], pixels: Pixels, metric: Tensor
) -> SpatialFactors:
    """Of `kernel` on these maps, when an error e in its outputs costs ‖e·metric‖²."""
    groups, taps = kernel.shape[1] // GROUP, math.prod(like.kernel_size)
    rows = pixels.of(maps, like, ROWS / ranks.count()).float()
    rows = (rows - ranks.mean(rows.mean(0))).view(-1, taps, groups, GROUP).permute(2, 0, 3, 1).flatten(2)
    covariance = ranks.mean(rows.mT @ rows / rows.shape[1]).cpu()  # Small batched solves are slow on a GPU.
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += 1e-3 * variances.mean(1, keepdim=True) + 1e-4 * variances.mean() + 1e-12
    root = torch.linalg.cholesky(covariance)
    whitened = root.mT @ kernel.float().reshape(len(kernel), groups, -1).permute(1, 2, 0).cpu()
    weighted = whitened @ metric.cpu()
    worth, directions = ranks.first([part.flip(-1) for part in torch.linalg.eigh(weighted @ weighted.mT)])
    filters = torch.linalg.solve_triangular(root.mT, directions, upper=True).mT.unflatten(2, (GROUP, *like.kernel_size))
    return SpatialFactors(filters.to(kernel.device), (directions.mT @ whitened).to(kernel.device), worth.sum(0))
