"""Every operator that the TFLite writer knows, in LiteRT, against the INT8 ONNX file and against PyTorch."""

import dataclasses
import tempfile
import uuid
from pathlib import Path

import networks
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from helpers import ETHOS, exported, noise
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from networks import conv_bn
from torch import nn
from torch.nn import functional as F

import skipless
from skipless.deploy.graphs import Graph
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.quantise import best_quantised, quantised, quantised_for_timing
from skipless.deploy.runtime import Session
from skipless.deploy.tflite import to_tflite
from skipless.deploy.tflite_check import check_tflite
from skipless.importers.onnx_network import to_network
from skipless.importers.tflite_file import TFLiteSource
from skipless.targets.target import open_target
from skipless.targets.vela import compile_with_vela
from skipless.zoo.cifar import CifarResNet


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


SIZES = pairs(7, 14)


class Then(nn.Module):
    """A convolution, whose output has both signs, and a function of that."""

    def __init__(self, function, *layers):
        super().__init__()
        self.conv, self.function, self.layers = nn.Conv2d(2, 4, 1), function, nn.ModuleList(layers)
        self.gain = nn.Parameter(torch.linspace(-1, 2, 4).view(4, 1, 1))

    def extra_repr(self):
        return str(uuid.uuid4())  # The tests remember exports by this text, which does not show the function.

    def forward(self, x):
        return self.function(self.conv(x), self) if self.function else self.layers[0](self.conv(x))


def assert_faithful(model, size, within=0.06):
    """Layer by layer to the INT8 file, and as a whole to PyTorch, with LiteRT's own kernels and its default ones."""
    model, inputs = networks.randomised(model), noise(2, 2, *size)
    int8 = quantised(exported(model, 2, *size), inputs)
    check_tflite(tflite := to_tflite(int8), int8, inputs)
    wanted = model(torch.tensor(inputs[0])).detach()
    wanted = wanted.movedim(1, -1) if wanted.ndim == 4 else wanted
    for lite in (LiteSession(tflite.content, "kept"), LiteSession(tflite.content)):
        got = lite.decoded(lite.run(lite.encoded(inputs[0])))
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=within * wanted.abs().max() + 0.02)
    with tempfile.TemporaryDirectory() as folder:  # The importer knows all that the writer does.
        (path := Path(folder, "model.tflite")).write_bytes(tflite.content)
        source = TFLiteSource(path, ())
    clips = any(node.op_type == "Clip" for node in Graph(int8).nodes)  # The file leaves that to a range.
    got = to_network(Graph(source.onnx), source.interface, keeps_ranges=clips)(torch.tensor(inputs[0])).detach()
    np.testing.assert_allclose(got, wanted, atol=within * wanted.abs().max() + 0.02)
    return tflite.content


def fits(size, kernel, padding, dilation=(1, 1)):
    return all(n + 2 * p > (k - 1) * d for n, k, p, d in zip(size, kernel, padding, dilation, strict=True))


@settings(max_examples=20)
@given(SIZES, pairs(1, 5), pairs(1, 4), pairs(0, 3), pairs(1, 3), st.sampled_from([(3, 1), (4, 2), (4, 4), (8, 4)]))
def test_convolutions(size, kernel, stride, padding, dilation, outputs_and_groups):
    assume(fits(size, kernel, padding, dilation))
    outputs, groups = outputs_and_groups
    assert_faithful(Then(None, nn.Conv2d(4, outputs, kernel, stride, padding, dilation, groups)), size)


@settings(max_examples=20)
@given(SIZES, pairs(1, 5), pairs(1, 4), pairs(0, 2), st.booleans())
@example((15, 15), (2, 2), (2, 2), (1, 1), True)  # The last window would start in the padding.
def test_max_pools(size, kernel, stride, padding, ceil_mode):
    padding = tuple(min(pad, side // 2) for pad, side in zip(padding, kernel, strict=True))
    assert_faithful(Then(None, nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode)), size)


@settings(max_examples=20)
@given(SIZES, pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans(), st.booleans())
@example((9, 9), (2, 2), (2, 2), (0, 0), True, False)  # ResNet-D's shortcut.
@example((9, 9), (3, 3), (1, 1), (1, 1), False, True)  # Inception's.
def test_average_pools(size, kernel, stride, padding, ceil_mode, counts_padding):
    padding = tuple(min(pad, side // 2) for pad, side in zip(padding, kernel, strict=True))
    try:
        assert_faithful(Then(None, nn.AvgPool2d(kernel, stride, padding, ceil_mode, counts_padding)), size)
    except skipless.InputError as refusal:
        uneven_edges = ceil_mode or (any(padding) and not counts_padding)
        assert "average over fewer values" in str(refusal) and uneven_edges and size != (9, 9)


@settings(max_examples=6)
@given(SIZES, st.tuples(*[st.integers(0, 3)] * 6), pairs(0, 3), pairs(1, 3))
def test_padding_and_slices(size, pads, starts, steps):
    def function(x, _):
        return F.pad(x, pads)[:, 1:, starts[0] :: steps[0], starts[1] : -1 : steps[1]]

    assert_faithful(Then(function), size)


FUNCTIONS = {
    "relu": lambda x, m: F.max_pool2d(x, 2).relu(),
    "relu6": lambda x, m: F.relu6(x * m.gain * 5),
    "sigmoid": lambda x, m: x.sigmoid(),
    "tanh": lambda x, m: (x * 0.1).tanh(),
    "hard-sigmoid": lambda x, m: F.hardsigmoid(x),
    "hard-swish": lambda x, m: F.hardswish(x),
    "silu": lambda x, m: F.silu(x),
    "add": lambda x, m: x + x.sigmoid() + m.gain,
    "gate": lambda x, m: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "concatenate": lambda x, m: torch.cat([torch.cat([x, x.sigmoid()], 1)] * 2, 3),
    "linear": lambda x, m: m.layers[0](x[:, :, :3, :2].flatten(1)),
    "linear after an activation": lambda x, m: m.layers[0](x[:, :, :3, :2].flatten(1).sigmoid()),
    "flattened output": lambda x, m: x.flatten(1),
    "flattened and joined": lambda x, m: torch.cat([x.flatten(1), x.mean((2, 3))], 1)[:, 3:],
    "pool padded on one side": lambda x, m: F.max_pool2d(F.pad(x, (0, 1, 0, 1), "replicate"), 2, 1),
    "gelu": lambda x, m: F.gelu(3 * x),
    "leaky relu": lambda x, m: F.leaky_relu(x, 0.2),
    "prelu": lambda x, m: F.prelu(x, m.gain.flatten()),
    "clamp": lambda x, m: x.clamp(-0.3, 0.5),
    "subtract and divide": lambda x, m: (m.gain - x) / (m.gain + 2),
    "divide": lambda x, m: x / (x.sigmoid() + 1),
    "softmax over channels": lambda x, m: x.softmax(1),
    "softmax over pixels": lambda x, m: x[:, :, :2, :2].flatten(2).softmax(2),
    "split": lambda x, m: torch.cat(x.split([1, 3], 1)[::-1], 1),
    "reflection": lambda x, m: F.pad(x, (1, 2, 2, 0), "reflect"),
    "mean of one axis": lambda x, m: x.mean(2),
    "a detector's head": lambda x, m: torch.cat([x.flatten(2), x[:, :, :3].sigmoid().flatten(2)], 2).transpose(1, 2),
    "pixel shuffle": lambda x, m: F.pixel_shuffle(torch.cat([x, x.sigmoid()], 1), 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_without_windows(name):
    assert_faithful(Then(FUNCTIONS[name], nn.Linear(24, 5)), (7, 10))


@settings(max_examples=8)
@given(SIZES, pairs(2, 4), pairs(1, 2), pairs(0, 1))
def test_transposed_convolutions(size, kernel, stride, padding):
    assert_faithful(Then(None, nn.ConvTranspose2d(4, 3, kernel, stride, padding)), size)


@settings(max_examples=8)
@given(SIZES, pairs(5, 24), st.sampled_from([("nearest", None), ("bilinear", False), ("bilinear", True)]))
def test_resizing(size, resized, kind):
    assert_faithful(Then(None, nn.Upsample(resized, mode=kind[0], align_corners=kind[1])), size)


@settings(max_examples=8)
@given(st.permutations([1, 2, 3]), st.sampled_from([(4, 6, 8), (24, 8), (4, 48), (2, 2, 48), (192,)]), st.booleans())
def test_transposes_and_reshapes(permutation, shape, then_reversed):
    def function(x, _):
        y = x.permute(0, *permutation).reshape(1, *shape)
        return y.permute(0, *range(y.ndim - 1, 0, -1)) if then_reversed else y

    assert_faithful(Then(function), (6, 8))


@settings(max_examples=5)
@given(st.integers(1, 5), st.integers(1, 2), st.integers(0, 2), st.sampled_from([nn.MaxPool1d(2), nn.AvgPool1d(3, 2)]))
def test_layers_of_one_dimension(kernel, stride, padding, pool):
    layers = nn.Flatten(2), nn.Conv1d(4, 3, kernel, stride, padding), nn.ReLU(), pool
    assert_faithful(Then(None, nn.Sequential(*layers)), (3, 7))


def test_a_layer_that_differs_is_named():
    def int8(pool):
        torch.manual_seed(0)
        return quantised(exported(nn.Sequential(nn.Conv2d(2, 4, 1), pool, nn.AdaptiveAvgPool2d(1)), 2, 16, 16), inputs)

    inputs = noise(2, 2, 16, 16)
    right = int8(nn.MaxPool2d(3, 1, 1))
    shifted = Graph(right)
    (pool,) = (node for node in shifted.nodes if node.op_type == "MaxPool")
    next(each for each in pool.attribute if each.name == "pads").ints[:] = [2, 2, 0, 0]
    with pytest.raises(skipless.InputError, match=rf"{pool.name} \(MaxPool\) would not compute"):
        check_tflite(to_tflite(shifted.model.SerializeToString()), right, inputs)
    camera = to_tflite(right, camera=([0.5, 0.4], [0.2, 0.3]))
    assert check_tflite(camera, right, inputs)["largest_difference_steps"] <= 2
    with pytest.raises(skipless.InputError, match="would not compute"):
        check_tflite(dataclasses.replace(camera, camera=([0.4, 0.5], [0.2, 0.3])), right, inputs)


def pooled():
    layers = [conv_bn(3, 16, 7, 2), nn.ReLU6(), nn.MaxPool2d(3, 2, 1), conv_bn(16, 16, 3, 2, 16), nn.MaxPool2d(3, 2, 1)]
    head = [nn.Hardswish(), nn.Sigmoid(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)]
    return nn.Sequential(*layers, conv_bn(16, 8, 3, 1, 2, 2), *head)


def test_operator_versions_and_aligned_buffers():
    content = to_tflite(quantised_for_timing(exported(pooled(), 3, 64, 64))).content
    model, names = schema.Model.GetRootAs(content), {code: name for name, code in vars(schema.BuiltinOperator).items()}
    codes = [model.OperatorCodes(at) for at in range(model.OperatorCodesLength())]
    versions = {names[code.BuiltinCode()]: code.Version() for code in codes}
    assert versions.items() >= {"CONV_2D": 6, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4, "MAX_POOL_2D": 2}.items()
    start = np.frombuffer(content, np.uint8).ctypes.data
    offsets = [model.Buffers(at).DataAsNumpy().ctypes.data - start for at in range(1, model.BuffersLength())]
    assert len(offsets) > 8 and not any(offset % 16 for offset in offsets)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: CifarResNet(8), (3, 16, 16)),
        (networks.preactivated, (3, 9, 9)),
        (networks.Inline, (3, 8, 8)),
        (lambda: networks.Homely(10), (1, 8, 8)),
        (pooled, (3, 64, 64)),
    ],
)
def test_whole_networks_run_on_the_npu_alone(build, shape):
    inputs = noise(8, *shape)
    int8 = best_quantised(exported(build(), *shape), inputs).content
    assert check_tflite(tflite := to_tflite(int8), int8, inputs)["largest_difference_steps"] <= 5
    assert compile_with_vela(tflite.content, open_target(ETHOS).vela, None).cpu_operators == []


@settings(max_examples=14)
@given(pairs(5, 12), st.sampled_from([3, 5]), st.sampled_from([2, 3]), st.booleans(), st.booleans())
def test_splitting_a_pool_changes_no_bit(size, kernel, stride, signed, followed):
    layers = [nn.Conv2d(2, 3, 1), nn.Identity() if signed else nn.ReLU(), nn.MaxPool2d(kernel, stride, kernel // 2)]
    layers += [nn.Conv2d(3, 4, 1)] * followed
    int8 = quantised(exported(nn.Sequential(*layers), 2, *size), inputs := noise(1, 2, *size))
    files = [to_tflite(int8, each) for each in (False, True)]
    whole, split = (LiteSession(file.content) for file in files)
    y = split.run(x := whole.encoded(inputs[0]))
    assert files[0].content != files[1].content and np.array_equal(whole.run(x), y)
    check_tflite(files[1], int8, inputs)
    error = np.abs(split.decoded(y).transpose(0, 3, 1, 2) - Session(int8).run(inputs[0])[0]).max()
    assert error < 2.5 * split.output["quantization"][0]


def test_a_layer_that_vela_cannot_place_is_named():
    layers = [conv_bn(3, 8), nn.ReLU(), nn.Conv2d(8, 8, 3, (3, 4), 1), conv_bn(8, 8), nn.ReLU()]
    tflite = to_tflite(quantised_for_timing(exported(nn.Sequential(*layers), 3, 32, 32))).content
    with pytest.raises(skipless.InputError, match=r"cannot compile \w*conv\w* \(CONV_2D, stride 3×4") as refusal:
        compile_with_vela(tflite, open_target(ETHOS).vela, None)
    assert "settings" not in str(refusal.value)
