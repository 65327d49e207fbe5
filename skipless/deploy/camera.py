"""Putting the normalisation into the graph, so that it takes a camera's bytes."""

import json
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from skipless.deploy.graphs import Graph

CAMERA = "uint8-nhwc"


def with_camera_input(content: bytes, mean: Sequence[float], std: Sequence[float]) -> bytes:
    """The shift stays a node of its own: folded into the first convolution, it would be wrong where that pads."""
    graph = Graph(content)
    (name,), shape = graph.inputs, graph.shapes[graph.inputs[0]]
    for reader in graph.readers[name]:
        reader.input[:] = [f"{name}_normalised" if each == name else each for each in reader.input]
    shift, scale = (np.array(values, np.float32).reshape(1, -1, 1, 1) * 255 for values in (mean, std))
    steps = [
        helper.make_node("Cast", [name], [f"{name}_float"], "camera_cast", to=TensorProto.FLOAT),
        helper.make_node("Transpose", [f"{name}_float"], [f"{name}_planes"], "camera_planes", perm=[0, 3, 1, 2]),
        helper.make_node(
            "Sub", [f"{name}_planes", graph.add("camera_mean", shift)], [f"{name}_centred"], "camera_shift"
        ),
        helper.make_node(
            "Mul", [f"{name}_centred", graph.add("camera_gain", 1 / scale)], [f"{name}_normalised"], "camera_scale"
        ),
    ]
    pixels = helper.make_tensor_value_info(name, TensorProto.UINT8, [shape[0], *shape[2:], shape[1]])
    graph.model.graph.input[0].CopyFrom(pixels)
    graph.model.metadata_props.add(key="input", value=json.dumps(CAMERA))
    return graph.content([*steps, *graph.nodes])
