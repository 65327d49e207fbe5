"""Turning a circuit into one chain. What a later layer needs is carried through the layers before it in extra channels.

An activation passes a value that is never negative as it is, if it is like ReLU. Any other travels as x and −x, since
f(x) − f(−x) is a multiple of x for ReLU, leaky ReLU, SiLU, GELU and hard-swish.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from skipless.nn.nonlinearities import CarryRule, Nonlinearity, Normaliser, carry_rule, compose
from skipless.rewrite.circuit import Sum, Term, Value, Window, values_behind
from skipless.rewrite.grouping import ChainLayer, as_layers


class CannotCarry(Exception):
    """The reason, as the end of a sentence about a block."""


@dataclass(frozen=True)
class _Held:
    """A value as a weighted sum of runs of the chain's channels."""

    pieces: list[tuple[Tensor, float]]
    positive: bool  # No run is ever negative.


def linearize(result: Value) -> tuple[list[nn.Conv2d], list[Nonlinearity], list[int]]:
    """The chain's convolutions and nonlinearities, and the pixels in its input and in each convolution's output."""
    for value in values_behind(result):
        _make_one_layer(value)
    start = values_behind(result)[0]
    held, size, done = {start: _Held([(torch.arange(start.channels), 1.0)], not start.signed)}, start.size, {start}
    stages: list[ChainLayer] = []
    while result not in done:
        chosen = _next_values(result, done, size)
        done |= set(chosen)
        needed = {term.source for value in values_behind(result) if value not in done for term in value.terms}
        carried = [value for value in held if value in needed]
        if carried and chosen[0].size != size:
            raise CannotCarry("its paths shrink the map at different places")
        stage, held = _stage(chosen, carried, held, stages[-1].outputs if stages else start.channels)
        stages, size = [*stages, stage], chosen[0].size
    return *as_layers(stages), [start.size[0] * start.size[1], *(stage.pixels for stage in stages)]


def _make_one_layer(value: Value) -> None:
    """A layer has one stride and one padding mode, so the terms that have others are computed earlier."""
    while value.made is not None:
        strides = {term.window.stride for term in value.terms}
        padded = [term for term in value.terms if term.window.padding]
        odd = [term for term in value.terms if len(strides) > 1 and term.window.stride != (1, 1)]
        odd += [term for term in padded if term.window.padding != padded[0].window.padding]
        if not odd:
            return
        value.made = replace(value.made, terms=[_earlier(term) if term is odd[0] else term for term in value.terms])


def _earlier(term: Term) -> Term:
    if term.pointwise:  # Only the subsampling: the input is cheaper to carry than its projection.
        source = Sum.of(term.source, term.bias).resampled(term.window.stride).as_value()
        return replace(term, source=source, window=Window())
    made = Sum.alone(replace(term, rows=torch.arange(len(term.rows))), len(term.rows)).computed()
    return replace(made.terms[0], rows=term.rows)


def _next_values(result: Value, done: set[Value], size: tuple[int, int]) -> list[Value]:
    """What the next layer computes: all that is ready and can share it. The map shrinks last, for all at once."""
    waiting = [value for value in values_behind(result) if value not in done]
    ready = [value for value in waiting if all(term.source in done for term in value.terms)]
    ready = sorted([value for value in ready if value.size == size] or ready, key=lambda value: not value.parts)
    chosen = [max(ready, key=lambda value: value.size)]
    for value in ready:
        if value is not chosen[0] and _can_share(chosen, value):
            chosen.append(value)
        elif value is not chosen[0] and chosen[0].size != size:
            _defer(value, chosen[0].terms[0].window.stride)
            return _next_values(result, done, size)
    return chosen


def _can_share(chosen: list[Value], value: Value) -> bool:
    paddings = {term.window.padding for each in (*chosen, value) for term in each.terms} - {None}
    simple = len(value.parts) == 1 and not (value.parts[0].state_dict() or list(value.parts[0].children()))
    same_nonlinearity = not value.parts or (simple and repr(value.parts) == repr(chosen[0].parts))
    return same_nonlinearity and len(paddings) <= 1 and value.size == chosen[0].size


def _defer(value: Value, first: tuple[int, int]) -> None:
    """Leave its nonlinearity to a later layer or, if it has none, compute every pixel and subsample in steps."""
    assert value.made is not None
    if value.parts:
        value.made = value.made.computed()
        return
    stride = value.terms[0].window.stride
    if any(whole % part for whole, part in zip(stride, first, strict=True)):
        raise CannotCarry("its paths have strides that do not fit each other")
    terms = [replace(term, window=replace(term.window, stride=(1, 1), averages=False)) for term in value.terms]
    everywhere = replace(value.made, terms=terms, size=terms[0].source.size).as_value()
    rest = (stride[0] // first[0], stride[1] // first[1])
    value.made = Sum.of(everywhere, value.made.bias).resampled(first).resampled(rest)


def _stage(
    chosen: list[Value], carried: list[Value], held: dict[Value, _Held], inputs: int
) -> tuple[ChainLayer, dict[Value, _Held]]:
    nonlinearity, like = compose(chosen[0].parts), chosen[0].terms[0].bias
    through, after = carry_rule(nonlinearity), {}
    terms: list[Term] = []
    biases: list[Tensor] = []

    def rows(made: Sum, sign: float, pieces: list[tuple[Tensor, float]] | None = None) -> Tensor:
        start = sum(map(len, biases))
        for term in made.terms:
            for places, weight in pieces or held[term.source].pieces:
                columns = places[term.columns].where(term.columns >= 0, -1)
                moved = replace(term, rows=term.rows + start, columns=columns)
                terms.append(moved if sign * weight == 1 else moved.scaled(sign * weight))
        biases.append(sign * made.whole_bias)
        return torch.arange(start, start + made.channels)

    for value in (*chosen, *carried):
        made = Sum.of(value, like) if value in held or value.made is None else value.made
        source = held[made.terms[0].source]
        copies = len(made.terms) == 1 and made.terms[0].weight.shape[1] == 1 and not made.shifted
        unchanged = through.positive and source.positive and copies and bool((made.terms[0].weight >= 0).all())
        if value.parts and value not in held:
            after[value] = _Held([(rows(made, 1), 1.0)], not value.signed)
        elif unchanged and len(chosen) + len(carried) > 1:
            after[value] = _Held([(rows(made, 1, [(places, 1.0)]), weight) for places, weight in source.pieces], True)
        elif through.anything:
            after[value] = _Held([(rows(made, 1), 1.0)], False)
        else:
            gain = _gain(through, chosen[0].parts)
            after[value] = _Held([(rows(made, sign), sign / gain) for sign in (1, -1)], through.rectifies)
    own = sum(value.channels for value in chosen if value.parts)
    pixels = chosen[0].size[0] * chosen[0].size[1]
    return ChainLayer(terms, torch.cat(biases), inputs, nonlinearity, own, pixels, len(biases) == 1), after


def _gain(through: CarryRule, parts: list[nn.Module]) -> float:
    if through.gain is not None:
        return through.gain
    if blocking := [part.name for part in parts if isinstance(part, Normaliser)]:
        raise CannotCarry(f"nothing can be carried past {blocking[0]}, which normalises over all channels")
    raise CannotCarry(f"no value that may be negative can be carried through its {type(parts[0]).__name__}")
