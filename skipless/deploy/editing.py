"""Editing ONNX graphs, through onnx_ir."""

import itertools

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from skipless.deploy.graphs import Graph


def editable(content: bytes) -> ir.Model:
    """With each value's shape."""
    return ir.from_proto(Graph(content).model)


def serialised(model: ir.Model) -> bytes:
    """Less all that its outputs do not need, and the inner shapes, which an edit may have outdated."""
    proto = ir.to_proto(RemoveUnusedNodesPass()(model).model)
    del proto.graph.value_info[:]
    return proto.SerializeToString()


def constant(graph: ir.Graph, hint: str | None, array: np.ndarray) -> ir.Value:
    """A new initialiser, under a name that ONNX Runtime's quantiser does not use either."""
    name = next(name for number in itertools.count() if (name := f"{hint}.{number}") not in graph.initializers)
    graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array, name=name)))
    return value


def array_of(value: ir.Value | None) -> np.ndarray:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def shape_of(value: ir.Value | None) -> tuple[int, ...]:
    """Empty if it is not known, and 0 for a side that is not."""
    return tuple(side if isinstance(side, int) else 0 for side in (value.shape if value is not None else None) or ())


def replace_node(node: ir.Node, *new: ir.Node) -> None:
    """The last new node's outputs take the old ones' names and readers."""
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], new, node.outputs, new[-1].outputs)


def has_own_weights(node: ir.Node) -> bool:
    constants = all(value is None or value.is_initializer() for value in node.inputs[1:])
    return node.op_type == "Conv" and constants and len(array_of(node.inputs[1]).shape) == 4


def weights_of(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weight, *bias = (array_of(value) for value in conv.inputs[1:] if value is not None)
    return weight, bias[0] if bias else np.zeros(len(weight), weight.dtype)


def set_weights(graph: ir.Graph, conv: ir.Node, *arrays: np.ndarray) -> None:
    conv.resize_inputs(3)  # Exporters leave out biases of zero, and share equal tensors between nodes.
    for position, array in enumerate(arrays, 1):
        conv.replace_input_with(position, constant(graph, conv.outputs[0].name, array))
