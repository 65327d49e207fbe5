"""A prepared method's part in each training step."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from skipless.lightning.optimisers import add_parameters, cancel_decay
from skipless.lightning.recalibration import BatchNormRecalibration
from skipless.methods.base import undecayed
from skipless.methods.runner import MethodRunner
from skipless.nn.modes import labels_in


class MethodDriver:
    def __init__(self, method: MethodRunner, student: nn.Module, progress: Callable[[], float] = lambda: 0.0) -> None:
        self.method, self.student, self.progress = method, student, progress
        self.recalibration: BatchNormRecalibration | None = None  # Needless where the step size ends at zero.
        self._undecayed = undecayed(student)
        self._stepped = -1

    @contextmanager
    def driving(self, trainer: Any, module: Any) -> Iterator[None]:
        """Add the method's parameters to the optimiser, and its loss to `training_step`."""
        like, step = next(self.student.parameters()), module.training_step
        self.method.to(like.device, like.dtype)
        add_parameters(trainer.optimizers, module, self.student, self.method.extras)

        @functools.wraps(step)
        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if trainer.global_step != self._stepped:  # Once for all the batches that are accumulated.
                self._stepped = trainer.global_step
                self.method.step(self.progress())
            with (
                self.method.watching(self.student),
                self.recalibration.noting() if self.recalibration else nullcontext(),
            ):
                result = step(batch, *args, **kwargs)
            if result is None:
                return None
            total = self.method.total(result["loss"] if isinstance(result, Mapping) else result, labels_in(batch))
            terms = {f"loss/{name}": term for name, term in self.method.terms.items()}
            for name, value in (self.method.logs() | terms).items():
                module.log(f"skipless/{name}", value, batch_size=1)
            return {**result, "loss": total} if isinstance(result, Mapping) else total

        with patched(module, "training_step", training_step):
            yield

    def before_step(self, optimiser: torch.optim.Optimizer) -> None:
        cancel_decay(optimiser, self._undecayed)

    def after_batch(self, trainer: Any) -> bool:
        """True means that the method has replaced parameters."""
        if trainer.global_step == self._stepped or not self.method.stepped(self.progress(), trainer.optimizers):
            return False
        if isinstance(old := trainer.strategy.model, DistributedDataParallel):  # Its buckets are of the old ones.
            old._remove_autograd_hooks()
            trainer.strategy.model = old.module
            trainer.strategy.configure_ddp()
        return True

    @property
    def unfinished(self) -> bool:
        return self.method.why_unfinished(self.student) is not None

    def end_if_due(self) -> None:
        if self.progress() >= 1:
            self.method.end()


def spawns(strategy: Any) -> bool:
    """Whether it spawns or forks its processes, where plain DDP runs the whole program again."""
    return getattr(strategy, "_start_method", "popen") != "popen"


@contextmanager
def patched(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)
