import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import conv_bn, randomised, skip_free
from torch import nn

import skipless
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.methods.combining import named
from skipless.nn.blocks import PlainBlock
from skipless.nn.branches import Branches, MergedBranches
from skipless.nn.dirac import DiracConv2d
from skipless.nn.folding import folded_copy
from skipless.nn.modes import relative_error
from skipless.zoo.names import build

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDING = {
    torch.float64: 1e-10,
    torch.float32: 3e-3 if DEVICE == "cuda" else 1e-5,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
geometries = st.tuples(*map(st.sampled_from, ([4, 8], [3, 5], [1, 2], [1, 2, 4], [1, 2])))  # As conv_bn takes them.
dtypes = st.sampled_from(list(ROUNDING))


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@given(geometries, dtypes, st.sampled_from(["dirac", "repvgg", "qarepvgg", "merged"]))
def test_our_layers_fold_into_one_convolution(geometry, dtype, form):
    like = conv_bn(4, *geometry)[0]
    kinds = {"dirac": DiracConv2d, "repvgg": Branches, "merged": MergedBranches}
    layer = kinds[form](like) if form in kinds else Branches(like, quantisable=True)
    block = randomised(PlainBlock.of([layer], [], [nn.BatchNorm2d(geometry[0])])).to(DEVICE, dtype)
    (conv,), x = folded_copy(block), torch.randn(2, 4, 7, 6).to(DEVICE, dtype)
    assert type(conv) is nn.Conv2d and conv.weight.shape == like.weight.shape
    assert relative_error(conv(x), block(x)) < ROUNDING[dtype]


class HomeMade(nn.Module):
    def __init__(self, outputs, kernel, stride, groups, dilation, copies):
        super().__init__()
        self.wide = nn.ModuleList(conv_bn(4, outputs, kernel, stride, groups, dilation) for _ in range(copies))
        self.point = conv_bn(4, outputs, 1, stride, groups)
        self.same = nn.BatchNorm2d(4) if (outputs, stride) == (4, 1) else None

    def forward(self, x):
        total = sum(branch(x) for branch in self.wide) + 0.5 * self.point(x)
        return (total if self.same is None else self.same(x) + total).relu()


@given(geometries, dtypes, st.integers(1, 3))
def test_anyones_branches_fold_into_one_convolution(geometry, dtype, copies):
    model = randomised(nn.Sequential(HomeMade(*geometry, copies))).to(DEVICE, dtype)
    x = torch.randn(2, 4, 7, 6).to(DEVICE, dtype)
    plain = skipless.convert(model, x)
    assert parameters(plain) == model[0].wide[0][0].weight.numel() + geometry[0]
    assert relative_error(plain(x), model(x)) < ROUNDING[dtype]


@pytest.mark.journey
@pytest.mark.parametrize("name", ["repvgg_a0", "mobileone_s0", "mobileone_s1"])
def test_timms_models_fold_to_their_deployed_size(name):
    model, x = randomised(timm.create_model(name)), torch.randn(2, 3, 64, 64)
    plain = skipless.convert(model, x)
    assert type(plain) is type(model) and skipless.find_skips(plain, x) == []
    assert graph_cost(trace(plain, x)) == graph_cost(trace(timm.utils.reparameterize_model(model), x))
    assert relative_error(plain.forward_features(x), model.forward_features(x)) < 1e-4


# In millions: RepVGG's as MMClassification lists the authors' models, DiracNet's as imgclsmob counts the folded ones.
@pytest.mark.parametrize(
    ("name", "training", "deployed"),
    [
        ("repvgg-a0", 9.11, 8.31),
        ("repvgg-a1", 14.09, 12.79),
        ("repvgg-a2", 28.21, 25.5),
        ("repvgg-b0", 15.82, 14.34),
        ("repvgg-b1", 57.42, 51.83),
        ("repvgg-b1g2", 45.78, 41.36),
        ("repvgg-b1g4", 39.97, 36.13),
        ("repvgg-b2", 89.02, 80.32),
        ("repvgg-b2g4", 61.76, 55.78),
        ("repvgg-b3", 123.09, 110.96),
        ("repvgg-b3g4", 83.83, 75.63),
        ("diracnet-18", None, 11.511784),
        ("diracnet-34", None, 21.616232),
    ],
)
def test_the_zoo_has_the_papers_sizes(name, training, deployed):
    with torch.device("meta"):
        model = build(name, False).model
    assert training in (None, round(parameters(model) / 1e6, 2))
    assert round(parameters(folded_copy(model)) / 1e6, 2 if training else 6) == deployed


@pytest.mark.parametrize("name", ["dirac", "repvgg", "merged-repvgg"])
def test_a_network_without_skips_can_take_a_training_form(name):
    model, x, method = randomised(skip_free()), torch.randn(8, 3, 8, 8), named(name, {})
    student = method.prepare(model, [x])
    assert parameters(student) > parameters(model) and relative_error(student(x), model(x)) < 1e-4
    assert graph_cost(trace(method.convert(student), x)) == graph_cost(trace(model, x))
    with pytest.raises(skipless.InputError, match="no skip"):
        named("phase-out", {}).prepare(model, [x])
