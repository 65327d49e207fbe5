"""Writing a quantise-dequantise ONNX graph as INT8, channels-last TFLite, which is what Vela reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skipless.deploy.flatbuffer import Builder, Value
from skipless.deploy.graphs import Graph, Node, attributes, title
from skipless.errors import InputError

SAME, VALID = 0, 1
_RECODING = ("QuantizeLinear", "DequantizeLinear", "Identity", "Dropout")
_ELEMENTWISE = {"Relu": "RELU", "Sigmoid": "LOGISTIC", "Tanh": "TANH", "HardSwish": "HARD_SWISH"}

Normalisation = tuple[Sequence[float], Sequence[float]]  # Means and deviations.


@dataclass(frozen=True)
class TFLiteFile:
    content: bytes
    # For the outputs of the ONNX file's QuantizeLinear nodes: the tensor here that holds the same values, and the
    # coarsest step that they were rounded to on the way.
    counterparts: dict[str, tuple[int, float]]
    camera: Normalisation | None


def to_tflite(content: bytes, split_pools: bool = False, camera: Normalisation | None = None) -> TFLiteFile:
    """With `split_pools`, a strided max pool is a stride-1 pool and a subsampling. With `camera`, input is bytes."""
    writer = _Writer(Graph(content), split_pools)
    return TFLiteFile(writer.write(camera), writer.counterparts, camera)


def has_strided_pool(content: bytes) -> bool:
    return any(node.op_type == "MaxPool" and _can_split(attributes(node)) for node in Graph(content).nodes)


def _can_split(settings: dict[str, Any]) -> bool:
    centred = list(settings.get("pads", [0] * 4)) == [side // 2 for side in settings["kernel_shape"]] * 2
    odd = all(side % 2 for side in settings["kernel_shape"])
    return centred and odd and not settings.get("ceil_mode") and max(settings.get("strides", [1])) > 1


def _last(values: Sequence[Any]) -> tuple[Any, ...]:
    """From channels first to channels last."""
    return (values[0], *values[2:], values[1]) if len(values) == 4 else tuple(values)


class _Writer:
    def __init__(self, graph: Graph, split_pools: bool) -> None:
        self.graph, self.split_pools, self.out = graph, split_pools, Builder()
        self.values: dict[str, Value] = {}
        self.strides: dict[str, list[int]] = {}  # That convolutions took over from a pool, by their outputs.
        self.flattened: dict[
            int, tuple[int, ...]
        ] = {}  # Flat tensors that are left in their maps' order, channels last.
        self.counterparts: dict[str, tuple[int, float]] = {}

    def write(self, camera: Normalisation | None) -> bytes:
        graph, name = self.graph, self.graph.inputs[0]
        source = self.values[name] = self._new(name)
        if camera is not None:
            source = self._camera(source, camera)
        for node in graph.nodes:
            if node.output[0] in graph.computed:
                write: Any = getattr(self, f"_{node.op_type.lower()}", self._elementwise)
                self.values[node.output[0]] = write(node, self.values.get(node.input[0]), attributes(node))
        return self.out.content([source], [self.values[name] for name in graph.outputs])

    def _new(self, name: str, like: Value | None = None, shape: Sequence[int] | None = None) -> Value:
        """A tensor with the scale of `like`, or else that of the quantisation that follows it."""
        if like is None:
            quantisers = [node for node in self.graph.readers[name] if node.op_type == "QuantizeLinear"]
            if not quantisers:
                raise self._cannot(self.graph.makers[name], "the quantiser left it in floating point")
            scale, zero_point = self._scale(quantisers[0])
        else:
            scale, zero_point = like.scale, like.zero_point
        label = (name in self.graph.makers and self.graph.makers[name].name) or name
        shape = tuple(shape or _last(self.graph.shapes[name]))
        return self.out.value(f"{label}:{len(self.out.graph.tensors)}", shape, scale, zero_point)

    def _scale(self, node: Node) -> tuple[float, int]:
        zero_point = self.graph.value(node.input[2])
        return float(self.graph.value(node.input[1])), int(zero_point) - 128 * (zero_point.dtype == np.uint8)

    def _weights(self, node: Node, position: int) -> tuple[np.ndarray, np.ndarray]:
        maker = self.graph.makers.get(node.input[position])
        if maker is None or maker.op_type != "DequantizeLinear" or maker.input[0] not in self.graph.constants:
            raise self._cannot(node, "its weights are not INT8 constants")
        values = self.graph.value(maker.input[0])
        return (values ^ 128).view(np.int8) if values.dtype == np.uint8 else values, self.graph.value(maker.input[1])

    def _bias(self, node: Node, x: Value, scales: np.ndarray, count: int) -> int:
        bias = self._weights(node, 2)[0].reshape(-1) if any(node.input[2:]) else np.zeros(count, np.int32)
        return self.out.constant(bias, scales * np.float32(x.scale))

    def _cannot(self, node: Node, reason: str) -> InputError:
        return InputError(
            f"{title(node)} cannot be written as TFLite for Vela: {reason}. Replace it, or use `target='generic'`."
        )

    def _camera(self, x: Value, normalisation: Normalisation) -> Value:
        mean, deviation = map(np.array, normalisation)
        pixels = self.out.value("pixels", x.shape, 1 / 255, 0, "uint8")
        signed = self.out.operate("QUANTIZE", [pixels.index], self.out.value("signed", x.shape, 1 / 255, -128))
        self._affine(signed, 1 / deviation, -mean / deviation, x)
        return pixels

    def _affine(self, x: Value, gains: np.ndarray, shifts: np.ndarray, y: Value) -> Value:
        """A gain and a shift for each channel. The weights are all 127, so their scales hold the gains unrounded."""
        weight = self.out.constant(np.full((1, 1, 1, len(gains)), 127, np.int8), gains / 127, 3)
        bias_scales = gains / 127 * x.scale
        bias = self.out.constant((shifts / bias_scales).round().astype(np.int32), bias_scales)
        settings = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
        return self.out.operate("DEPTHWISE_CONV_2D", [x.index, weight, bias], y, "DepthwiseConv2D", **settings)

    def _hardsigmoid(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        """The output's range, 0 to 1, does the clipping."""
        if len(x.shape) != 4:
            raise self._cannot(node, "it is not on a feature map")
        gains, shifts = (np.full(x.shape[3], settings.get(*setting)) for setting in (("alpha", 0.2), ("beta", 0.5)))
        return self._affine(x, gains, shifts, self.out.value(node.output[0], x.shape, 1 / 255, -128))

    def _padded(self, x: Value, pads: Sequence[Sequence[int]], lowest: bool = False) -> Value:
        y = self._new("padded", x, [side + sum(pad) for side, pad in zip(x.shape, pads, strict=True)])
        if lowest and x.zero_point > -128:
            fill = self.out.constant(np.array([-128], np.int8), np.array([x.scale]), 0, x.zero_point)
            return self.out.operate("PADV2", [x.index, self.out.integers(pads), fill], y, "PadV2")
        return self.out.operate("PAD", [x.index, self.out.integers(pads)], y, "Pad")

    def _window(
        self, node: Node, x: Value, kernel: Sequence[int], settings: dict[str, Any], explicit: bool = False
    ) -> tuple[Value, dict[str, int]]:
        """The input, padded if `explicit` or if TFLite's own padding differs, and the window's options."""
        strides, dilations = (
            self.strides.get(node.output[0]) or settings.get("strides", (1, 1)),
            settings.get("dilations", (1, 1)),
        )
        pads, sides = settings.get("pads", (0,) * 4), self.graph.shapes[node.output[0]][2:]
        if len(x.shape) != 4 or settings.get("auto_pad") == b"SAME_LOWER":
            raise self._cannot(node, "only two-dimensional windows with explicit or upper padding can")
        options, wanted, same = {"strideH": strides[0], "strideW": strides[1]}, [], not explicit
        for axis in (0, 1):
            total = max(
                0, (sides[axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - x.shape[1 + axis]
            )
            before = total // 2 if settings.get("auto_pad") == b"SAME_UPPER" else pads[axis]
            same &= before == total // 2 and sides[axis] == math.ceil(x.shape[1 + axis] / strides[axis])
            wanted.append((before, max(0, total - before)))
        if same or not any(map(any, wanted)):
            return x, options | {"padding": SAME if same else VALID}
        return self._padded(x, [(0, 0), *wanted, (0, 0)], node.op_type == "MaxPool"), options | {"padding": VALID}

    def _quantizelinear(self, node: Node, x: Value, _: Any) -> Value:
        y = x
        if self._scale(node) != (x.scale, x.zero_point):
            y = self.out.operate("QUANTIZE", [x.index], self.out.value(node.output[0], x.shape, *self._scale(node)))
        if x.index in self.flattened:
            self.flattened[y.index] = self.flattened[x.index]
        elif y.shape == _last(self.graph.shapes[node.input[0]]):  # A split pool may not be subsampled yet.
            self.counterparts[node.output[0]] = y.index, max(x.scale, y.scale)
        return y

    def _dequantizelinear(self, _: Node, x: Value, __: Any) -> Value:
        return x

    _identity = _dropout = _dequantizelinear

    def _conv(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        (weight, scales), dilations = self._weights(node, 1), settings.get("dilations", (1, 1))
        bias, y = self._bias(node, x, scales, len(weight)), self._new(node.output[0])
        x, options = self._window(node, x, weight.shape[2:], settings)
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        if weight.shape[1] == 1 < x.shape[3]:
            inputs = [x.index, self.out.constant(weight.transpose(1, 2, 3, 0), scales, 3), bias]
            options["depthMultiplier"] = len(weight) // x.shape[3]
            return self.out.operate("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", **options)
        inputs = [x.index, self.out.constant(weight.transpose(0, 2, 3, 1), scales), bias]
        return self.out.operate("CONV_2D", inputs, y, "Conv2D", **options)

    def _gemm(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        weight, scales = self._weights(node, 1)
        if len(x.shape) != 2 or settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
            raise self._cannot(node, "it is no ordinary linear layer")
        weight = weight if settings.get("transB") else weight.T
        if maps := self.flattened.get(x.index):
            weight = weight.reshape(-1, maps[3], *maps[1:3]).transpose(0, 2, 3, 1).reshape(weight.shape)
        inputs = [x.index, self.out.constant(weight, scales), self._bias(node, x, scales, len(weight))]
        return self.out.operate("FULLY_CONNECTED", inputs, self._new(node.output[0]), "FullyConnected")

    _matmul = _gemm

    def _pool(self, op: str, x: Value, y: Value, kernel: Sequence[int], options: dict[str, int]) -> Value:
        return self.out.operate(op, [x.index], y, "Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **options)

    def _maxpool(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        kernel = settings["kernel_shape"]
        if max(settings.get("dilations", [1])) > 1:
            raise self._cannot(node, "TFLite's pools have no dilation")
        if self.split_pools and _can_split(settings):
            dense = self._new("dense", x, x.shape)
            self._pool("MAX_POOL_2D", x, dense, kernel, {"padding": SAME, "strideH": 1, "strideW": 1})
            if (conv := self._pointwise_after(node)) is not None:  # Its stride subsamples for nothing.
                self.strides[conv.output[0]] = settings["strides"]
                return dense
            strides = dict(zip(("strideH", "strideW"), settings["strides"], strict=True))
            return self._pool("MAX_POOL_2D", dense, self._new(node.output[0], x), (1, 1), {"padding": VALID, **strides})
        x, options = self._window(node, x, kernel, settings)
        return self._pool("MAX_POOL_2D", x, self._new(node.output[0], x), kernel, options)

    def _consumer(self, node: Node) -> Node | None:
        """The node that alone reads this one, if there is one, past any quantisation."""
        reader = self.graph.only_reader(node.output[0])
        return self._consumer(reader) if reader is not None and reader.op_type in _RECODING else reader

    def _pointwise_after(self, node: Node) -> Node | None:
        """The 1×1 convolution of stride 1 that alone reads this node, if there is one."""
        if (reader := self._consumer(node)) is None or reader.op_type != "Conv":
            return None
        settings, kernel = attributes(reader), self._weights(reader, 1)[0].shape[2:]
        plain = kernel == (1, 1) and max(settings.get("strides", [1])) == 1 and not any(settings.get("pads", ()))
        return reader if plain else None

    def _averagepool(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        """TFLite's own padding is left out of an average, and an explicit one counts."""
        counts_padding = bool(settings.get("count_include_pad") and any(settings.get("pads", ())))
        padded, options = self._window(node, x, settings["kernel_shape"], settings, explicit=counts_padding)
        if settings.get("ceil_mode") or (padded is not x and not counts_padding):
            raise self._cannot(node, "its windows at the edges average over fewer values than TFLite's can")
        return self._pool("AVERAGE_POOL_2D", padded, self._new(node.output[0], x), settings["kernel_shape"], options)

    def _globalaveragepool(self, node: Node, x: Value, _: Any) -> Value:
        if len(x.shape) != 4:
            raise self._cannot(node, "it is not on a feature map")
        quantised = any(reader.op_type == "QuantizeLinear" for reader in self.graph.readers[node.output[0]])
        y = self._new(node.output[0], None if quantised else x)
        return self.out.operate("MEAN", [x.index, self.out.integers([1, 2])], y, "Reducer", keepDims=True)

    def _flatten(self, node: Node, x: Value, _: Any) -> Value:
        y = self._new(node.output[0], x)
        if len(y.shape) != 2 or len(x.shape) not in (2, 4) or y.shape[0] != x.shape[0]:
            raise self._cannot(node, "it does more than flatten")
        if math.prod(x.shape[1:-1]) > 1:
            reader = self._consumer(node)
            if reader is not None and reader.op_type in ("Gemm", "MatMul"):  # Its weights are reordered instead.
                self.flattened[y.index] = x.shape
            else:
                planes = self._new("planes", x, self.graph.shapes[node.input[0]])
                x = self.out.operate("TRANSPOSE", [x.index, self.out.integers([0, 3, 1, 2])], planes, "Transpose")
        return self.out.operate("RESHAPE", [x.index, self.out.integers(y.shape)], y)

    _reshape = _flatten

    def _operand(self, node: Node, position: int, rank: int) -> int:
        if node.input[position] in self.values:
            if len((x := self.values[node.input[position]]).shape) != rank:
                raise self._cannot(node, "its operands differ in rank")
            return x.index
        values, scales = self._weights(node, position)
        values = values.reshape((1,) * (rank - values.ndim) + values.shape).transpose(_last(range(rank)))
        return self.out.constant(values, scales, 0, self._scale(self.graph.makers[node.input[position]])[1])

    def _add(self, node: Node, *_: Any) -> Value:
        y = self._new(node.output[0])
        inputs = [self._operand(node, position, len(y.shape)) for position in (0, 1)]
        return self.out.operate(node.op_type.upper(), inputs, y, node.op_type)

    _mul = _add

    def _concat(self, node: Node, _: Any, settings: dict[str, Any]) -> Value:
        y, parts = self._new(node.output[0]), []
        for name in node.input:
            if (x := self.values.get(name)) is None:
                raise self._cannot(node, "it joins a constant")
            same = (x.scale, x.zero_point) == (y.scale, y.zero_point)
            parts.append(x if same else self.out.operate("QUANTIZE", [x.index], self._new(name, y)))
        axis = _last(range(len(y.shape))).index(settings["axis"] % len(y.shape))
        return self.out.operate("CONCATENATION", [x.index for x in parts], y, "Concatenation", axis=axis)

    def _slice(self, node: Node, x: Value, _: Any) -> Value:
        starts, ends, *rest = (self.graph.value(name).tolist() for name in node.input[1:])
        axes, steps = rest + [list(range(len(starts))), [1] * len(starts)][len(rest) :]
        ranges = [(0, side, 1) for side in self.graph.shapes[node.input[0]]]
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            ranges[axis] = slice(*bounds).indices(ranges[axis][1])
        inputs = [x.index, *map(self.out.integers, zip(*_last(ranges), strict=True))]
        return self.out.operate("STRIDED_SLICE", inputs, self._new(node.output[0], x), "StridedSlice")

    def _pad(self, node: Node, x: Value, settings: dict[str, Any]) -> Value:
        filled = any(node.input[2:3]) and self.graph.value(node.input[2]).any()
        if settings.get("mode", b"constant") != b"constant" or filled or any(node.input[3:]):
            raise self._cannot(node, "it pads with more than zeros")
        if (pads := self.graph.value(node.input[1])).min() < 0:
            raise self._cannot(node, "it crops")
        return self._padded(x, _last(pads.reshape(2, -1).T.tolist()))

    def _elementwise(self, node: Node, x: Value, _: Any) -> Value:
        if node.op_type not in _ELEMENTWISE:
            raise self._cannot(node, "skipless knows no INT8 form of that operator")
        fixed = {"Sigmoid": (1 / 256, -128), "Tanh": (1 / 128, 0)}.get(node.op_type)  # TFLite prescribes these.
        y = self.out.value(node.output[0], x.shape, *fixed) if fixed else self._new(node.output[0])
        return self.out.operate(_ELEMENTWISE[node.op_type], [x.index], y)
