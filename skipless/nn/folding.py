"""Layers that train in one form and are delivered in another."""

from torch import nn

from skipless.nn.copying import standard_copy


class Foldable(nn.Module):
    def folded(self) -> nn.Module:
        """The same function in eval mode, in standard layers."""
        raise NotImplementedError


def folded_copy(model: nn.Module) -> nn.Module:
    """A copy of the network in eval mode, with each of its Foldable parts folded."""
    return standard_copy(model, {id(part): part.folded() for part in _outermost(model)}).eval()


def _outermost(module: nn.Module) -> list[Foldable]:
    if isinstance(module, Foldable):
        return [module]
    return [part for child in module.children() for part in _outermost(child)]
