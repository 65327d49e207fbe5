"""What whoever integrates a model needs: its preprocessing, classes and scales, and a golden input with its output."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from skipless.data.preprocessing import Preprocessing
from skipless.deploy.graphs import Graph
from skipless.deploy.runtime import Session, require_npu_extra
from skipless.files import as_json

FORMAT_VERSION = 1
FOLDER = "handover"
ONNX_FILE, INT8_FILE, TFLITE_FILE, VELA_FILE = "model.onnx", "model.int8.onnx", "model.tflite", "model_vela.tflite"
TEACHER_TFLITE_FILE, RKNN_FILE = "teacher.tflite", "model.rknn"
FIRMWARE_FOLDER = "firmware"
RUNNABLE = (ONNX_FILE, INT8_FILE, TFLITE_FILE)


def golden_pixels(preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Made-up waves, different in each channel and direction. A training image might not be the user's to pass on."""
    channels, height, width = Preprocessing.from_dict(dict(preprocessing)).shape
    rows, columns, planes = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j, 1 : channels + 1]
    waves = np.sin(5 * rows * planes + 9 * columns**2) + np.cos(23 * rows * columns + 2 * planes)
    return (127.5 + 55 * waves).astype(np.uint8)[None]


def normalised(pixels: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    planes = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    return Preprocessing.from_dict(dict(preprocessing)).normalise(planes).contiguous().numpy()


def bundle(files: Mapping[str, bytes], about: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, bytes]:
    """The bundle's own files, for those of `files` that can be run. `sizes` are the memories that firmware needs."""
    preprocessing = about["preprocessing"]
    pixels = golden_pixels(preprocessing)
    arrays, models = {"pixels.npy": pixels}, {}
    for name in filter(files.__contains__, RUNNABLE):
        run = _run_tflite if name == TFLITE_FILE else _run_onnx
        models[name] = ends = run(files[name], pixels, normalised(pixels, preprocessing))
        for end, facts in ends.items():
            arrays[golden := f"{name}.{end}.npy"] = values = facts.pop("values")
            facts |= {"dtype": values.dtype.name, "shape": values.shape, "golden": golden}
    description = {"format_version": FORMAT_VERSION, **about, "golden_pixels": "pixels.npy", "models": models}
    written = {name: _npy(values) for name, values in arrays.items()}
    written["handover.json"] = as_json(description | dict(sizes))
    if TFLITE_FILE in files:
        from skipless.deploy.firmware import firmware_files  # Needs the extra `npu`.

        firmware = firmware_files(files[TFLITE_FILE], arrays[f"{TFLITE_FILE}.input.npy"], preprocessing, sizes)
        written |= {f"{FIRMWARE_FOLDER}/{name}": content for name, content in firmware.items()}
    return {f"{FOLDER}/{name}": content for name, content in written.items()}


def _run_onnx(content: bytes, pixels: np.ndarray, x: np.ndarray) -> dict[str, dict[str, Any]]:
    graph, session = Graph(content), Session(content)
    x = pixels if "uint8" in session.input.type else x
    layout = "NHWC" if x is pixels or (session.interface and session.interface.channels_last) else "NCHW"
    ends = _ends(
        {"name": graph.inputs[0], "layout": layout, "values": session.as_given(x)}, graph.outputs, session.run(x)
    )
    beside = (
        graph.readers[graph.inputs[0] + "_normalised" * (x is pixels)][0],
        *map(graph.makers.__getitem__, graph.outputs),
    )
    for facts, node in zip(ends.values(), beside, strict=True):
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = map(graph.value, node.input[1:])
            facts[f"inner_{zero_point.dtype.name}"] = {"scale": scale.item(), "zero_point": zero_point.item()}
    return ends


def _run_tflite(content: bytes, pixels: np.ndarray, x: np.ndarray) -> dict[str, dict[str, Any]]:
    require_npu_extra()
    from skipless.deploy.interpreter import LiteSession  # Of the extra `npu`.

    lite = LiteSession(content)
    x = pixels if lite.input["dtype"] == np.uint8 else lite.encoded(x)
    names = [output["name"] for output in lite.outputs]
    ends = _ends({"name": lite.input["name"], "layout": "NHWC", "values": x}, names, lite.run_all(x))
    for facts, details in zip(ends.values(), (lite.input, *lite.outputs), strict=True):
        facts["scale"], facts["zero_point"] = details["quantization"]
    return ends


def _ends(given: dict[str, Any], names: list[str], outputs: list[np.ndarray]) -> dict[str, dict[str, Any]]:
    """Under `input`, `output`, `output1` and so on."""
    named = enumerate(zip(names, outputs, strict=True))
    return {"input": given} | {f"output{number or ''}": {"name": name, "values": y} for number, (name, y) in named}


def _npy(values: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), np.ascontiguousarray(values), allow_pickle=False)
    return file.getvalue()
