import copy
import functools
import re
from dataclasses import replace

import networks
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import Block, basic, randomised
from torch import nn

import skipless
from skipless.compress.activations import ActivationPair
from skipless.compress.allocation import Constraints, even_plan
from skipless.compress.calibration import calibration_batches
from skipless.compress.candidates import Candidates
from skipless.compress.factoring import GROUP, spatial_factors
from skipless.compress.fisher import fisher_factors
from skipless.compress.pixels import Pixels, as_matrix
from skipless.compress.plan import as_stored, blank_student, block_cost, from_stored, plan_block
from skipless.compress.ratios import cheapest
from skipless.compress.regression import Regression, gram
from skipless.compress.selection import prune_in_rounds, units_of
from skipless.compress.warm_start import DEFAULT_FIT, fitted, warm_start
from skipless.graph.cost import graph_cost
from skipless.graph.skips import forks
from skipless.graph.trace import trace
from skipless.methods.combining import from_specs
from skipless.nn.convs import conv_with
from skipless.nn.modes import relative_error
from skipless.nn.nonlinearities import ChannelClip, Gate, gates_in
from skipless.rewrite.block_graph import extract_blocks
from skipless.tasks import accuracy

EXAMPLE = torch.zeros(1, 3, 8, 8)


def unexplained(student, teacher, x):
    with torch.no_grad():
        return ((student(x) - teacher(x)).square().mean() / teacher(x).var(0).mean()).item()


def settled(model, x):
    """With statistics that are not the data's, the signal would fade to less than the rounding."""
    torch.optim.swa_utils.update_bn([x], randomised(model))
    return model


def cost_of(network):
    return graph_cost(trace(network, EXAMPLE))


def grouped(inputs, outputs, stride=1):
    block = networks.bottleneck(inputs, outputs, stride)
    block.branch[2] = networks.conv_bn(outputs // 4, outputs // 4, 3, stride, groups=outputs // 8)
    return block


def convnext(inputs, outputs, stride=1):
    same = (inputs, stride) == (outputs, 1)
    return torchvision.models.convnext.CNBlock(inputs, 0.5, 0) if same else networks.conv_bn(inputs, outputs, 3, stride)


KINDS = {
    "basic": networks.basic,
    "bottleneck": networks.bottleneck,
    "grouped": grouped,
    "inverted": networks.inverted,
    "hard-swish": functools.partial(networks.inverted, activation=nn.Hardswish),
    "mish": functools.partial(networks.inverted, activation=nn.Mish),
    "prelu": functools.partial(networks.inverted, activation=nn.PReLU),
    "gated": networks.gated,
    "gated inverted": functools.partial(networks.inverted, activation=nn.SiLU, gate=True),
    "group norm": networks.group_normalised,
    "convnext": convnext,
    "one convolution": lambda *sizes: (
        Block(networks.conv_bn(16, 16, groups=16)) if sizes == (16, 16) else basic(*sizes)
    ),
}


@pytest.mark.journey
@given(st.sampled_from(["basic", "bottleneck", "grouped", "inverted"]), st.floats(0.6, 1.4), st.integers(1, 4))
def test_plans_stay_within_the_budget(kind, budget, depth):
    block_graph = extract_blocks(randomised(networks.Small(block=KINDS[kind], width=16, depth=depth)), EXAMPLE)
    cost = cost_of(blank_student(block_graph, even_plan(block_graph, budget, Constraints())))
    assert 0.6 * budget * block_graph.cost.macs < cost.macs <= budget * block_graph.cost.macs
    assert cost.parameters <= budget * block_graph.cost.parameters
    assert budget > 1 or cost.peak_activations <= block_graph.cost.peak_activations


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_block_is_narrowed_and_rebuilt(kind, digits):
    (x, _), (unseen, _) = digits
    torch.manual_seed(1)  # Else the teacher depends on the test before.
    teacher = settled(networks.Small(block=KINDS[kind], width=16, depth=2), x)
    method = from_specs([("residual-distillation", {"budget": 1.3})])
    student = method.prepare(teacher, [x[:512]])
    assert cost_of(method.convert(student)).macs <= 1.3 * cost_of(teacher).macs
    # Random dense blocks have no weak channels to spare.
    dense = {
        "bottleneck": 0.52,
        "grouped": 0.5,
        "gated": 0.25,
        "group norm": 0.2,
        "basic": 0.14,
        "one convolution": 0.12,
    }
    limit = dense.get(kind, 0.02)
    assert unexplained(student, teacher, unseen) < limit and not forks(trace(student, EXAMPLE, leaves=(Gate,)))
    with method.watching(student):
        student(x[:8])
    assert method.loss().isfinite()
    again = from_specs([("residual-distillation", {"budget": 1.3})]).restore(teacher, EXAMPLE, method.layout())
    again.load_state_dict(student.state_dict())
    assert torch.equal(again(unseen), student(unseen))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", KINDS)
def test_the_least_budget_that_a_refusal_names_works(kind, digits):
    x = digits[0][0][:64]
    teacher = settled(networks.Small(block=KINDS[kind], width=16), x)
    with pytest.raises(skipless.InputError, match="cannot hold one channel a layer") as refusal:
        skipless.convert(teacher, EXAMPLE, x, 0.001)
    least = float(re.search(r"at least ([\d.]*\d)", str(refusal.value))[1])
    student = skipless.convert(teacher, EXAMPLE, x, least, 100, keep_gates=True)
    assert cost_of(student).macs <= least * cost_of(teacher).macs and student(x).isfinite().all()


@pytest.mark.parametrize("kind", ["gated", "gated inverted"])
def test_dropped_gates_leave_a_plain_network(kind, digits):
    (x, _), (unseen, _) = digits
    teacher = settled(networks.Small(block=KINDS[kind], width=16), x)
    student = skipless.convert(teacher, EXAMPLE, x[:512], 1.3, drop_gates=True)
    assert not gates_in(student) and not forks(trace(student, EXAMPLE))
    assert unexplained(student, teacher, unseen) < 0.25


def test_same_size_student_keeps_the_accuracy(trained, digits):
    (x, _), (unseen, labels) = digits
    student = skipless.convert(trained, EXAMPLE, data=x, budget=1)
    assert graph_cost(trace(student, EXAMPLE)).macs <= graph_cost(trace(trained, EXAMPLE)).macs
    assert accuracy(student(unseen), labels) > accuracy(trained(unseen), labels) - 3


def test_without_a_budget_the_result_is_cheaper_than_exact_and_close(trained, digits):
    (x, y), (unseen, labels) = digits
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=100)
    student, exact = skipless.convert(trained, EXAMPLE, data=loader, max_drop=2), skipless.convert(trained, EXAMPLE)
    assert graph_cost(trace(student, EXAMPLE)).macs < graph_cost(trace(exact, EXAMPLE)).macs
    assert accuracy(student(unseen), labels) >= accuracy(trained(unseen), labels) - 2


@pytest.mark.journey
@pytest.mark.parametrize("build", [networks.bottlenecks, networks.Inline, networks.statements, networks.preactivated])
def test_wider_students_come_closer(build, digits):
    (x, _), (unseen, _) = digits
    teacher = randomised(build())
    narrow, wide = (
        unexplained(skipless.convert(teacher, EXAMPLE, x, budget), teacher, unseen) for budget in (0.6, 1.5)
    )
    assert wide < min(narrow, 0.2)


@pytest.mark.parametrize(("block", "split"), [(networks.basic, False), (networks.bottleneck, True)])
@torch.no_grad()
def test_merged_deleted_and_thinly_joined_blocks_follow_the_teacher(block, split, digits):
    (x, _), (unseen, _) = digits
    teacher = randomised(networks.Small(block=block, width=16, depth=4))
    teacher.blocks[2].branch[-1][1].weight.zero_()
    teacher.blocks[2].branch[-1][1].bias.zero_()
    block_graph = extract_blocks(teacher, EXAMPLE)
    first, second, _, *pair, last = block_graph.nodes
    plan = [plan_block(block_graph, paths, 32, split) for paths in ((second,), tuple(pair), (last,))]
    plan = [plan_block(block_graph, (first,), 20), *plan[:2], replace(plan[2], reads=28)]
    batches = calibration_batches(block_graph, [x[:512]])
    plan, student = fitted(block_graph, plan, batches, fisher_factors(block_graph, batches))
    assert len(plan[-1].inputs) == 28 and unexplained(student, teacher, unseen) < 0.3
    blank_student(block_graph, from_stored(as_stored(plan), block_graph)).load_state_dict(student.state_dict())


def test_blocks_of_unequal_expansion_merge(digits):
    x = digits[0][0][:256]
    blocks = (networks.inverted(8, 8, expansion=expansion) for expansion in (2, 3))
    teacher = settled(nn.Sequential(networks.conv_bn(3, 8), *blocks), x)
    block_graph = extract_blocks(teacher, EXAMPLE)
    batches, plan = calibration_batches(block_graph, [x]), [plan_block(block_graph, ("1", "2"), 48)]
    with torch.no_grad():
        _, student = fitted(block_graph, plan, batches, fisher_factors(block_graph, batches))
    assert student[2].convs[1].groups == 48 and unexplained(student, teacher, x) < 0.25


def test_a_block_that_does_nothing_gives_its_share_to_the_others(trained, digits):
    teacher, idle = copy.deepcopy(trained), networks.basic(8, 8)
    nn.init.zeros_(idle.branch[-1][1].weight)
    teacher.blocks.insert(0, idle)
    block_graph = extract_blocks(teacher, EXAMPLE)
    plan, _ = warm_start(block_graph, 1.0, Constraints(), calibration_batches(block_graph, [digits[0][0]]))
    assert len(plan) == 3 and ("blocks.0",) not in [group.paths for group in plan]


@given(st.sampled_from([1, 3, 5]), st.integers(1, 2), st.integers(1, 2), st.integers(4, 7), st.integers(4, 7))
def test_sampled_patches_are_what_the_convolution_reads(kernel, stride, dilation, height, width):
    conv, x = networks.conv_bn(3, 2, kernel, stride, dilation=dilation)[0], torch.randn(2, 3, height, width)
    pixels = Pixels([2], conv(x)[0, 0].numel(), 10)
    torch.testing.assert_close(pixels.of_batch(0, x, conv) @ as_matrix(conv.weight), pixels.of_batch(0, conv(x)))


def test_selection_keeps_the_channels_that_are_needed_and_knows_what_the_others_cost():
    torch.manual_seed(0)
    rows = torch.randn(4000, 6)
    rows[:, 5] = rows[:, 0] + 0.5 * torch.randn(4000)
    regression = Regression(rows.clone())
    weights, bias = regression.fit(rows[:, [0]] - 2 * rows[:, [3]] + 7)
    assert [*weights.flatten().tolist(), bias.item()] == pytest.approx([1, 0, 0, -2, 0, 0, 7], abs=0.02)
    *_, (two, lost), (one, more) = prune_in_rounds(regression.gram, weights, units_of(6, 1, 1, rows.device), 1)
    assert (two.tolist(), one.tolist()) == ([0, 3], [3]) and (lost, more) == pytest.approx((0, 1), abs=0.05)


def test_the_gram_matrix_is_whole():
    rows = torch.randn(5000, 700).bfloat16()
    torch.testing.assert_close(gram(rows), rows.float().T @ rows.float() / 5000)


@given(st.integers(0, 8), st.integers(0, 9))
def test_bisection_finds_the_cheapest_size_in_few_tries(count, first):
    tried = []
    found = cheapest(list(range(count)), lambda size: tried.append(size) or size >= first)
    assert found == (first if first < count else None) and len(tried) <= 4


def test_dead_channels_do_not_break_the_solve(digits):
    teacher = randomised(networks.Small())
    nn.init.constant_(teacher.blocks[0].branch[0][1].bias, -100)
    assert unexplained(skipless.convert(teacher, EXAMPLE, digits[0][0], 1), teacher, digits[1][0]) < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1}, "needs images.*`data`"),
        ({"budget": 0.01, "data": torch.randn(50, 3, 8, 8)}, "one channel a layer"),
        ({"budget": 1, "data": torch.ones(50, 3, 8, 8)}, "all alike"),
        ({"budget": 1, "data": torch.randn(3, 3, 8, 8)}, "3 calibration images are too few"),
        ({"budget": 1, "data": torch.randn(50, 3, 8, 8).log()}, "NaN"),
        ({"max_sram": 0.1, "data": torch.randn(50, 3, 8, 8)}, r"stem.* needs 0\.7 KiB"),
        ({"max_sram": 1.1}, "exact conversion needs 1.5 KiB.*needs images"),
    ],
)
def test_impossible_requests(trained, options, message):
    with pytest.raises(skipless.InputError, match=message):
        skipless.convert(trained, EXAMPLE, **options)


def test_a_network_that_views_its_feature_maps_is_narrowed(digits):
    x, unseen = (images[:, :1].contiguous() for images, _ in digits)
    teacher = randomised(networks.Homely(10))
    student = skipless.convert(teacher, x[:1], x, 1.5)
    assert type(student) is networks.Homely and unexplained(student, teacher, unseen) < 0.2


def test_widths_follow_a_targets_step():
    block_graph = extract_blocks(torchvision.models.resnet50(), torch.zeros(1, 3, 224, 224))
    student = blank_student(block_graph, even_plan(block_graph, 1.0, Constraints(8, 32)))
    assert {conv.out_channels % 32 for conv in student.modules() if isinstance(conv, nn.Conv2d)} == {0}


def test_a_target_without_min_gets_plain_relu6(digits):
    x = digits[0][0][:256]
    teacher = settled(networks.Small(block=networks.inverted), x)
    exact, student = (skipless.convert(teacher, EXAMPLE, x, 3, 100, target=target) for target in (None, "generic"))
    exact_kinds, kinds = ({type(part) for part in each.modules()} for each in (exact, student))
    assert ChannelClip in exact_kinds - kinds and nn.ReLU6 in kinds and skipless.find_skips(student, EXAMPLE) == []
    assert unexplained(student, teacher, digits[1][0]) < 0.2


@pytest.mark.journey
def test_max_sram_caps_every_layer(trained, digits):
    free, capped = (skipless.convert(trained, EXAMPLE, digits[0][0], 1.7, max_sram=cap) for cap in (None, 1.1))
    assert cost_of(capped).peak_activations <= 1.1 * 1024 < cost_of(free).peak_activations


def wide_bottleneck(stride=1):
    return nn.Sequential(networks.conv_bn(3, 64), nn.ReLU(), networks.bottleneck(64, 64 * stride, stride))


@settings(max_examples=8)
@given(st.sampled_from([1, 3]), st.integers(1, 2), st.integers(1, 2), st.integers(1, 3))
def test_all_of_a_groups_filters_together_are_the_kernel(kernel, stride, dilation, groups):
    conv, x = networks.conv_bn(GROUP * groups, 5, kernel, stride, dilation=dilation)[0], torch.randn(9, 24, 7, 6)
    x = x[:, : GROUP * groups].cumsum(3)
    factors = spatial_factors(
        conv.weight.detach(), conv, iter([x]), Pixels([9], conv(x)[0, 0].numel(), 99), torch.eye(5)
    )
    filters, mixing = factors.first(GROUP * kernel**2)
    filtered = conv_with(filters, torch.zeros(len(filters)), conv, groups)(x)
    assert relative_error(torch.einsum("nfhw,fo->nohw", filtered, mixing), conv(x)) < 1e-4
    assert factors.error(0) > factors.error(2) > factors.error(4) > 1e3 * abs(factors.error(5))  # It has five outputs.


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_a_factored_block_costs_what_was_planned_and_nears_the_split_one(stride, digits):
    (x, _), (unseen, _) = digits
    torch.manual_seed(0)
    block_graph = extract_blocks(teacher := settled(wide_bottleneck(stride), x), EXAMPLE)
    batches, errors = calibration_batches(block_graph, [x[:512]]), []
    fisher = fisher_factors(block_graph, batches)
    for filters in (16, 72, None):
        plan, student = fitted(block_graph, [plan_block(block_graph, ("2",), 32, True, filters)], batches, fisher)
        blank = blank_student(block_graph, from_stored(as_stored(plan), block_graph))
        blank.load_state_dict(student.state_dict())
        assert torch.equal(blank(unseen), student(unseen)) and not forks(trace(student, EXAMPLE))
        assert graph_cost(trace(student[2], torch.zeros(1, 64, 8, 8))) == block_cost(block_graph, plan[0])
        errors.append(unexplained(student, teacher, unseen))
    assert errors[0] > errors[1] == pytest.approx(errors[2], rel=0.15) and errors[0] < 0.5


@torch.no_grad()
def test_errors_in_a_sparse_shortcut_count_for_more(digits):
    x, errors = digits[0][0][:256], []
    for shift in (3.0, -1.5):
        torch.manual_seed(0)
        teacher = nn.Sequential(*wide_bottleneck(), networks.bottleneck(64, 64))
        for norm in (teacher[0][1], teacher[2].branch[-1][1], teacher[3].branch[-1][1]):
            nn.init.constant_(norm.bias, shift)
        torch.optim.swa_utils.update_bn([x], teacher)
        block_graph = extract_blocks(teacher.eval(), EXAMPLE)
        batches = calibration_batches(block_graph, [x])
        activations, fisher = ActivationPair(batches), fisher_factors(block_graph, batches)
        activations.student = activations.teacher
        activations.teacher.advance(teacher[:3])
        candidates = Candidates(block_graph, ("3",), 64, activations, fisher, DEFAULT_FIT)
        activations.teacher.advance(nn.Identity(), lambda maps, seen=candidates.observe: (seen(maps), maps)[1])
        candidates.propose(16)
        errors.append(candidates.carry_weight)
    assert errors[0] == pytest.approx(1, abs=0.05) and errors[1] > 2
