"""`--finetune`: fitting a pretrained teacher to the user's classes."""

import copy
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.data.images import Images, Splits
from skipless.nn.modes import forward_hooks
from skipless.tasks import accuracy
from skipless.training import optimizers
from skipless.training.checkpoint import read_progress, write_progress
from skipless.training.clock import Clock, Elapsed
from skipless.training.console import say
from skipless.training.hardware import logits_of
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import Run
from skipless.training.trainer import Trainer
from skipless.zoo.heads import Head, set_head

SHARE = 0.25  # Of the students' duration, and on top of it.
GOOD_ENOUGH = 99.0


def finetune(model: nn.Module, head: Head, splits: Splits, loader: TrainLoader, run: Run) -> None:
    """Fit the new head on frozen features, then everything; keep whichever does better on held-out images."""
    path = run.checkpoint("teacher.pt")
    state = read_progress(path)
    if not state:
        fit_head(model, head, splits.train)
        state = {"best": copy.deepcopy(model.state_dict()), "spent": asdict(Elapsed())}
    model.load_state_dict(state["best"])
    if "spent" not in state:
        return
    score, loss = _held_out(model, splits)
    say(f"Teacher with a new last layer: {score:.1f}% on held-out training images.")
    if score < GOOD_ENOUGH:
        clock = Clock(Elapsed(**state["spent"]), Elapsed(), replace(run.duration, amount=SHARE * run.duration.amount))

        def save(live: dict[str, Any]) -> None:
            stored = {"live": live["weights"], "optimiser": live["optimiser"], "spent": asdict(clock.spent)}
            write_progress(path, state | stored)

        optimizer_config, logs = optimizers.fine_tuning(splits.train.small), run.new_log("teacher")
        course = Trainer("Fine-tuning the teacher", model, None, optimizer_config, loader, clock, run.cluster, logs)
        course.run({"weights": state["live"], "optimiser": state["optimiser"]} if "live" in state else None, save)
        if not _held_out(model, splits)[1] < loss:
            model.load_state_dict(state["best"])
    write_progress(path, {"best": model.state_dict()})


def _held_out(model: nn.Module, splits: Splits) -> tuple[float, float]:
    logits, labels = logits_of(model, splits.val)
    assert labels is not None
    return accuracy(logits, labels), F.cross_entropy(logits, labels).item()


def fit_head(model: nn.Module, head: Head, images: Images) -> None:
    images = images.part(slice(10_000 if images.small else 2_000))
    seen: list[Tensor] = []
    with forward_hooks([head], lambda _, inputs, __: seen.append(inputs[0].reshape(*inputs[0].shape[:2], -1).mean(2))):
        _, labels = logits_of(model, images)
    assert labels is not None
    features = torch.cat(seen)
    mean = features.mean(0) if head.bias is not None else torch.zeros_like(features[0])
    deviation = (features - mean).std() + 1e-8
    features, labels = (features - mean) / deviation, labels.to(features.device)
    linear = nn.Linear(features.shape[1], len(head.weight), head.bias is not None, features.device)
    optimiser = torch.optim.LBFGS(linear.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(linear(features), labels) + linear.weight.square().sum() / len(features)
        loss.backward()
        return loss

    optimiser.step(objective)
    weight = linear.weight / deviation
    set_head(head, weight, None if head.bias is None else linear.bias - weight @ mean)
    ranks.agree(head.parameters())
