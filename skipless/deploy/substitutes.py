"""Exact rewrites of a float graph into operators that a chip runs well in INT8."""

import numpy as np
import onnx_ir as ir

from skipless.deploy.editing import (
    array_of,
    constant,
    editable,
    has_own_weights,
    replace_node,
    serialised,
    set_weights,
    shape_of,
    weights_of,
)

PRELU_MACS = 768  # That take as long as one value's PReLU.


def with_int8_operators(content: bytes) -> bytes:
    """The graph without the operators that chips lack in INT8, where another does the same."""
    graph = (model := editable(content)).graph
    for node in graph:
        x, name = node.inputs[0] if node.inputs else None, node.outputs[0].name
        if node.op_type == "BatchNormalization" and len(shape_of(x)) == 4:
            gamma, beta, mean, variance = map(array_of, node.inputs[1:])
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            weights = [constant(graph, name, array) for array in (scale.reshape(-1, 1, 1, 1), beta - mean * scale)]
            replace_node(node, ir.node("Conv", [x, *weights], {"group": len(scale)}, name=node.name))
        elif node.op_type == "Div" and (by := node.inputs[1]) and by.is_initializer() and by.dtype == ir.DataType.FLOAT:
            replace_node(node, ir.node("Mul", [x, constant(graph, name, np.asarray(1 / array_of(by)))], name=node.name))
        elif node.op_type == "DepthToSpace" and node.attributes.get_string("mode") == "CRD":
            _interleave(graph, node)
    return serialised(model)


def with_prelu_as_relu(content: bytes) -> bytes:
    """An Ethos-U runs PReLU as a fork and a join. `relu(x) − α·relu(−x)` is a chain, of twice the channels."""
    graph = (model := editable(content)).graph
    for node in [node for node in graph if node.op_type == "PRelu"]:
        x, slopes = node.inputs
        assert x is not None and slopes is not None
        conv, name = x.producer(), str(node.outputs[0].name)
        if not (conv and has_own_weights(conv) and len(x.uses()) == 1 and slopes.is_initializer()):
            continue
        weight, bias = weights_of(conv)
        per_channel = array_of(slopes).shape[-3:] == (len(bias), 1, 1)
        if conv.attributes.get_int("group", 1) > 1 or not per_channel or weight[0].size + 2 * len(bias) > PRELU_MACS:
            continue
        set_weights(graph, conv, np.concatenate([weight, -weight]), np.concatenate([bias, -bias]))
        mixing = np.hstack([np.eye(len(bias), dtype=np.float32), -np.diag(array_of(slopes).ravel())])
        relu = ir.node("Relu", [x], outputs=[ir.val(f"{name}.halves")], name=f"{name}.halves")
        mixed = ir.node("Conv", [*relu.outputs, constant(graph, name, mixing[:, :, None, None])], name=node.name)
        replace_node(node, relu, mixed)
    return serialised(model)


def _interleave(graph: ir.Graph, node: ir.Node) -> None:
    """PyTorch's pixel shuffle takes its channels in another order than TFLite's, so they are computed in that one."""
    x, side = node.inputs[0], node.attributes.get_int("blocksize", 1)
    assert x is not None
    order = np.arange(shape_of(x)[1]).reshape(-1, side**2).T.ravel()
    conv = x.producer()
    if conv and has_own_weights(conv) and len(x.uses()) == 1 and conv.attributes.get_int("group", 1) == 1:
        set_weights(graph, conv, *(array[order] for array in weights_of(conv)))
    else:
        kernel = constant(graph, x.name, np.eye(len(order), dtype=np.float32)[order, :, None, None])
        graph.insert_before(node, conv := ir.node("Conv", [x, kernel], outputs=[ir.val(f"{kernel.name}.reordered")]))
        node.replace_input_with(0, conv.outputs[0])
    node.attributes["mode"] = ir.AttrString("mode", "DCR")
