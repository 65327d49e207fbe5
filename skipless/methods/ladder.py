"""The sizes that are tried, cheapest first, when no budget is given."""

from torch import Tensor, nn

from skipless.graph.anatomy import Anatomy
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace

# Powers of the exact conversion's cost.
RUNGS = (0.0, 0.3, 0.55, 0.8)


def cost_ratio(anatomy: Anatomy, network: nn.Module, example: Tensor) -> float:
    """The smallest budget that holds this network."""
    cost = graph_cost(trace(network, example))
    return max(cost.macs / anatomy.cost.macs, cost.parameters / anatomy.cost.parameters)


def ladder(exact_ratio: float) -> list[float]:
    return sorted({budget for power in RUNGS if (budget := round(exact_ratio**power, 2)) < exact_ratio})
