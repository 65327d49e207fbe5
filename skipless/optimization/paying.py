"""Which skips could pay, by the cost model alone."""

import math

from skipless.compress.plan import BlockPlan
from skipless.optimization.ranking import ALIKE, Goal
from skipless.targets.cost_model import CostModel

SLOW_SUM = 0.2  # Of a block's cycles.
MARGIN = 0.9  # Below a limit, as the compiler may need more than the estimate.


def needs(model: CostModel) -> dict[str, float]:
    """In KiB, of each block as it is."""
    return {path: model.need(path, layers) for path, layers in model.whole.items()}


def least_kib(model: CostModel) -> float:
    """With every block's own layers and no shortcut."""
    own = map(model.unchanged, model.teacher.nodes)
    return model.estimate([BlockPlan(each.paths, each.widths, each.groups) for each in own]).sram_kib


def paying_blocks(model: CostModel, goal: Goal) -> tuple[list[str], float]:
    """The blocks that set the peak or spend much of their time adding, and the least SRAM that is worth aiming for."""
    least = least_kib(model)
    if goal.fastest:
        least = max(least, MARGIN * min(goal.sram_kib, model.estimate([]).sram_kib / MARGIN))
    elif math.isfinite(goal.sram_kib):
        least = min(least, MARGIN * goal.sram_kib)

    def adds_slowly(path: str) -> bool:
        *_, addition = layers = model.whole[path]
        return model.cycles_and_flash([addition])[0] > SLOW_SUM * model.cycles_and_flash(layers)[0]

    paying = [path for path, kib in needs(model).items() if kib > ALIKE * least or (goal.fastest and adds_slowly(path))]
    return paying, least
