"""`skipless.convert`: a plain network with no gradient steps."""

import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skipless.deploy.target import Target, open_target
from skipless.errors import InputError
from skipless.graph.anatomy import Anatomy, dissect
from skipless.narrowing.allocation import Chip, feasible
from skipless.narrowing.calibration import calibration_batches
from skipless.narrowing.ladder import UNTRAINED_RUNGS, cheapest, top_of
from skipless.narrowing.stand_ins import with_stand_ins
from skipless.narrowing.warm_start import stood_in_for, warm_start
from skipless.nn.joints import gates_left
from skipless.nn.modes import tensors_in
from skipless.scores import can_tell, compare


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
    Widths follow the `target`'s channel step, and no layer holds more than `max_sram` KiB in INT8. Gates stay, with a
    warning unless `keep_gates`; `drop_gates` replaces them by their means on the data.
    """
    for name, value in (("budget", budget), ("max_sram", max_sram)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name}={value} is not a size. Give a number above 0.")
    chip, anatomy = chip_for(None if target is None else open_target(target), max_sram), dissect(model, example)
    plain = _plain(anatomy, example[:1].to(anatomy.dtype), data, budget, max_drop, chip, drop_gates)
    if anatomy.gates and not (drop_gates or keep_gates):
        warnings.warn(
            f"The result is {gates_left(anatomy.gates)}. Pass drop_gates=True and data=, or keep_gates=True.",
            stacklevel=3,
        )
    return plain.to(example.dtype)


def chip_for(target: Target | None, max_sram: float | None) -> Chip:
    if target is None:
        return Chip(sram_kib=max_sram)
    splits = target.vela is None  # Vela runs each group of a convolution apart, and joins the results.
    ceilings = splits and "Min" in (target.operators or ["Min"])
    return Chip(target.channel_step, target.width_step or 1, max_sram, splits, ceilings)


def _plain(
    anatomy: Anatomy,
    example: Tensor,
    data: Iterable[Any] | None,
    budget: float | None,
    max_drop: float,
    chip: Chip,
    drop_gates: bool,
) -> nn.Module:
    top, exact = top_of(anatomy, example, chip, drop_gates)
    if exact is not None and (top.fits(budget) if budget else data is None):
        return exact
    if data is None:
        cause = top.obstacle or f"The exact conversion costs {top.ratio:.2f} times the model, more than {budget:g}."
        raise InputError(f"{cause} A narrowed network needs data=, a few hundred images.")
    answer = anatomy.model(example.clone())
    searches = budget is None and isinstance(answer, Tensor) and answer.ndim == 2
    exact = None if budget else exact  # It is over the budget, and can be many times the teacher's size.
    batches = calibration_batches(anatomy, _inputs(data), sets=1 + searches)
    source = with_stand_ins(anatomy, batches, stood_in_for(drop_gates))
    fit, held = batches[::2], batches[1::2]
    if budget is not None or not (searches and can_tell(sum(map(len, held)), max_drop)):
        return exact or warm_start(source, budget or top.rungs(())[0], chip, batches)[1]
    answers, students = torch.cat([anatomy.model(x.to(example)) for x in held]), {}

    def passes(size: float) -> bool:
        students[size] = warm_start(source, size, chip, fit)[1]
        logits = torch.cat([students[size](x.to(example)) for x in held])
        return compare(answers, logits, None).cautious_drop <= max_drop

    chosen = cheapest(feasible(source, top.rungs(UNTRAINED_RUNGS), chip), passes)
    return students[chosen] if chosen else exact or warm_start(source, top.rungs(())[0], chip, batches)[1]


def _inputs(data: Iterable[Any]) -> Iterator[Tensor]:
    for batch in [data] if isinstance(data, Tensor) else data:
        x = tensors_in(batch)[0]
        yield x[None] if x.ndim == 3 else x
