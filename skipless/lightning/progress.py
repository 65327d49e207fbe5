"""How much of a Lightning run is done."""

import functools
import math
from typing import Any

from skipless.errors import InputError
from skipless.lightning.sampling import count_unsized_batches
from skipless.methods.runner import MethodRunner


class RunProgress:
    """By optimiser steps or by `max_time`, whichever is further. Make it before the trainer opens its loaders."""

    def __init__(self, trainer: Any, module: Any, method: MethodRunner) -> None:
        self.trainer, self.counted = trainer, None
        self.timers = [
            each for each in trainer.callbacks if type(each).__name__ == "Timer" and each.time_remaining() is not None
        ]
        self.epochs = trainer.max_epochs if trainer.max_steps < 0 and not self.timers else None
        if (self.epochs or 0) > 0 and isinstance(trainer.limit_train_batches, float):
            self.counted = trainer.strategy.broadcast(count_unsized_batches(trainer, module))
        needing = [part.name for part in method.methods if part.needs_end]
        if needing and (self.epochs == -1 or self.counted == 0):
            raise InputError(
                f"{needing[0]} follows a schedule, and this run has no end that is known. Give the Trainer max_steps "
                "or max_time, or max_epochs with a DataLoader."
            )

    @functools.cached_property
    def steps(self) -> float:
        if self.counted and self.epochs:
            return math.ceil(self.counted / self.trainer.accumulate_grad_batches) * self.epochs
        return self.trainer.estimated_stepping_batches

    def progress(self) -> float:
        shares = [self.trainer.global_step / self.steps if self.steps > 0 else 0.0]
        for timer in self.timers:
            elapsed = timer.time_elapsed()
            # The ranks' clocks differ.
            shares.append(self.trainer.strategy.broadcast(elapsed / (elapsed + timer.time_remaining())))
        return min(1.0, max(shares))
