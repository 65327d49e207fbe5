"""What the TFLite forms of all operators share: tensors with their scales and layouts, weights and padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skipless.deploy.flatbuffer import Builder, Value
from skipless.deploy.graphs import Graph, Node, title
from skipless.deploy.layouts import Order, held, moves_values
from skipless.errors import InputError

RECODING = ("QuantizeLinear", "DequantizeLinear", "Identity", "Dropout")
NO_ACTIVATION, RELU, RELU6 = 0, 1, 3

type Settings = dict[str, Any]
type Operator = Callable[[Writer, Node, Any, Settings], Value | list[Value]]  # It gets the first input.


class Writer:
    def __init__(self, graph: Graph, split_pools: bool) -> None:
        self.graph, self.split_pools, self.out = graph, split_pools, Builder()
        self.values: dict[str, Value] = {}
        self.strides: dict[str, list[int]] = {}  # That convolutions took over from a pool, by their outputs.
        self.flattened: dict[int, Value] = {}  # Flat tensors that are left in the order of these maps.
        self.counterparts: dict[str, tuple[Value, float]] = {}
        self.unlike: set[int] = set()  # Tensors that hold other values than their ONNX counterparts, to the same end.
        self.fused: set[str] = set()  # The outputs of activations that the operator before them computes.

    def new(self, name: str, order: Order, like: Value | None = None) -> Value:
        """The ONNX tensor of this name, with the scale of `like`, or else that of the quantisation that follows it."""
        if like is None:
            quantisers = [node for node in self.graph.readers[name] if node.op_type == "QuantizeLinear"]
            if not quantisers:
                raise self.cannot(self.graph.makers[name], "the quantiser left it in floating point")
            scale, zero_point = self.scale(quantisers[0])
        else:
            scale, zero_point = like.scale, like.zero_point
        label = (name in self.graph.makers and self.graph.makers[name].name) or name
        return replace(self.out.value(label, held(self.graph.shapes[name], order), scale, zero_point), order=order)

    def beside(self, x: Value, label: str, shape: Sequence[int] | None = None, like: Value | None = None) -> Value:
        """A tensor that ONNX has no name for, laid out as `x` and with its scale, or that of `like`."""
        scale, zero_point = (like or x).scale, (like or x).zero_point
        return replace(self.out.value(label, tuple(shape or x.shape), scale, zero_point), order=x.order)

    def result(self, node: Node, order: Order) -> tuple[Value, Settings]:
        """The output of a node that can compute the ReLU after it, and the option for that."""
        reader = self.graph.only_reader(node.output[0])
        if reader is None or reader.op_type not in ("Relu", "Clip"):
            return self.new(node.output[0], order), {}
        self.fused.add(reader.output[0])
        y = self.new(reader.output[0], order)
        return y, {"fusedActivationFunction": self.clipping(reader, y)}

    def clipping(self, node: Node, y: Value) -> int:
        """TFLite's activation for a Relu or a Clip. The output's range must do any other clipping."""
        given = {at: self.graph.value(name).item() for at, name in enumerate(node.input) if at and name}
        low, high = (0, np.inf) if node.op_type == "Relu" else (given.get(1, -np.inf), given.get(2, np.inf))
        if low == 0 and high in (6, np.inf):
            return RELU6 if high == 6 else RELU
        if (-127 - y.zero_point) * y.scale < low or (126 - y.zero_point) * y.scale > high:
            raise self.cannot(node, f"it clips to {low:g} and {high:g}")
        return NO_ACTIVATION

    def laid(self, x: Value, order: Order) -> Value:
        """The same tensor with its axes held in this order."""
        if x.order == order:
            return x
        shape = [x.shape[x.order.index(axis)] for axis in range(len(order))]
        y = replace(self.beside(x, "transposed", held(shape, order)), order=order)
        if not moves_values(shape, x.order, order):
            return self.reshape(x, y)
        return self.out.operate("TRANSPOSE", [x.index, self.out.integers([*map(x.order.index, order)])], y, "Transpose")

    def reshape(self, x: Value, y: Value) -> Value:
        return self.out.operate("RESHAPE", [x.index, self.out.integers(y.shape)], y)

    def sliced(self, x: Value, ranges: Sequence[tuple[int, int, int]], y: Value) -> Value:
        """`ranges` has the start, end and step of each axis as it is held."""
        inputs = [x.index, *map(self.out.integers, zip(*ranges, strict=True))]
        return self.out.operate("STRIDED_SLICE", inputs, y, "StridedSlice")

    def padded(self, x: Value, pads: Sequence[Sequence[int]], lowest: bool = False) -> Value:
        y = self.beside(x, "padded", [side + sum(pad) for side, pad in zip(x.shape, pads, strict=True)])
        if lowest and x.zero_point > -128:
            fill = self.out.constant(np.array([-128], np.int8), np.array([x.scale]), 0, x.zero_point)
            return self.out.operate("PADV2", [x.index, self.out.integers(pads), fill], y, "PadV2")
        return self.out.operate("PAD", [x.index, self.out.integers(pads)], y, "Pad")

    def affine(self, x: Value, gains: np.ndarray, shifts: np.ndarray, y: Value) -> Value:
        """A gain and a shift for each channel. The weights are all 127, so their scales hold the gains unrounded."""
        weight = self.out.constant(np.full((1, 1, 1, len(gains)), 127, np.int8), gains / 127, 3)
        bias_scales = gains / 127 * x.scale
        bias = self.out.constant((shifts / bias_scales).round().astype(np.int32), bias_scales)
        settings = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
        return self.out.operate("DEPTHWISE_CONV_2D", [x.index, weight, bias], y, "DepthwiseConv2D", **settings)

    def scale(self, node: Node) -> tuple[float, int]:
        zero_point = self.graph.value(node.input[2])
        return float(self.graph.value(node.input[1])), int(zero_point) - 128 * (zero_point.dtype == np.uint8)

    def weights(self, node: Node, position: int) -> tuple[np.ndarray, np.ndarray]:
        maker = self.graph.makers.get(node.input[position])
        if maker is None or maker.op_type != "DequantizeLinear" or maker.input[0] not in self.graph.constants:
            raise self.cannot(node, "its weights are not INT8 constants")
        values = self.graph.value(maker.input[0])
        signed = np.asarray(values ^ 128).view(np.int8) if values.dtype == np.uint8 else values
        return signed, self.graph.value(maker.input[1])

    def bias(self, node: Node, x: Value, scales: np.ndarray, count: int) -> int:
        bias = self.weights(node, 2)[0].reshape(-1) if any(node.input[2:]) else np.zeros(count, np.int32)
        return self.out.constant(bias, scales * np.float32(x.scale))

    def consumer(self, node: Node) -> Node | None:
        """The node that alone reads this one, if there is one, past any quantisation."""
        reader = self.graph.only_reader(node.output[0])
        return self.consumer(reader) if reader is not None and reader.op_type in RECODING else reader

    def cannot(self, node: Node, reason: str) -> InputError:
        return InputError(
            f"{title(node)} cannot be written as TFLite for Vela: {reason}. Replace it, or use `target='generic'`."
        )
