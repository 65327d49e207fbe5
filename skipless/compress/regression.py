"""Least squares on the rows that one convolution reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from skipless import ranks
from skipless.memory import release_memory
from skipless.nn.precision import fast_dtype

RIDGE = 1e-3
OVERSHOOT = 0.5  # Alternating projections creep; going past each one's fit saves rounds.
LARGE = 10_000_000
CHUNK_VALUES = 4_000_000


@contextmanager
def _onednn_products() -> Iterator[None]:
    """Twice as fast as MKL on AMD's processors. Some round the inputs to bfloat16, which the rows are already."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before


class Regression:
    """Fits `targets ≈ rows·W + b`, pulled towards a prior W. `rows` is samples × features, and is overwritten.

    Each rank gives as many rows of its own, and all get the fit to the whole.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.mean, self.chunk = rows, _mean(rows), _chunk(rows)
        for chunk in rows.split(_chunk(rows) // 8):
            chunk.copy_(chunk - self.mean)
        self._tidy()
        self.gram = ranks.mean(gram(rows))
        variances = self.gram.diagonal()
        # Few samples a feature call for a stronger pull; the floor keeps dead channels solvable.
        strength = RIDGE * max(1.0, 150 * rows.shape[1] / len(rows) / ranks.count())
        self.ridge = strength * (variances + 0.05 * variances.mean() + 1e-12)
        variances.add_(self.ridge)

    @cached_property
    def factor(self) -> Tensor:
        return torch.linalg.cholesky(self.gram)

    def drop_gram(self) -> None:
        """Keep only what `fit` needs."""
        self.factor, self.gram = self.factor, torch.empty(0)

    def _tidy(self) -> None:
        if self.rows.numel() > LARGE:
            release_memory()

    def keep(self, features: Tensor) -> None:
        self.rows, self.gram = self.rows.index_select(1, features), self.gram[features][:, features]
        self.mean, self.ridge = self.mean[features], self.ridge[features]
        vars(self).pop("factor", None)

    @_onednn_products()
    def moments(self, targets: Tensor, centre: Tensor) -> Tensor:
        total = self.mean.new_zeros(len(self.mean), targets.shape[1])
        for rows, wanted in zip(self.rows.split(self.chunk), targets[: len(self.rows)].split(self.chunk), strict=True):
            total += rows.float().T @ (wanted - centre)
        return ranks.mean(total.div_(len(self.rows)))

    def solve(self, moments: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, moments, upper=False)  # cholesky_solve copies the factor.
        return torch.linalg.solve_triangular(self.factor.T, half, upper=True)

    @_onednn_products()
    def outputs(self, weights: Tensor, bias: Tensor) -> Tensor:
        """What these weights give on the rows."""
        centre, outputs = bias + self.mean @ weights, self.rows.new_empty(len(self.rows), len(bias))
        for rows, part in zip(self.rows.split(self.chunk), outputs.split(self.chunk), strict=True):
            part.copy_(torch.addmm(centre, rows.float(), weights))
        return outputs

    def fit(
        self, targets: Tensor, prior: Tensor | None = None, rounds: int = 0, added: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weights and the bias. With `rounds` a ReLU follows, and what it will zero need only stay negative.

        `added` is what joins the outputs before that ReLU.
        """
        targets, quick = targets[: len(self.rows)], fast_dtype(self.rows.device)
        self._tidy()
        centre = _mean(targets)
        moments = self.moments(targets, centre)
        weights = self.solve(moments if prior is None else moments.addcmul_(self.ridge[:, None], prior))
        if rounds:
            fitted, relaxed = self.outputs(weights, centre - self.mean @ weights), targets.clone()
        step = shift = None
        ceilings = targets.new_zeros(1).expand_as(targets) if added is None else -added[: len(targets)]
        for _ in range(rounds):
            # Only the change is solved for, and that is small enough for bfloat16.
            moments, total = moments.zero_(), torch.zeros_like(centre)
            for rows, wanted, now, last, ceiling in zip(
                *(part.split(self.chunk) for part in (self.rows, targets, fitted, relaxed, ceilings)), strict=True
            ):
                rows, ahead = rows.to(quick), now
                if step is not None and shift is not None:
                    moved = torch.addmm(shift.to(quick), rows, step.to(quick)).to(now)
                    ahead = torch.add(now.add_(moved), moved, alpha=OVERSHOOT)
                new = torch.where(wanted > ceiling, wanted, ahead.minimum(ceiling))
                change = (new - last).to(quick)
                last.copy_(new)
                moments += rows.T @ change
                total += change.sum(0)
            step, shift = self.solve(ranks.mean(moments / len(targets))), ranks.mean(total / len(targets))
            weights, centre = weights + step, centre + shift
        return weights, centre - self.mean @ weights

    def leading_directions(self, targets: Tensor, metric: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The fit at rank `count`: a matrix from rows to white channels, and the one from those to the targets."""
        moments = self.moments(targets, _mean(targets))
        whitened = torch.linalg.solve_triangular(self.factor, moments, upper=False)
        weighted = whitened @ metric
        directions = ranks.first(torch.linalg.eigh(weighted @ weighted.T).eigenvectors.flip(1)[:, :count])
        return torch.linalg.solve_triangular(self.factor.T, directions, upper=True), directions.T @ whitened


@_onednn_products()
def gram(rows: Tensor) -> Tensor:
    """`rowsᵀ·rows / samples` in float32, computing little more than one triangle."""
    size = rows.shape[1]
    product = rows.new_zeros(size, size, dtype=torch.float32)
    band = max(256, 64 * math.ceil(size / 512))
    for chunk in rows.split(_chunk(rows)):
        bands = [part.float() for part in chunk.split(band, 1)]
        for row, left in enumerate(bands):
            for column, right in enumerate(bands[row:], row):
                product[row * band : (row + 1) * band, column * band : (column + 1) * band] += left.T @ right
    for start in range(band, size, band):
        product[start : start + band, :start] = product[:start, start : start + band].T
    return product.div_(len(rows))


def root_of(matrix: Tensor) -> Tensor:
    """An R with R·Rᵀ close to this positive semi-definite matrix."""
    precise = matrix.cpu().double()  # Apple's GPUs have no float64.
    floor = 1e-3 * precise.diagonal() + 1e-4 * precise.diagonal().mean() + 1e-30
    return torch.linalg.cholesky(precise + floor.diag()).float().to(matrix.device)


def _mean(rows: Tensor) -> Tensor:
    sums = [chunk.float().sum(0) for chunk in rows.split(_chunk(rows) // 8)]
    return ranks.mean(torch.stack(sums).sum(0) / len(rows))


def _chunk(rows: Tensor) -> int:
    """How many rows to work on at a time."""
    return max(3072, CHUNK_VALUES // max(1, rows.shape[1]))
