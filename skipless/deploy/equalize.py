"""Rescaling a float graph's channels, exactly, so that one INT8 range serves all of a tensor's."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from skipless.deploy.calibration import Calibration, Extremes
from skipless.deploy.editing import (
    array_of,
    constant,
    editable,
    has_own_weights,
    serialised,
    set_weights,
    shape_of,
    weights_of,
)
from skipless.rewrite.gelu import is_uneven

_COMMUTING = {"Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Add"}
SILU_FLOOR = -8  # Below it, SiLU is 0.
POWER = 8  # Of the mean of a channel's largest values.
SHARE = 0.6  # Of the mismatch, which the activations are rid of.
FAINTEST = 1 / 128  # A channel that calibration hardly saw must not be blown up on that evidence.


def equalized(content: bytes, calibration: Calibration) -> bytes:
    """With channels rescaled between convolutions (Nagel et al., 2019). The calibration is changed to match."""
    graph = (model := editable(content)).graph
    done: set[ir.Value] = set()
    for first in [node.outputs[0] for node in graph if has_own_weights(node)]:
        if first in done:
            continue
        silu = _uneven_silu(first, calibration)
        done |= (tensors := _sharing_scales(first if silu is None else silu[1].outputs[0]) | {first})
        writers = [node for value in tensors if (node := value.producer()) and not _commutes(node)]
        readers = [use.node for value in tensors for use in value.uses() if not _commutes(use.node)]
        writers, readers = ([node for node in each if node not in (silu or ())] for each in (writers, readers))
        ends = any(value.is_graph_output() or value.producer() is None for value in tensors)
        if ends or not readers or not all(map(has_own_weights, writers + readers)):
            continue
        measured = {
            value: calibration.extremes[name] for value in tensors if (name := value.name) in calibration.extremes
        }
        if silu is not None:
            measured[first].lows = measured[first].lows.clip(min=SILU_FLOOR)
        scale = _scales(list(measured.values()), readers)
        for node in writers:
            weight, bias = weights_of(node)
            set_weights(graph, node, weight / scale[: len(bias), None, None, None], bias / scale[: len(bias)])
        for node in readers:
            (weight, bias), own = weights_of(node), scale[: shape_of(node.inputs[0])[1]]
            groups = own.reshape(-1, weight.shape[1])
            set_weights(graph, node, weight * groups.repeat(len(weight) // len(groups), 0)[:, :, None, None], bias)
            calibration.moments[str(node.outputs[0].name)].divide(own)
        if silu is not None:
            _restore_scale(graph, silu[0], scale, calibration)
        for each in measured.values():
            each.lows, each.highs = (values / scale[: values.shape[1]] for values in (each.lows, each.highs))
    return serialised(model)


def _scales(measured: list[Extremes], readers: list[ir.Node]) -> np.ndarray:
    """One range serves all the channels of a tensor, and one all the columns of a filter: share the mismatch."""
    ranges, columns = np.zeros((2, max(each.highs.shape[1] for each in measured)))
    for each in measured:  # A stream that is padded with channels has its earlier ones first.
        # A channel's largest value on so few inputs is chance, and new inputs would be clipped in every channel.
        own = np.mean(np.maximum(each.highs, -each.lows).astype(float) ** POWER, 0) ** (1 / POWER)
        ranges[: len(own)] = np.maximum(ranges[: len(own)], own)
    ranges = np.maximum(ranges / max(ranges.max(), 1e-20), FAINTEST)
    dense = [node for node in readers if weights_of(node)[0].shape[1] > 1]
    for node in dense:
        own = _column_shares(weights_of(node)[0], shape_of(node.inputs[0])[1])
        columns[: len(own)] = np.maximum(columns[: len(own)], own)
    return (ranges**SHARE / np.maximum(columns, FAINTEST) ** (1 - SHARE) if dense else ranges).astype(np.float32)


def _uneven_silu(x: ir.Value, calibration: Calibration) -> tuple[ir.Node, ir.Node] | None:
    """The sigmoid and the product of a SiLU that alone reads `x`, if one range cannot serve its channels."""
    readers = {use.node.op_type: use.node for use in x.uses()}
    if (
        len(x.uses()) != 2
        or readers.keys() != {"Sigmoid", "Mul"}
        or readers["Sigmoid"].outputs[0].consumers() != (readers["Mul"],)
    ):
        return None
    extremes = calibration.extremes.get(str(readers["Mul"].outputs[0].name))
    uneven = extremes is not None and is_uneven(np.maximum(extremes.highs, -extremes.lows).max(0))
    return (readers["Sigmoid"], readers["Mul"]) if uneven else None


def _restore_scale(graph: ir.Graph, sigmoid: ir.Node, scale: np.ndarray, calibration: Calibration) -> None:
    """Only the sigmoid needs the channels as they were, so a depthwise 1×1 convolution gives it those."""
    x = sigmoid.inputs[0]
    assert x is not None
    kernel, restored = constant(graph, x.name, scale[:, None, None, None]), ir.val(name := f"{x.name}.restored")
    graph.insert_before(sigmoid, ir.node("Conv", [x, kernel], {"group": len(scale)}, outputs=[restored], name=name))
    sigmoid.replace_input_with(0, restored)
    calibration.extremes[name] = replace(calibration.extremes[str(x.name)])


def _commutes(node: ir.Node) -> bool:
    """With a positive scale for each channel."""
    if node.op_type == "Pad":
        settings = [array_of(value) for value in node.inputs[1:] if value is not None and value.is_initializer()]
        return (
            len(settings) == len(list(filter(None, node.inputs[1:]))) < 3
            and not settings[0][1]
            and not any(each.any() for each in settings[1:])
        )
    return node.op_type in _COMMUTING and (node.op_type != "Add" or len({shape_of(x)[:2] for x in node.inputs}) == 1)


def _sharing_scales(first: ir.Value) -> set[ir.Value]:
    """The tensors that must be rescaled with this one, such as all of a residual stream."""
    found, waiting = set[ir.Value](), [first]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            for node in filter(_commutes, filter(None, (value.producer(), *value.consumers()))):
                waiting += [*filter(None, node.inputs[: 2 if node.op_type == "Add" else 1]), node.outputs[0]]
    return found


def _column_shares(weight: np.ndarray, channels: int) -> np.ndarray:
    """For each input channel, its largest weight as a share of that filter's largest."""
    shares = np.abs(weight).max((2, 3))
    shares /= np.maximum(shares.max(1, keepdims=True), 1e-20)
    return shares.reshape(channels // weight.shape[1], -1, weight.shape[1]).max(1).ravel()
