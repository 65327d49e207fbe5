"""Measuring, on the teacher, what each block and each merger of neighbours would lose at each width."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skipless.compress.activations import ActivationPair
from skipless.compress.allocation import Curve, ErrorCurves, Shape, can_delete, can_join, can_split, narrowable
from skipless.compress.candidates import Candidates, FitSettings, mean_error
from skipless.compress.factoring import FILTERS, GROUP, spatial_factors
from skipless.compress.fisher import FisherFactors
from skipless.compress.pixels import as_matrix
from skipless.compress.plan import Plan, block_cost, gated_levels, starts_depthwise
from skipless.compress.selection import prune_in_rounds, units_of
from skipless.nn.blocks import ResidualBlock
from skipless.nn.convs import dense_weight
from skipless.nn.precision import fast_dtype, inference_copy
from skipless.rewrite.block_graph import BlockGraph

FIT_SETTINGS = FitSettings(rows_per_feature=8, fewest_rows=4096, thinnest=4, relu_rounds=0, alternations=0)
BATCHES = 16
MOST_MERGED = 3
MOST_CHANNELS = 800  # In a merger's hidden layer, or four times as many if that is grouped.
CARRY_SHARE = 0.5  # What one block fails to carry the next cannot lose again, so only so much of it counts.
LAST_BLOCK_WEIGHT = 3.0  # The last block's error counts more, as no later one makes up for any of it.
EXTRAPOLATION_PENALTY = 1.0
FACTORING_SHARE = 0.5  # Of what a group's filters miss; the fit takes the rest from other groups.


def error_curves(
    teacher: BlockGraph,
    even: Plan,
    batches: list[Tensor],
    fisher: FisherFactors,
    last_weight: float = LAST_BLOCK_WEIGHT,
) -> ErrorCurves:
    activations, reached = ActivationPair(batches[:BATCHES]), None
    activations.student = activations.teacher
    *hidden, final = fisher[even[-1].paths[-1]]
    fisher = fisher | {even[-1].paths[-1]: [*hidden, last_weight**0.5 * final]}
    curves: dict[Shape, Curve] = {}
    deleted, macs, usual, factored, streams = {}, {}, [], {}, {}
    stage_ends = [stage[-1] for stage in teacher.stages()]
    for block_plan in even:
        (path,), first_block = block_plan.paths, teacher.block(block_plan.paths[0])
        activations.advance_to(teacher, reached, path, {})
        macs[path], reached = block_cost(teacher, block_plan).macs, path
        if len(first_block.convs) - starts_depthwise(first_block) < 2:
            curves[block_plan.paths, False] = [1], [0.0]
        for paths in _runs(teacher, path) if (block_plan.paths, False) not in curves else ():
            candidates = Candidates(
                teacher, paths, first_block.convs[0].weight[0].numel(), activations, fisher, FIT_SETTINGS
            )
            for batch in activations.teacher.maps[: candidates.batches]:
                candidates.observe(batch.to(fast_dtype(activations.device)))
            candidates.propose(
                min(first_block.convs[0].in_channels, 2 * len(paths) * block_plan.widths[-1]), refit=len(paths) > 1
            )
            curves |= {(paths, split): curve for split, curve in _curves(candidates, can_split(teacher, path))}
            if len(paths) == 1 and can_split(teacher, path) and candidates.own[0] % GROUP == 0:
                factored[path] = _factoring_errors(candidates)
            if len(paths) == 1 and path in narrowable(teacher).values() and _is_bottleneck(first_block):
                streams[path] = _stream_curve(candidates, block_plan.widths[-1])
            if len(paths) == 1 and can_delete(teacher, path) and path not in stage_ends:
                rows = candidates.pixels[-1].of(activations.teacher.maps, enough=FIT_SETTINGS.rows(1))
                deleted[path] = mean_error(rows - candidates.targets[-1][: len(rows)], candidates.metric)
        width = 2 * block_plan.carries if block_plan.carries else max(block_plan.widths[-1:], default=1)
        usual.append(np.interp(width, *curves[block_plan.paths, False]))
        activations.teacher.advance(inference_copy(teacher.reference.block(path), activations.device))
    return ErrorCurves(curves, deleted, macs, EXTRAPOLATION_PENALTY * float(np.mean(usual)), factored, streams)


def _runs(teacher: BlockGraph, first: str) -> Iterator[tuple[str, ...]]:
    """The block alone, then with each further neighbour that can merge into it."""
    paths, convs = list(teacher.nodes), teacher.block(first).convs
    most = MOST_CHANNELS * (4 if convs[1].groups > 1 else 1)
    run: tuple[str, ...] = (first,)
    yield run
    for path in paths[paths.index(first) + 1 :][: MOST_MERGED - 1]:
        if (len(run) + 1) * convs[0].out_channels > most or not can_join(teacher, first, run[-1], path):
            return
        yield (run := (*run, path))


def _curves(candidates: Candidates, splits: bool) -> Iterator[tuple[bool, Curve]]:
    covariance, weights, measure_floor = candidates.pixelwise()
    unit, own, floor = candidates.unit, candidates.own[-1] // candidates.unit, measure_floor()
    weights[candidates.own[-1] :] *= (CARRY_SHARE * candidates.carry_weight) ** 0.5
    members, whole = (
        units_of(len(covariance), 1, unit, weights.device),
        candidates.depth - 2 in gated_levels(candidates.first_block),
    )
    for split in (False, True)[: 1 + splits]:
        count, quota = (2, 1) if split else (own, own) if whole else (1, None)
        steps = list(prune_in_rounds(covariance, weights, members, count, (own, quota)))[::-1]
        sizes = torch.tensor([[(units < own).sum(), (units >= own).sum()] for units, _ in steps]) * unit
        widths = 2 * sizes.amax(1) if split else 2 * sizes[:, 1] if whole else sizes.sum(1)
        yield split, (widths.tolist(), [floor + error for _, error in steps])


def _factoring_errors(candidates: Candidates) -> dict[int, float]:
    middle, metric = candidates.teacher_conv(1), candidates.hidden_metric(1)
    factors = spatial_factors(middle.weight, middle, candidates.own_maps(0), candidates.pixels[1], metric)
    return {count: FACTORING_SHARE * factors.error(count) for count in FILTERS}


def _is_bottleneck(block: ResidualBlock) -> bool:
    first = block.convs[0]
    return first.kernel_size == (1, 1) and first.out_channels < first.in_channels


def _stream_curve(candidates: Candidates, carries: int) -> Curve:
    """What it costs to read fewer channels of the block before."""
    first, device = candidates.first, candidates.activations.device
    own = as_matrix(dense_weight(first)) @ candidates.hidden_metric(0)
    carried = candidates.encode[:, :carries] @ (candidates.decode[:carries] @ candidates.metric)
    members, fewest = units_of(first.in_channels, 1, 1, device), first.out_channels
    steps = list(prune_in_rounds(candidates.input_covariance, torch.cat([own, carried], 1), members, fewest))[::-1]
    return [len(units) for units, _ in steps], [candidates.carry_weight * error for _, error in steps]
