"""Fitting one plain block to a group of teacher blocks.

Working backwards chooses among the candidates. Working forwards fits each convolution to the teacher's pre-activations
from what the student really computes, so that a block also corrects the error of those before it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.compress.activations import run_in_batches
from skipless.compress.alternation import refit_hidden_conv
from skipless.compress.candidates import Candidates, reading_weights
from skipless.compress.factoring import GROUP, spatial_factors
from skipless.compress.pixels import as_kernel, as_matrix, features_of
from skipless.compress.plan import BlockPlan, starts_depthwise, tied_group_size
from skipless.compress.regression import root_of
from skipless.compress.selection import select_units, units_of
from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of, conv_with, dense_weight, pointwise_kernel
from skipless.nn.nonlinearities import Nonlinearity, linear_region, reindex

MOST_FEATURES = 2800  # Above it, solving on whole patches more than once takes too long.


@dataclass(frozen=True)
class _Layer:
    """Where the teacher's channels are in the student's last layer so far, and how to read the carries from it."""

    own: Tensor
    places: Tensor
    decode: Tensor
    shift: Tensor


class BlockFitter:
    def __init__(self, candidates: Candidates, block_plan: BlockPlan) -> None:
        self.candidates, self.block_plan, self.first_block = candidates, block_plan, candidates.first_block
        self.activations, self.fit_settings = candidates.activations, candidates.fit_settings
        self.convs: list[nn.Conv2d] = []
        self.nonlinearities: list[Nonlinearity] = []
        self.inputs: Tensor | None = None  # The channels that it reads, if not all.

    def block(self) -> PlainBlock:
        candidates, block_plan = self.candidates, self.block_plan
        own, self.carried = self._chosen()
        self.regression = candidates.entry
        layer = self._spread() if starts_depthwise(self.first_block) else self._first(own[0])
        candidates.entry = None
        for level in range(1, candidates.depth - 1):
            layer = (self._factored if block_plan.filters else self._middle)(level, own[level], layer)
        last, final = candidates.teacher_conv(candidates.depth - 1), candidates.blocks[-1].nonlinearities[-1]
        prior = self._carrying(layer.decode @ candidates.decode[self.carried], last)
        prior[:, layer.places] += last.weight[:, layer.own].float()
        candidates.targets[:-1], candidates.carried = [], torch.empty(0)  # No longer needed, and large.

        def fit_last(prior: Tensor) -> nn.Conv2d:
            regression = candidates.regression(candidates.depth - 1, self._maps(), block_plan.widths[-1])
            weights, bias = regression.fit(candidates.targets[-1], as_matrix(prior), self.fit_settings.rounds(final))
            return conv_with(as_kernel(weights, last), bias, last)

        last = fit_last(prior)
        if self.regression is not None and block_plan.groups[-2] == 1 and isinstance(self.nonlinearities[-1], nn.ReLU):
            for _ in range(self.fit_settings.alternations if last.weight[0].numel() <= MOST_FEATURES else 0):
                block = PlainBlock.of([*self.convs, last], [*self.nonlinearities, final])
                self.convs[-1] = refit_hidden_conv(
                    block, self.regression, candidates.pixels[-2], self.activations, candidates.metric
                )
                last = fit_last(last.weight)
        return PlainBlock.of([*self.convs, last], [*self.nonlinearities, final])

    def _maps(self) -> Iterator[Tensor]:
        return run_in_batches(PlainBlock.of(self.convs, self.nonlinearities), self.activations.student.maps)

    def _chosen(self) -> tuple[list[Tensor], Tensor]:
        """The teacher's channels that each hidden layer keeps, and the carries that pass through all."""
        candidates, block_plan, device = self.candidates, self.block_plan, self.activations.device
        own = [torch.arange(count, device=device) for count in candidates.own]
        if candidates.depth == 2 and starts_depthwise(self.first_block):
            return own, torch.arange(candidates.encode.shape[1], device=device)
        kept = self._chosen_last()
        own[-1], carried = kept[kept < candidates.own[-1]], kept[kept >= candidates.own[-1]] - candidates.own[-1]
        for level in reversed(range(starts_depthwise(self.first_block), candidates.depth - 2)):
            count = max(0, block_plan.widths[level] - len(carried))
            if tied_group_size(self.first_block, level + 1):
                own[level] = own[level + 1]
            elif count < candidates.own[level]:
                own[level] = self._chosen_for(level, own[level + 1], count)
        return own, carried

    def _chosen_last(self) -> Tensor:
        candidates, block_plan, unit = self.candidates, self.block_plan, self.candidates.unit
        last, carries = candidates.teacher_conv(candidates.depth - 1), candidates.encode.shape[1]
        count, taps = candidates.own[-1] + carries, math.prod(last.kernel_size)
        if taps > 1 and taps * count <= MOST_FEATURES:
            region = linear_region(self.first_block.nonlinearities[-2])
            encode = conv_with(
                region.gain * candidates.encode.T[:, :, None, None], region.gain * candidates.shift + region.offset
            )
            inputs = self.activations.student.maps
            carried = run_in_batches(
                encode, map(self.first_block.shortcut.resample, inputs) if last.stride == (1, 1) else inputs
            )
            maps = (torch.cat(pair, 1) for pair in zip(candidates.own_maps(candidates.depth - 2), carried, strict=True))
            regression = candidates.regression(candidates.depth - 1, maps, count)
            prior = torch.cat([last.weight.float(), self._carrying(candidates.decode / region.gain, last)], 1)
            covariance, weights = (
                regression.gram,
                regression.fit(candidates.targets[-1], as_matrix(prior))[0] @ candidates.metric,
            )
        else:
            (covariance, weights, _), taps = candidates.pixelwise(), 1
        quota = (
            None
            if block_plan.carries is None
            else min(candidates.own[-1], block_plan.widths[-1] - block_plan.carries) // unit
        )
        wanted = (
            min(count, block_plan.widths[-1]) // unit if quota is None else quota + (block_plan.carries or 0) // unit
        )
        members = units_of(count, taps, unit, self.activations.device)
        return members[
            select_units(covariance, weights, members, wanted, (candidates.own[-1] // unit, quota)), :unit
        ].flatten()

    def _chosen_for(self, level: int, needed: Tensor, count: int) -> Tensor:
        """The channels from which, pixel by pixel, the next layer's can best be computed."""
        candidates, own, unit = self.candidates, self.candidates.own[level], self.candidates.unit
        reader = dense_weight(candidates.teacher_conv(level + 1))[needed]
        weights = reading_weights(reader, candidates.hidden_metric(level + 1)[needed].norm(dim=1).diag())
        regression = candidates.regression(level, candidates.own_maps(level), own, patches=False)
        members = units_of(own, 1, unit if own % unit == 0 else 1, self.activations.device)
        return members[select_units(regression.gram, weights, members, count // members.shape[1])].flatten()

    def _carrying(self, matrix: Tensor, like: nn.Conv2d) -> Tensor:
        return pointwise_kernel(matrix.T, like, self.first_block.shortcut.pooled)

    def _add(self, level: int, weight: Tensor, bias: Tensor, own: Tensor) -> _Layer:
        """Append a layer of the teacher's channels, then the carries, then dead channels if those are too few."""
        width, carries, nonlinearity = (
            self.block_plan.widths[level],
            len(self.carried),
            self.first_block.nonlinearities[level],
        )
        spare, region = width - len(weight), linear_region(nonlinearity)
        weight, bias = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare)), F.pad(bias, (0, spare))
        teacher = self.first_block.convs[level]
        like = teacher if teacher.kernel_size == weight.shape[2:] else None  # The 1×1 of a factored convolution.
        self.convs.append(conv_with(weight, bias, like, self.block_plan.groups[level]))
        self.nonlinearities.append(reindex(nonlinearity, F.pad(own, (0, width - len(own)), value=-1)))
        decode = F.pad(torch.eye(carries).to(bias) / region.gain, (0, 0, len(own), spare))
        shift = bias.new_full([carries], -region.offset / region.gain)
        return _Layer(own, torch.arange(len(own), device=own.device), decode, shift)

    def _carry_rows(self, level: int, decode: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        region = linear_region(self.first_block.nonlinearities[level])
        return self._carrying(
            region.spread * decode, self.first_block.convs[level]
        ), region.spread * shift + region.centre

    def _first(self, own: Tensor) -> _Layer:
        candidates, first = self.candidates, self.candidates.first
        carrying, shift = self._carry_rows(0, candidates.encode[:, self.carried], candidates.shift[self.carried])
        weight, bias = torch.cat([first.weight[own], carrying]), torch.cat([bias_of(first)[own], shift])
        if self.block_plan.reads:
            weight, bias = self._reading_less(weight, bias, own, self.block_plan.reads)
        return self._add(0, weight, bias, own)

    def _reading_less(self, weight: Tensor, bias: Tensor, own: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The first convolution on the `count` input channels that serve it best. The others need not be computed."""
        candidates, regression, matrix = self.candidates, self.regression, as_matrix(weight)
        assert regression is not None
        channels, taps = weight.shape[1], math.prod(weight.shape[2:])
        parts = candidates.hidden_metric(0)[own], candidates.decode[self.carried] @ candidates.metric
        metric = torch.block_diag(*(root_of(part @ part.T) for part in parts))
        kept = self.inputs = select_units(
            regression.gram, matrix @ metric, units_of(channels, taps, 1, own.device), count
        )
        wanted, features = regression.outputs(matrix, bias), features_of(kept, channels, taps)
        regression.keep(features)
        self.activations.student.advance(lambda x: x.movedim(1, -1).index_select(-1, kept).movedim(-1, 1))
        matrix, bias = regression.fit(
            wanted, matrix[features], self.fit_settings.rounds(self.first_block.nonlinearities[0])
        )
        return as_kernel(matrix, candidates.first), bias

    def _spread(self) -> _Layer:
        candidates, first, region = (
            self.candidates,
            self.candidates.first,
            linear_region(self.first_block.nonlinearities[0]),
        )
        scale, own = (
            candidates.input_covariance.diagonal().rsqrt(),
            torch.arange(first.in_channels, device=self.activations.device),
        )
        carrying, shift = self._carry_rows(0, scale[None], -candidates.input_mean * scale)
        weight = torch.stack([first.weight.float(), carrying], 1).flatten(0, 1)
        self.convs.append(conv_with(weight, torch.stack([bias_of(first).float(), shift], 1).flatten(), first, len(own)))
        self.nonlinearities.append(
            reindex(self.first_block.nonlinearities[0], torch.stack([own, torch.full_like(own, -1)], 1).flatten())
        )
        decode = candidates.encode[:, self.carried] / (scale[:, None] * region.gain)
        return _Layer(own, 2 * own, F.pad(decode[:, None], (0, 0, 1, 0)).flatten(0, 1), -region.offset * decode.sum(0))

    def _middle(self, level: int, own: Tensor, before: _Layer) -> _Layer:
        candidates, teacher, groups = (
            self.candidates,
            self.candidates.teacher_conv(level),
            self.block_plan.groups[level],
        )
        carrying, shift = self._carry_rows(level, before.decode, before.shift)
        size, self.regression = len(before.decode) // groups, None
        if groups > 1:  # Each carry reads the group that it is in.
            starts = (len(own) + torch.arange(len(shift), device=own.device)) // size
            carrying = carrying.unflatten(1, (groups, size))[torch.arange(len(shift)), starts]
        if tied_group_size(self.first_block, level):
            weight, bias = teacher.weight[own].float(), bias_of(teacher)[own].float()
        else:
            weight, bias = carrying.new_zeros(len(own), size, *teacher.kernel_size), shift.new_zeros(len(own))
            weight[:, before.places] = teacher.weight[own][:, before.own].float()
            self.regression = candidates.regression(level, (maps[:, :size] for maps in self._maps()), size)
            self.regression.drop_gram()
            if len(own):
                rounds = self.fit_settings.rounds(self.first_block.nonlinearities[level])
                matrix, bias = self.regression.fit(candidates.targets[level][:, own], as_matrix(weight), rounds)
                weight = as_kernel(matrix, teacher)
        return self._add(level, torch.cat([weight, carrying]), torch.cat([bias, shift]), own)

    def _factored(self, level: int, own: Tensor, before: _Layer) -> _Layer:
        """A split convolution as spatial filters and a 1×1. The carries need only the first GROUP of their filters."""
        candidates, teacher, half = self.candidates, self.candidates.teacher_conv(level), len(self.carried)
        assert self.block_plan.filters is not None
        kernel, metric = teacher.weight[own][:, before.own], candidates.hidden_metric(level)[own]
        own_maps = (maps[:, :half] for maps in self._maps())
        factors = spatial_factors(kernel, teacher, own_maps, candidates.pixels[level], metric)
        filters, prior = factors.first(self.block_plan.filters)
        passing = torch.eye(self.block_plan.filters, GROUP).to(prior)
        weight = torch.cat([filters, self._carrying(passing.T, teacher).repeat(half // GROUP, 1, 1, 1)])
        spatial = conv_with(filters, filters.new_zeros(len(filters)), teacher, half // GROUP)
        filtered = run_in_batches(spatial, (maps[:, :half] for maps in self._maps()))
        regression = candidates.regression(level, filtered, len(filters), patches=False)
        rounds = self.fit_settings.rounds(self.first_block.nonlinearities[level])
        matrix, bias = regression.fit(candidates.targets[level][:, own], prior, rounds)
        # Centred, the filters' outputs lose nothing to a later rounding.
        centres = F.pad(regression.mean, (0, len(filters)))
        self.convs.append(conv_with(weight, -centres, teacher, 2 * half // GROUP))
        self.nonlinearities.append(None)
        self.regression, region = None, linear_region(self.first_block.nonlinearities[level])
        carrying = region.spread * torch.block_diag(*[passing] * (half // GROUP)) @ before.decode[half:]
        biases = torch.cat([bias + regression.mean @ matrix, region.spread * before.shift + region.centre])
        return self._add(level, torch.cat([matrix.T, carrying.T])[:, :, None, None], biases, own)
