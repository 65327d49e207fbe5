"""Reading the traced nodes between a fork and its last join as a circuit.

Scales, shifts and activations are measured by running them, so it does not matter how a model spells them.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torchvision.ops import Permute

from skipless.graph import operators as ops
from skipless.graph.operators import is_a, is_never_negative, is_per_channel, label
from skipless.graph.trace import layer, readers, section, sources
from skipless.nn.convs import pair
from skipless.nn.nonlinearities import DynamicOp, Gate, Normaliser, activation_in, compose, known_activation
from skipless.rewrite.circuit import Pair, Sum, Value, Window, centred_kernel
from skipless.rewrite.views import Planes, Unreadable, View

FAR = 4096.0  # Keeps the shift's rounding error out of a measured scale.


class Reader:
    def __init__(self, graph: fx.GraphModule, like: Tensor) -> None:
        self.graph, self.like, self.interpreter = graph, like, fx.Interpreter(graph)
        self.views: dict[fx.Node, View] = {}
        self.open: dict[fx.Node, Value] = {}  # Values whose nonlinearity a node's only reader may still add to.

    def read(self, fork: fx.Node, nodes: list[fx.Node]) -> tuple[Value, Sum]:
        """The input, and what the last of these nodes makes of it."""
        _, channels, *size = fork.meta["shape"]
        start = Value(channels, pair(tuple(size)), signed_input=not is_never_negative(fork))
        self.views[fork] = View(Sum.of(start, self.like))
        for node in nodes:
            view = self._view(node)
            shared = len(readers(node)) > 1 and node is not nodes[-1]
            self.views[node] = View(view.sum.computed(), view.places) if shared and not view.sum.selects else view
        return start, self._plain(nodes[-1]).sum

    def scale_and_shift(self, node: fx.Node, axis: int = 1) -> tuple[Tensor, Tensor]:
        shift = self._answers(node, axis, 0.0)
        return (self._answers(node, axis, FAR) - shift) / FAR, shift

    def _view(self, node: fx.Node) -> View:
        source = sources(node)[0]
        if node.meta["no_op"] and source in self.open and len(readers(source)) == 1:
            self.open[node] = self.open[source]
        if node.meta["no_op"]:
            return self.views[source]
        if is_a(node, ops.MOVING):
            view = self.views[source]
            return View(view.sum, self._call(node, copy.deepcopy(view.numbered())))
        rules: list[tuple[bool, Callable[[fx.Node], Sum]]] = [
            (is_per_channel(node), self._affine),
            (is_a(node, ops.ADD | ops.SUBTRACT), self._added),
            (is_a(node, ops.CONCATENATE), self._concatenated),
            (is_a(node, ops.CONV | {"linear"}) and len(sources(node)) == 1, self._convolved),
            (is_a(node, {"avgpool2d", "maxpool2d"}), self._pooled),
            (is_a(node, ops.ACTIVATION | ops.NORMALISING) or isinstance(layer(node), DynamicOp), self._activated),
        ]
        for applies, rule in rules:
            if applies:
                made = View.of(rule(node), axis := self._planes(source).axis)
                if (*made.sum.size,) != tuple(
                    side for at, side in enumerate(node.meta["shape"]) if at not in (0, axis)
                ):
                    raise Unreadable(f"{label(node)} is not padded so as to keep the map's size")
                return made
        raise Unreadable(f"it holds {label(node)}")

    def _arguments(self, node: fx.Node, *inputs: Any) -> tuple[Any, Any]:
        given = dict(zip(sources(node), inputs, strict=True))
        return fx.map_arg((node.args, node.kwargs), lambda each: given[each] if each in given else each.meta["value"])

    def _call(self, node: fx.Node, *inputs: Any) -> Any:
        return getattr(self.interpreter, node.op)(node.target, *self._arguments(node, *inputs))

    def _planes(self, node: fx.Node) -> Planes:
        return self.views[node].planes()

    def _plain(self, node: fx.Node) -> Planes:
        if (planes := self._planes(node)).padding:
            raise Unreadable(f"{label(node)} pads for something other than a convolution")
        return planes

    def _answers(self, node: fx.Node, axis: int, *levels: float) -> Tensor:
        """Each channel's output when the node's inputs are constant at these levels."""
        inputs = [
            self.like.new_full(each.meta["shape"], level) for each, level in zip(sources(node), levels, strict=True)
        ]
        return self._call(node, *inputs).movedim(axis, 1)[0, :, 0, 0]

    def _affine(self, node: fx.Node) -> Sum:
        planes = self._plain(sources(node)[0])
        scale, shift = self.scale_and_shift(node, planes.axis)
        return planes.sum.affine(scale, None if is_a(node, ops.SCALING) else shift)

    def _added(self, node: fx.Node) -> Sum:
        first, second = (self._plain(source).sum for source in sources(node))
        if (first.channels, first.size) != (second.channels, second.size):
            raise Unreadable(f"{label(node)} adds tensors of different shapes")
        axis = self._plain(sources(node)[0]).axis
        signs = self._answers(node, axis, 1.0, 0.0), self._answers(node, axis, 0.0, 1.0)
        return first.affine(signs[0], None) + second.affine(signs[1], None)

    def _concatenated(self, node: fx.Node) -> Sum:
        sums = []
        for part in ops.concatenated(node):
            if part.meta["reads_values"]:
                sums.append(self._plain(part).sum)
            else:
                sums.append(Sum([], part.meta["value"][0, :, 0, 0], pair(node.meta["shape"][2:]), True))
        # A wide layer that only places channels is cheaper with a 1×1 kernel.
        placed = [each if all(term.pointwise for term in each.terms) else each.computed() for each in sums]
        return functools.reduce(Sum.beside, placed)

    def _settings(self, node: fx.Node, **defaults: Any) -> list[Any]:
        """The arguments after the input, or the layer's attributes of those names."""
        if (module := layer(node)) is not None:
            return [getattr(module, name, default) for name, default in defaults.items()]
        args, kwargs = self._arguments(node, None)
        given = defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs
        return [given[name] for name in defaults]

    def _convolved(self, node: fx.Node) -> Sum:
        planes = self._planes(sources(node)[0])
        weight, bias, stride, margins, dilation, groups, mode = self._settings(
            node, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"
        )
        if (weight.ndim == 2) != (planes.axis == 3):
            raise Unreadable(f"{label(node)} does not work on the channels")
        weight, dilation = weight if weight.ndim == 4 else weight[:, :, None, None], _both(dilation)
        if isinstance(margins, str):
            margins = [
                step * (side - 1) // 2 * (margins == "same")
                for step, side in zip(dilation, weight.shape[2:], strict=True)
            ]
        weight, dilation = centred_kernel(weight.detach(), dilation, _offsets(planes, margins))
        window = Window(_both(stride), dilation, None if weight.shape[2:] == (1, 1) else planes.padding or mode)
        return planes.sum.convolved(weight, bias, groups, window)

    def _pooled(self, node: fx.Node) -> Sum:
        planes = self._planes(sources(node)[0])
        kernel, stride, margins = self._settings(node, kernel_size=None, stride=None, padding=0)
        kernel, stride, offsets = _both(kernel), _both(stride or kernel), _offsets(planes, margins)
        if not is_a(node, ops.AVERAGE):
            return _largest(planes.sum, kernel, offsets).resampled(stride)
        if kernel == stride and offsets == (0, 0) and not planes.padding:
            return planes.sum.resampled(stride, averages=True)
        window = Window(stride, padding=planes.padding or "zeros")
        return planes.sum.filtered(self.like.new_full(kernel, 1 / (kernel[0] * kernel[1])), offsets, window)

    def _activated(self, node: fx.Node) -> Sum:
        source = sources(node)[0]
        planes, module = self._plain(source), layer(node)
        if is_a(node, ops.ACTIVATION):
            if (part := activation_of(node)) is None:
                raise Unreadable(f"it holds {label(node)}, an activation that skipless does not know")
        else:
            if not isinstance(module, DynamicOp):
                module = Normaliser(label(node), section(self.graph, [source], node), planes.sum.size)
            part = copy.deepcopy(module)
            if planes.axis == 3:
                part.inner = nn.Sequential(Permute([0, 2, 3, 1]), part.inner, Permute([0, 3, 1, 2]))
            if isinstance(part, Gate):
                part.channels = planes.sum.channels
        value = self.open.get(source) if len(readers(source)) == 1 else None
        if value is None or not (isinstance(part, DynamicOp) or activation_in(compose(value.parts)) is None):
            value = planes.sum.as_value()
        value.parts.append(part)
        self.open[node] = value
        return Sum.of(value, self.like)


def activation_of(node: fx.Node) -> nn.Module | None:
    if isinstance(module := layer(node), nn.PReLU):
        return copy.deepcopy(module)
    assert node.graph.owning_module is not None
    return known_activation(section(node.graph.owning_module, sources(node), node))


def _largest(x: Sum, kernel: Pair, offsets: Pair) -> Sum:
    """Max pooling at every pixel, one neighbour at a time: max(a, b) = b + relu(a − b)."""
    window = Window(padding="replicate")
    for axis, (side, offset) in enumerate(zip(kernel, offsets, strict=True)):
        shape = (3, 1) if axis == 0 else (1, 3)
        for neighbour in [2] * (side - 1 + offset) + [0] * -offset:
            x = x if x.selects else x.computed()
            taps, corner = torch.eye(3), (-1, 0) if axis == 0 else (0, -1)
            excess = x.filtered((taps[neighbour] - taps[1]).view(shape), corner, window).as_value([nn.ReLU()])
            x = x + Sum.of(excess, x.bias)
    return x


def _both(value: Any) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    return values[0], values[-1]


def _offsets(planes: Planes, margins: Any) -> Pair:
    top, left = _both(margins)
    return planes.offsets[0] - top, planes.offsets[1] - left
