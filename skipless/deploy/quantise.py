"""Static INT8 quantisation with ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from skipless.deploy.equalize import equalize_and_correct_bias, with_norms_as_convolutions
from skipless.deploy.graphs import Graph
from skipless.deploy.runtime import Session
from skipless.errors import InputError, first_line

OLDEST_OPSET = 13  # The first with a scale for each channel.
# TensorRT takes no zero points and no integer constants, and fuses a layer only if its output is left alone.
_SYMMETRIC = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,
    "OpTypesToExcludeOutputQuantization": ["Conv", "ConvTranspose", "Gemm", "MatMul"],
}


@dataclass(frozen=True)
class Quantised:
    content: bytes
    mends: str
    errors: dict[str, float]  # Of each way that was tried: squared, relative to the float outputs' variance.


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, inputs: Sequence[np.ndarray]) -> None:
        self.feeds = ({name: x} for x in inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def best_quantised(content: bytes, inputs: Sequence[np.ndarray], symmetric: bool = False) -> Quantised:
    """Calibrate on three quarters of the inputs, and keep the way that is closest to the float file on the rest."""
    fit, held = inputs[: len(inputs) - len(inputs) // 4], inputs[-max(1, len(inputs) // 4) :]
    content = with_norms_as_convolutions(content)
    ways = {
        "none": quantised(content, fit, symmetric),
        "equalised ranges, corrected biases": quantised(
            equalize_and_correct_bias(content, fit, 64 if symmetric else 127), fit, symmetric
        ),
    }
    wanted, *outputs = (np.stack([y[0] for y in Session(each).each(held)]) for each in (content, *ways.values()))
    errors = {
        way: float(np.square(y - wanted).mean() / (wanted.var() + 1e-20)) for way, y in zip(ways, outputs, strict=True)
    }
    best = min(errors, key=errors.__getitem__)
    return Quantised(ways[best], best, errors)


def quantised_for_timing(content: bytes, symmetric: bool = False) -> bytes:
    """Calibrated on noise, unless it is INT8 already: right in everything but its answers."""
    graph = Graph(content)
    if any(node.op_type == "QuantizeLinear" for node in graph.nodes):
        return content
    noise = list(Session(content).noise.values())
    if len(noise) != 1 or noise[0].dtype != np.float32:
        raise InputError("Vela needs a network with one float32 input, or one that is INT8 already. Give such a file.")
    return quantised(with_norms_as_convolutions(content), noise, symmetric)


def quantised(content: bytes, inputs: Sequence[np.ndarray], symmetric: bool = False) -> bytes:
    """Quantise-dequantise form: all unsigned or, if `symmetric`, all signed with zero points of 0.

    Only with unsigned activations does ONNX Runtime fuse a residual network whole on a CPU.
    """
    original, disabled = Graph(content), logging.root.manager.disable
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(content)
        logging.disable(logging.WARNING)  # Its advice on preprocessing goes to the root logger.
        try:
            quantization.quantize_static(
                source,
                result,
                _Reader(original.inputs[0], inputs),
                per_channel=True,
                reduce_range=symmetric,  # Signed weights within ±64 cannot saturate.
                activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
                extra_options={"ForceQuantizeNoInputCheck": True} | (_SYMMETRIC if symmetric else {}),
            )
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot quantise this network: {first_line(error)}. Deliver it as float."
            ) from error
        finally:
            logging.disable(disabled)
        model = onnx.load(result)
    if not symmetric:
        _make_weights_unsigned(model)
    # It adds its own name and every domain that it knows, which other tool chains stumble on.
    del model.opset_import[:], model.metadata_props[:]
    model.opset_import.extend(original.model.opset_import)
    model.metadata_props.extend(original.model.metadata_props)
    model.producer_name, model.producer_version = original.model.producer_name, ""
    return model.SerializeToString()


def _make_weights_unsigned(model: onnx.ModelProto) -> None:
    """The same values with a zero point of 128. On x86 without VNNI, sums of unsigned × signed bytes saturate."""
    stored = {name for node in model.graph.node if node.op_type == "DequantizeLinear" for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in stored and tensor.data_type == onnx.TensorProto.INT8:
            tensor.CopyFrom(
                numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor).view(np.uint8) ^ 128), tensor.name)
            )
