"""Copying a user's network."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from skipless.errors import InputError, first_line

_REMOVERS: dict[type, Any] = {
    prune.BasePruningMethod: lambda module, hook: prune.remove(module, hook._tensor_name),
    WeightNorm: lambda module, hook: nn.utils.remove_weight_norm(module, hook.name),
    SpectralNorm: lambda module, hook: nn.utils.remove_spectral_norm(module, hook.name),
}


def standard_copy[M: nn.Module](model: M, replaced: dict[int, Any] | None = None) -> M:
    """A deep copy in which weights that are pruned, normalised or parametrised are ordinary ones of the same values.

    `replaced` holds what stands in for some parts, by their `id`.
    """
    held = (value for module in model.modules() for value in vars(module).values())
    computed = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    try:
        model = copy.deepcopy(model, computed | (replaced or {}))
    except (RuntimeError, TypeError, copy.Error) as error:
        raise InputError(
            f"{type(model).__name__} cannot be copied: {first_line(error)}. Keep only layers, weights and settings in "
            "it."
        ) from error
    for module in list(model.modules()):
        for hook in list(module._forward_pre_hooks.values()):
            for remove in (remove for kind, remove in _REMOVERS.items() if isinstance(hook, kind)):
                remove(module, hook)
        if parametrize.is_parametrized(module):
            _bake(module)
    return model


@torch.no_grad()
def _bake(module: Any) -> None:
    """Not by `remove_parametrizations`, which changes the class that a copy shares with its original."""
    learns = any(parameter.requires_grad for parameter in module.parametrizations.parameters())
    module.parametrizations.eval()
    values = {name: getattr(module, name).clone() for name in module.parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    module._load_state_dict_pre_hooks.clear()
    module._state_dict_hooks.clear()
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value, learns))
