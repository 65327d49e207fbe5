import networks
import pytest
import timm
import torch
import torchvision
from torch import nn

import skipless
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.zoo.cifar import CifarResNet


@pytest.mark.parametrize(
    ("name", "identity", "other"),
    [
        ("resnet18", 5, 3),
        ("resnet50", 12, 4),
        ("resnetv2_50", 12, 4),
        ("torchvision:regnet_y_400mf", 12, 4),
        ("torchvision:mobilenet_v2", 10, 0),
        ("torchvision:mobilenet_v3_small", 6, 0),
        ("torchvision:efficientnet_b0", 9, 0),
        ("convnext_atto", 12, 0),
        ("cspdarknet53", 23, 0),
        ("tresnet_m", 18, 3),
        ("ghostnet_100", 11, 5),
        ("torchvision:densenet121", 0, 58),
        ("res2net50_26w_4s", 36, 4),
    ],
)
def test_counts_in_published_models(name, identity, other):
    model = torchvision.models.get_model(name.split(":")[1]) if ":" in name else timm.create_model(name)
    kinds = [skip.kind for skip in skipless.find_skips(model, torch.zeros(1, 3, 64, 64))]
    assert (kinds.count("identity"), len(kinds) - kinds.count("identity")) == (identity, other)


def test_block_kind_and_bytes():
    skips = skipless.find_skips(CifarResNet(20), torch.zeros(5, 3, 32, 32))
    assert [(skip.block, skip.kind, skip.bytes) for skip in skips[2:5]] == [
        ("layer1.2", "identity", 16 * 32 * 32 * 4),
        ("layer2.0", "zero-padding", 16 * 32 * 32 * 4),
        ("layer2.1", "identity", 32 * 16 * 16 * 4),
    ]


def test_the_model_is_left_as_it_was():
    model = networks.Small().train()
    model.stem.eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    skipless.find_skips(model, torch.randn(2, 3, 8, 8))
    assert model.training and model.blocks.training and not model.stem.training
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_two_nonlinear_branches_are_no_skip():
    def branch():
        return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU())

    assert skipless.find_skips(networks.Block(branch(), branch()), torch.zeros(1, 3, 4, 4)) == []


def test_control_flow_on_values_is_refused():
    with pytest.raises(skipless.InputError, match=r"Cannot trace Moody.*depends on the values"):
        skipless.find_skips(networks.Moody(), torch.zeros(1, 3, 8, 8))


def test_cost_of_a_block_worked_by_hand():
    cost = graph_cost(trace(networks.basic(4, 4), torch.zeros(1, 4, 5, 5)))
    # While the second convolution runs, the input, the hidden map and the output are all alive.
    assert (cost.macs, cost.parameters, cost.peak_activations) == (2 * 25 * 144, 2 * (144 + 4), 3 * 100)
