"""ONNX's operators with windows or weights, as torch layers."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skipless.deploy.graphs import Node
from skipless.importers.builder import Held, NetworkBuilder, Unsupported, as_map

type Settings = dict[str, Any]


def _on_map(builder: NetworkBuilder, node: Node, x: Held) -> tuple[Held, tuple[int, int], tuple[int, int]]:
    """The input as a map, with its size and that of the output."""
    before, after = (builder.source.shapes[name] for name in (node.input[0], node.output[0]))
    return builder.laid(x, as_map(len(before))), _both(before[2:]), _both(after[2:])


def _both(values: Sequence[int], first: int = 1) -> tuple[int, int]:
    """For the height and the width, from those of a map or a sequence."""
    return (values[0], values[1]) if len(values) == 2 else (first, values[0])


def _margins(
    settings: Settings, kernel: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The padding at the start of the height and the width, and what the last windows need at their ends."""
    strides, dilations = (_both(settings.get(name, (1, 1))) for name in ("strides", "dilations"))
    pads, auto = settings.get("pads", (0,) * 4), settings.get("auto_pad", b"NOTSET")
    starts, ends = list(_both(pads[: len(pads) // 2], 0)), []
    for at in (0, 1):
        total = max(0, (after[at] - 1) * strides[at] + (kernel[at] - 1) * dilations[at] + 1 - before[at])
        starts[at] = (total + (auto == b"SAME_LOWER")) // 2 if auto.startswith(b"SAME") else starts[at]
        reach = (kernel[at] - 1) * dilations[at] + 1
        even = (before[at] + 2 * starts[at] - reach) // strides[at] + 1 == after[at]  # It makes no other windows.
        ends.append(starts[at] if even else max(0, total - starts[at]))
    return _both(starts), _both(ends)


def _with_weights[L: nn.Module](builder: NetworkBuilder, node: Node, layer: L, weight: torch.Tensor, outputs: int) -> L:
    bias = builder.tensor(node.input[2]).flatten().expand(outputs) if any(node.input[2:]) else torch.zeros(outputs)
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias.clone())
    return layer


def conv(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    (x, before, after), weight = _on_map(builder, node, x), builder.tensor(node.input[1])
    weight, groups = weight if weight.ndim == 4 else weight[:, :, None], settings.get("group", 1)
    kernel, stride, dilation = map(
        _both, (weight.shape[2:], *(settings.get(n, (1, 1)) for n in ("strides", "dilations")))
    )
    starts, ends = _margins(settings, kernel, before, after)
    if starts != ends:
        x, starts = builder.call(F.pad, x, (starts[1], ends[1], starts[0], ends[0])), (0, 0)
    layer = nn.Conv2d(weight.shape[1] * groups, len(weight), kernel, stride, starts, dilation, groups, device="meta")
    return builder.layer(_with_weights(builder, node, layer, weight, len(weight)), x)


def transposed_conv(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    (x, before, after), weight = _on_map(builder, node, x), builder.tensor(node.input[1])
    if settings.get("auto_pad", b"NOTSET") != b"NOTSET" or max(settings.get("dilations", [1])) > 1 or weight.ndim != 4:
        raise Unsupported("it is dilated, of one dimension, or has no explicit padding")
    kernel, stride, groups = _both(weight.shape[2:]), _both(settings.get("strides", (1, 1))), settings.get("group", 1)
    starts = _both(settings.get("pads", (0,) * 4)[:2])
    extra = [after[at] - (before[at] - 1) * stride[at] - kernel[at] + 2 * starts[at] for at in (0, 1)]
    even = all(0 <= more < step for more, step in zip(extra, stride, strict=True))
    if not even:  # The whole output is made, and then cut.
        extra = [max(0, more - start) for more, start in zip(extra, starts, strict=True)]
    outputs, padding = weight.shape[1] * groups, starts if even else (0, 0)
    layer = nn.ConvTranspose2d(len(weight), outputs, kernel, stride, padding, _both(extra), groups, device="meta")
    y = builder.layer(_with_weights(builder, node, layer, weight, outputs), x)
    window = (slice(start, start + side) for start, side in zip(starts, after, strict=True))
    return y if even else builder.call(operator.getitem, y, (..., *window))


def linear(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    weight = builder.tensor(node.input[1])
    if weight.ndim != 2 or settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        raise Unsupported("it is no ordinary linear layer")
    weight = weight if settings.get("transB") else weight.T
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return builder.layer(_with_weights(builder, node, layer, weight, len(weight)), builder.natural(x))


def batch_norm(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    gamma, beta, mean, variance = map(builder.tensor, node.input[1:])
    x, rank = builder.natural(x) if len(x.axes) == 2 else _on_map(builder, node, x)[0], len(x.axes)
    norm = (nn.BatchNorm1d if rank == 2 else nn.BatchNorm2d)(len(gamma), settings.get("epsilon", 1e-5))
    norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var = gamma, beta, mean, variance
    return builder.layer(norm, x)


def pool(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    x, before, after = _on_map(builder, node, x)
    kernel, stride = _both(settings.get("kernel_shape", before)), _both(settings.get("strides", (1, 1)))
    starts, ends = _margins(settings, kernel, before, after)
    if "Average" in node.op_type and kernel == before and after == (1, 1) and not any(starts):
        return builder.layer(nn.AdaptiveAvgPool2d(1), x)
    if max(settings.get("dilations", [1])) > 1 or any(node.output[1:]):
        raise Unsupported("it is dilated, or gives indices")
    overhangs = any(end > start for start, end in zip(starts, ends, strict=True))
    if "Max" in node.op_type:
        layer: nn.Module = nn.MaxPool2d(kernel, stride, starts, ceil_mode=overhangs)
    else:
        layer = nn.AvgPool2d(kernel, stride, starts, overhangs, bool(settings.get("count_include_pad")))
    too_wide = any(2 * start > side for start, side in zip(starts, kernel, strict=True))  # For PyTorch's own padding.
    if too_wide or layer(torch.empty(1, 1, *before, device="meta")).shape[2:] != after:
        if "Max" not in node.op_type:
            raise Unsupported("it pads one side only")
        x = builder.call(F.pad, x, (starts[1], ends[1], starts[0], ends[0]), "replicate")
        layer = nn.MaxPool2d(kernel, stride)
    return builder.layer(layer, x)


def resize(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    before, after = (builder.source.shapes[name] for name in (node.input[0], node.output[0]))
    mode, grid = settings.get("mode", b"nearest"), settings.get("coordinate_transformation_mode", b"half_pixel")
    last = len(before) == 4 and before[1] != after[1] and before[3] == after[3]  # It resizes an NHWC map.
    x = builder.laid(x, (0, 3, 1, 2) if last else as_map(len(before)))
    size = _both(after[1:3] if last else after[2:])
    if mode == b"nearest":
        return builder.layer(nn.Upsample(size), x)
    if mode != b"linear" or not (grid == b"align_corners" or grid.endswith(b"half_pixel")):
        raise Unsupported(f"it resizes by {mode.decode()} on the grid {grid.decode()}")
    return builder.layer(nn.Upsample(size, mode="bilinear", align_corners=grid == b"align_corners"), x)


def depth_to_space(builder: NetworkBuilder, node: Node, x: Held, settings: Settings) -> Held:
    x, area = builder.laid(x, as_map(4)), math.prod([settings["blocksize"]] * 2)
    if settings.get("mode") != b"CRD" and builder.source.shapes[node.input[0]][1] > area:
        x = builder.layer(nn.ChannelShuffle(area), x)
    return builder.layer(nn.PixelShuffle(settings["blocksize"]), x)
