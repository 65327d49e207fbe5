"""Respelling an exported graph in the few, older operators that NPU tool chains take."""

import math
import operator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from skipless.deploy.editing import array_of, replace_node, shape_of


def lower(model: ir.Model, opset: int) -> None:
    """Rewrite `model` for `opset`. An operator that does not exist there is left for the checker to name."""
    graph = model.graph
    for node in list(graph):
        if new := _respelt(node, opset):
            replace_node(node, *new)
    # The exporter's notes hold stack traces with the paths of this computer.
    parts: list[Any] = [model, graph, *graph, *graph.inputs, *graph.outputs, *graph.initializers.values()]
    for part in parts:
        part.metadata_props.clear()
        part.doc_string = None
    model.opset_imports.clear()
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _respelt(node: ir.Node, opset: int) -> list[ir.Node]:
    """The nodes to put in its place, or none if it stays."""
    source, result = next(iter(node.inputs), None), node.outputs[0].name
    before, after = shape_of(source), shape_of(node.outputs[0])
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    last = node.inputs[1] if len(node.inputs) == 2 and node.op_type != "Conv" else None
    argument = array_of(last) if last is not None and last.is_initializer() else None

    def make(op: str, *inputs: ir.Value | None, suffix: str = "", **settings: Any) -> ir.Node:
        return ir.node(op, inputs, settings, outputs=[ir.val(f"{result}{suffix}")], name=f"{op}_{result}{suffix}")

    axes = np.array(attributes.get("axes", ())) if argument is None else argument
    averages_all = len(before) == 4 and (
        (node.op_type == "ReduceMean" and sorted(axes % 4) == [2, 3])
        or (node.op_type == "AveragePool" and tuple(attributes["kernel_shape"]) == before[2:] and after[2:] == (1, 1))
    )
    if averages_all and not any(attributes.get("pads", ())):
        pool = make("GlobalAveragePool", source, suffix="_pooled" * (len(after) != 4))
        return [pool] if len(after) == 4 else [pool, make("Flatten", *pool.outputs)]
    if node.op_type in ("Reshape", "Squeeze") and len(after) == 2 and after[:1] == before[:1]:
        return [make("Flatten", source)]
    if node.op_type == "HardSwish" and opset < 14:
        return [gate := make("HardSigmoid", source, suffix="_gate", alpha=1 / 6), make("Mul", source, *gate.outputs)]
    if not onnx.defs.has(node.op_type, opset):
        return []
    schema, changed = onnx.defs.get_schema(node.op_type, opset), {}
    if attributes.get("ceil_mode") and attributes.get("auto_pad", "NOTSET") == "NOTSET" and before and all(before):
        changed = _without_ceil_mode(attributes, before[2:])
    if argument is not None and len(schema.inputs) == 1 and (name := {"axes", "split"} & schema.attributes.keys()):
        changed[name.pop()] = argument.reshape(-1).tolist()
        node.resize_inputs(1)
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(changed)})
    # Later attributes are dropped; if one mattered, the comparison with PyTorch fails.
    for later in node.attributes.keys() - schema.attributes.keys():
        del node.attributes[later]
    return []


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
