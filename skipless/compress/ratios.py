"""The sizes between the teacher's own and the exact conversion's, which are tried when no budget is given."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from skipless.compress.allocation import Constraints
from skipless.errors import name_list
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.nonlinearities import ChannelClip
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.exact import NotExact, exact_network

# Powers of the exact conversion's cost.
TRAINED_EXPONENTS = (0.0, 0.3, 0.55, 0.8)
UNTRAINED_EXPONENTS = tuple(step / 8 for step in range(8))
WIDEST_INEXACT = 2.5


@dataclass(frozen=True)
class ExactCost:
    """The last resort: the exact conversion or, if something stands in its way, a warm start of about that cost."""

    ratio: float  # The smallest budget that holds it.
    obstacle: str | None = None

    def fits(self, budget: float) -> bool:
        return self.obstacle is None and self.ratio <= budget

    @property
    def last_resort(self) -> float:
        """The budget of the warm start that stands in for the exact conversion."""
        return round(max(1.0, self.ratio) + 0.005, 2)

    def candidate_ratios(self, powers: tuple[float, ...]) -> list[float]:
        below = sorted({budget for power in powers if (budget := round(self.ratio**power, 2)) < self.ratio})
        return below if self.obstacle is None else [*below, self.last_resort]


def try_exact(
    teacher: BlockGraph, example: Tensor, constraints: Constraints, drop_gates: bool
) -> tuple[ExactCost, nn.Module | None]:
    """With the exact conversion, if that is it."""
    try:
        exact = exact_network(teacher)
    except NotExact as error:
        return ExactCost(WIDEST_INEXACT, str(error)), None
    cost = graph_cost(trace(exact, example))
    ratio = max(cost.macs / teacher.cost.macs, cost.parameters / teacher.cost.parameters)
    if drop_gates and teacher.gates:
        return ExactCost(ratio, f"No constant is exactly what a gate computes ({name_list(teacher.gates)})."), None
    if not constraints.ceilings and any(isinstance(part, ChannelClip) for part in exact.modules()):
        return ExactCost(
            ratio, "The exact conversion of ReLU6 clips each channel apart, which the target cannot."
        ), None
    if constraints.sram_kib is not None and (kib := cost.peak_activations / 1024) > constraints.sram_kib:
        return ExactCost(
            ratio, f"The exact conversion needs {kib:,.1f} KiB, more than `max_sram={constraints.sram_kib:g}`."
        ), None
    return ExactCost(ratio), exact


def cheapest(candidate_ratios: list[float], passes: Callable[[float], bool]) -> float | None:
    """The first ratio if it passes, else by bisection the lowest that does."""
    if candidate_ratios and passes(candidate_ratios[0]):
        return candidate_ratios[0]
    return next(
        iter(candidate_ratios[bisect.bisect_left(candidate_ratios, True, min(1, len(candidate_ratios)), key=passes) :]),
        None,
    )
