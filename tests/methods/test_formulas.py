"""Each method's mathematics against values worked by hand."""

import math

import networks
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skipless
from skipless.deploy.export import to_onnx
from skipless.deploy.structure import read_structure
from skipless.methods.combining import combine, named
from skipless.methods.kd import KD
from skipless.methods.lit import LIT
from skipless.methods.phase_out import PhaseOut
from skipless.methods.tailor import Tailor
from skipless.methods.teacher_runner import ForwardPair
from skipless.nn.branches import Branches
from skipless.nn.convs import identity_kernel
from skipless.nn.dirac import DiracConv2d
from skipless.nn.modes import relative_error
from skipless.nn.norms import norm_with

IMAGES = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def affine(scale, shift):
    return norm_with(torch.tensor([scale]), torch.tensor([shift])).eval()


def logits_seen(output, answer):
    return ForwardPair(IMAGES, {}, torch.tensor([output]), {}, torch.tensor([answer]), None, True)


def alphas(method):
    return [fade.alpha.item() for fade in method.methods[0].fades]


def test_dirac_kernel():
    conv = DiracConv2d(nn.Conv2d(2, 3, 1))
    assert conv.a.tolist() == [1, 1, 1] and conv.b.tolist() == pytest.approx([0.1] * 3)
    conv.weight.data = torch.tensor([[3.0, 4], [0, -2], [5, 12]]).view(3, 2, 1, 1)
    conv.a.data, conv.b.data = torch.tensor([1.0, 2, 7]), torch.tensor([0.1, 0.5, 13])
    assert conv.kernel().flatten().tolist() == pytest.approx([1.06, 0.08, 0, 1.5, 5, 12])


def test_the_identity_respects_groups_and_dilation():
    conv, x = nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2), torch.randn(1, 4, 5, 5)
    y = F.conv2d(x, identity_kernel(conv), None, 1, 2, 2, 2)
    assert torch.equal(y[:, [0, 1, 3, 4]], x) and not y[:, [2, 5]].any()


@pytest.mark.parametrize(
    ("quantisable", "edge", "centre", "bias"), [(False, 2, 2 + 15 + 4, 1 + 0.5 - 2), (True, 6, 24, 2)]
)
def test_branches_fold(quantisable, edge, centre, bias):
    branches = Branches(nn.Conv2d(1, 1, 3), quantisable)
    nn.init.ones_(branches.dense.weight)
    nn.init.constant_(branches.pointwise.weight, 5)
    branches.dense_norm = affine(2.0, 1.0)
    if quantisable:  # 3·((2·K + 1) + 5 + δ) − 1
        branches.sum_norm = affine(3.0, -1.0)
    else:
        branches.pointwise_norm, branches.identity = affine(3.0, 0.5), affine(4.0, -2.0)
    conv = branches.folded()
    assert conv.weight.flatten().tolist() == pytest.approx([edge] * 4 + [centre] + [edge] * 4)
    assert conv.bias.item() == pytest.approx(bias)
    assert Branches(nn.Conv2d(1, 1, 3, 2)).identity is None and Branches(nn.Conv2d(1, 2, 3)).identity is None


def test_a_block_keeps_one_minus_alpha_of_its_input(trained):
    method = combine(PhaseOut(multiplier=False, until=1, published=True))
    student, block, x = method.prepare(trained, [IMAGES]), trained.blocks[0], torch.rand(2, 8, 4, 4)
    method.step(0.3)
    torch.testing.assert_close(student.blocks[0](x), (block.branch(x) + 0.7 * x).relu())


def test_the_multiplier_ascends_and_alpha_descends(trained):
    method = combine(PhaseOut(per="network", rate=0.5, damping=0.2, begin=0.9, until=1, published=True))
    method.prepare(trained, [IMAGES])
    ((fade,), history) = method.methods[0].fades, []
    optimiser = torch.optim.SGD([fade.learned], 0.5)
    for _ in range(4):
        method.step(0)
        optimiser.zero_grad()
        (loss := method.loss()).backward()
        optimiser.step()
        history += [fade.multiplier.item(), loss.item(), fade.alpha.item()]
    # λ ← λ + 0.5·(α − 1); loss = λ·(α − 1) + 0.1·(α − 1)²; α ← α − 0.5·(λ + 0.2·(α − 1)), at most 1.
    assert history == pytest.approx(
        [-0.5, 0.6, 0.35, -0.825, 0.5785, 0.8275, -0.91125, 0.160166, 1, -0.91125, 0, 1], abs=1e-6
    )
    fade.learned.data.fill_(0.2)
    assert fade.done and alphas(method) == [1]


@pytest.mark.parametrize(
    ("schedule", "progress", "expected"),
    [
        ("linear", 0.1, [0, 0, 0]),
        ("linear", 0.35, [0.25] * 3),
        ("cosine", 0.4, [0.25] * 3),
        ("blockwise", 0.5, [1, 0.5, 0]),
        ("cosine", 0.77, [1, 1, 1]),
        ("blockwise", 0.8, [1, 1, 1]),
    ],
)
def test_schedules(schedule, progress, expected, trained):
    method = combine(PhaseOut(schedule=schedule, begin=0.2, until=0.8, multiplier=False, published=True))
    method.prepare(trained, [IMAGES])
    method.step(progress)
    assert alphas(method) == pytest.approx(expected)


@pytest.mark.parametrize(("per", "count"), [("network", 1), ("block", 3), ("channel", 8 + 16 + 16)])
def test_how_many_alphas_there_are(per, count, trained):
    student = PhaseOut(per=per, published=True).prepare(trained, [IMAGES])
    assert sum(p.numel() for name, p in student.named_parameters() if name.endswith("learned")) == count


@pytest.mark.parametrize(
    ("epochs", "progress", "gone"), [(100, 0.029, 0), (100, 0.03, 1), (100, 0.08, 2), (6, 0.34, 2), (6, 0.5, 3)]
)
def test_tailor_drops_a_skip_every_three_epochs_or_sooner(epochs, progress, gone, trained):
    method = combine(Tailor())
    method.prepare(trained, [IMAGES])
    method.epochs = epochs
    method.step(progress)
    assert alphas(method) == [1] * gone + [0] * (3 - gone)


def test_tailors_loss():
    method = Tailor()
    assert (
        method.task_weight(),
        method.distillation_loss(logits_seen([1.0, 2.0], [0.0, 5.0]))["logits"].item(),
    ) == pytest.approx((0.65, 0.35 * 5))


def test_kds_loss():
    # At T = 4 the teacher says (3/4, 1/4) and the student (1/2, 1/2).
    method, expected = KD(), 0.9 * 16 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert method.distillation_loss(logits_seen([0.0, 0.0], [4 * math.log(3), 0.0]))["kd"].item() == pytest.approx(
        expected, rel=1e-5
    )
    assert method.task_weight() == pytest.approx(0.1)


@pytest.mark.parametrize(("progress", "stages"), [(0, 0.25), (0.6, 0)])
def test_lit_feeds_each_stage_the_teachers_input(progress, stages, trained):
    method = LIT(trained)
    student = method.prepare(networks.Small(), [IMAGES]).eval()
    assert torch.equal(student.fc.weight, trained.fc.weight) and torch.equal(student.stem(IMAGES), trained.stem(IMAGES))
    first = trained.blocks[0](stem := trained.stem(IMAGES))
    errors = F.mse_loss(student.blocks[0](stem), first) + F.mse_loss(
        student.blocks[1:](first), trained.blocks[1:](first)
    )
    method.step(progress)
    with method.watching(student):
        soft, wanted = (student(IMAGES) / 6).softmax(1), (trained(IMAGES) / 6).softmax(1)
    kd = 0.95 * 36 * (wanted * (wanted / soft).log()).sum(1).mean() + 0.05 * 2
    assert method.total(torch.tensor(2.0), torch.arange(8)).item() == pytest.approx(
        ((1 - stages) * kd + stages * errors).item(), rel=1e-4
    )


def test_the_warm_start_is_the_same_in_every_form(trained, digits):
    x = digits[0][0][:256]
    outputs = [named(name, {}).prepare(trained, [x])(x) for name in ("kd", "dirac", "repvgg", "qarepvgg")]
    assert max(relative_error(output, outputs[0]) for output in outputs) < 1e-4
    assert (outputs[0].argmax(1) == trained(x).argmax(1)).float().mean() > 0.9


def test_a_combination_adds_its_parts_losses(trained):
    losses = []
    for names in (["kd"], ["residual-distillation"], ["kd", "residual-distillation"]):
        method = combine(*(named(name, {}) for name in names))
        student = method.prepare(trained, [IMAGES])
        with method.watching(student):
            student(IMAGES.flip(2))
        losses.append(method.loss(torch.arange(8)).item())
    assert losses[2] == pytest.approx(losses[0] + losses[1]) and min(losses) > 0


@pytest.mark.parametrize("build", [networks.preactivated, networks.Inline, networks.bottlenecks, networks.statements])
@pytest.mark.parametrize("name", ["phase-out", "repvgg"])
def test_students_in_a_networks_own_layers_cost_no_more(build, name):
    model, method = networks.randomised(build()), named(name, {"init": "random"})
    student = method.prepare(model, [IMAGES])
    student(IMAGES).sum().backward()
    method.step(1)
    before, after = (read_structure(to_onnx(each, IMAGES[:1]).content) for each in (model, method.convert(student)))
    assert after.plain and after.cost.macs <= before.cost.macs and after.cost.parameters <= before.cost.parameters


def test_a_random_start_fits_a_smaller_budget():
    model, method = networks.Small(), named("dirac", {"budget": 0.5})
    plain = method.convert(method.prepare(model, [IMAGES]))
    before, after = (read_structure(to_onnx(each, IMAGES[:1]).content).cost.macs for each in (model, plain))
    assert 0.35 < after / before <= 0.5 and skipless.find_skips(plain, IMAGES) == []
