"""Finding products of a tensor and something computed from it: gates, and activations that are spelt out."""

import functools

from torch import Tensor, fx, nn

from skipless.graph.cost import macs_of
from skipless.graph.operators import ELEMENTWISE, MULTIPLY, is_a, is_per_channel
from skipless.graph.skips import between, forks
from skipless.graph.trace import common_owner, computed, readers, section, sources
from skipless.nn.nonlinearities import Gate, known_activation
from skipless.rewrite.replacing import Replacement, rewritten


def with_products_as_layers(model: nn.Module, graph: fx.GraphModule, example: Tensor, gates: bool = True) -> nn.Module:
    """The traced `model` with each such activation as torch's own layer, and with `gates` each gate as a Gate."""
    find = functools.partial(_products, gates=gates)
    paths = {common_owner(list(between(fork, end))) for fork, end, _ in find(graph)}
    model = rewritten(model, graph, paths, find, "product" if gates else "activation", example) if paths else model
    for path, gate in model.named_modules():
        if isinstance(gate, Gate):
            gate.name = path.removesuffix(".product0")
    return model


def _products(graph: fx.GraphModule, gates: bool) -> list[Replacement]:
    found: list[Replacement] = []
    inside: set[fx.Node] = set()
    for join, fork in reversed(forks(graph).items()):
        if not is_a(join, MULTIPLY):
            continue
        nodes = between(fork, join)
        closed = all(set(readers(node)) <= nodes for node in nodes - {join})
        if join in inside or not closed:
            continue
        if all(is_a(node, ELEMENTWISE) or is_per_channel(node) for node in nodes):
            replacement = _activation(graph, fork, join)
        else:
            replacement = _gate(graph, fork, join, nodes) if gates else None
        if replacement is not None:
            found, inside = [replacement, *found], inside | nodes
    return found


def _activation(graph: fx.GraphModule, fork: fx.Node, join: fx.Node) -> Replacement | None:
    """A constant factor may follow the product, as in `x * relu6(x + 3) / 6`."""
    for end in (join, *(node for node in readers(join) if is_per_channel(node) and len(readers(join)) == 1)):
        if (known := known_activation(section(graph, [fork], end))) is not None:
            return fork, end, known
    return None


def _gate(graph: fx.GraphModule, fork: fx.Node, join: fx.Node, nodes: set[fx.Node]) -> Replacement | None:
    if fork not in sources(join) or len(fork.meta["shape"]) != 4 or fork.meta["shape"] != join.meta["shape"]:
        return None
    (scale,) = set(sources(join)) - {fork}
    scale = sources(scale)[0] if is_a(scale, {"expandas", "expand"}) else scale
    macs = macs_of([node for node in computed(graph) if node in nodes])
    return fork, join, Gate("", section(graph, [fork], scale), fork.meta["shape"][1], macs)
