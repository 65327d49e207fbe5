"""Writing a float graph in quantise-dequantise form, given its ranges and a way to round its weights."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from skipless.deploy.activations import spelt_activations
from skipless.deploy.graphs import Graph, Node, attributes

FIXED_RANGES = {"Sigmoid": (0, 255 / 256), "Softmax": (0, 255 / 256), "Tanh": (-1, 127 / 128)}  # TFLite's.
# These keep their input's scale.
MOVING = {
    *("AveragePool", "DepthToSpace", "Dropout", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Resize", "Slice"),
    *("Split", "Squeeze", "Transpose", "Unsqueeze"),
}
FUSING = {"Conv", "Gemm", "Add", "Sub", "Mul"}  # A ReLU after these is part of them.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "PRelu"}

type Range = tuple[float, float]
# From a layer and its filters in steps, to whole numbers and the mean that each output loses by them.
type Rounding = Callable[[Node, np.ndarray, int], tuple[np.ndarray, np.ndarray | float]]


def scale_owners(graph: Graph) -> dict[str, str]:
    """Each tensor to quantise, with the one whose range it takes."""
    values = (*graph.model.graph.input, *graph.model.graph.value_info, *graph.model.graph.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats -= {name for activation in spelt_activations(graph).values() for name in activation.inner}
    owners = {name: name for name in graph.inputs if name in floats}
    for node in graph.nodes:
        for name in (name for name in node.output if name in floats and name in graph.computed):
            reader = graph.only_reader(name)
            if node.op_type in FUSING and reader and reader.op_type in ("Relu", "Clip"):
                continue
            if node.op_type in MOVING and node.input[0] in owners:
                owners[name] = node.input[0]
            elif reader and reader.op_type == "Concat" and node.op_type not in (*FIXED_RANGES, "Clip", "HardSigmoid"):
                owners[name] = reader.output[0]  # Else it would be rounded twice.
            else:
                owners[name] = name
    for name in owners:
        while owners[name] != owners[owners[name]]:
            owners[name] = owners[owners[name]]
    return owners


def filter_axis(graph: Graph, node: Node) -> int | None:
    """Of the weights, along which the outputs lie; None if it is no layer with constant weights."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.input[0] not in graph.computed:
        return None
    settings = attributes(node)
    if not all(name in graph.constants for name in node.input[1:] if name) or settings.get("transA"):
        return None
    weight, axis = graph.shapes[node.input[1]], int(node.op_type != "Conv" and not settings.get("transB"))
    usual = (settings.get("alpha", 1), settings.get("beta", 1)) == (1, 1) and (
        len(weight) == 2 or "Conv" in node.op_type
    )
    usual &= node.op_type != "ConvTranspose" or settings.get("group", 1) == 1
    return axis if usual and all(graph.shapes[name] == (weight[axis],) for name in node.input[2:] if name) else None


class QdqWriter:
    """All unsigned or, if `symmetric`, as TensorRT takes it: signed, with no zero points and no integer constants.

    Only with unsigned activations does ONNX Runtime fuse a residual network whole on a CPU. And on x86 without VNNI,
    sums of unsigned × signed bytes saturate, so weights are unsigned too, or within ±64.
    """

    def __init__(self, graph: Graph, ranges: Mapping[str, Range], symmetric: bool) -> None:
        self.graph, self.ranges, self.symmetric = graph, ranges, symmetric
        self.nodes: list[Node] = []
        self.constants: list[TensorProto] = []
        self.read_as: dict[str, str] = {}
        self.within_activations = {name for each in spelt_activations(graph).values() for name in each.inner}

    def content(self, rounding: Rounding, levels: Mapping[str, int]) -> bytes:
        """`levels` has the largest whole number for the layers, by their outputs, that are to use less than 127."""
        graph = self.graph
        for name in filter(self.ranges.__contains__, graph.inputs):
            self.read_as[name] = self._recoded(name, f"{name}.dequantised", *self._grid(*self.ranges[name]))
        for node in graph.nodes:
            self._node(node, rounding, min(levels.get(node.output[0], 127), 64 if self.symmetric else 127))
        read, own = {name for node in self.nodes for name in node.input}, graph.model.graph
        constants = [*self.constants, *(tensor for tensor in own.initializer if tensor.name in read)]
        inputs = [value for value in own.input if value.name in graph.inputs]
        model = helper.make_model(
            helper.make_graph(self.nodes, own.name, inputs, own.output, constants),
            opset_imports=graph.model.opset_import,
            ir_version=graph.model.ir_version,
            producer_name=graph.model.producer_name,
        )
        model.metadata_props.extend(graph.model.metadata_props)
        return model.SerializeToString()

    def _node(self, node: Node, rounding: Rounding, levels: int) -> None:
        graph, new = self.graph, onnx.NodeProto()
        new.CopyFrom(node)
        new.input[:] = [self.read_as.get(name, name) for name in node.input]
        if (axis := filter_axis(graph, node)) is not None:
            new.input[1:] = self._weights(node, axis, rounding, levels)
        elif node.op_type in _ARITHMETIC and not self.symmetric and node.output[0] not in self.within_activations:
            for position, name in enumerate(node.input):
                if name in graph.constants and any(other in self.read_as for other in node.input):
                    new.input[position] = self._operand(f"{node.output[0]}.operand", graph.value(name))
        ends = [name for name in node.output if name in self.ranges and not (self.symmetric and name in graph.outputs)]
        new.output[:] = [f"{name}.float" if name in ends and name in graph.outputs else name for name in node.output]
        self.nodes.append(new)
        for name in ends:
            given, result = (f"{name}.float", name) if name in graph.outputs else (name, f"{name}.dequantised")
            self.read_as[name] = self._recoded(given, result, *self._grid(*self.ranges[name]))

    def _grid(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point."""
        if self.symmetric:
            return np.array(max(-low, high, 1e-6) / 127, np.float32), np.array(0, np.int8)
        scale = max(high - low, 1e-6) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def _constant(self, name: str, values: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _recoded(self, given: str, result: str, scale: np.ndarray, zero: np.ndarray, **axis: int) -> str:
        """Quantise `given` and dequantise it again."""
        grid = self._constant(f"{given}.scale", scale), self._constant(f"{given}.zero_point", zero)
        for op, x, y in (("QuantizeLinear", given, f"{given}.int8"), ("DequantizeLinear", f"{given}.int8", result)):
            self.nodes.append(helper.make_node(op, [x, *grid], [y], f"{given}.{op}", **axis))  # type: ignore[arg-type]
        return result

    def _stored(self, name: str, whole: np.ndarray, scale: np.ndarray, zero: np.ndarray, **axis: int) -> str:
        parts = {"integers": whole, "scale": scale, "zero_point": zero}
        inputs = [self._constant(f"{name}.{part}", values) for part, values in parts.items()]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], name, **axis))  # type: ignore[arg-type]
        return name

    def _operand(self, name: str, values: np.ndarray) -> str:
        scale, zero = self._grid(min(0, float(values.min())), max(0, float(values.max())))
        return self._stored(name, ((values / scale).round() + zero).clip(0, 255).astype(np.uint8), scale, zero)

    def _weights(self, node: Node, axis: int, rounding: Rounding, levels: int) -> list[str]:
        graph, name = self.graph, node.output[0]
        filters = np.moveaxis(graph.value(node.input[1]), axis, 0)
        bias = graph.value(node.input[2]) if any(node.input[2:]) else np.zeros(len(filters), np.float32)
        input_scale, along = self._grid(*self.ranges[node.input[0]])[0], (-1, *[1] * (filters.ndim - 1))
        # The second keeps the bias of a nearly dead filter within 32 bits.
        scale = np.maximum(
            np.abs(filters).reshape(len(filters), -1).max(1) / levels, np.abs(bias) / input_scale / 2**28
        )
        scale = np.maximum(scale, 1e-4 * scale.max() + 1e-12).astype(np.float32)
        whole, lost = rounding(node, filters / scale.reshape(along), levels)
        bias, zero = (bias + scale * lost).astype(np.float32), np.zeros(len(scale), np.int8)
        if self.symmetric:
            given = self._constant(f"{name}.filters", np.moveaxis(whole * scale.reshape(along), 0, axis))
            names = [self._recoded(given, f"{name}.weight", scale, zero, axis=axis)]
        else:
            unsigned = np.moveaxis(whole + 128, 0, axis).astype(np.uint8)
            names = [self._stored(f"{name}.weight", unsigned, scale, zero.view(np.uint8) + 128, axis=axis)]
        if node.op_type == "MatMul":
            return names
        if self.symmetric:
            return [*names, self._constant(f"{name}.bias", bias)]
        steps = (bias / (scale * input_scale)).round().astype(np.int32)
        return [*names, self._stored(f"{name}.bias", steps, scale * input_scale, zero.astype(np.int32), axis=0)]
