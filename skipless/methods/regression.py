"""Least squares for one convolution: its weights, and which input channels it can best do without."""

import math

import torch
from torch import Tensor

RIDGE = 1e-3
RELU_ROUNDS = 3


class Regression:
    """Fits `targets ≈ rows·W + b`, pulled towards a prior W. A row holds `taps` values of each channel in turn."""

    def __init__(self, rows: Tensor, targets: Tensor, prior: Tensor) -> None:
        """`rows` is samples × features, and is overwritten; `prior` is a kernel."""
        self.kernel_size, self.taps = prior.shape[2:], math.prod(prior.shape[2:])
        self.mean, self.dtype = rows.mean(0), prior.dtype
        self.rows, self.targets = rows.sub_(self.mean), targets
        self.prior = prior.flatten(1).T.double()
        self.gram = gram(self.rows).double()
        variances = self.gram.diagonal()
        # Few samples a feature call for a stronger pull; the floor keeps dead channels solvable.
        strength = RIDGE * max(1.0, 40 * rows.shape[1] / len(rows))
        self.ridge = strength * (variances + 0.05 * variances.mean() + 1e-12)
        variances.add_(self.ridge)

    def kernel_and_bias(self, rectified: bool) -> tuple[Tensor, Tensor]:
        """The solution. If a ReLU follows, outputs that it will zero need only stay negative."""
        factor = torch.linalg.cholesky(self.gram)
        targets = self.targets
        for remaining in reversed(range(RELU_ROUNDS + 1 if rectified else 1)):
            weights = torch.cholesky_solve(self._moments(targets), factor).to(targets.dtype)
            centre = targets.mean(0)
            if remaining:
                fitted = torch.addmm(centre, self.rows, weights)
                targets = torch.where(self.targets > 0, self.targets, fitted.clamp_(max=0))
        kernel, bias = weights.T.reshape(len(centre), -1, *self.kernel_size), centre - self.mean @ weights
        return kernel.to(self.dtype), bias.to(self.dtype)

    def leading_directions(self, count: int, metric: Tensor) -> tuple[Tensor, Tensor]:
        """The fit at rank `count`: a matrix from rows to white channels, and the one that reads them."""
        matrix = self.kernel_and_bias(rectified=False)[0].flatten(1).double()
        weighted = metric.double().T @ matrix
        spread = weighted @ self.gram
        variances, directions = torch.linalg.eigh(spread @ weighted.T)
        variances, directions = variances.flip(0)[:count], directions.flip(1)[:, :count]
        combine = directions.T * (variances.relu() + 1e-12 * variances[0] + 1e-60).rsqrt()[:, None]
        encode, decode = combine @ weighted, matrix @ (combine @ spread).T
        return encode.to(self.dtype), decode.to(self.dtype)

    def keep(self, channels: Tensor) -> None:
        features = _features(channels, self.taps)
        self.rows, self.gram = self.rows[:, features], self.gram[features][:, features]
        self.mean, self.prior, self.ridge = self.mean[features], self.prior[features], self.ridge[features]

    def best_channels(self, count: int, metric: Tensor, fixed: int = 0) -> Tensor:
        """The `count` channels to keep, the last `fixed` among them, by group Optimal Brain Surgeon.

        An output error e costs ‖e·metric‖².
        """
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.gram))
        weights = inverse @ (self._moments(self.targets) @ metric.double())
        channels = torch.arange(len(inverse) // self.taps, device=inverse.device)
        per_round = math.ceil((len(channels) - count) / 32)
        while len(channels) > count:
            n, taps = len(channels), self.taps
            own = inverse.view(n, taps, n, taps).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            grouped = weights.reshape(n, taps, -1)
            harm = (grouped * torch.linalg.solve(own, grouped)).sum((1, 2))
            harm[n - fixed :] = math.inf
            order = harm.argsort()
            leaving = min(per_round, n - count)
            kept = order[leaving:].sort().values
            gone, staying = _features(order[:leaving], taps), _features(kept, taps)
            coupling = inverse[gone][:, staying]
            update = torch.linalg.solve(inverse[gone][:, gone], coupling).T
            weights = weights[staying] - update @ weights[gone]
            inverse = inverse[staying[:, None], staying].addmm_(update, coupling, alpha=-1)
            channels = channels[kept]
        return channels

    def _moments(self, targets: Tensor) -> Tensor:
        return (self.rows.T @ targets).double() / len(targets) + self.ridge[:, None] * self.prior


def gram(rows: Tensor) -> Tensor:
    """`rowsᵀ·rows / samples`, computing little more than one triangle."""
    size = rows.shape[1]
    product = rows.new_empty(size, size)
    band = max(128, math.ceil(size / 8))
    for start in range(0, size, band):
        part = rows[:, start : start + band].T @ rows[:, start:]
        product[start : start + band, start:], product[start:, start : start + band] = part, part.T
    return product / len(rows)


def _features(channels: Tensor, taps: int) -> Tensor:
    return (channels[:, None] * taps + torch.arange(taps, device=channels.device)).flatten()
