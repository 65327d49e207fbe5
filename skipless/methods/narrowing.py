"""Fitting one plain block to a group of teacher blocks, with no gradient steps.

The candidates for its hidden channels are the teacher's own and carries of the input. Working backwards chooses among
them; working forwards fits each convolution to the teacher's pre-activations from what the student really computes, so
that a block also corrects the error of those before it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from skipless.methods.calibration import passed_through
from skipless.methods.exact import exact_block
from skipless.methods.pixels import Pixels
from skipless.methods.regression import Regression, gram
from skipless.nn.blocks import PlainBlock, ResidualBlock
from skipless.nn.convs import bias_of, block_diagonal, conv_with, dense_weight, pointwise_kernel

CARRY_SHIFT = 3.0  # Standard deviations by which a carry is raised, so that ReLU passes it.


@dataclass(frozen=True)
class Carry:
    """Channels `encode·x + shift` that pass through the hidden layers; `decode` maps them to the shortcut's output."""

    encode: Tensor
    shift: Tensor
    decode: Tensor


class Narrowing:
    """Show it the teacher's input batch by batch with `observe`, then call `fit` with the student's."""

    def __init__(self, blocks: list[ResidualBlock], width: int, batch_sizes: list[int], dtype: torch.dtype) -> None:
        self.blocks, self.lead, self.width, self.dtype = blocks, blocks[0], width, dtype
        self.depth = len(self.lead.convs)
        self.own = [sum(block.convs[layer].out_channels for block in blocks) for layer in range(self.depth - 1)]
        inputs = [self.lead.convs[0].in_channels, *(max(own, width) for own in self.own)]
        self.pixels = [
            Pixels(batch_sizes, size, channels * math.prod(conv.kernel_size))
            for conv, channels, size in zip(self.lead.convs, inputs, self.lead.sizes[1:], strict=True)
        ]
        self.wanted: list[list[Tensor]] = [[] for _ in range(self.depth)]
        self.skipped: list[Tensor] = []
        self.numbers = itertools.count()

    def observe(self, x: Tensor) -> Tensor:
        """Run the teacher's blocks on the next batch, noting the values to fit."""
        number = next(self.numbers)
        if number < len(self.pixels[-1].chosen):
            self.skipped.append(self.pixels[-1].of_batch(number, self.lead.shortcut(x)))
        values = []
        for block in self.blocks:
            values.append(block.preactivations(x))
            x = values[-1][-1].relu() if block.final_relu else values[-1][-1]
        for layer, pixels in enumerate(self.pixels):
            if number < len(pixels.chosen):
                fitted = values if layer < self.depth - 1 else values[-1:]
                self.wanted[layer].append(torch.cat([pixels.of_batch(number, each[layer]) for each in fitted], 1))
        return x

    def fit(self, inputs: list[Tensor], metrics: Mapping[nn.Module, Tensor]) -> PlainBlock:
        if self.depth == 1:
            return exact_block(self.lead)
        self.inputs = inputs
        self.targets = [torch.cat(self.wanted.pop(0)) for _ in range(self.depth)]
        final_relu, metric = self.blocks[-1].final_relu, metrics[self.blocks[-1].sum]
        carry = self._carry(metric)
        wide = self._candidates(carry)
        last = self._regression(wide[:-1], wide[-1].weight)
        kept = [last.best_channels(self.width, metric)]
        if self.depth == 2:
            last.keep(kept[0])
        else:
            del last  # Its rows are large, and the layers before it are about to change.
        carried = kept[0][kept[0] >= self.own[-1]] - self.own[-1]
        for layer in reversed(range(self.depth - 2)):
            needed = kept[0][kept[0] < self.own[layer + 1]]
            weights = torch.cat([metrics[block.convs[layer + 1]].norm(dim=1) for block in self.blocks])
            reader = wide[layer + 1].weight[needed, : self.own[layer]] * weights[needed].view(-1, 1, 1, 1)
            kept.insert(0, self._choose(wide[: layer + 1], reader, carried))

        convs = [conv_with(wide[0].weight[kept[0]], bias_of(wide[0])[kept[0]], wide[0])]
        for layer in range(1, self.depth - 1):
            weight, bias = wide[layer].weight[kept[layer]][:, kept[layer - 1]], bias_of(wide[layer])[kept[layer]]
            own = kept[layer][kept[layer] < self.own[layer]]
            if len(own):
                fitted = self._regression(convs, weight[: len(own)], own).kernel_and_bias(rectified=True)
                weight[: len(own)], bias[: len(own)] = fitted
            convs.append(conv_with(weight, bias, wide[layer]))
        if self.depth > 2:
            last = self._regression(convs, wide[-1].weight[:, kept[-1]])
        return PlainBlock.of([*convs, conv_with(*last.kernel_and_bias(final_relu), wide[-1])], final_relu)

    def _hidden(self, convs: list[nn.Conv2d]) -> Iterator[Tensor]:
        return passed_through(PlainBlock.of(convs, final_relu=True), self.inputs, self.dtype)

    def _regression(self, before: list[nn.Conv2d], prior: Tensor, outputs: Tensor | slice = slice(None)) -> Regression:
        layer = len(before)
        rows = self.pixels[layer].of(self._hidden(before), self.lead.convs[layer])
        return Regression(rows, self.targets[layer][:, outputs].float(), prior)

    def _carry(self, metric: Tensor) -> Carry:
        """The directions of the input that matter most to the shortcut, each at unit variance."""
        shortcut, channels = self.lead.shortcut, self.lead.convs[0].in_channels
        rows = self.pixels[-1].of(map(shortcut.resample, self._hidden([])))
        regression = Regression(rows, torch.cat(self.skipped).float(), shortcut.mix.weight)
        self.skipped.clear()
        encode, decode = regression.leading_directions(min(self.width, channels, len(metric)), metric)
        return Carry(encode, CARRY_SHIFT - encode @ regression.mean.to(encode), decode)

    def _candidates(self, carry: Carry) -> list[nn.Conv2d]:
        """A wide block: in each hidden layer the channels of all the teacher's blocks, then the carries."""
        first, *middle, last = self.lead.convs
        pooled = self.lead.shortcut.pooled
        own = [dense_weight(block.convs[0]) for block in self.blocks]
        shape = own[0].shape[1:]
        prior = torch.cat(
            [weight if weight.shape[1:] == shape else weight.new_zeros(len(weight), *shape) for weight in own]
        )
        weight, bias = self._regression([], prior).kernel_and_bias(rectified=True)
        weight = torch.cat([weight, pointwise_kernel(carry.encode, first, pooled)])
        wide = [conv_with(weight, torch.cat([bias, carry.shift]), first)]
        for layer, conv in enumerate(middle, 1):
            passing = pointwise_kernel(torch.eye(len(carry.encode)).to(weight), conv, pooled)
            weight = block_diagonal([*(dense_weight(block.convs[layer]) for block in self.blocks), passing])
            biases = [*(bias_of(block.convs[layer]) for block in self.blocks), torch.zeros_like(carry.shift)]
            wide.append(conv_with(weight, torch.cat(biases), conv))
        readers = [
            *(dense_weight(block.convs[-1]) for block in self.blocks),
            pointwise_kernel(carry.decode, last, pooled),
        ]
        return [*wide, conv_with(torch.cat(readers, 1), bias_of(last), last)]

    def _choose(self, convs: list[nn.Conv2d], reader: Tensor, carried: Tensor) -> Tensor:
        """The channels after `convs` from which, pixel by pixel, the kernel `reader` can best be served."""
        own = reader.shape[1]
        rows = self.pixels[len(convs) - 1].of(self._hidden(convs))
        spare = torch.ones(rows.shape[1] - own, dtype=torch.bool, device=rows.device).index_fill(0, carried, False)
        # Carries that no later layer reads make up the width where the teacher has too few channels.
        filling = spare.nonzero()[: max(0, self.width - own - len(carried)), 0]
        channels = torch.cat([torch.arange(own, device=rows.device), own + filling, own + carried])
        importance = gram(reader.movedim(1, -1).flatten(0, 2)).double().nan_to_num()
        importance.diagonal().add_(1e-3 * importance.diagonal().mean() + 1e-30)
        prior = torch.eye(own, len(channels)).to(rows)[:, :, None, None]
        regression = Regression(rows[:, channels], rows[:, :own], prior)
        return (
            channels[regression.best_channels(self.width, torch.linalg.cholesky(importance), len(carried))]
            .sort()
            .values
        )
