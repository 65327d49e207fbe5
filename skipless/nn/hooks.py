"""Telling the forward hooks that change what a network computes from those that only watch."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from skipless.nn.modes import EXACT, evaluating, noise_like, relative_error, tensors_in


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def hooks_matter(model: nn.Module, module: nn.Module, example: Tensor | None) -> bool:
    """Whether `model` computes something else without those of this `module`. With no example, whether it might."""
    if example is None or not has_hooks(module):
        return has_hooks(module)
    with evaluating(model):
        expected = tensors_in(model(noise_like(example)))
        try:
            with _unhooked(module):
                return relative_error(model(noise_like(example)), expected) > EXACT / 100
        except RuntimeError, TypeError, ValueError, LookupError:  # It cannot even run without them.
            return True


@contextmanager
def _unhooked(module: nn.Module) -> Iterator[None]:
    hooks = module._forward_pre_hooks, module._forward_hooks
    module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        module._forward_pre_hooks, module._forward_hooks = hooks
