"""A limit is held, or its miss is said: `--max-sram` by the compiler's figure, and `skipless.convert`'s own."""

import networks
import pytest
import torch
import torchvision
from helpers import ETHOS, assert_refused
from networks import conv_bn
from torch import nn

import skipless
from skipless.compress.allocation import ErrorCurves, best_plan, even_plan
from skipless.compress.plan import block_cost, random_student
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.rewrite.block_graph import extract_blocks
from skipless.targets.limits import TargetLimits
from skipless.targets.target import open_target

EXAMPLE = torch.zeros(1, 3, 64, 64)


def wide_inside():
    """Its widest tensors lie between convolutions, where Vela holds only stripes of them."""
    blocks = [networks.inverted(8, 8, activation=nn.ReLU, expansion=8), conv_bn(8, 8, 3, 2)]
    return networks.randomised(nn.Sequential(conv_bn(3, 8), nn.ReLU(), *blocks))


@pytest.mark.journey
def test_only_the_compilers_figure_decides():
    model = wide_inside()
    assert graph_cost(trace(model, EXAMPLE)).peak_activations > 400 * 1024
    assert skipless.find_skips(skipless.convert(model, EXAMPLE, target=ETHOS, max_sram=128), EXAMPLE) == []
    with pytest.raises(skipless.InputError, match=r"Vela needs [\d.]+ KiB of SRAM, more than `max_sram=8`"):
        skipless.convert(model, EXAMPLE, target=ETHOS, max_sram=8)


@pytest.mark.journey
def test_blocks_are_narrowed_until_the_compiler_fits_them():
    layers = [conv_bn(3, 8), nn.ReLU(), networks.basic(8, 64), networks.basic(64, 64), networks.basic(64, 8)]
    block_graph, target = (
        extract_blocks(networks.randomised(nn.Sequential(*layers)), EXAMPLE[..., :16, :16]),
        open_target(ETHOS),
    )

    def compiled_kib(constraints):
        student = random_student(block_graph, even_plan(block_graph, 1, constraints.constraints_for(block_graph, 1)))
        return constraints._compiled(student, block_graph)

    limit = 0.8 * compiled_kib(TargetLimits(target))
    assert limit / 2 < compiled_kib(TargetLimits(target, limit)) <= limit


@pytest.mark.journey
def test_an_impossible_limit_is_refused_with_the_compilers_figure(cli, teacher):
    result = cli("convert", *teacher[1:], "--data", "digits", "--budget", 1, "--target", ETHOS, "--max-sram", 0.05)
    assert_refused(result, "Vela needs", "however narrow")


def test_convert_says_when_a_budget_costs_more_than_max_drop(trained, digits):
    x = digits[0][0]
    with pytest.warns(skipless.LimitMissed, match=r"loses an estimated .* more than `max_drop=1`") as caught:
        skipless.convert(trained, x[:1], x, budget=0.15)
    assert caught[0].filename == __file__
    skipless.convert(trained, x[:1], x, budget=0.15, max_drop=100)  # A warning would fail the test.


def test_convert_says_when_other_outputs_are_far_off(trained, digits):
    x, backbone = digits[0][0][:300], nn.Sequential(trained.stem, trained.blocks)
    with pytest.warns(skipless.LimitMissed, match="outputs that are off by"):
        skipless.convert(backbone, x[:1], x, budget=0.15)


def test_convert_says_when_the_result_is_bigger_than_the_model(trained, digits):
    x = digits[0][0][:40]
    with pytest.warns(skipless.LimitMissed, match=r"exact conversion, at 1\.\d+ times"):
        skipless.convert(trained, x[:1], x)


@pytest.mark.journey
@pytest.mark.parametrize(("max_sram", "most_kib"), [(None, 1764 / 4), (300, 180)])
def test_for_vela_only_blocks_that_hold_little_are_split(max_sram, most_kib):
    teacher = extract_blocks(torchvision.models.resnet50(), torch.zeros(1, 3, 224, 224))
    curves = {((path,), split): ([0, 2048], [9 - 8 * split, 0]) for path in teacher.nodes for split in (False, True)}
    plan = best_plan(
        teacher, 1.0, TargetLimits(open_target("ethos-u55-128"), max_sram).constraints, ErrorCurves(curves)
    )
    held = [block_cost(teacher, each).peak_activations / 1024 for each in plan if each.groups[1] == 2]
    assert 0.5 * most_kib < max(held) <= most_kib and len(held) < len(plan)
