"""Assembling a torch.fx network from ONNX nodes. Feature maps stay NCHW, however the file lays them out."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from skipless.deploy.graphs import Graph


class Unsupported(Exception):
    """The reason, as the end of a sentence about a node."""


@dataclass(frozen=True)
class Held:
    node: fx.Node
    # For each of its axes, which of the ONNX tensor's it is; None for one of length 1 that makes a sequence a map.
    axes: tuple[int | None, ...]

    def axis(self, own: int) -> int:
        return self.axes.index(own % sum(axis is not None for axis in self.axes))


def as_map(rank: int) -> tuple[int | None, ...]:
    if rank not in (3, 4):
        raise Unsupported("it is not on a feature map or a sequence")
    return (0, 1, 2, 3) if rank == 4 else (0, 1, None, 2)


class NetworkBuilder:
    def __init__(self, source: Graph, keeps_ranges: bool) -> None:
        self.source, self.graph, self.root = source, fx.Graph(), nn.Module()
        self.keeps_ranges = keeps_ranges  # Whether a quantised tensor is clipped to its range.
        self.values: dict[str, Held] = {}
        self.arrays: dict[str, np.ndarray] = {}  # Constants that nodes have computed.
        self._counts = Counter[str]()
        self._laid: dict[tuple[Held, tuple[int | None, ...]], Held] = {}

    def array(self, name: str) -> np.ndarray:
        if name not in self.arrays and name not in self.source.constants:
            raise Unsupported(f"its input {name} is not a constant")
        return self.arrays[name] if name in self.arrays else self.source.value(name)

    def tensor(self, name: str) -> Tensor:
        return torch.tensor(self.array(name), dtype=torch.float32)

    def laid(self, x: Held, axes: tuple[int | None, ...]) -> Held:
        """The same tensor with its axes in this order."""
        if x.axes != axes and (x, axes) not in self._laid:
            node, own = x.node, [axis for axis in x.axes if axis is not None]
            if None in x.axes:
                node = self.graph.call_method("squeeze", (node, x.axes.index(None)))
            if own != (wanted := [axis for axis in axes if axis is not None]):
                node = self.graph.call_method("permute", (node, *map(own.index, wanted)))
            if None in axes:
                node = self.graph.call_method("unsqueeze", (node, axes.index(None)))
            self._laid[x, axes] = Held(node, axes)
        return self._laid.get((x, axes), x)

    def natural(self, x: Held) -> Held:
        return self.laid(x, tuple(range(sum(axis is not None for axis in x.axes))))

    def layer(self, module: nn.Module, x: Held) -> Held:
        self.root.add_module(name := self._name(type(module).__name__.lower().removesuffix("2d")), module)
        return Held(self.graph.call_module(name, (x.node,)), x.axes)

    def call(self, function: Callable[..., Any], x: Held, *arguments: Any) -> Held:
        return Held(self.graph.call_function(function, (x.node, *arguments)), x.axes)

    def operand(self, values: Tensor, like: Held) -> fx.Node | float:
        """A constant that broadcasts against this tensor as it is held."""
        if values.numel() == 1:
            return values.item()
        self.root.register_buffer(name := self._name("constant"), self.aligned(values, like).contiguous())
        return self.graph.get_attr(name)

    def aligned(self, values: Tensor, like: Held) -> Tensor:
        own = [axis for axis in like.axes if axis is not None]
        values = values.reshape((1,) * (len(own) - values.ndim) + values.shape).permute(own)
        return values.unsqueeze(like.axes.index(None)) if None in like.axes else values

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind]}"
