"""What the quantiser needs to know of a float graph's tensors, measured in one pass over the inputs."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional as F

from skipless.deploy.graphs import Graph, Node, attributes
from skipless.deploy.runtime import Session

ROWS = 3072  # Patches for each layer.
MOST_FEATURES = 576  # Correlations are kept within runs of so many of a filter's weights.
BATCH_VALUES = 300_000  # In the inputs whose tensors are all held at once.


@dataclass
class Extremes:
    lows: np.ndarray  # For each input and channel.
    highs: np.ndarray
    pixels: int


@dataclass
class Moments:
    """Of the patches that a layer reads, for each run of its input channels."""

    sums: Tensor  # Runs × features.
    products: Tensor
    count: int

    def divide(self, scales: np.ndarray) -> None:
        """As if each channel had been divided by its scale."""
        each = torch.from_numpy(scales).repeat_interleave(self.sums.numel() // len(scales)).view_as(self.sums)
        self.sums, self.products = self.sums / each, self.products / (each[:, :, None] * each[:, None])


@dataclass
class Calibration:
    extremes: dict[str, Extremes]
    moments: dict[str, Moments]  # By the layers' outputs.


def calibrate(graph: Graph, inputs: Sequence[np.ndarray], tensors: Collection[str], layers: list[Node]) -> Calibration:
    """The extremes of these tensors, and the moments of these convolutions and linear layers."""
    names = list(dict.fromkeys([*tensors, *(node.input[0] for node in layers)]))
    outputs, own = graph.model.graph.output, len(graph.outputs)
    outputs.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names if name not in graph.outputs
    )
    session, order = Session(graph.model.SerializeToString()), [value.name for value in outputs]
    del outputs[own:]
    lows, highs = ({name: list[np.ndarray]() for name in tensors} for _ in range(2))
    moments: dict[str, Moments] = {}
    generator, size = torch.Generator().manual_seed(0), max(1, BATCH_VALUES // inputs[0].size)
    for batch in itertools.batched(inputs, size, strict=False):
        values = dict(zip(order, zip(*session.each(batch), strict=True), strict=True))
        for name in tensors:
            for y in values[name]:
                planes = np.moveaxis(y, 1, 0).reshape(y.shape[1], -1) if y.ndim > 1 else y.reshape(1, -1)
                lows[name].append(planes.min(1))
                highs[name].append(planes.max(1))
        for node in layers:
            rows = _patches(graph, node, values[node.input[0]], math.ceil(ROWS / len(inputs)), generator)
            if (known := moments.get(node.output[0])) is None:
                moments[node.output[0]] = Moments(rows.sum(1), rows.mT @ rows, rows.shape[1])
            else:
                known.sums += rows.sum(1)
                known.products.baddbmm_(rows.mT, rows)
                known.count += rows.shape[1]
    pixels = {name: math.prod(graph.shapes.get(name, ())[2:]) for name in tensors}
    return Calibration(
        {name: Extremes(np.stack(lows[name]), np.stack(highs[name]), pixels[name]) for name in tensors}, moments
    )


def _patches(graph: Graph, node: Node, values: Sequence[np.ndarray], count: int, generator: torch.Generator) -> Tensor:
    """Runs × samples × features, with up to `count` samples from each input."""
    x, settings = torch.from_numpy(np.concatenate(values)), attributes(node)
    if node.op_type == "Conv":
        kernel, (top, left, bottom, right) = graph.shapes[node.input[1]][2:], settings.get("pads", (0,) * 4)
        x = F.pad(x, (left, right, top, bottom)) if top or left or bottom or right else x
        for axis, side, step in zip((2, 3), kernel, settings.get("dilations", (1, 1)), strict=True):
            x = x.unfold(axis, min(x.shape[axis], (side - 1) * step + 1), 1)[..., ::step]
        places = torch.randperm(x.shape[2] * x.shape[3], generator=generator)[:count]
        x = x[:, :, places // x.shape[3], places % x.shape[3]].transpose(1, 2).flatten(0, 1)
    channels, taps, groups = x.shape[1], x[0, 0].numel(), settings.get("group", 1)
    own = channels // groups
    run = max(size for size in range(1, own + 1) if own % size == 0 and (size * taps <= MOST_FEATURES or size == 1))
    return x.reshape(len(x), channels // run, run * taps).transpose(0, 1)
