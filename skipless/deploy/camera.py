"""Putting the normalisation into the graph, so that it takes a camera's bytes."""

import json
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from skipless.deploy.editing import constant, editable, serialised, shape_of

CAMERA = "uint8-nhwc"


def with_camera_input(content: bytes, mean: Sequence[float], std: Sequence[float]) -> bytes:
    """The shift stays a node of its own: folded into the first convolution, it would be wrong where that pads."""
    graph, tape = (model := editable(content)).graph, ir.tape.Tape()
    (old,), (images, channels, *size) = graph.inputs, shape_of(graph.inputs[0])
    shift, scale = (np.array(values, np.float32).reshape(1, -1, 1, 1) * 255 for values in (mean, std))
    pixels = ir.val(old.name, ir.DataType.UINT8, [images, *size, channels])
    x = tape.op("Cast", [pixels], {"to": ir.DataType.FLOAT}, name="camera_cast")
    x = tape.op("Transpose", [x], {"perm": [0, 3, 1, 2]}, name="camera_planes")
    x = tape.op("Sub", [x, constant(graph, "camera_mean", shift)], name="camera_shift")
    x = tape.op("Mul", [x, constant(graph, "camera_gain", 1 / scale)], name="camera_scale")
    x.name = f"{old.name}_normalised"
    old.replace_all_uses_with(x)
    graph.inputs[0] = pixels
    graph.insert_before(graph[0], tape.nodes)
    model.metadata_props["input"] = json.dumps(CAMERA)
    return serialised(model)
