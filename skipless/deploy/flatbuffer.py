"""Assembling a TFLite file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from skipless.deploy.layouts import Order, natural

ALIGNMENT = 16  # The schema's `force_align`, on which TFLite Micro's kernels rely.
# The first version of each operator that takes INT8 (TensorFlow Lite's op_version.cc). Most got it in their second.
_INT8_VERSIONS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
    "HARD_SWISH": 1,
    "LEAKY_RELU": 1,
    "PRELU": 1,
    "RESIZE_BILINEAR": 3,
    "TRANSPOSE_CONV": 3,
    "QUANTIZE": 1,
    "RESHAPE": 1,
}


class _AlignedBuilder(flatbuffers.Builder):
    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:  # A buffer's data.
            self.Prep(ALIGNMENT, x.size)
        return super().CreateNumpyVector(x)


@dataclass(frozen=True)
class Value:
    index: int
    shape: tuple[int, ...]  # As it is held.
    scale: float
    zero_point: int
    order: Order


class Builder:
    def __init__(self) -> None:
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.model.version, self.model.description = 3, "skipless"
        self.model.buffers, self.model.operatorCodes, self.model.subgraphs = [schema.BufferT()], [], [self.graph]

    def value(self, name: str, shape: tuple[int, ...], scale: float, zero_point: int, dtype: str = "int8") -> Value:
        index = self._tensor(f"{name}:{len(self.graph.tensors)}", shape, dtype, np.array([scale]), zero_point)
        return Value(index, shape, scale, zero_point, natural(len(shape)))

    def constant(self, values: np.ndarray, scales: np.ndarray | None = None, axis: int = 0, zero_point: int = 0) -> int:
        index = self._tensor(
            f"constant{len(self.graph.tensors)}", values.shape, values.dtype.name, scales, zero_point, axis
        )
        buffer, self.graph.tensors[index].buffer = schema.BufferT(), len(self.model.buffers)
        buffer.data = np.frombuffer(np.ascontiguousarray(values).tobytes(), np.uint8)
        self.model.buffers.append(buffer)
        return index

    def integers(self, values: Any) -> int:
        return self.constant(np.array(values, np.int32))

    def operate(self, op: str, inputs: list[int], output: Value, options: str = "", **settings: Any) -> Value:
        code, codes = getattr(schema.BuiltinOperator, op), self.model.operatorCodes
        if code not in [known.builtinCode for known in codes]:
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        position = [known.builtinCode for known in codes].index(code)
        codes[position].version = max(codes[position].version, self._version(op, inputs, output))
        operator = schema.OperatorT(position, inputs, [output.index])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**settings)
        self.graph.operators.append(operator)
        return output

    def content(self, inputs: dict[str, Value], outputs: dict[str, Value]) -> bytes:
        self.graph.inputs, self.graph.outputs = ([x.index for x in each.values()] for each in (inputs, outputs))
        for name, value in (inputs | outputs).items():
            self.graph.tensors[value.index].name = name
        return serialised(self.model)

    def _version(self, op: str, inputs: list[int], output: Value) -> int:
        first, second = (self.graph.tensors[index] for index in (inputs[0], inputs[:2][-1]))
        if op == "CONV_2D" and first.shape[3] != second.shape[3]:
            return 6  # In groups.
        if op == "FULLY_CONNECTED" and len(output.shape) > 2:
            return 5
        if op == "MUL" and first.quantization.scale[0] * second.quantization.scale[0] >= output.scale:
            return 3
        return _INT8_VERSIONS.get(op, 2)

    def _tensor(
        self, name: str, shape: tuple[int, ...], dtype: str, scales: np.ndarray | None, zero_point: int, axis: int = 0
    ) -> int:
        tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), name=name)
        if scales is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales.astype(np.float32).reshape(-1),
                zeroPoint=[zero_point] * scales.size,
                quantizedDimension=axis,
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1


def serialised(model: Any) -> bytes:
    builder = _AlignedBuilder(sum(len(each.data) for each in model.buffers if each.data is not None) + 2**20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def prefixes(content: bytes) -> list[tuple[str, Callable[[], bytes]]]:
    """For each operator, its description and a way to get the file that ends with it."""
    model = schema.ModelT.InitFromPackedBuf(content)
    (graph,), kinds = model.subgraphs, {code: name for name, code in vars(schema.BuiltinOperator).items()}
    operators = graph.operators

    def ending_at(count: int) -> bytes:
        graph.operators, graph.outputs = operators[:count], operators[count - 1].outputs
        return serialised(model)

    def described(operator: Any) -> str:
        name, options = graph.tensors[operator.outputs[0]].name.decode().partition(":")[0], operator.builtinOptions
        stride = f", stride {options.strideH}×{options.strideW}" if hasattr(options, "strideH") else ""
        shape = "×".join(map(str, graph.tensors[operator.inputs[0]].shape[1:]))
        return f"{name} ({kinds[model.operatorCodes[operator.opcodeIndex].builtinCode]}{stride}, on {shape})"

    return [(described(operator), partial(ending_at, count)) for count, operator in enumerate(operators, 1)]
