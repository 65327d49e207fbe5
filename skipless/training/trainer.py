"""One stretch of training that can be stopped and taken up again."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipless.methods.base import Method
from skipless.training.clock import Clock
from skipless.training.cluster import Cluster
from skipless.training.console import progress_bar
from skipless.training.loader import TrainLoader
from skipless.training.loop import Curve, Steps, fit
from skipless.training.lr_finder import find_learning_rate
from skipless.training.muon import StandardisedMuon
from skipless.training.optimizers import OptimizerConfig


@dataclass
class Trainer:
    title: str
    network: nn.Module
    method: Method | None
    optimizer_config: OptimizerConfig
    loader: TrainLoader
    clock: Clock
    cluster: Cluster
    logs: Path | None = None
    curve: Curve = field(default_factory=list)  # It grows as training goes on.

    @property
    def trained(self) -> nn.Module:
        """Everything with weights that change."""
        return self.network if self.method is None else with_extras(self.network, self.method)

    def run(
        self,
        live: dict[str, Any] | None,
        save: Callable[[dict[str, Any]], None],
        look: Callable[[], None] = lambda: None,
    ) -> bool:
        """Train in place, going on from what `save` last got, if anything. False means that the loss diverged.

        `look` is called after each step, off the clock.
        """
        method, clock, trained = self.method, self.clock, self.trained
        if method is not None:
            method.epochs = clock.end.amount - clock.start.epochs if clock.end.unit == "epochs" else None
            method.load_states((live or {}).get("parts", {}))
        self.optimiser = self._optimiser(live)
        if live:
            trained.load_state_dict(live["weights"])
            self.optimiser.load_state_dict(live["optimiser"])
        steps = Steps(self.network, self.optimiser, self.optimizer_config, method, uses_labels(method))
        steps.curve = self.curve
        new_trainer = functools.partial(self.cluster.trainer, self.logs)
        finite = fit(self.title, steps, self.loader, clock, new_trainer, lambda: save(self.live()), look)
        if method is not None:
            method.end()
        return finite

    def live(self) -> dict[str, Any]:
        tensors = {"weights": self.trained.state_dict(), "optimiser": self.optimiser.state_dict()}
        return tensors | {"lr": self.optimizer_config.lr, "parts": {} if self.method is None else self.method.states()}

    def _optimiser(self, live: dict[str, Any] | None) -> torch.optim.Optimizer:
        if self.optimizer_config.name != "muon":
            return self.optimizer_config.optimiser(self.trained)
        assert self.method is not None
        lr, small = live["lr"] if live else self.optimizer_config.lr, self.loader.images.small
        # A few batches of photos have too few pixels in the late layers to tell their correlations.
        batches = [x for x, _ in itertools.islice(self.loader, 6 if small else 4)]
        optimiser = StandardisedMuon(self.network, batches, lr or 0.0, whitened=small and not live)
        held = {parameter for group in optimiser.param_groups for parameter in group["params"]}
        for parameter in self.network.parameters():
            parameter.requires_grad_(parameter in held)
        if lr is None:
            with progress_bar(f"{self.title}, choosing the step size") as show:
                lr = find_learning_rate(self.network, optimiser, self.method, self.loader, self.clock, show)
            self.clock.start = self.clock.spent
        self.optimizer_config = replace(self.optimizer_config, lr=lr)
        return optimiser


def with_extras(network: nn.Module, method: Method) -> nn.ModuleDict:
    return nn.ModuleDict({"network": network, "extras": method.extras})


def uses_labels(method: Method | None) -> bool:
    """Beside matched blocks, labels only add noise."""
    return method is None or not (method.warm and "residual-distillation" in method.names)
