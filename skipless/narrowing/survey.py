"""Measuring, on the teacher, what each block and each merger of neighbours would lose at each width."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skipless.graph.anatomy import Anatomy
from skipless.narrowing.allocation import Curve, Errors, Shape, can_delete, can_join, can_split
from skipless.narrowing.candidates import Candidates, Effort, mean_error
from skipless.narrowing.flow import Flow, between
from skipless.narrowing.plan import Plan, group_cost, spreads, whole_levels
from skipless.narrowing.selection import shrinking, units_of
from skipless.narrowing.sensitivity import Metrics
from skipless.nn.precision import quick_copy, quick_type

EFFORT = Effort(rows_per_feature=8, fewest_rows=4096, thinnest=4, relu_rounds=0, alternations=0)
BATCHES = 16
MOST_MERGED = 3
MOST_CHANNELS = 800  # In a merger's hidden layer, or four times as many if that is grouped.
CARRY_SHARE = 0.5  # What one block fails to carry the next cannot lose again, so only so much of it counts.
UNREPAIRED = 3.0  # The last block's error counts more, as no later one makes up for any of it.
DOUBT = 1.0


def survey(anatomy: Anatomy, even: Plan, batches: list[Tensor], metrics: Metrics) -> Errors:
    flow, reached = Flow(batches[:BATCHES]), None
    flow.student = flow.teacher
    *hidden, final = metrics[even[-1].paths[-1]]
    metrics = metrics | {even[-1].paths[-1]: [*hidden, UNREPAIRED**0.5 * final]}
    curves: dict[Shape, Curve] = {}
    deleted, macs, usual = {}, {}, []
    stage_ends = [stage[-1] for stage in anatomy.stages()]
    for group in even:
        (path,), lead = group.paths, anatomy.block(group.paths[0])
        flow.teacher.advance(between(anatomy.truth, reached, path))
        macs[path], reached = group_cost(anatomy, group).macs, path
        if len(lead.convs) - spreads(lead) < 2:
            curves[group.paths, False] = [1], [0.0]
        for paths in _runs(anatomy, path) if (group.paths, False) not in curves else ():
            wide = Candidates(anatomy, paths, lead.convs[0].weight[0].numel(), flow, metrics, EFFORT)
            for batch in flow.teacher.maps[: wide.batches]:
                wide.observe(batch.to(quick_type(flow.device)))
            wide.propose(min(lead.convs[0].in_channels, 2 * len(paths) * group.widths[-1]), refit=len(paths) > 1)
            curves |= {(paths, split): curve for split, curve in _curves(wide, can_split(anatomy, path))}
            if len(paths) == 1 and can_delete(anatomy, path) and path not in stage_ends:
                rows = wide.pixels[-1].of(flow.teacher.maps, enough=EFFORT.rows(1))
                deleted[path] = mean_error(rows - wide.targets[-1][: len(rows)], wide.metric)
        width = 2 * group.carries if group.carries else max(group.widths[-1:], default=1)
        usual.append(np.interp(width, *curves[group.paths, False]))
        flow.teacher.advance(quick_copy(anatomy.truth.block(path), flow.device))
    return Errors(curves, deleted, macs, DOUBT * float(np.mean(usual)))


def _runs(anatomy: Anatomy, first: str) -> Iterator[tuple[str, ...]]:
    """The block alone, then with each further neighbour that can merge into it."""
    paths, convs = list(anatomy.nodes), anatomy.block(first).convs
    most = MOST_CHANNELS * (4 if convs[1].groups > 1 else 1)
    run: tuple[str, ...] = (first,)
    yield run
    for path in paths[paths.index(first) + 1 :][: MOST_MERGED - 1]:
        if (len(run) + 1) * convs[0].out_channels > most or not can_join(anatomy, first, run[-1], path):
            return
        yield (run := (*run, path))


def _curves(wide: Candidates, splits: bool) -> Iterator[tuple[bool, Curve]]:
    covariance, weights, measure_floor = wide.pixelwise()
    unit, own, floor = wide.unit, wide.own[-1] // wide.unit, measure_floor()
    weights[wide.own[-1] :] *= CARRY_SHARE**0.5
    members, whole = units_of(len(covariance), 1, unit, weights.device), wide.depth - 2 in whole_levels(wide.lead)
    for split in (False, True)[: 1 + splits]:
        count, quota = (2, 1) if split else (own, own) if whole else (1, None)
        steps = list(shrinking(covariance, weights, members, count, (own, quota)))[::-1]
        sizes = torch.tensor([[(units < own).sum(), (units >= own).sum()] for units, _ in steps]) * unit
        widths = 2 * sizes.amax(1) if split else 2 * sizes[:, 1] if whole else sizes.sum(1)
        yield split, (widths.tolist(), [floor + error for _, error in steps])
