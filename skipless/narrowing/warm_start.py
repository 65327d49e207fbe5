"""The warm start: a plain student of a given size that already computes nearly what its teacher does."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.graph.anatomy import Anatomy
from skipless.graph.exact import exact_block
from skipless.narrowing.allocation import Chip, best_plan, even_plan
from skipless.narrowing.calibration import check_enough
from skipless.narrowing.candidates import Candidates, Effort
from skipless.narrowing.fitting import Fitting
from skipless.narrowing.flow import Flow, between
from skipless.narrowing.plan import Group, Plan
from skipless.narrowing.sensitivity import Metrics, error_metrics
from skipless.narrowing.survey import survey
from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of, conv_with
from skipless.nn.joints import Gate, Normaliser, Scaler, rearranged
from skipless.nn.precision import quick_copy

THOROUGH = Effort(rows_per_feature=20, fewest_rows=20_000, thinnest=12, relu_rounds=2, alternations=3)
LAVISH = Effort(rows_per_feature=24, fewest_rows=45_000, thinnest=22, relu_rounds=3, alternations=2)
CHEAP = 150_000_000  # A teacher of up to so many MACs can afford that.
SENSITIVITY_BATCHES = 8


def stood_in_for(drop_gates: bool) -> tuple[type[Scaler], ...]:
    """The scalers that constants must replace in a network that is to be narrowed."""
    return (Normaliser, Gate) if drop_gates else (Normaliser,)


@torch.no_grad()
def warm_start(
    anatomy: Anatomy, budget: float, chip: Chip, batches: list[Tensor], report: Callable[[float], None] = lambda _: None
) -> tuple[Plan, nn.Module]:
    """Measure the blocks' errors, plan by them, and fit the plan. `report` gets the share done."""
    check_enough(batches)
    if not anatomy.nodes:
        return [], anatomy.with_blocks({})
    even = even_plan(anatomy, budget, chip)
    metrics = error_metrics(anatomy.truth, batches[:: max(1, len(batches) // SENSITIVITY_BATCHES)])
    plan = ranks.first(best_plan(anatomy, budget, chip, survey(anatomy, even, batches, metrics)))
    return fitted(anatomy, plan, batches, metrics, LAVISH if anatomy.cost.macs <= CHEAP else THOROUGH, report)


def fitted(
    anatomy: Anatomy,
    plan: Plan,
    batches: list[Tensor],
    metrics: Metrics,
    effort: Effort = THOROUGH,
    report: Callable[[float], None] = lambda _: None,
) -> tuple[Plan, nn.Module]:
    """Fit the planned blocks in order. The plan comes back with the channels that were chosen between them."""
    flow, reached, done = Flow(batches), None, list[Group]()
    blocks: dict[str, PlainBlock] = {}
    for group in plan:
        flow.teacher.advance(between(anatomy.truth, reached, group.paths[0]))
        flow.student.advance(between(anatomy, reached, group.paths[0], skipping=True))
        block, inputs = _fitted_block(anatomy, group, flow, metrics, effort)
        flow.student.advance(quick_copy(block, flow.device))
        if inputs is not None and reached is not None:
            blocks[reached], group = _writing(blocks[reached], inputs), replace(group, inputs=tuple(inputs.tolist()))
        reached = group.paths[-1]
        blocks[reached], done = block.to(anatomy.dtype), [*done, group]
        report(len(done) / len(plan))
    return done, anatomy.with_blocks(blocks)


def _fitted_block(
    anatomy: Anatomy, group: Group, flow: Flow, metrics: Metrics, effort: Effort
) -> tuple[PlainBlock, Tensor | None]:
    lead = anatomy.block(group.paths[0])
    channels = [lead.convs[0].in_channels, *group.widths]
    features = max(
        math.prod(conv.kernel_size) * count // groups
        for conv, count, groups in zip(lead.convs, channels, group.groups, strict=True)
    )
    wide = Candidates(anatomy, group.paths, features, flow, metrics, effort)
    flow.teacher.advance(nn.Sequential(*wide.truth), wide.observe)
    if wide.depth == 1:
        return exact_block(lead), None
    wide.propose(max(group.carries or 0, min(channels[0], group.widths[-1])))
    fitting = Fitting(wide, group)
    return fitting.block(), fitting.inputs


def _writing(block: PlainBlock, channels: Tensor) -> PlainBlock:
    """The block with only these of its outputs."""
    *convs, last = block.convs
    *joints, final = block.joints
    last = conv_with(last.weight[channels], bias_of(last)[channels], last)
    return PlainBlock.of([*convs, last], [*joints, rearranged(final, channels)])
