"""Writing a network as one checked ONNX file."""

import json
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from skipless.deploy.editing import serialised
from skipless.deploy.interface import Interface, WithInterface
from skipless.deploy.lowering import lower
from skipless.deploy.runtime import Session
from skipless.errors import InputError, first_line
from skipless.files import write_bytes
from skipless.graph.trace import check_arguments, check_runs
from skipless.memory import release_memory
from skipless.nn.folding import folded_copy
from skipless.nn.modes import EXACT, frozen_copy, noise_like, relative_error, tensors_in

OPSETS = range(11, 21)
DEFAULT_OPSET = 13
OLDEST_FROM_TORCH = 18
FORMAT_VERSION = 1
FAINTEST = 1e-3  # A sigmoid that is nearly 0 on noise is not computed to many digits.
WORST_ERROR = 10 * EXACT


@dataclass(frozen=True)
class Exported:
    content: bytes
    opset: int
    error: float  # ONNX Runtime's largest difference from PyTorch, relative to the largest output.


def export_onnx(model: nn.Module, example: Tensor, path: str | Path, opset: int = DEFAULT_OPSET) -> Path:
    """Write `model` as one file for inputs shaped like `example`, if ONNX Runtime gives what PyTorch does."""
    write_bytes(path, to_onnx(model, example, opset).content)
    return Path(path)


def check_opset(opset: int) -> None:
    if opset not in OPSETS:
        raise InputError(f"Opset {opset} is not supported. Choose one from {OPSETS[0]} to {OPSETS[-1]}.")


def to_onnx(
    model: nn.Module, example: Tensor, opset: int = DEFAULT_OPSET, about: Mapping[str, Any] | None = None
) -> Exported:
    """The checked file, with BatchNorm folded and each entry of `about` as JSON in its metadata."""
    check_opset(opset)
    check_arguments(model, example)
    probe = noise_like(example.float().cpu()).contiguous()
    reference = frozen_copy(model).float().cpu()
    expected = tensors_in(check_runs(reference, probe))
    network, given, interface = folded_copy(reference), probe, Interface.in_about(about or {})
    if interface is not None:
        network, given = WithInterface(network, interface).eval(), interface.as_given(probe).contiguous()
    exported = _exported(network, given, len(expected), max(opset, OLDEST_FROM_TORCH))
    lower(exported, opset)
    if interface is not None:
        _rename(exported.graph, (interface.input_name, *interface.output_names))
    exported.producer_name, exported.producer_version = "skipless", None
    metadata = {"format_version": FORMAT_VERSION, **(about or {})}
    exported.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    content = serialised(exported)
    del exported, reference, network
    release_memory()
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"The network does not fit opset {opset}: {first_line(error)}. Choose a later opset."
        ) from error
    difference = relative_error([torch.from_numpy(y) for y in Session(content).run(probe.numpy())], expected, FAINTEST)
    if difference > WORST_ERROR:
        raise InputError(
            f"ONNX Runtime and PyTorch differ by {difference:.2g} of the largest output, so nothing was written. "
            f"Check the network for NaN and randomness in eval mode, or try opset {OLDEST_FROM_TORCH}."
        )
    return Exported(content, opset, difference)


def _rename(graph: ir.Graph, names: tuple[str, ...]) -> None:
    """Give the input and the outputs these names, which no other tensor may then have."""
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        if value.name in names:
            value.name = f"{value.name}.inner"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name


def _exported(model: nn.Module, probe: Tensor, outputs: int, opset: int) -> ir.Model:
    names = ["logits"] if outputs == 1 else [f"output{number}" for number in range(outputs)]
    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model.to(memory_format=torch.contiguous_format),
                (probe,),
                input_names=["input"],
                output_names=names,
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f"{type(model).__name__} cannot be written as ONNX: {cause}. Replace that operation."
        ) from error
    finally:
        chatter.setLevel(level)
    assert program is not None
    return program.model
