"""How much each channel of each free layer is worth, on one scale for all layers."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from skipless.compress.resizer import ChannelResizer
from skipless.graph.channels import FreeLayer
from skipless.graph.utilisation import relative
from skipless.methods.distances import output_distance
from skipless.nn.modes import evaluating
from skipless.nn.norms import Norm, affine_of

SCANNED = (0.25, 0.5, 0.75, 1.0)  # The shares of a layer's filters whose loss is tried.


def gamma(resizer: ChannelResizer, layer: FreeLayer) -> Tensor:
    return relative(resizer.weight(layer.norm))


def l1(resizer: ChannelResizer, layer: FreeLayer) -> Tensor:
    """With BatchNorm folded in, without which a filter's length says little."""
    lengths, after = resizer.weight(layer.members[0]).flatten(1).norm(1, dim=1), layer.members[1:2]
    norms = [norm for norm in map(resizer.module, after) if isinstance(norm, Norm)]
    return relative(lengths * affine_of(norms[0])[0] if norms else lengths)


def gradient(resizer: ChannelResizer, layer: FreeLayer) -> Tensor:
    """Of the latest step. Where there was none, or its loss overflowed, the weights decide."""
    found = resizer.weight(layer.members[0]).grad
    usable = found is not None and found.isfinite().all() and found.any()
    return relative(found.flatten(1).norm(dim=1)) if found is not None and usable else l1(resizer, layer)


SCORES = {score.__name__: score for score in (gamma, l1, gradient)}


def scanned(resizer: ChannelResizer, scores: list[Tensor], x: Tensor) -> list[Tensor]:
    """How far the output on `x` moves for each channel, when it and all weaker ones of its layer are silenced."""

    def moved(layer: FreeLayer, silent: Tensor) -> float:
        def held(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            """At their means, as BatchNorm would make up for a mere shift."""
            (y,) = args
            means = y.mean([0, *range(2, y.ndim)], keepdim=True).expand_as(y)
            return y.index_copy(1, silent, means.index_select(1, silent))

        with ExitStack() as hooks:
            for path in layer.readers:
                hooks.enter_context(resizer.module(path).register_forward_pre_hook(held))
            return output_distance(resizer.network(x.clone()), whole, False).item()

    harms, x = [], x.to(next(resizer.network.parameters()))
    with evaluating(resizer.network):
        whole = resizer.network(x.clone())
        for layer, own in zip(resizer.layers, scores, strict=True):
            order = own.argsort()
            slopes = [moved(layer, order[: round(share * len(own))]) / share for share in SCANNED]
            # A plain network's error soon stops growing, which would make the rest of such a layer look free.
            errors = np.maximum.accumulate(slopes) / len(own)
            shares = (order.argsort().cpu() + 1) / len(own)
            harm = torch.from_numpy(np.interp(shares, (0, *SCANNED), (0, *errors))) + 1e-9 * shares
            harms.append(harm / (1 - shares + 1 / len(own)) ** 2)  # The fewer are left, the less can be relearnt.
    return harms
