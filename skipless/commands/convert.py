"""`skipless.convert`: a plain network with no gradient steps."""

import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skipless.compress.allocation import feasible
from skipless.compress.calibration import FEWEST_IMAGES, calibration_batches, most_images
from skipless.compress.dynamic_ops import freeze_dynamic_ops
from skipless.compress.ratios import UNTRAINED_EXPONENTS, cheapest
from skipless.compress.warm_start import dynamic_ops_to_freeze, warm_start
from skipless.errors import InputError, LimitMissed
from skipless.nn.modes import tensors_in
from skipless.nn.nonlinearities import gates_left
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.targets.limits import TargetLimits
from skipless.targets.target import open_target
from skipless.tasks import compare, enough_to_verify

HELD_OUT = 0.1  # Of the inputs, to measure the loss of a network whose size is given.
FAR = 0.3  # For outputs that are no logits: their error as a share of their deviation.


@torch.no_grad()
def convert(
    model: nn.Module,
    example: Tensor,
    data: Iterable[Any] | None = None,
    budget: float | None = None,
    max_drop: float = 1.0,
    *,
    target: str | Path | None = None,
    max_sram: float | None = None,
    drop_gates: bool = False,
    keep_gates: bool = False,
) -> nn.Module:
    """A plain copy of `model`, in eval mode. Without `data` it is exact.

    `data` is a tensor of inputs, or batches whose first tensor is the input. With it the copy is narrowed to `budget`
    times the model's cost, or else to the cheapest size whose estimated loss on a held-out half is within `max_drop`.
    Widths follow the `target`'s channel step, and the copy fits `max_sram` KiB in INT8. Gates stay, with a warning
    unless `keep_gates`; `drop_gates` replaces them by their means on the data.

    A copy that misses a limit is returned with a `LimitMissed` warning, where the command would exit with status 3.
    """
    for name, value in (("budget", budget), ("max_sram", max_sram)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name}={value} is not a size. Give a number above 0.")
    if not 0 <= max_drop <= math.inf:
        raise InputError(f"max_drop={max_drop} is out of range. Give a number of 0 or more.")
    constraints = TargetLimits(None if target is None else open_target(target), max_sram)
    block_graph = extract_blocks(model, example)
    plain, missed = _plain(block_graph, data, budget, max_drop, constraints, drop_gates)
    if block_graph.gates and not (drop_gates or keep_gates):
        missed.append(
            f"The result is {gates_left(block_graph.gates)}. Pass drop_gates=True and data=, or keep_gates=True."
        )
    for message in missed:
        warnings.warn(message, LimitMissed, stacklevel=3)
    return plain.to(example.dtype)


def _plain(
    block_graph: BlockGraph,
    data: Iterable[Any] | None,
    budget: float | None,
    max_drop: float,
    constraints: TargetLimits,
    drop_gates: bool,
) -> tuple[nn.Module, list[str]]:
    """The network, and a sentence for each limit that it misses."""
    top, exact = constraints.top(block_graph, budget, drop_gates)
    if exact is not None and (top.fits(budget) if budget else data is None):
        return exact, []
    if not block_graph.nodes and budget is not None and budget < top.ratio and not (drop_gates and block_graph.gates):
        raise InputError(
            f"The model folds into a plain network of {top.ratio:.2f} times its cost, which has no blocks to narrow. "
            "Give at least that budget, or none."
        )
    if data is None:
        cause = top.obstacle or f"The exact conversion costs {top.ratio:.2f} times the model, more than {budget:g}."
        raise InputError(f"{cause} A narrowed network needs data=, a few hundred images.")
    exact = None if budget else exact  # It is over the budget, and can be many times the teacher's size.
    chip, widest = constraints.constraints, budget or top.last_resort
    if exact is None:
        chip = constraints.constraints_for(
            freeze_dynamic_ops(block_graph, [], dynamic_ops_to_freeze(drop_gates)), widest
        )
    searches = budget is None and _are_logits(block_graph.model(block_graph.example()))
    batches = calibration_batches(block_graph, _inputs(data), sets=2 if searches else 1 / (1 - HELD_OUT))
    fit, held = batches[::2], batches[1::2]
    if searches := searches and enough_to_verify(sum(map(len, held)), max_drop):
        source, students = freeze_dynamic_ops(block_graph, fit, dynamic_ops_to_freeze(drop_gates)), {}

        def passes(size: float) -> bool:
            students[size] = warm_start(source, size, chip, fit)[1]
            (wanted,), (got,) = _outputs(block_graph, students[size], held)
            return compare(wanted, got, None).drop_upper_bound <= max_drop

        if chosen := cheapest(feasible(source, top.candidate_ratios(UNTRAINED_EXPONENTS), chip), passes):
            return students[chosen], _sram_missed(students[chosen], block_graph, constraints)
    if exact is not None:
        reason = (
            f"was shown to be within max_drop={max_drop:g}" if searches else "can be judged on these inputs and outputs"
        )
        bigger = f"No smaller network {reason}, so this is the exact conversion, at {top.ratio:.2f} times the cost."
        return exact, [f"{bigger} Give budget=1 for one of the model's size."] if top.ratio > 1 else []
    fit, held = _with_held_out(batches, most_images(block_graph))
    student = warm_start(freeze_dynamic_ops(block_graph, fit, dynamic_ops_to_freeze(drop_gates)), widest, chip, fit)[1]
    return student, _drop_missed(student, block_graph, held, max_drop) + _sram_missed(student, block_graph, constraints)


def _with_held_out(batches: list[Tensor], most: int) -> tuple[list[Tensor], list[Tensor]]:
    """Evenly spread, as the inputs may come sorted by class."""
    inputs, size = torch.cat(batches), len(batches[0])
    count = max(0, min(math.ceil(HELD_OUT * len(inputs)), len(inputs) - FEWEST_IMAGES))
    held = torch.zeros(len(inputs), dtype=torch.bool)
    held[torch.arange(count) * len(inputs) // max(1, count)] = True
    fit = inputs[~held][:most].contiguous(memory_format=torch.channels_last)
    return list(fit.split(size)), list(inputs[held].split(size)) if count else batches


def _drop_missed(student: nn.Module, block_graph: BlockGraph, held: list[Tensor], max_drop: float) -> list[str]:
    wanted, got = _outputs(block_graph, student, held)
    way_out = f"on {len(wanted[0])} held-out inputs. Give a larger budget, or train it with a skipless callback."
    if _are_logits(wanted):
        drop = compare(wanted[0], got[0], None).drop
        return [f"The result loses an estimated {drop:.1f} points, more than max_drop={max_drop:g}, {way_out}"] * (
            drop > max_drop
        )
    error = max(((b - a).square().mean() / a.var(correction=0)).sqrt().item() for a, b in zip(wanted, got, strict=True))
    return [] if error <= FAR else [f"The result's outputs are off by {error:.0%} of their deviation {way_out}"]


def _sram_missed(student: nn.Module, block_graph: BlockGraph, constraints: TargetLimits) -> list[str]:
    excess = constraints.excess(student, block_graph)
    return [f"For the result {excess}. Give a smaller budget."] if excess else []


def _are_logits(outputs: Any) -> bool:
    first, *others = tensors_in(outputs)
    return not others and first.ndim == 2 and first.shape[1] > 1


def _outputs(block_graph: BlockGraph, student: nn.Module, batches: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each output of the teacher, and each of the student."""

    def run(network: nn.Module, x: Tensor) -> list[Tensor]:
        x = x.to(block_graph.dtype, memory_format=torch.contiguous_format, copy=True)  # The model may `view` its maps.
        return [y for y in tensors_in(network(x)) if y.ndim] or [torch.stack(tensors_in(network(x)))]

    wanted, got = (
        [torch.cat(each) for each in zip(*(run(network, x) for x in batches), strict=True)]
        for network in (block_graph.model, student)
    )
    return wanted, got


def _inputs(data: Iterable[Any]) -> Iterator[Tensor]:
    for batch in [data] if isinstance(data, Tensor) else data:
        x = tensors_in(batch)[0]
        yield x[None] if x.ndim == 3 else x
