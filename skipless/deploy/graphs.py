"""Looking up an ONNX graph's shapes, constants and wiring."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Node = onnx.NodeProto
LARGEST_READ = 1024  # No shape depends on the values of a larger constant.


class Graph:
    def __init__(self, content: bytes) -> None:
        self.model = _with_shapes(onnx.load_from_string(content))
        graph = self.model.graph
        self.nodes, self.shapes = list(graph.node), shapes_in(self.model)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input if value.name not in self.constants]
        self.outputs = [value.name for value in graph.output]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.computed = set(self.inputs)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)
            self.computed.update(node.output if self.computed.intersection(node.input) else ())

    @property
    def opset(self) -> int:
        return next(entry.version for entry in self.model.opset_import if entry.domain in ("", "ai.onnx"))

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def only_reader(self, name: str) -> Node | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None


def _with_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inference copies a model three times over, so it is shown only the shapes of large weights."""
    graph, inputs, small = model.graph, {value.name: value for value in model.graph.input}, []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > LARGEST_READ:
            inputs[tensor.name] = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        else:
            small.append(tensor)
    outline = helper.make_graph(
        graph.node, graph.name, list(inputs.values()), graph.output, small, "", graph.value_info
    )
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(outline, opset_imports=model.opset_import, ir_version=model.ir_version)
    ).graph
    del graph.value_info[:], graph.output[:]
    graph.value_info.extend(inferred.value_info)
    graph.output.extend(inferred.output)
    return model


def attributes(node: Node) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def title(node: Node) -> str:
    return f"{node.name or node.output[0]} ({node.op_type})"


def shapes_in(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
