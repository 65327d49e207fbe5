"""The form into which every block is read: each value is a nonlinearity of a sum of convolutions of earlier ones.

Which channels a term connects never depends on the weights' values, so an untrained network has its trained shape.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import UnevenConv2d, bias_of, centre_of, pair
from skipless.nn.nonlinearities import DynamicOp, carry_rule, compose

Pair = tuple[int, int]


@dataclass(eq=False)
class Value:
    channels: int
    size: Pair
    made: Sum | None = None  # None for the block's input.
    parts: list[nn.Module] = field(default_factory=list)  # Of its nonlinearity.
    signed_input: bool = True

    @property
    def terms(self) -> list[Term]:
        return [] if self.made is None else self.made.terms

    @property
    def signed(self) -> bool:
        if self.made is None:
            return self.signed_input
        return not self.parts or isinstance(self.parts[-1], DynamicOp) or not carry_rule(compose(self.parts)).rectifies


@dataclass(frozen=True)
class Window:
    """How a centred kernel moves over its input."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: str | None = None  # The mode, if it reads past the border.
    averages: bool = False  # It takes the mean of each stride.


@dataclass(frozen=True)
class Term:
    """Output channel `rows[i]` reads the source's channels `columns[group[i]]` with `weight[i]`; −1 reads nothing."""

    source: Value
    rows: Tensor
    group: Tensor
    columns: Tensor
    weight: Tensor
    bias: Tensor
    window: Window = Window()

    @property
    def pointwise(self) -> bool:
        return self.weight.shape[2:] == (1, 1)

    @property
    def selects(self) -> bool:
        """It only picks and scales channels."""
        return self.weight.shape[1:] == (1, 1, 1) and self.window.stride == (1, 1)

    def scaled(self, scale: Tensor | float) -> Term:
        by = torch.as_tensor(scale).to(self.weight)
        return replace(self, weight=self.weight * by.view(-1, 1, 1, 1), bias=self.bias * by)

    def matrix(self, outputs: int) -> Tensor:
        """Its weights summed over the kernel, as outputs × the source's channels."""
        columns, weights = self.columns[self.group], self.weight.sum((2, 3))
        rows = weights.new_zeros(len(weights), self.source.channels)
        rows.scatter_add_(1, columns.clamp_min(0), weights * (columns >= 0))
        return rows.new_zeros(outputs, rows.shape[1]).index_copy_(0, self.rows, rows)


def term_of(source: Value, weight: Tensor, bias: Tensor | None, groups: int, window: Window) -> Term:
    rows = torch.arange(len(weight))
    columns = torch.arange(groups * weight.shape[1]).view(groups, -1)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
    return Term(source, rows, rows // (len(rows) // groups), columns, weight.detach(), bias, window)


def conv_term(source: Value, conv: nn.Conv2d) -> Term:
    window = Window(pair(conv.stride), pair(conv.dilation), None if conv.kernel_size == (1, 1) else conv.padding_mode)
    weight = conv.weight
    if isinstance(conv, UnevenConv2d):
        top, left = centre_of(conv)
        weight, _ = centred_kernel(weight, (1, 1), (-top, -left))
    return term_of(source, weight, bias_of(conv), conv.groups, window)


def centred_kernel(weight: Tensor, dilation: Pair, offsets: Pair) -> tuple[Tensor, Pair]:
    """An odd kernel around its output pixel, and its dilation, for one whose first tap lies at `offsets` from there."""
    reaches = [step * (side - 1) for step, side in zip(dilation, weight.shape[2:], strict=True)]
    odd = all(side % 2 for side in weight.shape[2:])
    if odd and all(reach == -2 * offset for reach, offset in zip(reaches, offsets, strict=True)):
        return weight, dilation
    margins = []
    for reach, offset in zip(reversed(reaches), reversed(offsets), strict=True):
        half = max(-offset, reach + offset)
        margins += [half + offset, half - reach - offset]
    return F.pad(undilated(weight, dilation), margins), (1, 1)


def undilated(weight: Tensor, dilation: Pair) -> Tensor:
    sides = [step * (side - 1) + 1 for step, side in zip(dilation, weight.shape[2:], strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *sides)
    spread[:, :, :: dilation[0], :: dilation[1]] = weight
    return spread


@dataclass(frozen=True)
class Sum:
    terms: list[Term]
    bias: Tensor
    size: Pair
    shifted: bool = False  # It may have a bias, which the padding of a convolution that reads it would not.

    @classmethod
    def of(cls, value: Value, like: Tensor) -> Sum:
        ones = like.new_ones(value.channels, 1, 1, 1)
        return cls([term_of(value, ones, None, value.channels, Window())], like.new_zeros(value.channels), value.size)

    @classmethod
    def alone(cls, term: Term, channels: int) -> Sum:
        size = pair(tuple(-(-side // step) for side, step in zip(term.source.size, term.window.stride, strict=True)))
        return cls([term], term.bias.new_zeros(channels), size, True)

    @property
    def channels(self) -> int:
        return len(self.bias)

    @property
    def selects(self) -> bool:
        """Each of its channels is a scaled channel of one value."""
        rows = torch.cat([torch.arange(0), *(term.rows for term in self.terms)])
        return all(term.selects for term in self.terms) and len(rows.unique()) == len(rows)

    @property
    def whole_bias(self) -> Tensor:
        return sum((torch.zeros_like(self.bias).index_copy(0, t.rows, t.bias) for t in self.terms), self.bias)

    def as_value(self, parts: Iterable[nn.Module] = ()) -> Value:
        return Value(self.channels, self.size, self, list(parts))

    def computed(self) -> Sum:
        """The same, as a value of its own."""
        return Sum.of(self.as_value(), self.bias)

    def picked(self, channels: Tensor) -> Sum:
        """These of its channels; −1 is a channel of zeros."""
        terms = []
        for term in self.terms:
            places = _places(term.rows, self.channels)[channels]
            rows, places = (places >= 0).nonzero()[:, 0], places[places >= 0]
            parts = {name: getattr(term, name)[places] for name in ("group", "weight", "bias")}
            terms += [replace(term, rows=rows, **parts)] if len(rows) else []
        return replace(self, terms=terms, bias=F.pad(self.bias, (0, 1))[channels])

    def affine(self, scale: Tensor, shift: Tensor | None) -> Sum:
        terms, bias = [term.scaled(scale[term.rows]) for term in self.terms], self.bias * scale
        if shift is not None and len(terms) == 1 and len(terms[0].rows) == len(bias):
            terms = [replace(terms[0], bias=terms[0].bias + shift[terms[0].rows])]  # It goes where its term does.
        elif shift is not None:
            bias = bias + shift
        return Sum(terms, bias, self.size, self.shifted or shift is not None)

    def __add__(self, other: Sum) -> Sum:
        return Sum(self.terms + other.terms, self.bias + other.bias, self.size, self.shifted or other.shifted)

    def beside(self, other: Sum) -> Sum:
        terms = self.terms + [replace(term, rows=term.rows + self.channels) for term in other.terms]
        return Sum(terms, torch.cat([self.bias, other.bias]), self.size, self.shifted or other.shifted)

    def convolved(self, weight: Tensor, bias: Tensor | None, groups: int, window: Window) -> Sum:
        if not self.selects or (self.shifted and window.padding == "zeros"):
            return self.computed().convolved(weight, bias, groups, window)
        conv = term_of(Value(self.channels, self.size), weight, bias, groups, window)
        constant = conv.bias + (conv.weight.sum((2, 3)) * self.whole_bias[conv.columns][conv.group]).sum(1)
        terms: list[Term] = []
        for term in self.terms:
            places = _places(term.rows, self.channels)[conv.columns]
            columns = F.pad(term.columns[term.group, 0], (0, 1), value=-1)[places]
            scales = F.pad(term.weight.flatten(), (0, 1))[places][conv.group][:, :, None, None]
            own = torch.zeros_like(constant) if terms else constant
            terms.append(replace(conv, source=term.source, columns=columns, weight=conv.weight * scales, bias=own))
        shifted = self.shifted or bias is not None
        return Sum(terms, constant * (not terms), Sum.alone(conv, len(constant)).size, shifted)

    def filtered(self, kernel: Tensor, offsets: Pair, window: Window) -> Sum:
        """Each channel through the same small kernel, whose first tap is at `offsets`."""
        weight, _ = centred_kernel(kernel.to(self.bias).expand(self.channels, 1, -1, -1), (1, 1), offsets)
        return self.convolved(weight, None, self.channels, window)

    def resampled(self, stride: Pair, averages: bool = False) -> Sum:
        if stride == (1, 1):
            return self
        kernel = torch.ones(stride if averages else (1, 1), dtype=self.bias.dtype)
        # A 2×2 window that hangs over the border averages what is left, which is the border twice.
        padding = "replicate" if averages and not self.tiles(stride) else None
        return self.filtered(kernel / kernel.numel(), (0, 0), Window(stride, padding=padding, averages=averages))

    def tiles(self, stride: Pair) -> bool:
        return not any(side % step for side, step in zip(self.size, stride, strict=True))


def values_behind(result: Value) -> list[Value]:
    """All that the result is computed from, each after its own sources, and then the result."""
    order: dict[Value, None] = {}
    waiting = [result]
    while waiting:
        missing = [term.source for term in waiting[-1].terms if term.source not in order]
        if missing:
            waiting.append(missing[0])
        else:
            order[waiting.pop()] = None
    return list(order)


def _places(rows: Tensor, channels: int) -> Tensor:
    """For each channel its place among `rows`, or −1. Index −1 gives −1 too."""
    return torch.full([channels + 1], -1).index_copy_(0, rows, torch.arange(len(rows)))
