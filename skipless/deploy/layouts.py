"""Tensors that are held with their axes in another order than ONNX's, so that most transposes cost nothing."""

import math
from collections.abc import Sequence

type Order = tuple[int, ...]  # For each axis as it is held, which of the ONNX tensor's it is.


def natural(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else natural(rank)


def inverse(order: Order) -> Order:
    """The transposition that brings a tensor held in this order back to ONNX's."""
    return tuple(map(order.index, range(len(order))))


def held[T](values: Sequence[T], order: Order) -> tuple[T, ...]:
    """One value for each of ONNX's axes, in this order."""
    return tuple(values[axis] for axis in order)


def transposed(order: Order, permutation: Sequence[int]) -> Order:
    """The order in which the same memory holds the transposed tensor."""
    return tuple(permutation.index(axis) for axis in order)


def moves_values(shape: Sequence[int], order: Order, other: Order) -> bool:
    """Whether the two differ in more than where the axes of length 1 are."""
    return [axis for axis in order if shape[axis] > 1] != [axis for axis in other if shape[axis] > 1]


def reshaped(before: Sequence[int], after: Sequence[int], order: Order) -> Order | None:
    """The order in which the same memory holds the reshaped tensor, if it does in any."""
    groups: list[tuple[list[int], list[int]]] = [([], [])]  # Runs of axes, before and after, that hold the same values.
    old, new = ([axis for axis, side in enumerate(shape) if side > 1] for shape in (before, after))
    while old or new:
        ours, theirs = groups[-1]
        taken, made = math.prod(before[axis] for axis in ours), math.prod(after[axis] for axis in theirs)
        if ours and taken == made:
            groups.append(([], []))
        elif taken <= made:
            ours.append(old.pop(0))
        else:
            theirs.append(new.pop(0))
    groups.sort(key=lambda group: order.index(group[0][0]) if group[0] else 0)
    if [axis for ours, _ in groups for axis in ours] != [axis for axis in order if before[axis] > 1]:
        return None
    long = iter(axis for _, theirs in groups for axis in theirs)
    return tuple(next(long) if side > 1 else axis for axis, side in enumerate(after))
