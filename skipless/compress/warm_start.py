"""The warm start: a plain student of a given size that already computes nearly what its teacher does."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.compress.activations import ActivationPair
from skipless.compress.allocation import Constraints, best_plan, even_plan, widened
from skipless.compress.calibration import check_enough
from skipless.compress.candidates import Candidates, FitSettings
from skipless.compress.error_curves import error_curves
from skipless.compress.fisher import FisherFactors, fisher_factors
from skipless.compress.fitting import BlockFitter
from skipless.compress.narrowing import narrowed_block, with_channels
from skipless.compress.plan import BlockPlan, Plan, planned_convs
from skipless.nn.nonlinearities import DynamicOp, Gate, Normaliser
from skipless.nn.precision import inference_copy
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.exact import cheapest_exact_block, exact_block

DEFAULT_FIT = FitSettings(rows_per_feature=20, fewest_rows=20_000, thinnest=12, relu_rounds=2, alternations=3)
SMALL_MODEL_FIT = FitSettings(rows_per_feature=24, fewest_rows=45_000, thinnest=22, relu_rounds=3, alternations=2)
SMALL_MODEL_MACS = 150_000_000  # A teacher of up to so many MACs can afford that.
SENSITIVITY_BATCHES = 8


def dynamic_ops_to_freeze(drop_gates: bool) -> tuple[type[DynamicOp], ...]:
    """The dynamic ops that constants must replace in a network that is to be narrowed."""
    return (Normaliser, Gate) if drop_gates else (Normaliser,)


@torch.no_grad()
def warm_start(
    teacher: BlockGraph,
    budget: float,
    constraints: Constraints,
    batches: list[Tensor],
    report: Callable[[float], None] = lambda _: None,
    spare_width: float = 0.0,
) -> tuple[Plan, nn.Module]:
    """Measure the blocks' errors, plan by them, and fit the plan. `report` gets the share done.

    The hidden layers get `spare_width` more than the budget allows, for a later choice among their channels.
    """
    check_enough(batches)
    if not teacher.nodes:
        return [], teacher.with_blocks({})
    even = even_plan(teacher, budget, constraints)
    fisher = fisher_factors(teacher.reference, batches[:: max(1, len(batches) // SENSITIVITY_BATCHES)])
    plan = ranks.first(best_plan(teacher, budget, constraints, error_curves(teacher, even, batches, fisher)))
    return fitted(
        teacher,
        [widened(teacher, block_plan, 1 + spare_width, constraints) for block_plan in plan] if spare_width else plan,
        batches,
        fisher,
        SMALL_MODEL_FIT if teacher.cost.macs <= SMALL_MODEL_MACS else DEFAULT_FIT,
        report,
    )


def fitted(
    teacher: BlockGraph,
    plan: Plan,
    batches: list[Tensor],
    fisher: FisherFactors,
    fit_settings: FitSettings = DEFAULT_FIT,
    report: Callable[[float], None] = lambda _: None,
) -> tuple[Plan, nn.Module]:
    """Fit the planned blocks in order. The plan comes back with the channels that were chosen between them."""
    activations, reached, done = ActivationPair(batches), None, list[BlockPlan]()
    blocks: dict[str, nn.Module] = {}
    for block_plan in plan:
        activations.advance_to(teacher, reached, block_plan.paths[0], blocks)
        block, inputs = _fitted_block(teacher, block_plan, activations, fisher, fit_settings)
        activations.student.advance(inference_copy(block, activations.device))
        if inputs is not None and reached is not None:
            blocks[reached] = with_channels(blocks[reached], None, inputs)
            block_plan = replace(block_plan, inputs=tuple(inputs.tolist()))
        reached = block_plan.paths[-1]
        blocks[reached], done = block.to(teacher.dtype), [*done, block_plan]
        report(len(done) / len(plan))
    # Until now a narrowed stream has held its other channels as zeros.
    for before, block_plan in zip([None, *done], done, strict=False):
        if (streams := (before.outputs if before else (), block_plan.outputs)) != ((), ()):
            channels = (torch.tensor(each, device=teacher.device) if each else None for each in streams)
            blocks[block_plan.paths[-1]] = with_channels(blocks[block_plan.paths[-1]], *channels)
    return done, teacher.with_blocks(blocks)


def _fitted_block(
    teacher: BlockGraph,
    block_plan: BlockPlan,
    activations: ActivationPair,
    fisher: FisherFactors,
    fit_settings: FitSettings,
) -> tuple[nn.Module, Tensor | None]:
    first_block = teacher.block(block_plan.paths[0])
    if block_plan.exact:
        activations.teacher.advance(inference_copy(first_block, activations.device))
        return cheapest_exact_block(first_block), None
    features = max(
        math.prod(conv.weight_shape[1:]) for conv in planned_convs(first_block, replace(block_plan, reads=None))
    )
    candidates = Candidates(teacher, block_plan.paths, features, activations, fisher, fit_settings)
    activations.teacher.advance(nn.Sequential(*candidates.reference), candidates.observe)
    if block_plan.keeps_skip:
        return narrowed_block(candidates, block_plan), None
    if candidates.depth == 1:
        return exact_block(first_block), None
    candidates.propose(max(block_plan.carries or 0, min(first_block.convs[0].in_channels, block_plan.widths[-1])))
    fitting = BlockFitter(candidates, block_plan)
    return fitting.block(), fitting.inputs
