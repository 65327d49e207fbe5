import networks
import onnx
import pytest
import timm
import torch
from networks import randomised
from torch import nn

import skipless
from skipless.deploy.export import to_onnx
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.modes import relative_error
from skipless.zoo.cifar import CifarResNet

EXAMPLE = torch.zeros(1, 3, 8, 8)


def test_one_file_in_the_operators_that_npus_take(trained, tmp_path):
    plain = skipless.convert(trained, EXAMPLE).train()
    skipless.export_onnx(plain, EXAMPLE, tmp_path / "model.onnx")
    content = (tmp_path / "model.onnx").read_bytes()
    model, x = onnx.load_from_string(content), torch.randn(3, 3, 8, 8)
    assert plain.training and [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 13)]
    assert {node.op_type for node in model.graph.node} == {"Conv", "Relu", "GlobalAveragePool", "Flatten", "Gemm"}
    assert b".py" not in content
    assert read_structure(content).plain
    assert relative_error(Session(content).logits(x), trained(x)) < 1e-4


@pytest.mark.parametrize("opset", [11, 13, 17, 20])
def test_the_opset_is_honoured(opset):
    file = to_onnx(randomised(CifarResNet(8)), EXAMPLE, opset)
    assert onnx.load_from_string(file.content).opset_import[0].version == opset
    assert file.error < 1e-5


def test_an_unknown_opset_is_refused(trained, tmp_path):
    with pytest.raises(skipless.InputError, match="11 to 20"):
        skipless.export_onnx(trained, EXAMPLE, tmp_path / "model.onnx", opset=9)


def test_the_file_and_the_trace_cost_the_same():
    model, example = randomised(timm.create_model("resnet18")), torch.zeros(1, 3, 224, 224)
    structure = read_structure(to_onnx(model, example).content)
    assert (structure.plain, structure.skips, len(structure.forks)) == (False, 8, 8)
    assert structure.cost == graph_cost(trace(model, example))
    assert (structure.cost.macs, structure.cost.peak_activations) == (1_814_073_344, 64 * (112**2 + 56**2))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.GELU, nn.Hardswish])
def test_an_activation_counts_as_one_operator(activation):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), activation(), nn.Conv2d(4, 4, 3))
    assert read_structure(to_onnx(model, EXAMPLE).content).plain


def test_gates_and_skips_around_an_activation_are_not_plain():
    gate = read_structure(to_onnx(timm.layers.SEModule(3), EXAMPLE).content)
    skip = read_structure(to_onnx(networks.Block(nn.Sigmoid()), EXAMPLE).content)
    assert (gate.plain, gate.skips, skip.plain, skip.skips) == (False, 0, False, 1)
