"""Fitting a pretrained teacher to the user's classes."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless import ranks
from skipless.data.images import Images, Splits
from skipless.nn.modes import forward_hooks
from skipless.progress import log
from skipless.tasks import accuracy
from skipless.training import optimizers
from skipless.training.checkpoint import Checkpoint
from skipless.training.cluster import Cluster
from skipless.training.hardware import logits_of
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import Run
from skipless.training.trainer import Trainer
from skipless.zoo.heads import Head, set_head

SHARE = 0.25  # Of the students' duration, and on top of it.
GOOD_ENOUGH = 99.0


def finetune(model: nn.Module, head: Head, splits: Splits, loader: TrainLoader, run: Run, cluster: Cluster) -> None:
    """Fit the new head on frozen features, then everything; keep whichever does better on held-out images."""
    checkpoint = run.checkpoint("teacher")
    if not checkpoint.best:
        fit_head(model, head, splits.train)
        checkpoint.best = {"weights": copy.deepcopy(model.state_dict())}
    model.load_state_dict(checkpoint.best["weights"])
    if checkpoint.finished:
        return
    score, loss = _held_out(model, splits)
    log.info("Teacher with a new last layer: %.1f%% on held-out training images.", score)
    if score < GOOD_ENOUGH:
        optimizer_config, logs = optimizers.fine_tuning(splits.train.small), run.new_log("teacher")
        trainer = Trainer("Fine-tuning the teacher", model, None, optimizer_config, loader, cluster, checkpoint, logs)
        trainer.fit(replace(run.duration, amount=SHARE * run.duration.amount))
        if not _held_out(model, splits)[1] < loss:
            model.load_state_dict(checkpoint.best["weights"])
    Checkpoint(checkpoint.path, best={"weights": model.state_dict()}, finished=True).save()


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
