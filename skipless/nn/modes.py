"""Running a network without changing it, and comparing what comes out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from skipless.nn.copying import standard_copy

EXACT = 1e-4  # The largest error, relative to the largest output, that counts as rounding.


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards every layer is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def forward_hooks(modules: Iterable[nn.Module], see: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Call `see(module, inputs, output)` after each of these modules runs."""
    handles = [module.register_forward_hook(see) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def frozen_copy(model: nn.Module) -> nn.Module:
    return standard_copy(model).eval().requires_grad_(False)


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def as_rows(output: Any, images: int) -> Tensor:
    """A row for each image, with all its outputs."""
    return torch.cat([y.reshape(images, -1) for y in tensors_in(output)], 1)


def labels_in(batch: Any) -> Tensor | None:
    """The batch's class indices, if exactly one tensor looks like them."""
    found = [each for each in tensors_in(batch) if each.ndim == 1 and each.dtype == torch.long]
    return found[0] if len(found) == 1 else None


def noise_like(example: Tensor) -> Tensor:
    """A fixed input that exercises every channel, as the example may be all zeros."""
    return torch.randn(example.shape, generator=torch.Generator().manual_seed(0)).to(example)


def relative_error(actual: Any, expected: Any, floor: float = 1e-30) -> float:
    """The largest difference as a share of the largest expected value; infinite if shapes differ or one is NaN."""
    worst = 0.0
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if got.shape != wanted.shape:
            return float("inf")
        error = (got - wanted).abs().max() / wanted.abs().max().clamp_min(floor)
        worst = max(worst, error.nan_to_num(float("inf")).item())
    return worst


def looks_untrained(model: nn.Module) -> bool:
    """Whether the network has BatchNorm layers and none of them has ever seen data."""
    means = [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]
    return bool(means) and not any(mean.any() for mean in means)
