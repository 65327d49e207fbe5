"""Gradient steps on a Lightning trainer, until a clock runs out."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.data.images import Batch
from skipless.lightning.adapter import MethodCallback
from skipless.methods.base import Method
from skipless.nn.precision import has_fast_bfloat16
from skipless.training.clock import Clock
from skipless.training.console import progress_bar
from skipless.training.feed import Feed
from skipless.training.hardware import best_device, placed
from skipless.training.regimes import Regime

CHECKPOINT_SECONDS = 45
LOOK_SECONDS = 0.5  # Reading the loss waits for the GPU.


class _Task(pl.LightningModule):
    def __init__(self, network: nn.Module, regime: Regime) -> None:
        super().__init__()
        self.network, self.regime = network, regime

    def training_step(self, batch: Batch, _: int = 0) -> Tensor:
        x, labels = batch
        logits = self.network(x)
        return (
            F.cross_entropy(logits, labels) if self.regime.uses_labels and labels is not None else logits.new_zeros(())
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.regime.optimiser


class _Pace(pl.Callback):
    """Drives the step size, the progress bar and the checkpoints from the clock."""

    def __init__(
        self, regime: Regime, feed: Feed, clock: Clock, save: Callable[[], None], show: Callable[..., None]
    ) -> None:
        self.regime, self.feed, self.clock, self.save, self.show = regime, feed, clock, save, show
        self.diverged = False

    def on_train_start(self, *_: Any) -> None:
        self.ticked = self.looked = self.saved = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        for group in self.regime.optimiser.param_groups:
            group["lr"] = self.regime.lr * self.regime.schedule(self.clock.progress)

    def on_train_batch_end(self, trainer: pl.Trainer, task: pl.LightningModule, outputs: Any, *_: Any) -> None:
        now = time.perf_counter()
        self.clock.tick(now - self.ticked, self.feed.epochs_per_step)
        done = self.clock.progress >= 1
        if done or now > self.looked + LOOK_SECONDS:
            self.looked, loss = now, outputs["loss"].item()
            self.diverged = not math.isfinite(loss)
            self.show(self.clock.progress, f"(epoch {self.clock.spent.epochs:.1f}, loss {loss:.3f})")
        trainer.should_stop = done or self.diverged
        if now > self.saved + CHECKPOINT_SECONDS:
            self.save_if_finite(task)
            self.saved = now
        self.ticked = time.perf_counter()

    def on_exception(self, _: pl.Trainer, task: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit):
            self.save_if_finite(task)

    def save_if_finite(self, task: nn.Module) -> None:
        if all(parameter.isfinite().all() for parameter in task.parameters()):
            self.save()


class _Prepared(MethodCallback):
    """The adapter for a student that already exists, paced by the clock."""

    def __init__(self, method: Method, student: nn.Module, clock: Clock) -> None:
        super().__init__(method)
        self.student, self.clock = student, clock

    def progress(self, trainer: Any) -> float:
        return self.clock.progress


def fit(
    title: str,
    network: nn.Module,
    regime: Regime,
    feed: Feed,
    clock: Clock,
    save: Callable[[], None],
    method: Method | None = None,
) -> bool:
    """Train `network` in place, calling `save` at least once a minute. False means that the loss diverged."""
    if clock.progress >= 1:
        return True
    for name in ("pytorch_lightning", "lightning", "lightning_fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    placed(network).train(regime.train_mode)
    with progress_bar(title) as show, warnings.catch_warnings(action="ignore"):
        pace = _Pace(regime, feed, clock, save, show)
        trainer = pl.Trainer(
            accelerator=best_device().type,
            devices=1,
            precision="bf16-mixed" if has_fast_bfloat16(best_device()) else "32-true",
            max_epochs=-1,
            callbacks=[pace] if method is None else [pace, _Prepared(method, network, clock)],
            benchmark=True,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(_Task(network, regime), feed)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C and SIGTERM, the latter with status 0.
            raise KeyboardInterrupt from stop
    placed(network).eval().zero_grad()
    return not pace.diverged
