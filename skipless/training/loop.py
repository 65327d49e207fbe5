"""Gradient steps on a Lightning trainer, until a clock runs out."""

import math
import signal
import time
import warnings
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
from skipless.lightning.driver import MethodDriver
from skipless.methods.base import Method
from skipless.nn.gradients import safe_gradients
from skipless.training.clock import Clock
from skipless.training.console import progress_bar
from skipless.training.hardware import to_device
from skipless.training.loader import TrainLoader
from skipless.training.optimizers import OptimizerConfig

CHECKPOINT_SECONDS = 45
CURVE_POINTS = 50
LOOK_SECONDS = 0.5  # Reading the loss waits for the GPU.
LOG_SECONDS = 10


Curve = list[tuple[float, float]]  # Epochs, and the mean loss since the last point.


class Steps(pl.LightningModule):
    def __init__(
        self,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        optimizer_config: OptimizerConfig,
        method: Method | None,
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
class _Pace(pl.Callback):
    """Drives the method, the step size, the progress bar and the checkpoints from the clock."""

    steps: Steps
    loader: TrainLoader
    clock: Clock
    save: Callable[[], None]
    look: Callable[[], None]
    show: Callable[..., None]
    patches: ExitStack
    driver: MethodDriver | None = None
    owed: float = 0.0  # The method's time after the last step, which the next one is charged.
    diverged: bool = False
    signalled: bool = False

    def on_fit_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        if (method := self.steps.method) is not None:
            self.driver = MethodDriver(method, self.steps.network, lambda: self.clock.progress)
            self.patches.enter_context(self.driver.driving(trainer, self.steps))

    def on_train_start(self, *_: Any) -> None:
        self.ticked = self.looked = self.logged = self.saved = time.perf_counter()
        self.plotted, self.losses = self.clock.progress, list[Tensor]()
        # Lightning's handler broadcasts in mid-step, which deadlocks the ranks. It restores the old ones at its end.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.note_signal)

    def note_signal(self, *_: Any) -> None:
        """All ranks stop after this step. A second Ctrl-C does not wait for that."""
        self.signalled = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_train_batch_start(self, *_: Any) -> None:
        self.waited, optimizer_config = time.perf_counter() - self.ticked, self.steps.optimizer_config
        assert optimizer_config.lr is not None
        for group in self.steps.optimiser.param_groups:
            group["lr"] = optimizer_config.lr * optimizer_config.share(self.clock.progress)

    def on_train_batch_end(self, trainer: pl.Trainer, task: pl.LightningModule, outputs: Any, *_: Any) -> None:
        now = time.perf_counter()
        # Ranks that went by their own clocks would take different steps, and stop at different ones.
        seconds, waited, diverged, stop = ranks.largest(
            now - self.ticked + self.owed, self.waited, self.diverged, self.signalled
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
            self.steps.curve += [(self.clock.spent.epochs, mean)] if math.isfinite(mean) else []
            self.plotted, self.losses = self.clock.progress, []
        if plotted or now > self.looked + LOOK_SECONDS:
            self.looked, loss = now, outputs["loss"].item()
            self.diverged |= not math.isfinite(loss)
            logs = {} if self.steps.method is None else self.steps.method.logs()
            figures = "".join(f", {name} {value:.3f}" for name, value in {"loss": loss, **logs}.items())
            self.show(self.clock.progress, f"(epoch {self.clock.spent.epochs:.1f}{figures})")
        if plotted or now > self.logged + LOG_SECONDS:
            self.logged = now
            self.write_logs(trainer, outputs["loss"])
        trainer.should_stop = done or bool(diverged)
        self.look()
        if done or now > self.saved + CHECKPOINT_SECONDS:
            self.save_if_finite(task)
            self.saved = now
        self.ticked = time.perf_counter()

    def write_logs(self, trainer: pl.Trainer, loss: Tensor) -> None:
        """By the clock, where Lightning would go by steps and so log nothing of a short run."""
        figures = {"loss": loss, "lr": self.steps.optimiser.param_groups[0]["lr"], "epoch": self.clock.spent.epochs}
        figures = {name: float(value) for name, value in (figures | trainer.callback_metrics).items()}
        for logger in trainer.loggers:
            logger.log_metrics(figures, self.clock.spent.steps)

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
    look: Callable[[], None],
) -> bool:
    """Train the network in place, calling `save` at least once a minute. False means that the loss diverged."""
    if clock.progress >= 1:
        return True
    to_device(steps.network).train(
        steps.optimizer_config.name != "muon"
    )  # Muon stands in for BatchNorm's batch statistics.
    with progress_bar(title) as show, warnings.catch_warnings(action="ignore"), ExitStack() as patches:
        pace = _Pace(steps, loader, clock, save, look, show, patches)
        try:
            new_trainer(max_epochs=-1, callbacks=[pace], benchmark=True, log_every_n_steps=0).fit(steps, loader)
        except SystemExit as stop:  # Lightning's answer to a KeyboardInterrupt.
            raise KeyboardInterrupt from stop
    to_device(steps.network).eval().zero_grad()
    ranks.agree(steps.buffers())  # Each rank's last batch has moved its BatchNorm statistics.
    return not ranks.largest(pace.diverged or not _is_finite(steps))[0]
