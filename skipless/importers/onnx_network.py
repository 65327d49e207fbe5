"""An ONNX graph as a torch.fx network that takes a batch of NCHW inputs."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional as F

from skipless.deploy.graphs import Graph, Node, attributes, title
from skipless.deploy.interface import Interface
from skipless.errors import InputError
from skipless.importers import onnx_layers as layers
from skipless.importers.builder import Held, NetworkBuilder, Unsupported
from skipless.importers.onnx_layers import Settings

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
_FUNCTIONS = {"Erf": torch.erf, "Exp": torch.exp, "Sqrt": torch.sqrt, "Neg": torch.neg}
_ACTIVATIONS: dict[str, Callable[[Settings], nn.Module]] = {
    "Relu": lambda _: nn.ReLU(),
    "Sigmoid": lambda _: nn.Sigmoid(),
    "Tanh": lambda _: nn.Tanh(),
    "HardSwish": lambda _: nn.Hardswish(),
    "Mish": lambda _: nn.Mish(),
    "Softplus": lambda _: nn.Softplus(),
    "Elu": lambda settings: nn.ELU(settings.get("alpha", 1.0)),
    "LeakyRelu": lambda settings: nn.LeakyReLU(settings.get("alpha", 0.01)),
    "Gelu": lambda settings: nn.GELU(settings.get("approximate", b"none").decode()),
}


def to_network(source: Graph, interface: Interface, keeps_ranges: bool = False) -> fx.GraphModule:
    """Quantised weights become float. Quantised tensors are not rounded, and with `keeps_ranges` are clipped."""
    builder = NetworkBuilder(source, keeps_ranges)
    x, rank = builder.graph.placeholder("x"), len(interface.input_shape)
    first, *others = (rank - 1, *range(1, rank - 1)) if interface.channels_last else range(1, rank)
    builder.values[source.inputs[0]] = (
        Held(x, (0, first, *[None] * (4 - rank), *others))
        if others
        else Held(builder.graph.call_method("flatten", (x, 1)), (0, 1))
    )
    for node in source.nodes:
        try:
            if node.op_type not in OPERATORS:
                raise Unsupported("skipless does not know that operator")
            if node.output[0] not in source.computed:
                builder.arrays[node.output[0]] = _constant(builder, node)
                continue
            given = next(builder.values[name] for name in node.input if name in builder.values)
            made = OPERATORS[node.op_type](builder, node, given, attributes(node))
            builder.values.update(zip(node.output, made if isinstance(made, list) else [made], strict=False))
        except Unsupported as reason:
            raise InputError(
                f"Cannot import {title(node)}: {reason}. End the network before it with `outputs`, or replace it."
            ) from None
    if fixed := [name for name in source.outputs if name not in builder.values]:
        raise InputError(f"The output {fixed[0]} does not depend on the input. Name the others with `outputs`.")
    outputs = tuple(builder.natural(builder.values[name]).node for name in source.outputs)
    builder.graph.output(outputs if len(outputs) > 1 else outputs[0])
    return fx.GraphModule(builder.root, builder.graph, "Network").eval()


def _constant(builder: NetworkBuilder, node: Node) -> np.ndarray:
    """Weights that are stored quantised, or quantised in the graph."""
    values, settings = builder.array(node.input[0]), attributes(node)
    if node.op_type in ("Identity", "Cast"):
        return values
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        raise Unsupported("it computes a constant that could not be folded")
    along = [-1 if axis == settings.get("axis", 1) % values.ndim else 1 for axis in range(values.ndim)]
    scale, zero = _grid(builder, node)
    scale, zero = (each.reshape(along if each.size > 1 else ()) for each in (scale, zero))
    if node.op_type == "DequantizeLinear":
        return np.asarray((values.astype(np.float64) - zero) * scale, np.float32)
    return np.clip((values / scale).round() + zero, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)


def _grid(builder: NetworkBuilder, node: Node) -> tuple[np.ndarray, np.ndarray]:
    return builder.array(node.input[1]), builder.array(node.input[2]) if any(node.input[2:]) else np.zeros((), np.uint8)


def _quantise(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    """Quantisers drop a ReLU whose work the range does, so it is put back."""
    scale, zero = _grid(builder, node)
    low, high = (
        (end - int(zero.flat[0])) * float(scale.flat[0]) for end in (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    )
    maker = builder.source.makers.get(node.input[0])
    if builder.keeps_ranges:
        return builder.layer(nn.Hardtanh(low, high), x)
    if low == 0 and maker is not None and maker.op_type in ("Conv", "Gemm", "Add"):
        return builder.layer(nn.ReLU6() if math.isclose(high, 6, rel_tol=1e-4) else nn.ReLU(), x)
    return x


def _clip(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    given = {at: float(builder.array(name).item()) for at, name in enumerate(node.input) if at and name}
    bounds = given.get(1, -math.inf), given.get(2, math.inf)
    named = {(0, 6): nn.ReLU6(), (0, math.inf): nn.ReLU()}.get(bounds)  # type: ignore[arg-type]
    return builder.layer(named, x) if named else builder.call(torch.clamp, x, given.get(1), given.get(2))


def _hard_sigmoid(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    gain, shift = 6 * settings.get("alpha", 0.2), 6 * settings.get("beta", 0.5) - 3
    for op, value, neutral in (("Mul", gain, 1), ("Add", shift, 0)):
        if not math.isclose(value, neutral, abs_tol=1e-6):
            x = _with_constant(builder, op, x, torch.tensor(value), node.input[0])
    return builder.layer(nn.Hardsigmoid(), x)


def _prelu(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    slopes = builder.aligned(builder.tensor(node.input[1]), x)
    if slopes.numel() != slopes.shape[1]:
        raise Unsupported("its slopes are not one a channel")
    (layer := nn.PReLU(slopes.numel())).weight.data = slopes.flatten()
    return builder.layer(layer, x)


def _with_constant(builder: NetworkBuilder, op: str, x: Held, values: torch.Tensor, name: str) -> Held:
    """`x` is the tensor of that name. A layer that nothing else reads takes the constant into its weights."""
    aligned, maker = builder.aligned(values, x), builder.source.makers.get(name)
    layer: Any = builder.root.get_submodule(str(x.node.target)) if x.node.op == "call_module" else None
    alone = (
        maker is not None
        and maker.op_type in ("Conv", "Gemm", "MatMul", *_ARITHMETIC)
        and builder.source.only_reader(name)
    )
    channels = aligned.shape[1 if isinstance(layer, nn.Conv2d) else -1]
    if not (isinstance(layer, nn.Conv2d | nn.Linear) and alone and aligned.numel() == channels):
        return builder.call(_ARITHMETIC[op], x, builder.operand(values, x))
    assert layer.bias is not None
    layer.bias.data = _ARITHMETIC[op](layer.bias.data, aligned.flatten())
    if op in ("Mul", "Div"):
        layer.weight.data = _ARITHMETIC[op](layer.weight.data, aligned.reshape(-1, *[1] * (layer.weight.ndim - 1)))
    return x


def _arithmetic(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    (first, second), shapes, op = node.input, builder.source.shapes, node.op_type
    if any(len(shapes[name]) != len(shapes[node.output[0]]) for name in node.input if name in builder.values):
        raise Unsupported("its operands differ in rank")
    if first in builder.values and second in builder.values:
        axes = builder.values[max(node.input, key=lambda name: math.prod(shapes[name]))].axes
        x, y = (builder.laid(builder.values[name], axes) for name in node.input)
        return builder.call(_ARITHMETIC[op], x, y.node)
    if first in builder.values or op in ("Add", "Mul"):
        own, other = (first, second) if first in builder.values else (second, first)
        return _with_constant(builder, op, x, builder.tensor(other), own)
    operand = builder.operand(builder.tensor(first), x)
    return Held(builder.graph.call_function(_ARITHMETIC[op], (operand, x.node)), x.axes)


def _reshape(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    before, after = (builder.source.shapes[name] for name in (node.input[0], node.output[0]))
    if before == after:
        return x
    own = [axis for axis in x.axes if axis is not None]
    if len(before) == 3 and len(after) == 4 and None in x.axes:  # A sequence that is a map already.
        for new in (axis for axis in range(1, 4) if (*after[:axis], *after[axis + 1 :]) == before):
            return Held(x.node, tuple(new if axis is None else axis + (axis >= new) for axis in x.axes))
    if len(before) == 4 and len(after) == 3 and (*before[: own[2]], *before[own[2] + 1 :]) == after:
        return Held(x.node, tuple(None if axis == own[2] else axis - (axis > own[2]) for axis in own))
    moves = [axis for axis in own if before[axis] > 1] != [axis for axis in range(len(own)) if before[axis] > 1]
    y = builder.call(torch.reshape, builder.natural(x) if moves else x, (-1, *after[1:]))
    return Held(y.node, tuple(range(len(after))))


def _transpose(_: NetworkBuilder, __: Node, x: Held, settings: Settings) -> Held:
    if "perm" not in settings or settings["perm"][0]:
        raise Unsupported("it moves the batch axis")
    return Held(x.node, tuple(None if axis is None else settings["perm"].index(axis) for axis in x.axes))


def _concatenate(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    if not all(name in builder.values for name in node.input):
        raise Unsupported("it joins a constant")
    parts = [builder.laid(builder.values[name], x.axes).node for name in node.input]
    return Held(builder.graph.call_function(torch.cat, (parts, x.axis(settings["axis"]))), x.axes)


def _sliced(builder: NetworkBuilder, x: Held, slices: dict[int, slice]) -> Held:
    by_axis = {x.axis(axis): each for axis, each in slices.items()}
    return builder.call(operator.getitem, x, tuple(by_axis.get(at, slice(None)) for at in range(len(x.axes))))


def _slice(builder: NetworkBuilder, node: Node, x: Held, _: Settings) -> Held:
    given = {at: builder.array(name).tolist() for at, name in enumerate(node.input) if at and name}
    axes, steps = given.get(3, range(len(given[1]))), given.get(4, [1] * len(given[1]))
    if min(steps) < 1:
        raise Unsupported("it reverses an axis")
    shape, bounds = builder.source.shapes[node.input[0]], zip(axes, given[1], given[2], steps, strict=True)
    ranges = {axis: slice(*own).indices(shape[axis]) for axis, *own in bounds}
    return _sliced(builder, x, {axis: slice(*own) for axis, own in ranges.items() if own != (0, shape[axis], 1)})


def _split(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> list[Held]:
    axis = settings.get("axis", 0)
    ends = itertools.accumulate((builder.source.shapes[name][axis] for name in node.output), initial=0)
    return [_sliced(builder, x, {axis: slice(*bounds)}) for bounds in itertools.pairwise(ends)]


def _pad(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    if any(node.input[3:]):
        raise Unsupported("it names its axes")
    pads, mode = builder.array(node.input[1]).reshape(2, -1).T.tolist(), settings.get("mode", b"constant").decode()
    margins = [pad for axis in reversed(x.axes[1:]) for pad in ((0, 0) if axis is None else pads[axis])]
    if mode != "constant":
        return builder.call(F.pad, x, margins[:-2], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    fill = float(builder.array(node.input[2]).item()) if any(node.input[2:]) else 0.0
    return builder.call(F.pad, x, margins if any(margins[-2:]) else margins[:-2], mode, fill)


def _mean(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    rank = len(builder.source.shapes[node.input[0]])
    named = builder.array(node.input[1]).ravel().tolist() if any(node.input[1:]) else settings.get("axes", range(rank))
    axes, keeps = [axis % rank for axis in named], bool(settings.get("keepdims", 1))
    gone = [at for at, axis in enumerate(x.axes) if axis is None or axis in axes]
    left = sorted(set(range(rank)) - set(axes))
    y = builder.call(torch.mean, x, gone, keeps)
    return y if keeps else Held(y.node, tuple(left.index(axis) for axis in x.axes if axis in left))


OPERATORS: dict[str, Callable[[NetworkBuilder, Node, Held, Settings], Held | list[Held]]] = {
    **dict.fromkeys(_ACTIVATIONS, lambda builder, node, x, given: builder.layer(_ACTIVATIONS[node.op_type](given), x)),
    **dict.fromkeys(_FUNCTIONS, lambda builder, node, x, _: builder.call(_FUNCTIONS[node.op_type], x)),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Identity", "Dropout", "DequantizeLinear", "Cast"), lambda _, __, x, ___: x),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), layers.pool),
    **dict.fromkeys(("Gemm", "MatMul"), layers.linear),
    "Conv": layers.conv,
    "ConvTranspose": layers.transposed_conv,
    "BatchNormalization": layers.batch_norm,
    "Resize": layers.resize,
    "DepthToSpace": layers.depth_to_space,
    "Softmax": lambda builder, _, x, given: builder.layer(nn.Softmax(x.axis(given.get("axis", -1))), x),
    "QuantizeLinear": _quantise,
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "PRelu": _prelu,
    "Transpose": _transpose,
    "Concat": _concatenate,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "ReduceMean": _mean,
}
