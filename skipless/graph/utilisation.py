"""How many of each layer's channels do anything."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from skipless.graph.trace import computed, layer, readers, trace
from skipless.nn.modes import looks_untrained
from skipless.nn.norms import Norm
from skipless.nn.statistics import channel_statistics

DEAD = 0.01  # Of the layer's largest (Qiao et al., 2019).


def relative(spreads: Tensor) -> Tensor:
    sizes = spreads.detach().abs().float()
    return sizes / sizes.max().clamp_min(1e-30)


def utilisation(model: nn.Module, example: Tensor, batches: Sequence[Tensor] = ()) -> list[dict[str, Any]]:
    """Each convolution's live channels, by its BatchNorm's γ or else by what that stands for: their deviation."""
    if looks_untrained(model):
        return []
    like, norms = next(model.parameters()), {}
    for node in computed(trace(model, example.to(like), leaves=(Norm,))):
        if isinstance(conv := layer(node), nn.Conv2d):
            after = [module for module in map(layer, readers(node)) if isinstance(module, Norm) and module.affine]
            norms[str(node.target), conv] = next(iter(after), None)
    bare = [conv for (_, conv), norm in norms.items() if norm is None]
    statistics = channel_statistics(model, bare, (x.to(like) for x in batches)) if bare else {}
    spreads = {
        path: statistics[conv].output_variance.sqrt() if norm is None else norm.weight
        for (path, conv), norm in norms.items()
        if norm is not None or conv in statistics
    }
    return [
        {"layer": path, "channels": len(spread), "live": int((relative(spread) >= DEAD).sum())}
        for path, spread in spreads.items()
    ]
