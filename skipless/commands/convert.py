"""`skipless.convert`: the pipeline with no steps and no files, for a model with any outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from skipless import pipeline
from skipless.compress.calibration import MOST_IMAGES, most_images
from skipless.config import Config, Duration
from skipless.data.images import split
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import TENSORS, DataSource
from skipless.data.tensors import read_tensors
from skipless.nn.nonlinearities import gates_left
from skipless.targets.target import open_target
from skipless.training.hardware import using_device
from skipless.training.run_folder import Run


@torch.no_grad()
def convert(model: nn.Module, example: Tensor, data: Any, config: Config) -> tuple[nn.Module, list[str]]:
    """The network, and a sentence for each limit that it misses."""
    budget, target = config.budget, None if config.export.target is None else open_target(config.export.target)
    job, splits = pipeline.Job(model, example, budget, config.train, target, data is not None), None
    if data is not None and not job.exact_suffices:
        most = most_images(job.teacher)
        tensors = read_tensors(data, 2 * most if job.searches else most + most // 8, labelled=False)
        # With no test split to pay for, a search for the size can hold out half.
        share = 0.5 if job.searches and job.task.can_verify(len(tensors) // 2, budget.max_drop) else 0.1
        source, most_held = DataSource(TENSORS, tensors), MOST_IMAGES if share > 0.1 else most // 8
        splits = split(
            source, Preprocessing.unknown(tensors.inputs.shape[1:]), None, share, most_held, most, tested=False
        )
        job.check_data(splits)
    with using_device(example.device), torch.random.fork_rng([example.device] if example.is_cuda else []):
        found = pipeline.run(job, splits, False, Run(None, Duration(0, "epochs")))
    missed = []
    if found.score is not None and (shortfall := job.task.shortfall(found.score, budget.max_drop)):
        missed.append(
            f"The result {shortfall}. Give a larger `budget`, or train it with skipless.distill or a callback."
        )
    if found.score is not None and (excess := job.limits.excess(found.network, job.teacher)):
        missed.append(f"For the result {excess}. Give a smaller `budget`.")
    if splits is not None and found.why_exact and job.exact.ratio > 1:
        missed.append(
            f"No smaller network could be shown to be within `max_drop={budget.max_drop:g}`, so this is the exact "
            f"conversion, at {job.exact.ratio:.2f} times the cost. Give `budget=1` for one of the model's size."
        )
    if kept := job.teacher.kept:
        missed.append(f"The result is not plain: {kept[0][0]} keeps its skip, as {kept[0][1]}.")
    if job.teacher.gates and not (budget.drop_gates or budget.keep_gates):
        missed.append(
            f"The result is {gates_left(job.teacher.gates)}. Give `drop_gates=True` and `data`, or `keep_gates=True`."
        )
    return found.network.to(example.dtype), missed
