"""What a group's plain block could be made of: the teacher's hidden channels, and carries of its input."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.compress.activations import ActivationPair, run_in_batches
from skipless.compress.calibration import STORED
from skipless.compress.fisher import FisherFactors
from skipless.compress.pixels import Pixels, as_kernel, as_matrix
from skipless.compress.plan import starts_depthwise, tied_group_size, unit_of
from skipless.compress.regression import Regression, root_of
from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of, block_diagonal, conv_with, dense_weight
from skipless.nn.nonlinearities import Nonlinearity, activate
from skipless.nn.precision import inference_copy
from skipless.rewrite.block_graph import BlockGraph

WEIGHING_ROWS = 4096
MOST_VALUES = 190_000_000  # In the rows of one regression.


@dataclass(frozen=True)
class FitSettings:
    rows_per_feature: int
    fewest_rows: int
    thinnest: int  # At least one pixel in so many is read, as computing a map costs the same whatever is read of it.
    relu_rounds: int
    alternations: int

    def rows(self, features: int) -> float:
        """For each rank."""
        return min(max(self.fewest_rows, self.rows_per_feature * features), MOST_VALUES // features) / ranks.count()

    def rounds(self, nonlinearity: Nonlinearity) -> int:
        return self.relu_rounds if isinstance(nonlinearity, nn.ReLU | nn.ReLU6) else 0


class Candidates:
    """Show it the teacher's input batch by batch with `observe`, then call `propose`."""

    def __init__(
        self,
        teacher: BlockGraph,
        paths: tuple[str, ...],
        features: int,
        activations: ActivationPair,
        fisher: FisherFactors,
        fit_settings: FitSettings,
    ) -> None:
        self.blocks, self.activations, self.fit_settings = (
            [teacher.block(path) for path in paths],
            activations,
            fit_settings,
        )
        self.first_block, self.past = self.blocks[0], teacher.replaced
        self.depth, self.unit = len(self.first_block.convs), unit_of(self.first_block)
        self.reference = [inference_copy(teacher.reference.block(path), activations.device) for path in paths]
        self.metric, self.hidden_metrics = fisher[paths[-1]][-1], [fisher[path] for path in paths]
        self.own = [sum(block.convs[level].out_channels for block in self.blocks) for level in range(self.depth - 1)]
        sizes, rows = self.first_block.sizes, fit_settings.rows(features)
        room = activations.room(
            max(self.first_block.convs[0].in_channels * sizes[0], self.first_block.convs[-1].out_channels * sizes[-1])
        )
        per_image = min(sizes[-1], max(math.ceil(rows / sum(room)), sizes[-1] // fit_settings.thinnest))
        self.batches = min(len(room), math.ceil(rows / per_image / room[0]))
        self.pixels = [Pixels(room[: self.batches], size, per_image) for size in sizes[1:]]
        activations.hold(self.batches, len(room))
        widths, places = [*self.own, *[self.first_block.convs[-1].out_channels] * 2], [*self.pixels, self.pixels[-1]]
        # Each layer's pre-activations, and then the shortcut's output.
        self.targets = [
            activations.inputs[0].new_empty(at.ends[-1], width) for at, width in zip(places, widths, strict=True)
        ]
        self._numbers, self.has_shortcut = itertools.count(), bool(self.first_block.shortcut.matrix.any())

    def observe(self, x: Tensor) -> Tensor:
        """Run the teacher's blocks on the next batch, noting the values to fit."""
        number, given, values = next(self._numbers), x, []
        for block in self.reference:
            values.append(block.preactivations(x, self.past))
            x = activate(block.nonlinearities[-1], values[-1][-1])
        if number < self.batches:
            *hidden, pixels = self.pixels
            noted = [
                torch.cat([at.of_batch(number, each[level]) for each in values], 1) for level, at in enumerate(hidden)
            ]
            last, shortcut = pixels.of_batch(number, values[-1][-1]), self.reference[0].shortcut
            skipped = pixels.of_batch(number, shortcut.resample(given))
            if shortcut.mixes:
                skipped = F.linear(skipped, shortcut.matrix) if self.has_shortcut else last
            for targets, rows, at in zip(self.targets, [*noted, last, skipped], [*self.pixels, pixels], strict=True):
                targets[at.ends[number] - len(rows) : at.ends[number]] = rows
        return x

    def regression(self, level: int, maps: Iterator[Tensor], channels: int, patches: bool = True) -> Regression:
        """On what the convolution at this level reads of `maps`, or on their pixels at its output's size."""
        conv = self.first_block.convs[level] if patches else None
        features = channels * (math.prod(conv.kernel_size) if conv else 1)
        return Regression(self.pixels[level].of(maps, conv, self.fit_settings.rows(features)))

    def propose(self, carries: int, refit: bool = True) -> None:
        """Refit the teacher's first convolutions to the student's input, and find that input's leading directions."""
        skipped = self.targets.pop()
        self.carry_weight = self._carry_weight(skipped)
        first, inputs = self.first_block.convs[0], self.activations.student.maps
        self.entry = (
            self.regression(0, iter(inputs), first.in_channels)
            if refit and not starts_depthwise(self.first_block)
            else None
        )
        self.first = first
        if self.entry is not None:
            own = [dense_weight(block.convs[0]) for block in self.blocks]
            shape = own[0].shape[1:]
            prior = torch.cat([each if each.shape[1:] == shape else each.new_zeros(len(each), *shape) for each in own])
            weights, bias = self.entry.fit(
                self.targets[0], as_matrix(prior), self.fit_settings.rounds(self.first_block.nonlinearities[0])
            )
            self.first = conv_with(as_kernel(weights, first), bias, first)
        source = self.entry
        if source is None or first.kernel_size != (1, 1) or self.first_block.sizes[0] != self.first_block.sizes[-1]:
            source = self.regression(
                -1, map(self.first_block.shortcut.resample, inputs), first.in_channels, patches=False
            )
        encode, decode = source.leading_directions(skipped, self.metric, carries)
        spare = -encode.shape[1] % self.unit + max(0, carries - self.unit * math.ceil(encode.shape[1] / self.unit))
        self.encode, self.decode = F.pad(encode, (0, spare)), F.pad(decode, (0, 0, 0, spare))
        self.input_mean, self.input_covariance = source.mean, source.gram
        self.shift = -source.mean @ self.encode
        self.carried = source.outputs(self.encode, self.shift)  # At the last layer's pixels.

    def _carry_weight(self, skipped: Tensor) -> float:
        """How much more an error in the shortcut costs than the metric says.

        The metric takes an error to fall on active and idle outputs alike. But where the input is sparse, what is
        lost of it are its peaks, and those are just where the ReLU after the sum is active.
        """
        if not (self.has_shortcut and isinstance(self.blocks[-1].nonlinearities[-1], nn.ReLU)):
            return 1.0
        every = 1 + len(skipped) // WEIGHING_ROWS
        skipped, active = skipped[::every].float(), (self.targets[-1][::every] > 0).float()
        squares = (skipped - skipped.mean(0)).square()
        costs = self.metric.square().sum(1) / (active.mean(0) + 1e-2)
        found, assumed = (costs @ each for each in ((squares * active).mean(0), squares.mean(0) * active.mean(0)))
        return max(1.0, ranks.mean(found / (assumed + 1e-30)).item())

    def teacher_conv(self, level: int) -> nn.Conv2d:
        """The blocks' convolutions at this level, side by side. The last ones add up."""
        convs = [block.convs[level] for block in self.blocks]
        if level == 0:
            return self.first
        if level == self.depth - 1:
            return conv_with(torch.cat([dense_weight(conv) for conv in convs], 1), bias_of(convs[0]), convs[0])
        bias = torch.cat([bias_of(conv) for conv in convs])
        if tied_group_size(self.first_block, level):
            return conv_with(torch.cat([conv.weight for conv in convs]), bias, convs[0], sum(c.groups for c in convs))
        return conv_with(block_diagonal([dense_weight(conv) for conv in convs]), bias, convs[0])

    def own_maps(self, level: int) -> Iterator[Tensor]:
        """What all the teacher's channels at this level make of the student's input."""
        chain = PlainBlock.of(map(self.teacher_conv, range(level + 1)), self.first_block.nonlinearities[: level + 1])
        return run_in_batches(chain, self.activations.student.maps)

    def hidden_metric(self, level: int) -> Tensor:
        return torch.block_diag(*(fisher[level] for fisher in self.hidden_metrics))

    def pixelwise(self) -> tuple[Tensor, Tensor, Callable[[], float]]:
        """Choosing for the last convolution, as if a dropped channel could be made up for only within its pixel.

        Returns the covariance of the candidates, the weights that they are read with, and the error with all of them.
        """
        last, pixels = self.teacher_conv(self.depth - 1), self.pixels[-1]
        spatial, count = last.kernel_size != (1, 1), self.own[-1] + self.encode.shape[1]
        enough = min(len(self.carried), self.fit_settings.rows(count))
        quick, own, given = inference_copy(last, self.activations.device), [], []
        for number, maps in zip(range(self.batches), self.own_maps(self.depth - 2), strict=False):
            own.append(pixels.of_batch(number, maps[:, :, :: last.stride[0], :: last.stride[1]]).to(STORED))
            given += [pixels.of_batch(number, quick(maps)).to(STORED)] if spatial else []
            if pixels.ends[number] >= enough:
                break
        rows = pixels.ends[number]
        regression = Regression(torch.cat([torch.cat(own), self.carried[:rows]], 1))
        targets = self.targets[-1][:rows] - torch.cat(given) if spatial else self.targets[-1][:rows]
        kernel = F.pad(last.weight.float(), (0, 0, 0, 0, 0, self.encode.shape[1]))
        prior = torch.cat([as_matrix(last.weight[:, :, :1, :1]) * (not spatial), self.decode])
        weights, bias = regression.fit(targets, prior)

        def floor() -> float:
            error, whole = mean_error(regression.outputs(weights, bias) - targets, self.metric), rows * ranks.count()
            return error * (whole + count) / max(whole - count, whole / 2)

        if not spatial:
            return regression.gram, weights @ self.metric, floor
        kernel[:, :, last.kernel_size[0] // 2, last.kernel_size[1] // 2] += weights.T
        return regression.gram, reading_weights(kernel, self.metric), floor


def mean_error(misses: Tensor, metric: Tensor) -> float:
    sums = [(part.float() @ metric).square().sum() for part in misses.split(4096)]
    return ranks.mean(torch.stack(sums).sum() / len(misses)).item()


def reading_weights(kernel: Tensor, metric: Tensor) -> Tensor:
    """An R for which errors e in the channels that this kernel reads, unrelated between pixels, cost ‖e·R‖²."""
    rows = (metric.T @ kernel.flatten(1).float()).unflatten(1, kernel.shape[1:]).movedim(1, -1).flatten(0, 2)
    return root_of(rows.T @ rows)
