"""The residual families, and what defines each."""

import contextlib
from pathlib import Path
from typing import get_args

import pytest
import torch
from conftest import linked
from helpers import ROOT, assert_refused
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from networks import randomised
from torch import nn
from torch.nn import functional as F

import skipless
from skipless.benchmark.recipe import RecipeFile
from skipless.nn.modes import forward_hooks, relative_error
from skipless.zoo.design import Design
from skipless.zoo.families import FAMILIES, design_of, name_of
from skipless.zoo.layers import Block, Dropping, Scale, Shake
from skipless.zoo.names import build

EQUAL_CONDITIONS = ROOT / "recipes/equal-conditions.yaml"
PARTS = {name: choices for name, field in Design.model_fields.items() if (choices := get_args(field.annotation))}


def network(name):
    torch.manual_seed(0)
    return build(name, False).model


def parameters(name):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build(name, False).model.parameters())


def tiny(family, parts):
    """One block a stage, and few channels."""
    design = Design(**FAMILIES[family] | parts)
    stages, width = (3, 0.25) if design.layout == "cifar" else (4, 0.0625)
    sizes = {"depth": stages * design.convs + 2, "width": width} | ({"groups": 2} if design.block == "resnext" else {})
    return name_of(family, parts | sizes)


@pytest.mark.journey
@pytest.mark.parametrize("family", [family for family in FAMILIES if not family.startswith("cifar_")])
def test_a_family_trains_teaches_converts_exactly_and_exports_plain(cli, family, digit_folders, tmp_path):
    data = ["--data", linked(digit_folders, tmp_path / "few", 8), "--json"]
    size = 8 if design_of(family).layout == "cifar" else 32
    report = cli("train", "--model", tiny(family, {}), *data, "--input-size", size, "--epochs", 3, "--out", "own").json
    teacher, start = skipless.load("own"), network(tiny(family, {}))
    moved = [not torch.equal(value, start.get_parameter(name)) for name, value in teacher.named_parameters()]
    x = torch.randn(4, 3, size, size)
    exact = skipless.convert(teacher, x)
    assert all(moved) and report["result"]["skips"] >= 3
    assert skipless.find_skips(exact, x) == [] and relative_error(exact(x), teacher(x)) < 1e-4
    report = cli("distill", "--teacher", "own", *data, "--ignore-labels", "--budget", 1, "--epochs", 1).json
    assert report["result"]["plain"] and report["result"]["macs"] <= report["teacher"]["macs"]


@pytest.mark.journey
@settings(max_examples=20)
@given(st.fixed_dictionaries({part: st.sampled_from(choices) for part, choices in PARTS.items()}))
def test_any_parts_that_can_be_named_together_convert_exactly(parts):
    idle = Design(**parts).idle_options()
    parts = {part: value for part, value in parts.items() if part not in idle}
    try:
        model = randomised(network(tiny("resnet", parts | ({} if "alpha" in idle else {"alpha": 3}))))
    except skipless.InputError:
        reject()
    for scale in model.modules():
        if isinstance(scale, Scale):
            nn.init.constant_(scale.factor, 0.5)
    x = torch.randn(2, 3, 32, 32)
    plain = skipless.convert(model, x)
    assert skipless.find_skips(plain, x) == [] and relative_error(plain(x), model(x)) < 1e-4


@pytest.mark.parametrize("name", ["single-relu-resnet,downsampling=pool", "pyramidnet,alpha=20"])
def test_blocks_of_unequal_widths_can_be_merged(name):
    model, x = randomised(network(f"{name},depth=14,width=0.25")), torch.randn(64, 3, 8, 8)
    assert relative_error(skipless.convert(model, x, x, budget=1.3)(x), model(x)) < 0.3


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("cifar_resnet20", 269_722),
        ("resnet-b", 25_557_032),  # These three as torchvision and timm count them.
        ("resnet-d", 25_576_264),
        ("resnext", 25_028_904),
    ],
)
def test_a_family_has_its_published_size(name, published):
    assert parameters(name) == published


def test_the_equal_conditions_are_those_published():
    recipe, millions = RecipeFile(EQUAL_CONDITIONS).recipe, [4.0, 3.8, 4.3, 4.1, 3.8, 4.0, 4.0, 3.9, 3.7]
    assert [parameters(row.model) / 1e6 for row in recipe.rows] == pytest.approx(millions, rel=0.05)
    for row, small in zip(recipe.rows, recipe.scaled(recipe.small).rows, strict=True):
        assert (len(row.seeds), len(small.seeds)) == (3, 1)
        assert parameters(small.model) == pytest.approx(parameters(row.model) / 16, rel=0.2)


def test_a_recipe_names_parts_and_makes_its_rows_plain(cli):
    Path("recipe.yaml").write_text(
        "data: digits\ninput_size: 8\nsteps: 60\nflip: false\nplain_budget: 1\nsmall: {narrower: 0.5}\nrows: [{}]\n"
        "model: {family: resnet, depth: 8, order: Pre_Activation, wide_stem: no}\n"
    )
    standings = cli("compare", "recipe.yaml", "--small", "--json").json
    (trial,) = standings["rows"][0]["trials"]
    assert standings["table"][0][-2:] == ["Plain", "Memory saved"] and trial["parameters"] < 20_000
    assert trial["plain"]["accuracy"] > trial["accuracy"] - 4 > 75 and 0.8 < trial["plain"]["macs_ratio"] <= 1
    assert trial["plain"]["memory_saved"] > 10


@pytest.mark.parametrize("coin", [False, True])
def test_shake_shake_draws_again_for_the_backward_pass(coin):
    torch.manual_seed(0)
    shake, x = Shake(nn.Identity(), nn.Threshold(9, 0), coin), torch.ones(4000, 1, 1, 1, requires_grad=True)
    forward = shake(x)
    forward.sum().backward()
    draws = torch.cat([forward.detach(), x.grad], 1).flatten(1).T
    assert draws.corrcoef()[0, 1].abs() < 0.05 and draws.mean(1).tolist() == pytest.approx([0.5, 0.5], abs=0.03)
    assert draws.var(1).tolist() == pytest.approx([1 / 4 if coin else 1 / 12] * 2, rel=0.1)
    assert (shake.eval()(x) == 0.5).all()


@pytest.mark.parametrize(("family", "together"), [("pyramiddrop", 0.5), ("pyramidsepdrop", 0.25)])
def test_sepdrop_draws_apart_for_the_channels_that_a_block_adds(family, together):
    block = network(f"{family},depth=8,alpha=15").layer3[0].train()
    old = block.shortcut(torch.ones(1, 26, 2, 2)).flatten().bool()
    kept = torch.cat([block.drop1(torch.ones(1, 31, 1, 1)).flatten(1) for _ in range(1000)])
    assert (kept[:, old].std(1) == 0).all() and (kept[:, ~old].std(1) == 0).all() and (~old).sum() == 5
    assert kept.mean() == pytest.approx(0.5, abs=0.05) and kept.all(1).float().mean() == pytest.approx(
        together, abs=0.05
    )


def test_stochastic_depth_rises_linearly_and_rescales_at_test_time():
    drops, x = (
        [each for each in network("stochastic-depth,depth=14").modules() if isinstance(each, Dropping)],
        torch.ones(2, 1, 1, 1),
    )
    assert [drop.eval()(x).mean().item() for drop in drops] == pytest.approx([1 - step / 12 for step in range(1, 7)])
    draws = torch.stack([drops[2].train()(x).flatten() for _ in range(1000)])
    assert draws.unique(dim=0).tolist() == [[0, 0], [1, 1]] and draws.mean() == pytest.approx(0.75, abs=0.04)


def variances(model):
    """After each block of the first stage."""
    seen = []
    with torch.no_grad(), forward_hooks(model.layer1, lambda _, __, y: seen.append(y.var((0, 2, 3)).mean())):
        model.train()(torch.randn(16, 3, 16, 16))
    return torch.stack(seen)


def test_variance_grows_linearly_with_batchnorm_exponentially_without_and_not_with_skipinit():
    normalised, bare = variances(network("single-relu-resnet,depth=74")), network("skipinit,depth=74")
    assert normalised.tolist() == pytest.approx(list(range(2, 14)), rel=0.15)
    assert len(set(variances(bare).tolist())) == 1
    for block in bare.modules():
        if isinstance(block, Block):
            nn.init.ones_(block.scale1.factor)
    assert variances(bare)[-1] > 1.4**11 * variances(bare)[0]


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_skipinit_trains_at_depth_100_with_no_normalisation(digits, start):
    model, (x, y) = network("skipinit,depth=100,shortcut=projection,width=0.5"), digits[0]
    blocks = [block for block in model.modules() if isinstance(block, Block)]
    for block in blocks:
        nn.init.constant_(block.scale1.factor, start)
    optimiser = torch.optim.SGD(model.parameters(), 0.02, 0.9)
    for _ in range(3 if start else 50):
        chosen = torch.randint(len(x), (32,))
        optimiser.zero_grad()
        F.cross_entropy(model(x[chosen]), y[chosen]).backward()
        optimiser.step()
    assert len(blocks) == 48 and not list(model.buffers())
    loss = F.cross_entropy(model(digits[1][0]), digits[1][1])
    assert loss < 1.8 if start == 0 else not loss < 100


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("resnet,depth=21", "nearest are 20 and 26"),
        ("resnet,depth=-3", "nearest are 8 and 14"),
        ("resnet-d,depth=100", "nearest are 50 and 101"),
        ("resnet,width=0.01", "nearest is width=0.0625"),
        ("resnext,width=1.1", "70 channels, which 32 groups cannot share. The nearest is width=1."),
        ("resnet,width=900", "over 2,000,000,000 parameters"),
        ("resnet,oder=original", "Did you mean order?"),
        ("resnet,block=botleneck", "Did you mean bottleneck?"),
        ("resnet,depth", "as in resnet,depth=56"),
        ("resnet,alpha=84", "give widths=additive"),
        ("resnet,dropping=separate", "a pyramid adds"),
        ("pyramidnett,depth=20", "pyramidnet"),
    ],
)
def test_an_impossible_design_names_the_nearest(cli, name, phrase):
    assert_refused(cli("inspect", name), phrase)


def test_a_family_without_batchnorm_or_weights_is_no_teacher(cli):
    assert_refused(cli("convert", "skipinit"), "has random weights")


@given(st.dictionaries(st.sampled_from(list(Design.model_fields)), st.text(max_size=4) | st.integers() | st.floats()))
def test_any_name_gives_a_design_or_a_message(parts):
    with contextlib.suppress(skipless.InputError):
        assert all(width > 0 for stage in design_of(name_of("resnet", parts)).stages() for width in stage)
