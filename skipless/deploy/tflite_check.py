"""Checking a TFLite file in LiteRT against the INT8 ONNX file that it was written from.

The runtimes round differently, and a deep network amplifies that until it would hide a wrong layer. So each layer of
the ONNX file is given the input that the TFLite file computed for it, and must then give the same output.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from skipless.deploy.editing import editable, serialised
from skipless.deploy.graphs import Graph, title
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.layouts import inverse
from skipless.deploy.micro import arena_bytes
from skipless.deploy.runtime import Session, cosine
from skipless.deploy.tflite import TFLiteFile
from skipless.errors import InputError, first_line

MOST_STEPS = 2  # Of one layer's rounding.


def tflite_facts(tflite: TFLiteFile, int8: bytes, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
    """For the report, of a file that is to be delivered."""
    return check_tflite(tflite, int8, inputs) | {"micro_arena_bytes": arena_bytes(tflite.content)}


def check_tflite(tflite: TFLiteFile, int8: bytes, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
    """Raise if a layer differs on these normalised inputs. Else, how far apart the whole files' outputs are."""
    graph, whole = Graph(int8), Session(int8)
    layers, got, wanted = _in_layers(int8, list(tflite.counterparts)), [], []
    try:
        lite = LiteSession(tflite.content, "kept", tflite.output_orders)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"LiteRT cannot run the TFLite file: {first_line(error)}. Use `target='generic'`.") from error
    for x in inputs:
        x, encoded = (x, lite.encoded(x)) if tflite.camera is None else _as_pixels(x, *tflite.camera)
        outputs = zip(lite.run_all(encoded), tflite.output_orders, strict=True)
        got += [lite.decoded(y, at).transpose(inverse(order)) for at, (y, order) in enumerate(outputs)]
        wanted += whole.run(x)
        computed = {
            name: _stored_as(graph, name, lite.interpreter.get_tensor(y.index).transpose(inverse(y.order)))
            for name, (y, _) in tflite.counterparts.items()
        }
        feeds = {graph.inputs[0]: whole.as_given(x)} | {f"{name}.given": values for name, values in computed.items()}
        for (name, values), expected in zip(computed.items(), layers.session.run(None, feeds), strict=True):
            quantiser = graph.makers[name]
            steps = np.abs(values.astype(int) - expected).max() if values.shape == expected.shape else np.inf
            if steps > MOST_STEPS * tflite.counterparts[name][1] / float(graph.value(quantiser.input[1])):
                layer = title(graph.makers.get(quantiser.input[0], quantiser))
                raise InputError(
                    f"As TFLite, {layer} would not compute what it does in the INT8 ONNX file. Replace that layer, or "
                    "use `target='generic'`."
                )
    ours, theirs = (np.concatenate(each, None, dtype=np.float64) for each in (got, wanted))
    steps = round(np.abs(ours - theirs).max() / max(each["quantization"][0] for each in lite.outputs))
    return {"images": len(inputs), "cosine": cosine(got, wanted), "largest_difference_steps": steps}


def _in_layers(content: bytes, cuts: list[str]) -> Session:
    """The graph with each of these tensors as an output, and as the input `<name>.given` of those that read it."""
    graph = (model := editable(content)).graph
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    for value in map(values.__getitem__, cuts):
        value.replace_all_uses_with(given := ir.val(f"{value.name}.given", value.dtype))
        graph.inputs.append(given)
        graph.outputs.append(value)
    return Session(serialised(model))


def _stored_as(graph: Graph, name: str, values: np.ndarray) -> np.ndarray:
    """TFLite's signed values as the ONNX file holds that tensor."""
    unsigned = graph.value(graph.makers[name].input[2]).dtype == np.uint8
    return np.ascontiguousarray(values.view(np.uint8) ^ 128 if unsigned else values)


def _as_pixels(x: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The nearest input that a camera can give, normalised and as its bytes."""
    pixels = (255 * (x.transpose(0, 2, 3, 1) * std + mean)).round().clip(0, 255)
    normalised = np.ascontiguousarray(((pixels / 255 - mean) / std).transpose(0, 3, 1, 2), np.float32)
    return normalised, pixels.astype(np.uint8)
