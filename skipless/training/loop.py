"""Gradient steps on a Lightning trainer, until a clock runs out."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.data.images import Batch
from skipless.interrupts import deferred_interrupts
from skipless.lightning.driver import MethodDriver
from skipless.methods.runner import MethodRunner
from skipless.nn.gradients import safe_gradients
from skipless.progress import progress_bar
from skipless.training.checkpoint import Curve
from skipless.training.clock import Clock
from skipless.training.cluster import quiet_lightning
from skipless.training.hardware import to_device
from skipless.training.loader import TrainLoader
from skipless.training.optimizers import OptimizerConfig

CHECKPOINT_SECONDS = 45
CURVE_POINTS = 50
SHOW_SECONDS = 0.5  # Reading the loss waits for the GPU.
LOG_SECONDS = 10


class Steps(pl.LightningModule):
    def __init__(
        self,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        optimizer_config: OptimizerConfig,
        method: MethodRunner | None,
        labelled: bool,
    ) -> None:
        super().__init__()
        self.network, self.optimiser, self.optimizer_config = network, optimiser, optimizer_config
        self.method, self.labelled = method, labelled
        self.extras = None if method is None else method.extras  # So that DDP averages their gradients.
        self.curve: Curve = []

    def training_step(self, batch: Batch, _: int = 0) -> Tensor:
        x, labels = batch
        with safe_gradients(self.network) if self.method is None else nullcontext():  # A method brings its own.
            logits = self.network(x)
        return F.cross_entropy(logits, labels) if self.labelled and labels is not None else logits.new_zeros(())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimiser


@dataclass(eq=False)
class _ClockCallback(pl.Callback):
    """Drives the method, the step size, the progress bar and the checkpoints from the clock."""

    steps: Steps
    loader: TrainLoader
    clock: Clock
    save: Callable[[], None]
    after_step: Callable[[], None]
    show: Callable[..., None]
    patches: ExitStack
    driver: MethodDriver | None = None
    owed: float = 0.0  # The method's time after the last step, which the next one is charged.
    diverged: bool = False

    def on_fit_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        if (method := self.steps.method) is not None:
            self.driver = MethodDriver(method, self.steps.network, lambda: self.clock.progress)
            self.patches.enter_context(self.driver.driving(trainer, self.steps))

    def on_train_start(self, *_: Any) -> None:
        self.ticked = self.shown = self.logged = self.saved = time.perf_counter()
        self.plotted, self.losses = self.clock.progress, list[Tensor]()
        self.interrupts = self.patches.enter_context(deferred_interrupts())

    def on_train_batch_start(self, *_: Any) -> None:
        self.waited, optimizer_config = time.perf_counter() - self.ticked, self.steps.optimizer_config
        assert optimizer_config.lr is not None
        for group in self.steps.optimiser.param_groups:
            group["lr"] = optimizer_config.lr * optimizer_config.share(self.clock.progress)

    def on_train_batch_end(self, trainer: pl.Trainer, task: pl.LightningModule, outputs: Any, *_: Any) -> None:
        now = time.perf_counter()
        # Ranks that went by their own clocks would take different steps, and stop at different ones.
        seconds, waited, diverged, stop = ranks.largest(
            now - self.ticked + self.owed, self.waited, self.diverged, len(self.interrupts)
        )
        self.clock.tick(seconds, self.loader.epochs_per_step, waited)
        if self.driver is not None:
            began = time.perf_counter()
            self.driver.after_batch(trainer)
            self.owed = time.perf_counter() - began
        if stop:
            raise KeyboardInterrupt
        done = self.clock.progress >= 1
        self.losses.append(outputs["loss"].detach())
        if plotted := (done or self.clock.progress >= self.plotted + 1 / CURVE_POINTS):
            mean = torch.stack(self.losses).mean().item()
            self.steps.curve += [(self.clock.elapsed.epochs, mean)] if math.isfinite(mean) else []
            self.plotted, self.losses = self.clock.progress, []
        if plotted or now > self.shown + SHOW_SECONDS:
            self.shown, loss = now, outputs["loss"].item()
            self.diverged |= not math.isfinite(loss)
            logs = {} if self.steps.method is None else self.steps.method.logs()
            figures = "".join(f", {name} {value:.3f}" for name, value in {"loss": loss, **logs}.items())
            self.show(self.clock.progress, f"(epoch {self.clock.elapsed.epochs:.1f}{figures})")
        if plotted or now > self.logged + LOG_SECONDS:
            self.logged = now
            self.write_logs(trainer, outputs["loss"])
        trainer.should_stop = done or bool(diverged)
        self.after_step()
        if done or now > self.saved + CHECKPOINT_SECONDS:
            self.save_if_finite(task)
            self.saved = now
        self.ticked = time.perf_counter()

    def write_logs(self, trainer: pl.Trainer, loss: Tensor) -> None:
        """By the clock, where Lightning would go by steps and so log nothing of a short run."""
        figures = {"loss": loss, "lr": self.steps.optimiser.param_groups[0]["lr"], "epoch": self.clock.elapsed.epochs}
        figures = {name: float(value) for name, value in (figures | trainer.callback_metrics).items()}
        for logger in trainer.loggers:
            logger.log_metrics(figures, self.clock.elapsed.steps)

    def on_exception(self, _: pl.Trainer, task: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit):
            self.save_if_finite(task)

    def save_if_finite(self, task: nn.Module) -> None:
        if _is_finite(task):
            self.save()


def _is_finite(task: nn.Module) -> bool:
    statistics = [buffer for name, buffer in task.named_buffers() if ".running_" in name]
    return all(values.isfinite().all() for values in (*task.parameters(), *statistics))


def fit(
    title: str,
    steps: Steps,
    loader: TrainLoader,
    clock: Clock,
    new_trainer: Callable[..., pl.Trainer],
    save: Callable[[], None],
    after_step: Callable[[], None],
) -> bool:
    """Train the network in place, calling `save` at least once a minute. False means that the loss diverged."""
    if clock.progress >= 1:
        return True
    to_device(steps.network).train(
        steps.optimizer_config.name != "muon"
    )  # Muon stands in for BatchNorm's batch statistics.
    with progress_bar(title) as show, quiet_lightning(), ExitStack() as patches:
        callback = _ClockCallback(steps, loader, clock, save, after_step, show, patches)
        trainer = new_trainer(max_epochs=-1, callbacks=[callback], benchmark=True, log_every_n_steps=0)
        # Lightning's handler broadcasts in mid-step, which deadlocks the ranks. Teardown restores the caller's.
        signals: Any = trainer._signal_connector
        signals.register_signal_handlers, signals._original_handlers = (
            lambda: None,
            signals._get_current_signal_handlers(),
        )
        try:
            trainer.fit(steps, loader)
        except SystemExit as stop:  # Lightning's answer to a KeyboardInterrupt.
            raise KeyboardInterrupt from stop
    to_device(steps.network).eval().zero_grad()
    ranks.agree(steps.buffers())  # Each rank's last batch has moved its BatchNorm statistics.
    return not ranks.largest(callback.diverged or not _is_finite(steps))[0]
