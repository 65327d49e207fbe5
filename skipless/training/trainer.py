"""One stretch of training, which can be stopped and taken up again from its checkpoint."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from skipless.config import Duration
from skipless.methods.runner import MethodRunner
from skipless.progress import progress_bar
from skipless.training.checkpoint import Checkpoint
from skipless.training.clock import Clock
from skipless.training.cluster import Cluster
from skipless.training.hardware import to_device
from skipless.training.loader import TrainLoader
from skipless.training.loop import Steps, fit
from skipless.training.lr_finder import find_learning_rate
from skipless.training.muon import StandardisedMuon
from skipless.training.optimizers import OptimizerConfig


@dataclass
class Trainer:
    title: str
    network: nn.Module
    method: MethodRunner | None
    optimizer_config: OptimizerConfig
    loader: TrainLoader
    cluster: Cluster
    checkpoint: Checkpoint
    logs: Path | None = None

    @property
    def trained(self) -> nn.Module:
        """Everything with weights that change."""
        return self.network if self.method is None else self.method.with_extras(self.network)

    def fit(self, end: Duration, after_step: Callable[[], None] = lambda: None) -> bool:
        """Train in place until the checkpoint's time reaches `end`. False means that the loss diverged.

        `after_step` is called off the clock.
        """
        method, checkpoint, live = self.method, self.checkpoint, self.checkpoint.live
        self.clock = Clock(checkpoint.elapsed, checkpoint.start, end)
        to_device(self.trained)
        if method is not None:
            method.epochs = end.amount - checkpoint.start.epochs if end.unit == "epochs" else None
            method.load_states(live.get("parts", {}))
        self.optimiser = self._optimiser()
        if live:
            self.trained.load_state_dict(live["weights"])
            self.optimiser.load_state_dict(live["optimiser"])
        labelled = method is None or not (method.warm and method.matches_blocks)  # There labels only add noise.
        steps = Steps(self.network, self.optimiser, self.optimizer_config, method, labelled)
        steps.curve = checkpoint.curve
        new_trainer = functools.partial(self.cluster.trainer, self.logs)
        finite = fit(self.title, steps, self.loader, self.clock, new_trainer, self.save, after_step)
        checkpoint.elapsed = self.clock.elapsed
        if method is not None:
            method.end()
        return finite

    def save(self) -> None:
        checkpoint, parts = self.checkpoint, {} if self.method is None else self.method.states()
        checkpoint.elapsed, checkpoint.start = self.clock.elapsed, self.clock.start
        checkpoint.live = {"weights": self.trained.state_dict(), "optimiser": self.optimiser.state_dict()}
        checkpoint.live |= {"lr": self.optimizer_config.lr, "parts": parts}
        if self.method is not None and not checkpoint.best:  # Else the layout is that of the best weights.
            checkpoint.layout = self.method.layout()
        checkpoint.save()

    def _optimiser(self) -> torch.optim.Optimizer:
        if self.optimizer_config.name != "muon":
            return self.optimizer_config.optimiser(self.trained)
        assert self.method is not None
        live, small = self.checkpoint.live, self.loader.images.small
        lr = live["lr"] if live else self.optimizer_config.lr
        # A few batches of photos have too few pixels in the late layers to tell their correlations.
        batches = [x for x, _ in itertools.islice(self.loader, 6 if small else 4)]
        optimiser = StandardisedMuon(self.network, batches, lr or 0.0, whitened=small)
        held = {parameter for group in optimiser.param_groups for parameter in group["params"]}
        for parameter in self.network.parameters():
            parameter.requires_grad_(parameter in held)
        if lr is None:
            with progress_bar(f"{self.title}, choosing the step size") as show:
                lr = find_learning_rate(self.network, optimiser, self.method, self.loader, self.clock, show)
            self.clock.start = self.clock.elapsed
        self.optimizer_config = replace(self.optimizer_config, lr=lr)
        return optimiser
