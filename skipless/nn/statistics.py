"""The mean and variance of each channel that goes into and comes out of a layer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.nn.modes import evaluating, watching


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

    with evaluating(network), watching(layers, note):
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
