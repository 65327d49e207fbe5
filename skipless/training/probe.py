"""Choosing a warm start's step size by a short trial, since too large a one wrecks it."""

import copy
import itertools
import math
import time
from collections.abc import Callable

from torch import Tensor, nn

from skipless import ranks
from skipless.methods.base import Method
from skipless.nn.precision import quickly
from skipless.training.clock import Clock
from skipless.training.feed import Feed
from skipless.training.optimiser import StandardisedMuon

FIRST, GROWTH, LARGEST = 1e-4, 1.25, 8e-3
TOLERATED_RISE, CLEAR_FALL = 1.04, 0.95
LONGEST = 0.25  # As a share of the student's allowance.


def probe_step_size(
    student: nn.Module, method: Method, feed: Feed, clock: Clock, show: Callable[[float], None]
) -> float:
    """Raise the step size every step until the loss on a fixed batch rises. The student is left as it was."""
    weights, batches = copy.deepcopy(student.state_dict()), (x for x, _ in feed)
    fixed = next(batches)
    optimiser = StandardisedMuon(student, [fixed], FIRST)

    def loss_on(x: Tensor) -> Tensor:
        with quickly(x.device):
            with method.watching(student):
                student(x)
            return method.loss()

    losses, lr = [loss_on(fixed).item()], FIRST
    for step in itertools.count(1):
        began = time.perf_counter()
        for group in optimiser.param_groups:
            group["lr"] = lr
        loss_on(next(batches)).backward()
        optimiser.step()
        student.zero_grad()
        if step % 2 == 0:
            losses.append(loss_on(fixed).item())
        seconds, risen = ranks.largest(time.perf_counter() - began, not losses[-1] < TOLERATED_RISE * losses[0])
        clock.tick(seconds, feed.epochs_per_step)
        show(max(clock.progress / LONGEST, math.log(lr / FIRST, LARGEST / FIRST)))
        if risen or lr >= LARGEST or clock.progress >= LONGEST:
            break
        lr *= GROWTH
    student.load_state_dict(weights)
    # A start that a few steps cannot improve is near its optimum, where the steps' noise decides.
    near_optimum = ranks.first(risen and min(losses) > CLEAR_FALL * losses[0])
    noisy = "residual-distillation" not in method.names  # Logits give noisier gradients than matched blocks do.
    return min(lr, LARGEST) / (8 if near_optimum else 5 if noisy else 2)
