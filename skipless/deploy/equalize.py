"""Preparing a float graph so that it loses less as INT8 (Nagel et al., 2019)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from skipless.deploy.graphs import Graph, Node, attributes
from skipless.deploy.runtime import Session

_COMMUTING = {"Relu", "MaxPool", "AveragePool", "GlobalAveragePool"}  # With a positive scale for each channel.


@dataclass
class _Channels:
    mean: np.ndarray
    top: np.ndarray


def with_norms_as_convolutions(content: bytes) -> bytes:
    """A BatchNorm that follows no convolution has no INT8 form; a depthwise 1×1 convolution has."""
    graph, nodes = Graph(content), []
    for node in graph.nodes:
        if node.op_type == "BatchNormalization" and len(graph.shapes[node.input[0]]) == 4:
            gamma, beta, mean, variance = map(graph.value, node.input[1:])
            scale, name = gamma / np.sqrt(variance + attributes(node).get("epsilon", 1e-5)), node.output[0]
            weights = graph.add(name, scale.reshape(-1, 1, 1, 1)), graph.add(name, beta - mean * scale)
            node = helper.make_node("Conv", [node.input[0], *weights], [name], node.name, group=len(scale))
        nodes.append(node)
    return graph.content(nodes)


def equalize_and_correct_bias(content: bytes, inputs: Sequence[np.ndarray], levels: int = 127) -> bytes:
    """The graph with its weights already on a grid of ±`levels`, and biases that undo the rounding's mean effect.

    Channels are first rescaled between neighbouring convolutions, which changes no output.
    """
    graph = Graph(content)
    convs = [node for node in graph.nodes if _has_constant_weights(graph, node)]
    if not convs:
        return content
    seen = _channel_statistics(graph, {conv.input[0] for conv in convs}, inputs)
    for conv in convs:
        _own_weights(graph, conv)
    for conv in convs:
        if (earlier := _feeding(graph, conv)) is not None:
            _equalise(graph, earlier, conv, seen[conv.input[0]])
    for conv in convs:
        weight = graph.value(conv.input[1])
        step = np.maximum(np.abs(weight).max((1, 2, 3), keepdims=True), 1e-20) / levels
        rounded = (weight / step).round() * step
        means = _by_filter(seen[conv.input[0]].mean, weight)
        graph.set(conv.input[2], graph.value(conv.input[2]) + ((weight - rounded) * means).sum((1, 2, 3)))
        graph.set(conv.input[1], rounded)
    return graph.content()


def _has_constant_weights(graph: Graph, node: Node) -> bool:
    constant = node.op_type == "Conv" and all(name in graph.constants for name in filter(None, node.input[1:]))
    return constant and len(graph.constants[node.input[1]].dims) == 4


def _own_weights(graph: Graph, conv: Node) -> None:
    """Exporters share equal tensors between nodes, and leave out biases of zero."""
    weight = graph.value(conv.input[1])
    bias = graph.value(conv.input[2]) if any(conv.input[2:]) else np.zeros(len(weight), weight.dtype)
    conv.input[1:] = [graph.add(conv.output[0], weight), graph.add(conv.output[0], bias)]


def _feeding(graph: Graph, conv: Node) -> Node | None:
    """The convolution whose channels reach this one and nothing else."""
    name = conv.input[0]
    while graph.only_reader(name) is not None and (maker := graph.makers.get(name)) is not None:
        if maker.op_type not in _COMMUTING:
            return maker if _has_constant_weights(graph, maker) else None
        name = maker.input[0]
    return None


def _equalise(graph: Graph, earlier: Node, later: Node, between: _Channels) -> None:
    """One range serves all the channels of a tensor, and one all the columns of a filter: share the mismatch."""
    weight = graph.value(later.input[1])
    shares = np.abs(weight) / np.maximum(np.abs(weight).max((1, 2, 3), keepdims=True), 1e-20)
    groups = len(between.top) // weight.shape[1]
    columns = shares.reshape(groups, -1, *weight.shape[1:]).max((1, 3, 4)).reshape(-1)
    # A channel that calibration hardly saw must not be blown up on that evidence.
    tops = np.maximum(between.top / max(between.top.max(), 1e-20), 1 / 64)
    scale = np.sqrt(tops / np.maximum(columns, 1 / 64)).astype(weight.dtype)
    graph.set(earlier.input[1], graph.value(earlier.input[1]) / scale.reshape(-1, 1, 1, 1))
    graph.set(earlier.input[2], graph.value(earlier.input[2]) / scale)
    graph.set(later.input[1], weight * _by_filter(scale, weight))
    between.mean = between.mean / scale


def _by_filter(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """A value for each input channel, laid out as the (grouped) kernel reads them."""
    groups = values.reshape(-1, weight.shape[1])
    return groups.repeat(len(weight) // len(groups), 0)[:, :, None, None]


def _channel_statistics(graph: Graph, names: Iterable[str], inputs: Sequence[np.ndarray]) -> dict[str, _Channels]:
    model, names = onnx.load_from_string(graph.content()), sorted(names)
    del model.graph.output[:]
    for name in names:
        model.graph.node.append(helper.make_node("Abs", [name], [f"{name}_size"]))
        for op, source in (("GlobalAveragePool", name), ("GlobalMaxPool", f"{name}_size")):
            model.graph.node.append(helper.make_node(op, [source], [f"{name}_{op}"]))
            model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}_{op}"))
    columns = [
        np.concatenate(each)[:, :, 0, 0] for each in zip(*Session(model.SerializeToString()).each(inputs), strict=True)
    ]
    return {
        name: _Channels(means.mean(0), tops.max(0))
        for name, means, tops in zip(names, columns[::2], columns[1::2], strict=True)
    }
