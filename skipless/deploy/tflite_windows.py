"""The TFLite forms of the operators on feature maps: convolutions, pools and resizing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from skipless.deploy.flatbuffer import Value
from skipless.deploy.graphs import Node, attributes
from skipless.deploy.layouts import channels_last
from skipless.deploy.tflite_writer import Operator, Settings, Writer

SAME, VALID = 0, 1
NHWC = channels_last(4)


def can_split(settings: Settings) -> bool:
    centred = list(settings.get("pads", [0] * 4)) == [side // 2 for side in settings["kernel_shape"]] * 2
    odd = all(side % 2 for side in settings["kernel_shape"]) and len(settings["kernel_shape"]) == 2
    return centred and odd and not settings.get("ceil_mode") and max(settings.get("strides", [1])) > 1


def _on_maps(write: Callable[[Writer, Node, Value, Value, Settings], Value], own_scale: bool = False) -> Operator:
    """`write` gets its input and output as NHWC maps; those of a sequence are one pixel high."""

    def operator(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
        if (rank := len(x.shape)) not in (3, 4):
            raise writer.cannot(node, "it is not on a feature map or a sequence")
        x, order = writer.laid(x, channels_last(rank)), channels_last(rank)
        y, fused = writer.result(node, order) if own_scale else (writer.new(node.output[0], order, x), {})
        if rank == 4:
            return write(writer, node, x, y, settings | {"fused": fused})
        lifted: Settings = {
            name: [1, *settings[name]] for name in ("kernel_shape", "strides", "dilations") if name in settings
        }
        lifted["pads"] = [pad for side in settings.get("pads", (0, 0)) for pad in (0, side)]
        wide, made = (replace(writer.beside(each, "map", (1, 1, *each.shape[1:])), order=NHWC) for each in (x, y))
        return writer.reshape(
            write(writer, node, writer.reshape(x, wide), made, settings | lifted | {"fused": fused}), y
        )

    return operator


def _window(
    writer: Writer, node: Node, x: Value, y: Value, kernel: Sequence[int], settings: Settings, explicit: bool = False
) -> tuple[Value, Settings]:
    """The input, padded if `explicit` or if TFLite's own padding differs, and the window's options."""
    strides = writer.strides.get(node.output[0]) or settings.get("strides", (1, 1))
    dilations, pads, sides = settings.get("dilations", (1, 1)), settings.get("pads", (0,) * 4), y.shape[1:3]
    if settings.get("auto_pad") == b"SAME_LOWER":
        raise writer.cannot(node, "only windows with explicit or upper padding can")
    options, wanted, same = {"strideH": strides[0], "strideW": strides[1]}, [], not explicit
    for axis in (0, 1):
        total = max(0, (sides[axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - x.shape[1 + axis])
        before = total // 2 if settings.get("auto_pad") == b"SAME_UPPER" else pads[axis]
        same &= before == total // 2 and sides[axis] == math.ceil(x.shape[1 + axis] / strides[axis])
        wanted.append((before, max(0, total - before)))
    if same or not any(map(any, wanted)):
        return x, options | {"padding": SAME if same else VALID}
    return writer.padded(x, [(0, 0), *wanted, (0, 0)], node.op_type == "MaxPool"), options | {"padding": VALID}


def _kernel(writer: Writer, node: Node) -> tuple[np.ndarray, np.ndarray]:
    weight, scales = writer.weights(node, 1)
    return weight if weight.ndim == 4 else weight[:, :, None], scales


def _conv(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    (weight, scales), dilations = _kernel(writer, node), settings.get("dilations", (1, 1))
    bias = writer.bias(node, x, scales, len(weight))
    x, options = _window(writer, node, x, y, weight.shape[2:], settings)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1], **settings["fused"]}
    if weight.shape[1] == 1 < x.shape[3]:
        inputs = [x.index, writer.out.constant(weight.transpose(1, 2, 3, 0), scales, 3), bias]
        options["depthMultiplier"] = len(weight) // x.shape[3]
        return writer.out.operate("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", **options)
    inputs = [x.index, writer.out.constant(weight.transpose(0, 2, 3, 1), scales), bias]
    return writer.out.operate("CONV_2D", inputs, y, "Conv2D", **options)


def _transposed_conv(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    """What TFLite's own padding does not cut off the whole output is sliced off."""
    (weight, scales), strides, starts = _kernel(writer, node), settings.get("strides", (1, 1)), settings.get("pads")
    whole = [(side - 1) * step + k for side, step, k in zip(x.shape[1:3], strides, weight.shape[2:], strict=True)]
    ranges = [(start, start + side, 1) for start, side in zip(starts or (0, 0), y.shape[1:3], strict=False)]
    if max(settings.get("dilations", [1])) > 1 or any(
        end > side for (_, end, _), side in zip(ranges, whole, strict=True)
    ):
        raise writer.cannot(node, "it is dilated, or its output is padded beyond the kernel's reach")
    same = all(
        end - start == side * step and start == (full - side * step) // 2
        for (start, end, _), side, step, full in zip(ranges, x.shape[1:3], strides, whole, strict=True)
    )
    made = y if same or list(y.shape[1:3]) == whole else writer.beside(y, "whole", (1, *whole, y.shape[3]))
    kernel, bias = writer.out.constant(weight.transpose(1, 2, 3, 0), scales), writer.bias(node, x, scales, y.shape[3])
    options = {"padding": SAME if same else VALID, "strideH": strides[0], "strideW": strides[1], **settings["fused"]}
    inputs = [writer.out.integers(made.shape), kernel, x.index, bias]
    writer.out.operate("TRANSPOSE_CONV", inputs, made, "TransposeConv", **options)
    return y if made is y else writer.sliced(made, [(0, 1, 1), *ranges, (0, y.shape[3], 1)], y)


def _pool(writer: Writer, op: str, x: Value, y: Value, kernel: Sequence[int], options: Settings) -> Value:
    return writer.out.operate(op, [x.index], y, "Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **options)


def _max_pool(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    kernel = settings["kernel_shape"]
    if max(settings.get("dilations", [1])) > 1:
        raise writer.cannot(node, "TFLite's pools have no dilation")
    if writer.split_pools and can_split(attributes(node)):
        dense = writer.beside(x, "dense")
        _pool(writer, "MAX_POOL_2D", x, dense, kernel, {"padding": SAME, "strideH": 1, "strideW": 1})
        if (conv := _pointwise_after(writer, node)) is not None:  # Its stride subsamples for nothing.
            writer.strides[conv.output[0]] = settings["strides"]
            writer.unlike.add(dense.index)
            return dense
        strides = dict(zip(("strideH", "strideW"), settings["strides"], strict=True))
        return _pool(writer, "MAX_POOL_2D", dense, y, (1, 1), {"padding": VALID, **strides})
    x, options = _window(writer, node, x, y, kernel, settings)
    return _pool(writer, "MAX_POOL_2D", x, y, kernel, options)


def _pointwise_after(writer: Writer, node: Node) -> Node | None:
    """The 1×1 convolution of stride 1 that alone reads this node, if there is one."""
    if (reader := writer.consumer(node)) is None or reader.op_type != "Conv":
        return None
    settings, kernel = attributes(reader), writer.weights(reader, 1)[0].shape[2:]
    plain = kernel == (1, 1) and max(settings.get("strides", [1])) == 1 and not any(settings.get("pads", ()))
    return reader if plain else None


def _average_pool(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    """TFLite's own padding is left out of an average, and an explicit one counts."""
    counts_padding = bool(settings.get("count_include_pad") and any(settings.get("pads", ())))
    padded, options = _window(writer, node, x, y, settings["kernel_shape"], settings, explicit=counts_padding)
    if settings.get("ceil_mode") or (padded is not x and not counts_padding):
        raise writer.cannot(node, "its windows at the edges average over fewer values than TFLite's can")
    return _pool(writer, "AVERAGE_POOL_2D", padded, y, settings["kernel_shape"], options)


def _resize(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    mode, grid = settings.get("mode", b"nearest"), settings.get("coordinate_transformation_mode", b"half_pixel")
    options = {"alignCorners": grid == b"align_corners", "halfPixelCenters": grid.endswith(b"half_pixel")}
    whole = all(new % old == 0 for new, old in zip(y.shape, x.shape, strict=True))
    floors = grid == b"asymmetric" and settings.get("nearest_mode") == b"floor"
    inputs = [x.index, writer.out.integers(y.shape[1:3])]
    if y.shape[3] == x.shape[3] and mode == b"linear" and (grid == b"asymmetric" or any(options.values())):
        return writer.out.operate("RESIZE_BILINEAR", inputs, y, "ResizeBilinear", **options)
    if y.shape[3] == x.shape[3] and mode == b"nearest" and (floors or (whole and options["halfPixelCenters"])):
        return writer.out.operate("RESIZE_NEAREST_NEIGHBOR", inputs, y, "ResizeNearestNeighbor")
    raise writer.cannot(node, f"it resizes by {mode.decode()} on the grid {grid.decode()}")


def _depth_to_space(writer: Writer, node: Node, x: Value, y: Value, settings: Settings) -> Value:
    if settings.get("mode") == b"CRD":
        raise writer.cannot(node, "its channels are in PyTorch's order")
    # Vela leaves TFLite's own operator on the CPU. Each run of channels holds one row of every block.
    (_, height, width, channels), block, rows = x.shape, settings["blocksize"], []
    for start in range(0, channels, run := channels // block):
        ranges = [(0, 1, 1), (0, height, 1), (0, width, 1), (start, start + run, 1)]
        row = writer.sliced(x, ranges, writer.beside(x, "run", (1, height, width, run)))
        rows.append(writer.reshape(row, writer.beside(x, "row", (1, height, *y.shape[2:]))).index)
    joined = writer.beside(x, "rows", (1, height, block * y.shape[2], y.shape[3]))
    return writer.reshape(writer.out.operate("CONCATENATION", rows, joined, "Concatenation", axis=2), y)


def _hard_sigmoid(writer: Writer, node: Node, x: Value, settings: Settings) -> Value:
    """The output's range, 0 to 1, does the clipping."""
    if len(x.shape) != 4:
        raise writer.cannot(node, "it is not on a feature map")
    x = writer.laid(x, NHWC)
    gains, shifts = (np.full(x.shape[3], settings.get(*setting)) for setting in (("alpha", 0.2), ("beta", 0.5)))
    return writer.affine(x, gains, shifts, writer.beside(x, node.name, like=replace(x, scale=1 / 255, zero_point=-128)))


OPERATORS: dict[str, Operator] = {
    "Conv": _on_maps(_conv, own_scale=True),
    "ConvTranspose": _on_maps(_transposed_conv, own_scale=True),
    "MaxPool": _on_maps(_max_pool),
    "AveragePool": _on_maps(_average_pool),
    "Resize": _on_maps(_resize),
    "DepthToSpace": _on_maps(_depth_to_space),
    "HardSigmoid": _hard_sigmoid,
}
