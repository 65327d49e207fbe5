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

from skipless.narrowing.alternation import alternated
from skipless.narrowing.candidates import Candidates, reading_weights
from skipless.narrowing.flow import passed_through
from skipless.narrowing.pixels import as_kernel, as_matrix, features_of
from skipless.narrowing.plan import Group, spreads, tie
from skipless.narrowing.regression import root_of
from skipless.narrowing.selection import best_units, units_of
from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of, conv_with, dense_weight, pointwise_kernel
from skipless.nn.joints import Joint, linear_stretch, rearranged

MOST_FEATURES = 2800  # Above it, solving on whole patches more than once takes too long.


@dataclass(frozen=True)
class _Layer:
    """Where the teacher's channels are in the student's last layer so far, and how to read the carries from it."""

    own: Tensor
    places: Tensor
    decode: Tensor
    shift: Tensor


class Fitting:
    def __init__(self, candidates: Candidates, group: Group) -> None:
        self.wide, self.group, self.lead = candidates, group, candidates.lead
        self.flow, self.effort = candidates.flow, candidates.effort
        self.convs: list[nn.Conv2d] = []
        self.joints: list[Joint] = []
        self.inputs: Tensor | None = None  # The channels that it reads, if not all.

    def block(self) -> PlainBlock:
        wide, group = self.wide, self.group
        own, self.carried = self._chosen()
        self.regression = wide.entry
        layer = self._spread() if spreads(self.lead) else self._first(own[0])
        wide.entry = None
        for level in range(1, wide.depth - 1):
            layer = self._middle(level, own[level], layer)
        last, final = wide.teacher_conv(wide.depth - 1), wide.blocks[-1].joints[-1]
        prior = self._carrying(layer.decode @ wide.decode[self.carried], last)
        prior[:, layer.places] += last.weight[:, layer.own].float()
        wide.targets[:-1], wide.carried = [], torch.empty(0)  # No longer needed, and large.

        def fit_last(prior: Tensor) -> nn.Conv2d:
            regression = wide.regression(wide.depth - 1, self._maps(), group.widths[-1])
            weights, bias = regression.fit(wide.targets[-1], as_matrix(prior), self.effort.rounds(final))
            return conv_with(as_kernel(weights, last), bias, last)

        last = fit_last(prior)
        if self.regression is not None and group.groups[-2] == 1 and isinstance(self.joints[-1], nn.ReLU):
            for _ in range(self.effort.alternations if last.weight[0].numel() <= MOST_FEATURES else 0):
                block = PlainBlock.of([*self.convs, last], [*self.joints, final])
                self.convs[-1] = alternated(block, self.regression, wide.pixels[-2], self.flow, wide.metric)
                last = fit_last(last.weight)
        return PlainBlock.of([*self.convs, last], [*self.joints, final])

    def _maps(self) -> Iterator[Tensor]:
        return passed_through(PlainBlock.of(self.convs, self.joints), self.flow.student.maps)

    def _chosen(self) -> tuple[list[Tensor], Tensor]:
        """The teacher's channels that each hidden layer keeps, and the carries that pass through all."""
        wide, group, device = self.wide, self.group, self.flow.device
        own = [torch.arange(count, device=device) for count in wide.own]
        if wide.depth == 2 and spreads(self.lead):
            return own, torch.arange(wide.encode.shape[1], device=device)
        kept = self._chosen_last()
        own[-1], carried = kept[kept < wide.own[-1]], kept[kept >= wide.own[-1]] - wide.own[-1]
        for level in reversed(range(spreads(self.lead), wide.depth - 2)):
            count = max(0, group.widths[level] - len(carried))
            if tie(self.lead, level + 1):
                own[level] = own[level + 1]
            elif count < wide.own[level]:
                own[level] = self._chosen_for(level, own[level + 1], count)
        return own, carried

    def _chosen_last(self) -> Tensor:
        wide, group, unit = self.wide, self.group, self.wide.unit
        last, carries = wide.teacher_conv(wide.depth - 1), wide.encode.shape[1]
        count, taps = wide.own[-1] + carries, math.prod(last.kernel_size)
        if taps > 1 and taps * count <= MOST_FEATURES:
            stretch = linear_stretch(self.lead.joints[-2])
            encode = conv_with(
                stretch.gain * wide.encode.T[:, :, None, None], stretch.gain * wide.shift + stretch.offset
            )
            inputs = self.flow.student.maps
            carried = passed_through(
                encode, map(self.lead.shortcut.resample, inputs) if last.stride == (1, 1) else inputs
            )
            maps = (torch.cat(pair, 1) for pair in zip(wide.own_maps(wide.depth - 2), carried, strict=True))
            regression = wide.regression(wide.depth - 1, maps, count)
            prior = torch.cat([last.weight.float(), self._carrying(wide.decode / stretch.gain, last)], 1)
            covariance, weights = regression.gram, regression.fit(wide.targets[-1], as_matrix(prior))[0] @ wide.metric
        else:
            (covariance, weights, _), taps = wide.pixelwise(), 1
        quota = None if group.carries is None else min(wide.own[-1], group.widths[-1] - group.carries) // unit
        wanted = min(count, group.widths[-1]) // unit if quota is None else quota + (group.carries or 0) // unit
        members = units_of(count, taps, unit, self.flow.device)
        return members[best_units(covariance, weights, members, wanted, (wide.own[-1] // unit, quota)), :unit].flatten()

    def _chosen_for(self, level: int, needed: Tensor, count: int) -> Tensor:
        """The channels from which, pixel by pixel, the next layer's can best be computed."""
        wide, own, unit = self.wide, self.wide.own[level], self.wide.unit
        reader = dense_weight(wide.teacher_conv(level + 1))[needed]
        weights = reading_weights(reader, wide.hidden_metric(level + 1)[needed].norm(dim=1).diag())
        regression = wide.regression(level, wide.own_maps(level), own, patches=False)
        members = units_of(own, 1, unit if own % unit == 0 else 1, self.flow.device)
        return members[best_units(regression.gram, weights, members, count // members.shape[1])].flatten()

    def _carrying(self, matrix: Tensor, like: nn.Conv2d) -> Tensor:
        return pointwise_kernel(matrix.T, like, self.lead.shortcut.pooled)

    def _add(self, level: int, weight: Tensor, bias: Tensor, own: Tensor) -> _Layer:
        """Append a layer of the teacher's channels, then the carries, then dead channels if those are too few."""
        width, carries, joint = self.group.widths[level], len(self.carried), self.lead.joints[level]
        spare, stretch = width - len(weight), linear_stretch(joint)
        weight, bias = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare)), F.pad(bias, (0, spare))
        self.convs.append(conv_with(weight, bias, self.lead.convs[level], self.group.groups[level]))
        self.joints.append(rearranged(joint, F.pad(own, (0, width - len(own)), value=-1)))
        decode = F.pad(torch.eye(carries).to(bias) / stretch.gain, (0, 0, len(own), spare))
        shift = bias.new_full([carries], -stretch.offset / stretch.gain)
        return _Layer(own, torch.arange(len(own), device=own.device), decode, shift)

    def _carry_rows(self, level: int, decode: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        stretch = linear_stretch(self.lead.joints[level])
        return self._carrying(stretch.spread * decode, self.lead.convs[level]), stretch.spread * shift + stretch.centre

    def _first(self, own: Tensor) -> _Layer:
        wide, first = self.wide, self.wide.first
        carrying, shift = self._carry_rows(0, wide.encode[:, self.carried], wide.shift[self.carried])
        weight, bias = torch.cat([first.weight[own], carrying]), torch.cat([bias_of(first)[own], shift])
        if self.group.reads:
            weight, bias = self._reading_less(weight, bias, own, self.group.reads)
        return self._add(0, weight, bias, own)

    def _reading_less(self, weight: Tensor, bias: Tensor, own: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The first convolution on the `count` input channels that serve it best. The others need not be computed."""
        wide, regression, matrix = self.wide, self.regression, as_matrix(weight)
        assert regression is not None
        channels, taps = weight.shape[1], math.prod(weight.shape[2:])
        parts = wide.hidden_metric(0)[own], wide.decode[self.carried] @ wide.metric
        metric = torch.block_diag(*(root_of(part @ part.T) for part in parts))
        kept = self.inputs = best_units(
            regression.gram, matrix @ metric, units_of(channels, taps, 1, own.device), count
        )
        wanted, features = regression.outputs(matrix, bias), features_of(kept, channels, taps)
        regression.keep(features)
        self.flow.student.advance(lambda x: x.movedim(1, -1).index_select(-1, kept).movedim(-1, 1))
        matrix, bias = regression.fit(wanted, matrix[features], self.effort.rounds(self.lead.joints[0]))
        return as_kernel(matrix, wide.first), bias

    def _spread(self) -> _Layer:
        wide, first, stretch = self.wide, self.wide.first, linear_stretch(self.lead.joints[0])
        scale, own = 1 / wide.input_deviation, torch.arange(first.in_channels, device=self.flow.device)
        carrying, shift = self._carry_rows(0, scale[None], -wide.input_mean * scale)
        weight = torch.stack([first.weight.float(), carrying], 1).flatten(0, 1)
        self.convs.append(conv_with(weight, torch.stack([bias_of(first).float(), shift], 1).flatten(), first, len(own)))
        self.joints.append(rearranged(self.lead.joints[0], torch.stack([own, torch.full_like(own, -1)], 1).flatten()))
        decode = wide.encode[:, self.carried] / (scale[:, None] * stretch.gain)
        return _Layer(own, 2 * own, F.pad(decode[:, None], (0, 0, 1, 0)).flatten(0, 1), -stretch.offset * decode.sum(0))

    def _middle(self, level: int, own: Tensor, before: _Layer) -> _Layer:
        wide, teacher, groups = self.wide, self.wide.teacher_conv(level), self.group.groups[level]
        carrying, shift = self._carry_rows(level, before.decode, before.shift)
        size, self.regression = len(before.decode) // groups, None
        if groups > 1:  # Each carry reads the group that it is in.
            starts = (len(own) + torch.arange(len(shift), device=own.device)) // size
            carrying = carrying.unflatten(1, (groups, size))[torch.arange(len(shift)), starts]
        if tie(self.lead, level):
            weight, bias = teacher.weight[own].float(), bias_of(teacher)[own].float()
        else:
            weight, bias = carrying.new_zeros(len(own), size, *teacher.kernel_size), shift.new_zeros(len(own))
            weight[:, before.places] = teacher.weight[own][:, before.own].float()
            self.regression = wide.regression(level, (maps[:, :size] for maps in self._maps()), size)
            self.regression.drop_gram()
            if len(own):
                rounds = self.effort.rounds(self.lead.joints[level])
                matrix, bias = self.regression.fit(wide.targets[level][:, own], as_matrix(weight), rounds)
                weight = as_kernel(matrix, teacher)
        return self._add(level, torch.cat([weight, carrying]), torch.cat([bias, shift]), own)
