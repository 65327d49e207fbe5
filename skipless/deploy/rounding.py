"""Putting weights and activations on INT8's grid with the least error."""

import numpy as np
import torch

from skipless.deploy.calibration import Extremes, Moments

BLOCK = 64
DAMPING = 0.02
TAIL_WEIGHT = 100  # A channel's extreme has neighbours nearly as large, and peaks matter more than other values.


def rounded_with_feedback(steps: np.ndarray, moments: Moments, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers for these filters, given in steps, and the mean that each filter's output loses by them.

    Each weight's rounding error is made up for by the weights that are not rounded yet (GPTQ, Frantar et al., 2022).
    """
    mean = moments.sums / moments.count
    runs, features = mean.shape
    covariance = (moments.products / moments.count - mean[:, :, None] * mean[:, None]).double()
    variances = covariance.diagonal(dim1=1, dim2=2).clamp_(min=0)
    floor = DAMPING * variances.mean(1, keepdim=True) + 1e-4 * mean.square().mean(1, keepdim=True) + 1e-20
    variances += max(DAMPING, features / moments.count) * variances + floor
    # With covariance = U·Uᵀ and U upper triangular, a weight takes the errors of those before it in U's proportions.
    upper = torch.linalg.cholesky(covariance.flip(1, 2)).flip(1, 2)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.float().contiguous()
    groups = runs * features // steps[0].size
    by_run = torch.from_numpy(steps).float().reshape(groups, len(steps) // groups, runs // groups, features)
    wanted = by_run.permute(0, 2, 3, 1).reshape(runs, features, -1).contiguous()
    errors = torch.empty_like(wanted)
    for start in range(0, features, BLOCK):
        rows = slice(start, start + BLOCK)
        ahead = torch.baddbmm(wanted[:, rows], shares[:, rows, :start], errors[:, :start])
        for at in range(start, min(features, start + BLOCK)):
            aim = torch.baddbmm(ahead[:, at - start, None], shares[:, at, None, start:at], errors[:, start:at])
            errors[:, at] = wanted[:, at] - aim[:, 0].round_().clamp_(-levels, levels)
    whole = (wanted - errors).round_().view(groups, runs // groups, features, -1).permute(0, 3, 1, 2)
    lost = (mean[:, None] @ errors).view(groups, runs // groups, -1).sum(1)
    return whole.reshape(steps.shape).numpy(), lost.flatten().numpy()


def least_error_range(extremes: Extremes, low: float, high: float) -> tuple[float, float]:
    """The range within this one for which rounding and clipping together cost least."""
    shares = np.geomspace(1, 0.25, 25)

    def clipped(values: np.ndarray, end: float) -> np.ndarray:
        beyond = np.minimum(values[values > shares[-1] * end], end)
        return np.square(np.maximum(beyond - end * shares[:, None], 0)).sum(1)

    rounded = extremes.highs.size * extremes.pixels * (0.5 if low == 0 else 1)  # Zeros are exact.
    errors = rounded * ((high * shares - low * shares[:, None]) / 255) ** 2 / 12
    errors += TAIL_WEIGHT * (clipped(extremes.highs, high) + clipped(-extremes.lows, -low)[:, None])
    below, above = np.unravel_index(errors.argmin(), errors.shape)
    return low * shares[below], high * shares[above]
