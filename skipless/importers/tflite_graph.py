"""A TFLite graph as ONNX, operator by operator. Each tensor keeps its layout; the import drops the transposes."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper, numpy_helper

from skipless.errors import InputError
from skipless.importers.builder import Unsupported

OPSET = 20
TRANSPOSED_WITH_BIAS = "Convolution2DTransposeBias"  # MediaPipe's, which LiteRT's default resolver has.
_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items()}
_ALIKE = {
    **{"RELU": "Relu", "LOGISTIC": "Sigmoid", "TANH": "Tanh", "HARD_SWISH": "HardSwish", "ELU": "Elu", "EXP": "Exp"},
    **{"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "PRELU": "PRelu", "SQRT": "Sqrt", "NEG": "Neg"},
    **{"QUANTIZE": "Identity", "DEQUANTIZE": "Identity", "SOFTMAX": "Softmax"},
}
_CLIPS = {1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}  # By fused activation.


class OnnxTranslation:
    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, model.subgraphs[0]
        self.makers = {int(index): operator for operator in self.graph.operators for index in operator.outputs}
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.names: dict[int, str] = {}

    def content(self) -> bytes:
        (first,) = self.graph.inputs
        self.names[first] = self.rounded(first, "input")
        for operator in self.needed():
            try:
                if (kind := self.kind(operator)) not in OPERATORS:
                    raise Unsupported("skipless does not know that operator")
                made = OPERATORS[kind](self, operator, operator.builtinOptions)
                if fused := getattr(operator.builtinOptions, "fusedActivationFunction", 0):
                    made = self.clipped(str(made), *_CLIPS[fused])
            except Unsupported as reason:
                raise InputError(
                    f"Cannot import {self.name(operator.outputs[0])} ({kind}): {reason}. End the network before it "
                    "with `outputs`, or replace it."
                ) from None
            for index, name in zip(operator.outputs, made if isinstance(made, list) else [made], strict=True):
                self.names[index] = self.rounded(index, name)
        outputs = [self.node("Identity", self.names[index]) for index in self.graph.outputs]
        ends = [("input", self.shape(first)), *zip(outputs, map(self.shape, self.graph.outputs), strict=True)]
        values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in ends]
        graph = helper.make_graph(self.nodes, "tflite", values[:1], values[1:], self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9
        ).SerializeToString()

    def needed(self) -> list[Any]:
        """The operators that compute the outputs from the input. Shapes are taken as stored."""
        wanted, found = set(map(int, self.graph.outputs)), []
        for operator in reversed(self.graph.operators):
            if wanted.intersection(operator.outputs) and not self.is_constant(operator.outputs[0]):
                found.append(operator)
                kind = self.kind(operator)
                wanted.update(operator.inputs[:1] if kind == "RESHAPE" else operator.inputs[kind == "TRANSPOSE_CONV" :])
        return found[::-1]

    def kind(self, operator: Any) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return (
            code.customCode.decode() if code.customCode else _KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        )

    def name(self, index: int) -> str:
        return (self.graph.tensors[index].name or b"").decode(errors="replace")

    def shape(self, index: int) -> list[int]:
        return [] if (shape := self.graph.tensors[index].shape) is None else list(map(int, shape))

    def is_constant(self, index: int) -> bool:
        if (maker := self.makers.get(index)) is not None:
            return self.kind(maker) == "DEQUANTIZE" and maker.inputs[0] not in (*self.makers, *self.graph.inputs)
        return index not in self.graph.inputs

    def grid(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        tensor = self.graph.tensors[index]
        if "float" in _TYPES[tensor.type] or tensor.quantization is None or tensor.quantization.scale is None:
            return None
        return np.asarray(tensor.quantization.scale), np.asarray(tensor.quantization.zeroPoint, _TYPES[tensor.type])

    def array(self, index: int) -> np.ndarray:
        """A constant, dequantised."""
        if not self.is_constant(index):
            raise Unsupported(f"its input {self.name(index)} is not a constant")
        index = self.makers[index].inputs[0] if index in self.makers else index
        tensor = self.graph.tensors[index]
        if tensor.sparsity or _TYPES[tensor.type] == "int4" or self.model.buffers[tensor.buffer].data is None:
            raise Unsupported("its weights are sparse, of 4 bits, or not in the file")
        values = np.frombuffer(self.model.buffers[tensor.buffer].data, _TYPES[tensor.type]).reshape(self.shape(index))
        if (grid := self.grid(index)) is not None:
            axis = min(tensor.quantization.quantizedDimension, values.ndim - 1)
            scale, zero = (each.reshape([-1 if at == axis else 1 for at in range(values.ndim)]) for each in grid)
            values = (values.astype(np.float64) - zero) * scale
        return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)

    def node(self, op: str, *inputs: Any, **settings: Any) -> str:
        """An input is a name, a tensor's index, or the values of a constant."""
        names = []
        for each in inputs:
            if isinstance(each, int | np.int32):
                each = self.array(int(each)) if self.is_constant(int(each)) else self.names[int(each)]
            if not isinstance(each, str):
                self.constants.append(numpy_helper.from_array(np.asarray(each), f"constant{len(self.constants)}"))
            names.append(each if isinstance(each, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(op, names, [name := f"{op}{len(self.nodes)}"], name, **settings))
        return name

    def rounded(self, index: int, name: str) -> str:
        if (grid := self.grid(index)) is None:
            return name
        scale, zero = np.asarray(grid[0][0]), np.asarray(grid[1][0])
        return self.node("DequantizeLinear", self.node("QuantizeLinear", name, scale, zero), scale, zero)

    def clipped(self, x: str | int, low: float, high: float) -> str:
        return self.node("Clip", x, np.array(low, np.float32), np.array(high, np.float32))

    def on_map(self, op: str, x: int, *inputs: Any, **settings: Any) -> str:
        planar = self.node("Transpose", x, perm=[0, 3, 1, 2])
        return self.node("Transpose", self.node(op, planar, *inputs, **settings), perm=[0, 2, 3, 1])

    def bias(self, operator: Any, position: int = 2) -> list[int]:
        return [index for index in operator.inputs[position : position + 1] if index >= 0]

    def reshaped(self, x: str | int, operator: Any) -> str:
        return self.node("Reshape", x, self.shape(operator.outputs[0]))


def _window(options: Any) -> dict[str, Any]:
    return {"strides": [options.strideH, options.strideW], "auto_pad": "VALID" if options.padding else "SAME_UPPER"}


def _conv(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    weight = onnx.array(operator.inputs[1])
    weight = weight.transpose((3, 0, 1, 2) if onnx.kind(operator) == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2))
    settings = _window(options) | {"dilations": [options.dilationHFactor, options.dilationWFactor]}
    groups = onnx.shape(operator.inputs[0])[3] // weight.shape[1]
    return onnx.on_map("Conv", operator.inputs[0], weight, *onnx.bias(operator), group=groups, **settings)


def _transposed_conv(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    if options is None:
        x, bias, strides = operator.inputs[0], onnx.bias(operator), struct.unpack("<3i", operator.customOptions)[:0:-1]
    else:
        x, bias, strides = operator.inputs[2], onnx.bias(operator, 3), (options.strideH, options.strideW)
    weight, before, after = onnx.array(operator.inputs[1]), onnx.shape(x), onnx.shape(operator.outputs[0])
    cut = [(before[at] - 1) * strides[at - 1] + weight.shape[at] - after[at] for at in (1, 2)]
    pads = [*(max(0, each) // 2 for each in cut), *((max(0, each) + 1) // 2 for each in cut)]
    settings = {"strides": strides, "pads": pads, "output_padding": [max(0, -each) for each in cut]}
    return onnx.on_map("ConvTranspose", x, weight.transpose(3, 0, 1, 2), *bias, **settings)


def _pool(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    op = "MaxPool" if onnx.kind(operator) == "MAX_POOL_2D" else "AveragePool"
    kernel = [options.filterHeight, options.filterWidth]
    return onnx.on_map(op, operator.inputs[0], kernel_shape=kernel, **_window(options))


def _linear(onnx: OnnxTranslation, operator: Any, _: Any) -> str:
    weight = onnx.array(operator.inputs[1])
    x = onnx.node("Reshape", operator.inputs[0], [*onnx.shape(operator.outputs[0])[:-1], weight.shape[1]])
    y = onnx.node("MatMul", x, weight.T)
    return onnx.node("Add", y, *bias) if (bias := onnx.bias(operator)) else y


def _resize(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    grid = "align_corners" if options.alignCorners else "half_pixel" if options.halfPixelCenters else "asymmetric"
    images, *size, channels = onnx.shape(operator.outputs[0])
    mode = "linear" if onnx.kind(operator) == "RESIZE_BILINEAR" else "nearest"
    sizes = [images, channels, *size]
    return onnx.on_map("Resize", operator.inputs[0], "", "", sizes, mode=mode, coordinate_transformation_mode=grid)


def _pad(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    if getattr(options, "mode", 0):
        raise Unsupported("its reflection repeats the edge")
    mode, pads = "reflect" if hasattr(options, "mode") else "constant", onnx.array(operator.inputs[1]).T.ravel()
    return onnx.node("Pad", operator.inputs[0], pads, *operator.inputs[2:], mode=mode)


def _strided_slice(onnx: OnnxTranslation, operator: Any, options: Any) -> str:
    if options.ellipsisMask or options.newAxisMask:
        raise Unsupported("it has an ellipsis or a new axis")
    starts, ends, steps = (onnx.array(index).tolist() for index in operator.inputs[1:])
    for axis, side in enumerate(onnx.shape(operator.inputs[0])[: len(starts)]):
        starts[axis] = 0 if options.beginMask >> axis & 1 else starts[axis]
        ends[axis] = side if options.endMask >> axis & 1 else ends[axis]
        ends[axis] = starts[axis] % side + 1 if options.shrinkAxisMask >> axis & 1 else ends[axis]
    return onnx.reshaped(onnx.node("Slice", operator.inputs[0], starts, ends, [*range(len(starts))], steps), operator)


def _slice(onnx: OnnxTranslation, operator: Any, _: Any) -> str:
    starts = onnx.array(operator.inputs[1])
    return onnx.node("Slice", operator.inputs[0], starts, starts + onnx.shape(operator.outputs[0]))


def _split(onnx: OnnxTranslation, operator: Any, _: Any) -> list[str]:
    x, along = operator.inputs[::-1] if len(operator.inputs) == 2 else operator.inputs[::2]
    sides: Sequence[int] = [onnx.shape(index)[onnx.array(along).item()] for index in operator.outputs]
    axes, ends = onnx.array(along).ravel(), np.cumsum(sides)
    return [onnx.node("Slice", x, [end - side], [end], axes) for side, end in zip(sides, ends, strict=True)]


OPERATORS: dict[str, Callable[[OnnxTranslation, Any, Any], str | list[str]]] = {
    **dict.fromkeys(_ALIKE, lambda onnx, op, _: onnx.node(_ALIKE[onnx.kind(op)], *op.inputs)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    **dict.fromkeys(("TRANSPOSE_CONV", TRANSPOSED_WITH_BIAS), _transposed_conv),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _pool),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), lambda onnx, op, _: onnx.reshaped(op.inputs[0], op)),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "FULLY_CONNECTED": _linear,
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "RELU6": lambda onnx, op, _: onnx.clipped(op.inputs[0], 0, 6),
    "LEAKY_RELU": lambda onnx, op, options: onnx.node("LeakyRelu", op.inputs[0], alpha=options.alpha),
    "GELU": lambda onnx, op, given: onnx.node(
        "Gelu", op.inputs[0], approximate="tanh" if given.approximate else "none"
    ),
    "CONCATENATION": lambda onnx, op, options: onnx.node("Concat", *op.inputs, axis=options.axis),
    "TRANSPOSE": lambda onnx, op, _: onnx.node("Transpose", op.inputs[0], perm=onnx.array(op.inputs[1]).tolist()),
    "DEPTH_TO_SPACE": lambda onnx, op, options: onnx.on_map("DepthToSpace", op.inputs[0], blocksize=options.blockSize),
    "MEAN": lambda onnx, op, options: onnx.node(
        "ReduceMean", op.inputs[0], onnx.array(op.inputs[1]).ravel(), keepdims=int(options.keepDims)
    ),
}
