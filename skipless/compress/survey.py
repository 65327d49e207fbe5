"""Measuring what each block loses if it keeps its skip and is narrowed, and if it is deleted."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn

from skipless.compress.activations import ActivationPair
from skipless.compress.allocation import Curve, can_delete
from skipless.compress.calibration import STORED
from skipless.compress.candidates import Candidates, FitSettings, mean_error
from skipless.compress.fisher import FisherFactors
from skipless.compress.narrowing import activated, free_levels, hidden_curve
from skipless.compress.plan import starts_depthwise
from skipless.compress.regression import Regression, root_of
from skipless.compress.selection import prune_in_rounds, units_of
from skipless.graph.trace import readers
from skipless.rewrite.block_graph import BlockGraph

FIT_SETTINGS = FitSettings(rows_per_feature=8, fewest_rows=4096, thinnest=16, relu_rounds=0, alternations=0)


@dataclass
class Survey:
    hidden: dict[str, dict[int, Curve]] = field(default_factory=dict)  # For each block that can be refitted, by level.
    deleted: dict[str, float] = field(default_factory=dict)
    # For each block of a stream that can be narrowed: channels to keep, from most to fewest, and the error of each set.
    streams: dict[str, list[tuple[tuple[int, ...], float]]] = field(default_factory=dict)


def narrowable_streams(teacher: BlockGraph) -> list[list[str]]:
    """Runs of blocks whose shortcuts pass on what the first one's made, and that only a next run reads."""
    runs: list[list[str]] = []
    follows = {
        after for path, after in pairwise(teacher.nodes) if readers(teacher.nodes[path]) == [teacher.nodes[after]]
    }
    for path in teacher.nodes:
        if path not in follows or teacher.block(path).shortcut.mixes:
            runs.append([])
        runs[-1].append(path)

    def is_dense(path: str) -> bool:
        return free_levels(block := teacher.block(path)) is not None and not starts_depthwise(block)

    return [
        run
        for run, (reader, *_) in pairwise(runs)
        if teacher.block(run[0]).shortcut.mixes and reader in follows and all(map(is_dense, (*run, reader)))
    ]


def survey(teacher: BlockGraph, batches: list[Tensor], fisher: FisherFactors) -> Survey:
    activations, reached, found = ActivationPair(batches), None, Survey()
    activations.student = activations.teacher
    streams, moments = {path: run for run in narrowable_streams(teacher) for path in run}, list[Tensor]()
    for path in teacher.nodes:
        activations.advance_to(teacher, reached, path, {})
        block, reached = teacher.block(path), path
        features = max(conv.out_channels for conv in block.convs[: max(1, len(block.convs) - 1)])
        candidates = Candidates(teacher, (path,), features, activations, fisher, FIT_SETTINGS)
        activations.teacher.advance(nn.Sequential(*candidates.reference), candidates.observe)
        if (levels := free_levels(block)) is not None:
            found.hidden[path] = {level: hidden_curve(candidates, level) for level in levels}
        outputs = activated(block.nonlinearities[-1], candidates.targets[-2])
        # The metric is for errors before the ReLU, of which only the active share gets through.
        metric = candidates.metric / ((outputs != 0).float().mean(0) + 0.02).clamp(max=1).sqrt()[:, None]
        if can_delete(teacher, path):
            found.deleted[path] = mean_error(candidates.targets[-1] - outputs, metric)
        if run := streams.get(path):
            moments.append(torch.stack([Regression(outputs.to(STORED)).gram, metric @ metric.T]))
            if path == run[-1]:
                found.streams |= dict.fromkeys(run, _stream_choices(moments))
                moments.clear()
    return found


def _stream_choices(moments: list[Tensor]) -> list[tuple[tuple[int, ...], float]]:
    """What one block loses, the next has lost already in part, so the errors add up only as their number's root."""
    covariance, squared_metric = torch.stack(moments).mean(0)
    members = units_of(len(covariance), 1, 1, covariance.device)
    steps = prune_in_rounds(covariance, root_of(squared_metric), members, len(members) // 4, rounds=6)
    return [(tuple(units.tolist()), error * math.sqrt(len(moments))) for units, error in steps][1:]
