"""The sizes between the teacher's own and the exact conversion's, which are tried when no budget is given."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from skipless.errors import some
from skipless.graph.anatomy import Anatomy
from skipless.graph.cost import graph_cost
from skipless.graph.exact import NotExact, exact_network
from skipless.graph.trace import trace
from skipless.narrowing.allocation import Chip
from skipless.nn.joints import ChannelClip

# Powers of the exact conversion's cost.
TRAINED_RUNGS = (0.0, 0.3, 0.55, 0.8)
UNTRAINED_RUNGS = tuple(step / 8 for step in range(8))
WIDEST_INEXACT = 2.5


@dataclass(frozen=True)
class Top:
    """The last resort: the exact conversion or, if something stands in its way, a warm start of about that cost."""

    ratio: float  # The smallest budget that holds it.
    obstacle: str | None = None

    def fits(self, budget: float) -> bool:
        return self.obstacle is None and self.ratio <= budget

    @property
    def last_resort(self) -> float:
        """The budget of the warm start that stands in for the exact conversion."""
        return round(max(1.0, self.ratio) + 0.005, 2)

    def rungs(self, powers: tuple[float, ...]) -> list[float]:
        below = sorted({budget for power in powers if (budget := round(self.ratio**power, 2)) < self.ratio})
        return below if self.obstacle is None else [*below, self.last_resort]


def top_of(anatomy: Anatomy, example: Tensor, chip: Chip, drop_gates: bool) -> tuple[Top, nn.Module | None]:
    """With the exact conversion, if that is it."""
    try:
        exact = exact_network(anatomy)
    except NotExact as error:
        return Top(WIDEST_INEXACT, str(error)), None
    cost = graph_cost(trace(exact, example))
    ratio = max(cost.macs / anatomy.cost.macs, cost.parameters / anatomy.cost.parameters)
    if drop_gates and anatomy.gates:
        return Top(ratio, f"No constant is exactly what a gate computes ({some(anatomy.gates)})."), None
    if not chip.ceilings and any(isinstance(part, ChannelClip) for part in exact.modules()):
        return Top(ratio, "The exact conversion of ReLU6 clips each channel apart, which the target cannot."), None
    if chip.sram_kib is not None and (kib := cost.peak_activations / 1024) > chip.sram_kib:
        return Top(ratio, f"The exact conversion needs {kib:,.1f} KiB, more than --max-sram {chip.sram_kib:g}."), None
    return Top(ratio), exact


def cheapest(rungs: list[float], passes: Callable[[float], bool]) -> float | None:
    """The first rung if it passes, else by bisection the lowest that does."""
    if rungs and passes(rungs[0]):
        return rungs[0]
    return next(iter(rungs[bisect.bisect_left(rungs, True, min(1, len(rungs)), key=passes) :]), None)
