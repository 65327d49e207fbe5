"""Choosing a warm start's step size by a short trial, since too large a one wrecks it."""

import copy
import itertools
import math
import time
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from skipless import ranks
from skipless.methods.runner import MethodRunner
from skipless.nn.fading import Fade
from skipless.nn.precision import autocast_bfloat16
from skipless.training.clock import Clock
from skipless.training.loader import TrainLoader

FIRST, GROWTH, LARGEST = 1e-4, 1.25, 1.2e-2
TOLERATED_RISE, CLEAR_FALL = 1.04, 0.95
LONGEST = 0.25  # As a share of the student's duration.


def find_learning_rate(
    student: nn.Module,
    optimiser: Optimizer,
    method: MethodRunner,
    loader: TrainLoader,
    clock: Clock,
    show: Callable[[float], None],
) -> float:
    """Raise the step size every step until the loss on a fixed batch rises. Student and optimiser are put back."""
    weights, batches = copy.deepcopy(student.state_dict()), (x for x, _ in loader)
    fixed, fresh = next(batches), copy.deepcopy(optimiser.state_dict())

    for fade in (fade for fade in student.modules() if isinstance(fade, Fade)):
        fade.floor.fill_(1)  # Until α moves, the weights have no part in the loss.

    def loss_on(x: Tensor) -> Tensor:
        with autocast_bfloat16(x.device):
            with method.watching(student):
                student(x)
            return method.loss() - sum(method.penalties().values())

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
        clock.tick(seconds, loader.epochs_per_step)
        show(max(clock.progress / LONGEST, math.log(lr / FIRST, LARGEST / FIRST)))
        if risen or lr >= LARGEST or clock.progress >= LONGEST:
            break
        lr *= GROWTH
    student.load_state_dict(weights)
    optimiser.load_state_dict(fresh)
    # A start that a few steps cannot improve is near its optimum, where the steps' noise decides.
    near_optimum = ranks.first(risen and min(losses) > CLEAR_FALL * losses[0])
    noisy = not method.matches_blocks  # Logits give noisier gradients than matched blocks do.
    return min(lr, LARGEST) / (8 if near_optimum else 5 if noisy else 2)
