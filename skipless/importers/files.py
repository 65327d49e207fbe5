"""A model file as a network, checked against the file's own runtime."""

import functools
import importlib.util
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.deploy.export import export_onnx
from skipless.deploy.graphs import Graph
from skipless.deploy.interface import Interface
from skipless.deploy.loading import LARGEST_INPUT, LARGEST_TENSOR, is_channels_last, load_onnx
from skipless.deploy.runtime import Session
from skipless.errors import InputError, first_line, name_list
from skipless.graph.trace import CannotTrace, trace
from skipless.importers.onnx_network import to_network
from skipless.nn.modes import tensors_in
from skipless.rewrite.gates import with_products_as_layers

# How far an import's outputs may be from the file's, as a share of their size. It leaves out INT8's rounding.
FLOAT_ERROR, QUANTISED_ERROR = 1e-3, 0.25
PROBES = 7


@dataclass
class Imported:
    model: nn.Module
    interface: Interface
    about: dict[str, Any] = field(default_factory=dict)  # What the file states of its preprocessing and classes.


def import_file(path: Path, size: tuple[int, ...] | None = None, outputs: Sequence[str] = ()) -> Imported:
    graph, interface, about, runtime = (_tflite if path.suffix.lower() == ".tflite" else _onnx)(path, size, outputs)
    if interface.input_shape[:1] != (1,) or not 2 <= len(interface.input_shape) <= 4:
        raise InputError(
            f"{path} takes {'×'.join(map(str, interface.input_shape))}. Export it for a batch of one image, sequence "
            "or vector."
        )
    for name, shape in graph.shapes.items():  # Those that follow from the input, whatever the file says of them.
        if math.prod(shape) > (most := LARGEST_INPUT if name in graph.inputs else LARGEST_TENSOR):
            raise InputError(f"In {path}, {name} is over the limit of {most:,} values. Give a smaller network.")
    quantised = about.pop("quantised", False) or any(node.op_type.endswith("uantizeLinear") for node in graph.nodes)
    try:
        network, x = to_network(graph, interface), _probes(interface, about.get("preprocessing", {}))
        error_of = functools.partial(_error, x=x, run=runtime(), quantised=quantised)
        if (error := error_of(network)) > QUANTISED_ERROR and quantised:  # It may rely on clipping to its ranges.
            error = error_of(network := to_network(graph, interface, keeps_ranges=True))
    except InputError:
        raise
    except Exception as failure:
        raise InputError(f"{path} does not run: {first_line(failure)}. Check the file in its own runtime.") from failure
    if error > (QUANTISED_ERROR if quantised else FLOAT_ERROR):
        raise InputError(
            f"Imported, {path} differs from its own runtime by {error:.2g} of an output. Find the layer that differs "
            "with `outputs`, and end the network before it."
        )
    return Imported(
        with_products_as_layers(network, trace(network, x[:1]), x[:1], gates=False).eval(), interface, about
    )


def traceable(model: nn.Module, example: Tensor) -> nn.Module:
    """The model or, if torch.fx cannot follow its forward, the same network by way of ONNX."""
    try:
        trace(model, example)
    except CannotTrace as refusal:
        try:
            with tempfile.TemporaryDirectory() as folder:
                return import_file(export_onnx(model, example, Path(folder, "model.onnx"))).model
        except InputError:
            raise refusal from None
    return model


type Runtime = Callable[[np.ndarray], list[np.ndarray]]
type Source = tuple[Graph, Interface, dict[str, Any], Callable[[], Runtime]]  # The runtime is opened last.


def _onnx(path: Path, size: tuple[int, ...] | None, outputs: Sequence[str]) -> Source:
    loaded = load_onnx(path, size, outputs)
    graph = Graph(loaded.simplified)
    if len(graph.inputs) != 1:
        raise InputError(
            f"{path} takes {len(graph.inputs)} inputs ({name_list(graph.inputs)}), and skipless handles one."
        )
    session, shape = Session(loaded.given), graph.shapes[graph.inputs[0]]
    if session.input.type != "tensor(float)":
        raise InputError(f"The input of {path} is a {session.input.type}. Export it with a float32 input.")
    names = tuple(output.name for output in session.session.get_outputs())
    last = session.interface.channels_last if session.interface else is_channels_last(shape)
    session.interface = Interface(session.input.name, shape, last, names)
    stored = session.session.get_modelmeta().custom_metadata_map if graph.model.producer_name == "skipless" else {}
    about = {key: json.loads(stored[key]) for key in stored.keys() & {"preprocessing", *["classes"] * (not outputs)}}
    return graph, session.interface, about, lambda: session.run


def _tflite(path: Path, size: tuple[int, ...] | None, outputs: Sequence[str]) -> Source:
    if importlib.util.find_spec("ai_edge_litert") is None:
        raise InputError("A TFLite file needs LiteRT. Run pip install 'skipless[npu]'.")
    from skipless.importers.tflite_file import TFLiteSource

    source = TFLiteSource(path, outputs)
    if size is not None and source.interface.planar_shape[-len(size) :] != size:
        shown = "×".join(map(str, source.interface.input_shape))
        raise InputError(f"{path} takes a fixed {shown}. Drop `input_size`, or export it at that size.")
    # With INT8 weights alone, LiteRT quantises their inputs as it runs.
    quantised = any(map(source.translation.grid, range(len(source.translation.graph.tensors))))
    about = {"preprocessing": source.normalisation(), "quantised": quantised}
    return Graph(source.onnx), source.interface, about, lambda: source.session().predict


def _probes(interface: Interface, preprocessing: dict[str, Any]) -> Tensor:
    """Smooth like pictures, so that they stay within the ranges of a quantised file."""
    generator, (channels, *size) = torch.Generator().manual_seed(0), interface.planar_shape
    x = F.interpolate(torch.rand(PROBES, channels, 5, 5, generator=generator), size, mode="bilinear")
    x = x.lerp(torch.rand(x.shape, generator=generator), 0.1)
    mean, std = (torch.tensor(preprocessing.get(name) or [0.5]).view(-1, 1, 1) for name in ("mean", "std"))
    return (x - mean) / std


@torch.no_grad()
def _error(network: nn.Module, x: Tensor, run: Runtime, quantised: bool) -> float:
    """Of the worst output. A softmax amplifies rounding on some inputs, so a quantised file goes by the median one."""
    errors, floor = [], 1e-2 if quantised else 2e-4
    outputs = map(
        torch.cat, zip(*(map(torch.flatten, tensors_in(network(each.clone()))) for each in x.split(1)), strict=True)
    )
    for got, own in zip(outputs, zip(*map(run, x.numpy()[:, None]), strict=True), strict=True):
        wanted = torch.tensor(np.stack(own)).flatten(1)
        each = (got.reshape(wanted.shape) - wanted).norm(dim=1) / (wanted.norm(dim=1) + floor * len(wanted.T) ** 0.5)
        errors.append(each.nan_to_num(1e9).quantile(0.5 if quantised else 1.0).item())
    return max(errors)
