"""The TFLite forms of the operators that take any layout: arithmetic, activations, and those that move values."""

import itertools
import math
from dataclasses import replace

from skipless.deploy.flatbuffer import Value
from skipless.deploy.graphs import Node
from skipless.deploy.layouts import Order, channels_last, held, natural, reshaped, transposed
from skipless.deploy.tflite_writer import NO_ACTIVATION, RELU6, Operator, Settings, Writer

_TABLES = {"Sigmoid": "LOGISTIC", "Tanh": "TANH", "HardSwish": "HARD_SWISH", "Gelu": "GELU"}
_FIXED = {"Sigmoid": (1 / 256, -128), "Softmax": (1 / 256, -128), "Tanh": (1 / 128, 0)}  # TFLite prescribes these.


def _quantise(writer: Writer, node: Node, x: Value, _: Settings) -> Value:
    y, (scale, zero_point) = x, writer.scale(node)
    if (scale, zero_point) != (x.scale, x.zero_point):
        like = replace(x, scale=scale, zero_point=zero_point)
        y = writer.out.operate("QUANTIZE", [x.index], writer.beside(x, node.output[0], like=like))
    if x.index in writer.flattened:
        writer.flattened[y.index] = writer.flattened[x.index]
    elif x.index not in writer.unlike:
        writer.counterparts[node.output[0]] = y, max(x.scale, y.scale)
    return y


def _output(writer: Writer, node: Node, x: Value, op: str) -> Value:
    like = replace(x, scale=_FIXED[op][0], zero_point=_FIXED[op][1]) if op in _FIXED else None
    return writer.new(node.output[0], x.order, like)


def _table(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    op, y = settings["op"], _output(writer, node, x, settings["op"])
    if op == "Gelu":
        return writer.out.operate("GELU", [x.index], y, "Gelu", approximate=settings.get("approximate") == b"tanh")
    return writer.out.operate(_TABLES[op], [x.index], y)


def _leaky_relu(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    y = writer.new(node.output[0], x.order)
    return writer.out.operate("LEAKY_RELU", [x.index], y, "LeakyRelu", alpha=settings.get("alpha", 0.01))


def _clip(writer: Writer, node: Node, x: Value, _: Settings) -> Value:
    if node.output[0] in writer.fused:
        return x
    kind = writer.clipping(node, y := writer.new(node.output[0], x.order))
    return writer.out.operate({NO_ACTIVATION: "QUANTIZE", RELU6: "RELU6"}.get(kind, "RELU"), [x.index], y)


def _softmax(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    axis = settings.get("axis", -1) % len(x.shape)
    x = writer.laid(x, (*(other for other in x.order if other != axis), axis))
    return writer.out.operate("SOFTMAX", [x.index], _output(writer, node, x, "Softmax"), "Softmax", beta=1.0)


def _linear(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    weight, scales = writer.weights(node, 1)
    if weight.ndim != 2 or settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        raise writer.cannot(node, "it is no ordinary linear layer")
    weight, x = weight if settings.get("transB") else weight.T, writer.laid(x, natural(len(x.shape)))
    if maps := writer.flattened.get(x.index):
        sides = [maps.shape[maps.order.index(axis)] for axis in range(1, len(maps.order))]
        weight = weight.reshape(-1, *sides).transpose(maps.order).reshape(weight.shape)
    inputs = [x.index, writer.out.constant(weight, scales), writer.bias(node, x, scales, len(weight))]
    y, fused = writer.result(node, x.order)
    return writer.out.operate("FULLY_CONNECTED", inputs, y, "FullyConnected", keepNumDims=len(x.shape) > 2, **fused)


def _operand(writer: Writer, node: Node, position: int, order: Order) -> int:
    if (x := writer.values.get(node.input[position])) is not None:
        if len(x.shape) != len(order):
            raise writer.cannot(node, "its operands differ in rank")
        return writer.laid(x, order).index
    values, scales = writer.weights(node, position)
    values = values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order)
    return writer.out.constant(values, scales, 0, writer.scale(writer.graph.makers[node.input[position]])[1])


def _arithmetic(writer: Writer, node: Node, *_: object) -> Value:
    given = [writer.values[name] for name in node.input if name in writer.values]
    order = max(given, key=lambda x: (len(x.shape), math.prod(x.shape))).order
    inputs = [_operand(writer, node, position, order) for position in (0, 1)]
    if node.op_type == "PRelu":
        return writer.out.operate("PRELU", inputs, writer.new(node.output[0], order))
    y, fused = writer.result(node, order)
    return writer.out.operate(node.op_type.upper(), inputs, y, node.op_type, **fused)


def _mean(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    rank, name = len(x.shape), node.output[0]
    axes = writer.graph.value(node.input[1]).tolist() if any(node.input[1:]) else settings.get("axes", range(rank))
    axes = range(2, rank) if node.op_type == "GlobalAveragePool" else [axis % rank for axis in axes]
    x = writer.laid(x, channels_last(rank)) if node.op_type == "GlobalAveragePool" else x
    keeps, left = bool(settings.get("keepdims", 1)), [axis for axis in x.order if axis not in axes]
    quantised = any(reader.op_type == "QuantizeLinear" for reader in writer.graph.readers[name])
    y = writer.new(name, x.order if keeps else tuple(map(sorted(left).index, left)), None if quantised else x)
    inputs = [x.index, writer.out.integers(sorted(map(x.order.index, axes)))]
    return writer.out.operate("MEAN", inputs, y, "Reducer", keepDims=keeps)


def _reshape(writer: Writer, node: Node, x: Value, _: Settings) -> Value:
    before, after = writer.graph.shapes[node.input[0]], writer.graph.shapes[node.output[0]]
    order, reader = reshaped(before, after, x.order), writer.consumer(node)
    y = writer.new(node.output[0], order or natural(len(after)), x)
    feeds_linear = len(after) == 2 and reader is not None and reader.op_type in ("Gemm", "MatMul")
    if order is None and feeds_linear and after[0] == before[0] and x.order[0] == 0:
        writer.flattened[y.index] = x  # Its weights are reordered instead.
    elif order is None:
        x = writer.laid(x, natural(len(before)))
    return writer.reshape(x, y)


def _transpose(_: Writer, __: Node, x: Value, settings: Settings) -> Value:
    return replace(x, order=transposed(x.order, settings.get("perm", natural(len(x.shape))[::-1])))


def _concatenate(writer: Writer, node: Node, first: Value | None, settings: Settings) -> Value:
    if first is None or not all(name in writer.values for name in node.input):
        raise writer.cannot(node, "it joins a constant")
    y, parts = writer.new(node.output[0], first.order), []
    for name in node.input:
        x = writer.laid(writer.values[name], y.order)
        same = (x.scale, x.zero_point) == (y.scale, y.zero_point)
        parts.append(x if same else writer.out.operate("QUANTIZE", [x.index], writer.beside(x, name, like=y)))
    axis = y.order.index(settings["axis"] % len(y.shape))
    return writer.out.operate("CONCATENATION", [x.index for x in parts], y, "Concatenation", axis=axis)


def _slice(writer: Writer, node: Node, x: Value, _: Settings) -> Value:
    starts, ends, *rest = (writer.graph.value(name).tolist() for name in node.input[1:])
    axes, steps = rest + [list(range(len(starts))), [1] * len(starts)][len(rest) :]
    ranges = [(0, side, 1) for side in writer.graph.shapes[node.input[0]]]
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = slice(*bounds).indices(ranges[axis][1])
    if min(steps) < 0:
        raise writer.cannot(node, "it reverses an axis")
    return writer.sliced(x, held(ranges, x.order), writer.new(node.output[0], x.order, x))


def _split(writer: Writer, node: Node, x: Value, settings: Settings) -> list[Value]:
    axis = x.order.index(settings.get("axis", 0) % len(x.shape))
    parts = [writer.new(name, x.order, x) for name in node.output]
    for y, end in zip(parts, itertools.accumulate(y.shape[axis] for y in parts), strict=True):
        ranges = [(end - y.shape[at], end, 1) if at == axis else (0, side, 1) for at, side in enumerate(x.shape)]
        writer.sliced(x, ranges, y)
    return parts


def _pad(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    mode, filled = settings.get("mode", b"constant"), any(node.input[2:3]) and writer.graph.value(node.input[2]).any()
    pools = mode == b"edge" and (reader := writer.consumer(node)) is not None and reader.op_type == "MaxPool"
    if not (pools or mode in (b"constant", b"reflect")) or filled or any(node.input[3:]):
        raise writer.cannot(node, "it pads with other than zeros or a reflection")
    if (given := writer.graph.value(node.input[1])).min() < 0:
        raise writer.cannot(node, "it crops")
    pads = held(given.reshape(2, -1).T.tolist(), x.order)
    if pools:  # To a maximum, the edge again is as good as the lowest value.
        writer.unlike.add((y := writer.padded(x, pads, lowest=True)).index)
        return y
    if mode == b"constant":
        return writer.padded(x, pads)
    y = writer.new(node.output[0], x.order, x)
    return writer.out.operate("MIRROR_PAD", [x.index, writer.out.integers(pads)], y, "MirrorPad", mode=0)


OPERATORS: dict[str, Operator] = {
    "QuantizeLinear": _quantise,
    **dict.fromkeys(("DequantizeLinear", "Identity", "Dropout"), lambda _, __, x, ___: x),
    **dict.fromkeys(_TABLES, _table),
    **dict.fromkeys(("Relu", "Clip"), _clip),
    **dict.fromkeys(("Gemm", "MatMul"), _linear),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "PRelu"), _arithmetic),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _mean),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "LeakyRelu": _leaky_relu,
    "Softmax": _softmax,
    "Transpose": _transpose,
    "Concat": _concatenate,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
}
