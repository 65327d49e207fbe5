"""Least squares on the rows that one convolution reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from skipless.nn.precision import quick_type

RIDGE = 1e-3
OVERSHOOT = 1.5  # Alternating projections creep; going past each one's fit saves rounds.
CHUNK = 4096


@contextmanager
def _onednn_products() -> Iterator[None]:
    """Twice as fast as MKL on AMD's processors. Where it rounds its inputs to bfloat16, rows are that already."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before


class Regression:
    """Fits `targets ≈ rows·W + b`, pulled towards a prior W. `rows` is samples × features, and is overwritten."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.mean = rows, _mean(rows)
        for chunk in rows.split(CHUNK // 8):
            chunk.copy_(chunk - self.mean)
        self.gram = gram(rows)
        variances = self.gram.diagonal()
        # Few samples a feature call for a stronger pull; the floor keeps dead channels solvable.
        strength = RIDGE * max(1.0, 150 * rows.shape[1] / len(rows))
        self.ridge = strength * (variances + 0.05 * variances.mean() + 1e-12)
        variances.add_(self.ridge)

    @cached_property
    def factor(self) -> Tensor:
        return torch.linalg.cholesky(self.gram)

    def keep(self, features: Tensor) -> None:
        self.rows, self.gram = self.rows.index_select(1, features), self.gram[features][:, features]
        self.mean, self.ridge = self.mean[features], self.ridge[features]
        vars(self).pop("factor", None)

    @_onednn_products()
    def moments(self, targets: Tensor, prior: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        total = self.gram.new_zeros(len(self.gram), targets.shape[1])
        for rows, wanted in zip(self.rows.split(CHUNK), targets[: len(self.rows)].split(CHUNK), strict=True):
            total += rows.to(dtype).T @ wanted.to(dtype)
        total /= len(self.rows)
        return total if prior is None else total.addcmul_(self.ridge[:, None], prior)

    def solve(self, moments: Tensor) -> Tensor:
        return torch.cholesky_solve(moments, self.factor)

    @_onednn_products()
    def outputs(self, weights: Tensor, bias: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """What these weights give on the rows."""
        centre, outputs = (bias + self.mean @ weights).to(dtype), self.rows.new_empty(len(self.rows), len(bias))
        for rows, part in zip(self.rows.split(CHUNK), outputs.split(CHUNK), strict=True):
            part.copy_(torch.addmm(centre, rows.to(dtype), weights.to(dtype)))
        return outputs

    def fit(self, targets: Tensor, prior: Tensor | None = None, rounds: int = 0) -> tuple[Tensor, Tensor]:
        """The weights and the bias. With `rounds` a ReLU follows, and what it will zero need only stay negative."""
        targets, quick = targets[: len(self.rows)], quick_type(self.rows.device)
        centre = _mean(targets)
        weights = self.solve(self.moments(targets - centre.to(targets), prior))
        if rounds:
            fitted = earlier = self.outputs(weights, centre - self.mean @ weights)
            bounds = torch.where(targets > 0, targets, -math.inf), targets.relu()
        for remaining in reversed(range(rounds)):
            # Only the change is solved for, and that is small enough for bfloat16.
            relaxed = earlier.lerp(fitted, OVERSHOOT).clamp_(*bounds)
            change, targets = relaxed - targets, relaxed
            step, shift = self.solve(self.moments(change, dtype=quick)), _mean(change)
            weights, centre = weights + step, centre + shift
            if remaining:
                earlier, fitted = fitted, self.outputs(step, shift - self.mean @ step, quick).add_(fitted)
        return weights, centre - self.mean @ weights

    def leading_directions(self, targets: Tensor, metric: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The fit at rank `count`: a matrix from rows to white channels, and the one from those to the targets."""
        moments = self.moments(targets - _mean(targets).to(targets))
        whitened = torch.linalg.solve_triangular(self.factor, moments, upper=False)
        weighted = whitened @ metric
        directions = torch.linalg.eigh(weighted @ weighted.T).eigenvectors.flip(1)[:, :count]
        return torch.linalg.solve_triangular(self.factor.T, directions, upper=True), directions.T @ whitened


@_onednn_products()
def gram(rows: Tensor) -> Tensor:
    """`rowsᵀ·rows / samples` in float32, computing little more than one triangle."""
    size = rows.shape[1]
    product = rows.new_zeros(size, size, dtype=torch.float32)
    band = max(256, 64 * math.ceil(size / 512))
    for chunk in rows.split(CHUNK):
        bands = [part.float() for part in chunk.split(band, 1)]
        for row, left in enumerate(bands):
            for column, right in enumerate(bands[row:], row):
                product[row * band : (row + 1) * band, column * band : (column + 1) * band] += left.T @ right
    for start in range(band, size, band):
        product[start : start + band, :start] = product[:start, start : start + band].T
    return product.div_(len(rows))


def root_of(matrix: Tensor) -> Tensor:
    """An R with R·Rᵀ close to this positive semi-definite matrix."""
    diagonal = matrix.diagonal().double()
    floor = 1e-3 * diagonal + 1e-4 * diagonal.mean() + 1e-30
    return torch.linalg.cholesky(matrix.double() + floor.diag()).float()


def _mean(rows: Tensor) -> Tensor:
    return torch.stack([chunk.float().sum(0) for chunk in rows.split(CHUNK // 8)]).sum(0) / len(rows)
