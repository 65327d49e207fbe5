"""Preparing a float graph so that it loses less as INT8: equalisation and bias correction (Nagel et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from skipless.deploy.editing import array_of, constant, editable, replace_node, serialised, shape_of
from skipless.deploy.runtime import Session

_COMMUTING = {"Relu", "MaxPool", "AveragePool", "GlobalAveragePool"}  # With a positive scale for each channel.


@dataclass
class _Conv:
    weight: np.ndarray
    bias: np.ndarray
    input_mean: np.ndarray  # Of each channel.
    input_max: np.ndarray


def with_norms_as_convolutions(content: bytes) -> bytes:
    """A BatchNorm that follows no convolution has no INT8 form; a depthwise 1×1 convolution has."""
    for node in (model := editable(content)).graph:
        if node.op_type == "BatchNormalization" and len(shape_of(node.inputs[0])) == 4:
            gamma, beta, mean, variance = map(array_of, node.inputs[1:])
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            arrays = scale.reshape(-1, 1, 1, 1), beta - mean * scale
            weights = [constant(model.graph, node.outputs[0].name, array) for array in arrays]
            replace_node(node, ir.node("Conv", [node.inputs[0], *weights], {"group": len(scale)}, name=node.name))
    return serialised(model)


def equalize_and_correct_bias(content: bytes, inputs: Sequence[np.ndarray], levels: int = 127) -> bytes:
    """The graph with its weights already on a grid of ±`levels`, and biases that undo the rounding's mean effect.

    Channels are first rescaled between neighbouring convolutions, which changes no output.
    """
    convs = _measured_convs(model := editable(content), inputs)
    for node, conv in convs.items():
        if (earlier := _sole_source(node)) in convs:
            _equalize(convs[earlier], conv)
    for node, conv in convs.items():
        step = np.maximum(np.abs(conv.weight).max((1, 2, 3), keepdims=True), 1e-20) / levels
        rounded = (conv.weight / step).round() * step
        bias = conv.bias + ((conv.weight - rounded) * _by_filter(conv.input_mean, conv.weight)).sum((1, 2, 3))
        node.resize_inputs(3)  # Exporters leave out biases of zero, and share equal tensors between nodes.
        for position, array in enumerate((rounded, bias), 1):
            node.replace_input_with(position, constant(model.graph, node.outputs[0].name, array))
    return serialised(model)


def _measured_convs(model: ir.Model, inputs: Sequence[np.ndarray]) -> dict[ir.Node, _Conv]:
    """The convolutions with constant weights."""
    graph, tape = model.graph, ir.tape.Tape()
    nodes = [node for node in graph if node.op_type == "Conv" and len(shape_of(node.inputs[1])) == 4]
    nodes = [node for node in nodes if all(value is None or value.is_initializer() for value in node.inputs[1:])]
    own, convs = len(graph.outputs), {}
    for x in (node.inputs[0] for node in nodes):
        graph.outputs.extend([tape.op("GlobalAveragePool", [x]), tape.op("GlobalMaxPool", [tape.op("Abs", [x])])])
    graph.extend(tape.nodes)
    columns = [np.stack(each) for each in zip(*Session(serialised(model)).each(inputs), strict=True)][own:]
    while len(graph.outputs) > own:
        graph.outputs.pop()
    graph.remove(tape.nodes, safe=True)
    for node, means, maxima in zip(nodes, columns[::2], columns[1::2], strict=True):
        weight, *bias = (array_of(value) for value in node.inputs[1:] if value is not None)
        bias.append(np.zeros(len(weight), weight.dtype))
        convs[node] = _Conv(weight, bias[0], means.mean(0).ravel(), maxima.max(0).ravel())
    return convs


def _sole_source(conv: ir.Node) -> ir.Node | None:
    """The layer whose channels reach this convolution and nothing else."""
    value = conv.inputs[0]
    while (
        value is not None
        and len(value.uses()) == 1
        and not value.is_graph_output()
        and (maker := value.producer()) is not None
    ):
        if maker.op_type not in _COMMUTING:
            return maker
        value = maker.inputs[0]
    return None


def _equalize(earlier: _Conv, later: _Conv) -> None:
    """One range serves all the channels of a tensor, and one all the columns of a filter: share the mismatch."""
    weight = later.weight
    shares = np.abs(weight) / np.maximum(np.abs(weight).max((1, 2, 3), keepdims=True), 1e-20)
    columns = shares.reshape(len(later.input_max) // weight.shape[1], -1, *weight.shape[1:]).max((1, 3, 4)).reshape(-1)
    # A channel that calibration hardly saw must not be blown up on that evidence.
    ranges = np.maximum(later.input_max / max(later.input_max.max(), 1e-20), 1 / 64)
    scale = np.sqrt(ranges / np.maximum(columns, 1 / 64)).astype(weight.dtype)
    earlier.weight, earlier.bias = earlier.weight / scale.reshape(-1, 1, 1, 1), earlier.bias / scale
    later.weight, later.input_mean = weight * _by_filter(scale, weight), later.input_mean / scale


def _by_filter(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """A value for each input channel, laid out as the (grouped) kernel reads them."""
    groups = values.reshape(-1, weight.shape[1])
    return groups.repeat(len(weight) // len(groups), 0)[:, :, None, None]
