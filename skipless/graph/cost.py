"""What a network costs for one image: multiply-accumulates, parameters and live activations."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.nn.modules.conv import _ConvNd

from skipless.graph.operators import ACTIVATION, ADD, VIEW, is_a, is_per_channel
from skipless.graph.trace import computed, layer, sources

_WEIGHTED = {"linear", "conv1d", "conv2d", "conv3d"}
_TRANSPOSED = {"convtranspose1d", "convtranspose2d", "convtranspose3d"}


@dataclass(frozen=True)
class Cost:
    macs: int
    parameters: int  # With BatchNorm folded.
    peak_activations: int  # In values, which is bytes in INT8.


@dataclass(frozen=True)
class Step:
    """One operator of a graph, as far as cost goes."""

    output: Hashable
    inputs: Sequence[Hashable]
    size: int
    in_place: bool = False  # It may overwrite an input that nothing reads later.
    macs: int = 0
    parameters: int = 0


def total_cost(steps: Sequence[Step], kept: Collection[Hashable] = ()) -> Cost:
    peak = max((live for live, _ in liveness(steps, kept)), default=0)
    return Cost(sum(step.macs for step in steps), sum(step.parameters for step in steps), peak)


def liveness(steps: Sequence[Step], kept: Collection[Hashable] = ()) -> Iterator[tuple[int, int]]:
    """For each step, the values alive, and how many of them only wait for a later one. `kept` live to the end."""
    last_read = {name: position for position, step in enumerate(steps) for name in step.inputs}
    last_read |= dict.fromkeys(kept, len(steps))
    live: dict[Hashable, int] = {}
    for position, step in enumerate(steps):
        ending = {name for name in step.inputs if last_read[name] == position}
        overwrites = step.in_place and any(live[name] >= step.size for name in ending)
        waiting = sum(size for name, size in live.items() if name not in step.inputs)
        yield sum(live.values()) + (0 if overwrites else step.size), waiting
        live = {name: size for name, size in live.items() if name not in ending} | {step.output: step.size}
        if step.output not in last_read:
            del live[step.output]


def graph_cost(graph: fx.GraphModule) -> Cost:
    """The cost of a traced network. Leaves other than convolutions and linear layers count as free."""
    return total_cost([step_of(node) for node in computed(graph)], graph.graph.output_node().all_input_nodes)


def macs_of(nodes: Sequence[fx.Node]) -> int:
    return sum(step_of(node).macs for node in nodes)


def live_values(graph: fx.GraphModule) -> list[tuple[str, int]]:
    """Each operator's name, with the values that are alive while it runs."""
    nodes = list(computed(graph))
    alive = liveness([step_of(node) for node in nodes], graph.graph.output_node().all_input_nodes)
    names = [str(node.target) if layer(node) is not None else node.name for node in nodes]
    return [(name, live) for name, (live, _) in zip(names, alive, strict=True)]


def step_of(node: fx.Node) -> Step:
    size = math.prod((node.meta["shape"] or ())[1:])
    module: Any = layer(node)
    called = module is None and is_a(node, _WEIGHTED | _TRANSPOSED) and len(node.all_input_nodes) > 1
    if not (called or isinstance(module, _ConvNd | nn.Linear)):
        return Step(node, sources(node), size, is_per_channel(node) or is_a(node, ACTIVATION | ADD | VIEW))
    weight = node.all_input_nodes[1].meta["shape"] if module is None else module.weight.shape
    if is_a(node, _TRANSPOSED) or getattr(
        module, "transposed", False
    ):  # It applies its kernel once for each input value.
        uses, biases = math.prod(node.all_input_nodes[0].meta["shape"][1:]), node.meta["shape"][1]
    else:
        uses, biases = size, weight[0]
    return Step(node, sources(node), size, False, uses * math.prod(weight[1:]), math.prod(weight) + biases)
