"""The moments of what goes into and comes out of a layer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.nn.modes import evaluating, forward_hooks


class Statistics(NamedTuple):
    input_mean: Tensor
    input_variance: Tensor
    output_mean: Tensor
    output_variance: Tensor


def channel_statistics(
    network: nn.Module, layers: Sequence[nn.Module], batches: Iterable[Tensor]
) -> dict[nn.Module, Statistics]:
    moments: dict[nn.Module, list[list[Tensor]]] = defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        channels = -1 if isinstance(layer, nn.Linear) else 1
        rows = [values.movedim(channels, -1).flatten(0, -2).float() for values in (inputs[0], output)]
        moments[layer].append([moment for values in rows for moment in (values.mean(0), values.square().mean(0))])

    with evaluating(network), forward_hooks(layers, note):
        for batch in batches:
            network(batch)
    statistics = {}
    for layer, noted in moments.items():
        means = (ranks.mean(torch.stack(each).mean(0)) for each in zip(*noted, strict=True))
        mean_in, square_in, mean_out, square_out = means
        statistics[layer] = Statistics(
            mean_in, (square_in - mean_in**2).relu(), mean_out, (square_out - mean_out**2).relu()
        )
    return statistics


def patch_moments(
    network: nn.Module, centres: Mapping[nn.Module, Tensor], batches: Sequence[Tensor], rows_per_feature: int
) -> dict[nn.Module, Tensor]:
    """The second moment of each convolution's patches around these channel means, by tap and then by channel."""
    moments: dict[nn.Module, Tensor] = {}

    def note(conv: nn.Module, inputs: tuple[Tensor], _: Tensor) -> None:
        assert isinstance(conv, nn.Conv2d)
        x, features = inputs[0].float() - centres[conv].view(-1, 1, 1), conv.weight[0].numel()
        stride = max(1, math.isqrt(x[:, 0].numel() * len(batches) // (rows_per_feature * features)))
        patches = F.unfold(x, conv.kernel_size, conv.dilation, [side // 2 for side in conv.kernel_size], stride)  # type: ignore[arg-type]
        rows = patches.unflatten(1, (x.shape[1], -1)).permute(0, 3, 2, 1).reshape(-1, features)
        moments[conv] = moments.get(conv, 0) + rows.T @ rows / (len(rows) * len(batches))

    with evaluating(network), forward_hooks(centres, note):
        for batch in batches:
            network(batch)
    return {conv: ranks.mean(moment) for conv, moment in moments.items()}
