"""Activations that an older opset spells in several nodes. A chip runs each as one table look-up."""

import math
from dataclasses import dataclass

from skipless.deploy.graphs import Graph, Node, attributes


@dataclass(frozen=True)
class SpeltActivation:
    op: str  # As a later opset calls it.
    input: str
    inner: list[str]  # The tensors between its nodes.


def spelt_activations(graph: Graph) -> dict[str, SpeltActivation]:
    """By their outputs."""
    found = {}
    for node in graph.nodes:
        if node.op_type == "HardSigmoid" and math.isclose(attributes(node).get("alpha", 0.2), 1 / 6, rel_tol=1e-6):
            op, chain = "HardSwish", _followed_by(graph, node, "Mul")
        elif node.op_type == "Erf" and (first := graph.makers.get(node.input[0])) and first.op_type in ("Div", "Mul"):
            op, chain = "Gelu", _followed_by(graph, first, "Erf", "Add", "Mul", "Mul")
        else:
            continue
        inner = [each.output[0] for each in chain[:-1]]
        read = [name for each in chain for name in each.input if name in graph.computed and name not in inner]
        if len(read) == 2 and read[0] == read[1]:
            found[chain[-1].output[0]] = SpeltActivation(op, read[0], inner)
    return found


def _followed_by(graph: Graph, first: Node, *ops: str) -> list[Node]:
    """The node and its only readers, if they are of these kinds in turn."""
    chain = [first]
    for op in ops:
        if (reader := graph.only_reader(chain[-1].output[0])) is None or reader.op_type != op:
            return []
        chain.append(reader)
    return chain
