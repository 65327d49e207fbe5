"""Respelling an exported graph in the few, older operators that NPU tool chains take."""

import math
import operator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from skipless.deploy import graphs


def lower(model: onnx.ModelProto, opset: int) -> None:
    """Rewrite `model` for `opset`. An operator that does not exist there is left for the checker to name."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = graphs.shapes_in(model)
    nodes = []
    for node in graph.node:
        constant = len(node.input) == 2 and node.input[1] in constants and node.op_type != "Conv"
        argument = numpy_helper.to_array(constants[node.input[1]]) if constant else None
        nodes += _respelt(node, argument, shapes, opset)
    del graph.node[:]
    graph.node.extend(nodes)
    read = {name for node in nodes for name in node.input}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in read:
            del graph.initializer[position]
    # The exporter's notes hold stack traces with the paths of this computer.
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    del graph.value_info[:], model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", opset))
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)


def _respelt(
    node: onnx.NodeProto, argument: np.ndarray | None, shapes: dict[str, tuple[int, ...]], opset: int
) -> list[onnx.NodeProto]:
    source, result = node.input[0] if node.input else "", node.output[0]
    before, after = shapes.get(source, ()), shapes.get(result, ())
    attributes = graphs.attributes(node)

    def make(op: str, inputs: list[str], output: str = result, **settings: object) -> onnx.NodeProto:
        return helper.make_node(op, inputs, [output], f"{op}_{output}", **settings)  # type: ignore[arg-type]

    axes = np.array(attributes.get("axes", ())) if argument is None else argument
    averages_all = len(before) == 4 and (
        (node.op_type == "ReduceMean" and sorted(axes % 4) == [2, 3])
        or (node.op_type == "AveragePool" and tuple(attributes["kernel_shape"]) == before[2:] and after[2:] == (1, 1))
    )
    if averages_all and not any(attributes.get("pads", ())):
        if len(after) == 4:
            return [make("GlobalAveragePool", [source])]
        return [make("GlobalAveragePool", [source], f"{result}_pooled"), make("Flatten", [f"{result}_pooled"])]
    if attributes.get("ceil_mode") and attributes.get("auto_pad", b"NOTSET") == b"NOTSET" and before and all(before):
        attributes |= _without_ceil_mode(attributes, before[2:])
    if node.op_type in ("Reshape", "Squeeze") and len(after) == 2 and after[:1] == before[:1]:
        return [make("Flatten", [source])]
    if node.op_type == "HardSwish" and opset < 14:
        return [make("HardSigmoid", [source], f"{result}_gate", alpha=1 / 6), make("Mul", [source, f"{result}_gate"])]
    if not onnx.defs.has(node.op_type, opset):
        return [node]
    schema = onnx.defs.get_schema(node.op_type, opset)
    # Later attributes are dropped; if one mattered, the comparison with PyTorch fails.
    settings = {name: value for name, value in attributes.items() if name in schema.attributes}
    inputs = list(node.input)
    if argument is not None and len(schema.inputs) == 1 and (name := {"axes", "split"} & schema.attributes.keys()):
        settings[name.pop()], inputs = argument.reshape(-1).tolist(), inputs[:1]
    return [helper.make_node(node.op_type, inputs, node.output, node.name, **settings)]


def _without_ceil_mode(pool: dict[str, Any], sides: tuple[int, ...]) -> dict[str, Any]:
    """The attributes of the same pool with its last windows spelt as padding.

    Under `ceil_mode` PyTorch drops a window that would start in the padding, and before opset 22 ONNX's shapes do not.
    """
    ones, pads, needed = [1] * len(sides), pool.get("pads", [0] * 2 * len(sides)), []
    starts, ends = pads[: len(sides)], pads[len(sides) :]
    for side, kernel, stride, dilation, start, end in zip(
        sides, pool["kernel_shape"], pool.get("strides", ones), pool.get("dilations", ones), starts, ends, strict=True
    ):
        reach = (kernel - 1) * dilation + 1
        last = min(math.ceil((side + start + end - reach) / stride), (side + start - 1) // stride)
        needed.append(max(0, last * stride + reach - side - start))
    counts_padding = bool(pool.get("count_include_pad") and any(pads))
    if counts_padding or any(map(operator.ge, needed, pool["kernel_shape"], strict=True)):
        # An average counts the padding but not the overhang, and no pad may be as wide as its kernel.
        overhangs = any(map(operator.gt, needed, ends, strict=True))
        return {"pads": [*starts, *map(min, needed, ends, strict=True)], "ceil_mode": int(overhangs)}
    return {"pads": [*starts, *needed], "ceil_mode": 0, "count_include_pad": 0}
