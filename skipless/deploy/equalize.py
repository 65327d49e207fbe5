"""Exact rewrites of a float graph, after which it has an INT8 form and loses less in it."""

import numpy as np
import onnx_ir as ir

from skipless.deploy.calibration import Calibration
from skipless.deploy.editing import array_of, constant, editable, replace_node, serialised, shape_of

# These commute with a positive scale for each channel.
_COMMUTING = {"Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Add"}
FAINTEST = 1 / 64  # A channel that calibration hardly saw must not be blown up on that evidence.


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


def _interleave(graph: ir.Graph, node: ir.Node) -> None:
    """PyTorch's pixel shuffle takes its channels in another order than TFLite's, so they are computed in that one."""
    x, side = node.inputs[0], node.attributes.get_int("blocksize", 1)
    assert x is not None
    order = np.arange(shape_of(x)[1]).reshape(-1, side**2).T.ravel()
    conv = x.producer()
    if conv and _has_own_weights(conv) and len(x.uses()) == 1 and conv.attributes.get_int("group", 1) == 1:
        _set_weights(graph, conv, *(array[order] for array in _weights(conv)))
    else:
        kernel = constant(graph, x.name, np.eye(len(order), dtype=np.float32)[order, :, None, None])
        graph.insert_before(node, conv := ir.node("Conv", [x, kernel], outputs=[ir.val(f"{kernel.name}.reordered")]))
        node.replace_input_with(0, conv.outputs[0])
    node.attributes["mode"] = ir.AttrString("mode", "DCR")


def equalized(content: bytes, calibration: Calibration) -> bytes:
    """With channels rescaled between convolutions (Nagel et al., 2019). The calibration is changed to match."""
    graph = (model := editable(content)).graph
    done: set[ir.Value] = set()
    for first in [node.outputs[0] for node in graph if _has_own_weights(node)]:
        if first in done:
            continue
        done |= (tensors := _sharing_scales(first))
        writers = [node for value in tensors if (node := value.producer()) and node.op_type not in _COMMUTING]
        readers = [use.node for value in tensors for use in value.uses() if use.node.op_type not in _COMMUTING]
        ends = any(value.is_graph_output() or value.producer() is None for value in tensors)
        broadcasts = len({shape_of(value)[1:2] for value in tensors}) > 1
        if ends or broadcasts or not readers or not all(map(_has_own_weights, writers + readers)):
            continue
        measured = [calibration.extremes[name] for value in tensors if (name := value.name) in calibration.extremes]
        ranges = np.max([np.maximum(each.highs, -each.lows).max(0) for each in measured], 0)
        columns = np.max([_column_shares(_weights(node)[0], len(ranges)) for node in readers], 0)
        # One range serves all the channels of a tensor, and one all the columns of a filter: share the mismatch.
        shares = np.maximum(ranges / max(ranges.max(), 1e-20), FAINTEST) / np.maximum(columns, FAINTEST)
        scale = np.sqrt(shares, dtype=np.float32)
        for node in writers:
            weight, bias = _weights(node)
            _set_weights(graph, node, weight / scale.reshape(-1, 1, 1, 1), bias / scale)
        for node in readers:
            weight, bias = _weights(node)
            groups = scale.reshape(-1, weight.shape[1])
            _set_weights(graph, node, weight * groups.repeat(len(weight) // len(groups), 0)[:, :, None, None], bias)
            calibration.moments[str(node.outputs[0].name)].divide(scale)
        for each in measured:
            each.lows, each.highs = each.lows / scale, each.highs / scale
    return serialised(model)


def _sharing_scales(first: ir.Value) -> set[ir.Value]:
    """The tensors that must be rescaled with this one, such as all of a residual stream. Constants stop that."""
    found, waiting = set[ir.Value](), [first]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            for node in (value.producer(), *(use.node for use in value.uses())):
                if node is not None and node.op_type in _COMMUTING:
                    waiting += [*filter(None, node.inputs[: 2 if node.op_type == "Add" else 1]), node.outputs[0]]
    return found


def _column_shares(weight: np.ndarray, channels: int) -> np.ndarray:
    """For each input channel, its largest weight as a share of that filter's largest."""
    shares = np.abs(weight).max((2, 3))
    shares /= np.maximum(shares.max(1, keepdims=True), 1e-20)
    return shares.reshape(channels // weight.shape[1], -1, weight.shape[1]).max(1).ravel()


def _has_own_weights(node: ir.Node) -> bool:
    constants = all(value is None or value.is_initializer() for value in node.inputs[1:])
    return node.op_type == "Conv" and constants and len(array_of(node.inputs[1]).shape) == 4


def _weights(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weight, *bias = (array_of(value) for value in conv.inputs[1:] if value is not None)
    return weight, bias[0] if bias else np.zeros(len(weight), weight.dtype)


def _set_weights(graph: ir.Graph, conv: ir.Node, *arrays: np.ndarray) -> None:
    conv.resize_inputs(3)  # Exporters leave out biases of zero, and share equal tensors between nodes.
    for position, array in enumerate(arrays, 1):
        conv.replace_input_with(position, constant(graph, conv.outputs[0].name, array))
