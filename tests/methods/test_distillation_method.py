import copy

import networks
import pytest
import torch
from torch.nn import functional as F

from skipless.methods.combining import combine
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.nn.dirac import DiracConv2d
from skipless.training import optimizers
from skipless.training.muon import StandardisedMuon


def extra_loss(method, student, x, labels=None):
    with method.watching(student):
        student(x)
    return method.loss(labels)


@pytest.mark.parametrize(("progress", "eta"), [(0, 1), (0.15, 0.75), (0.3, 0.5), (0.9, 0.5)])
def test_published_loss_follows_the_equation(trained, digits, progress, eta):
    x, y = (values[:16] for values in digits[0])
    method = ResidualDistillation(init="dirac")
    student = method.prepare(trained, [x])
    method.step(progress)

    first = student.blocks[0](student.stem(x))
    finals = [trained.blocks[1:](first), student.blocks[1:](first)]
    wanted = trained.blocks(trained.stem(x))
    distance = sum((wanted - r(f)).square().sum((1, 2, 3)).mean() for r, f in zip(method.extras, finals, strict=True))
    expected = eta * (F.cross_entropy(trained.fc(finals[0].mean((2, 3))), y) + 1e-3 * distance)

    assert extra_loss(method, student, x, y).item() == pytest.approx(expected.item(), rel=1e-4)


def test_published_start_and_optimiser(trained, digits):
    student = ResidualDistillation(init="dirac").prepare(trained, [digits[0][0][:4]])
    convs = [module for module in student.modules() if isinstance(module, DiracConv2d)]
    assert len(convs) == 6 and not torch.equal(student.fc.weight, trained.fc.weight)
    identity = convs[0].kernel() - 0.1 * convs[0].weight
    torch.testing.assert_close(identity[:, :, 1, 1], torch.eye(8))
    optimizer_config = optimizers.published(small=True, batch=128)
    assert [
        (len(group["params"]) == 12, group["weight_decay"])
        for group in optimizer_config.optimiser(student).param_groups
    ] == [
        (False, 5e-4),
        (True, 0),
    ]
    assert [optimizer_config.lr * optimizer_config.share(done) for done in (0, 0.5, 0.8)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


def test_gradients_flow_back_through_the_teachers_tail(trained, digits):
    x, y = (values[:16] for values in digits[0])
    method = ResidualDistillation(init="dirac")
    student = method.prepare(trained, [x])
    for regressor in method.extras:
        regressor[1].weight.data.zero_()  # Leaves the tail's cross-entropy as the only path.
    extra_loss(method, student, x, y).backward()
    assert student.blocks[0].plain1.weight.grad.abs().sum() > 0
    assert student.blocks[2].plain1.weight.grad.abs().sum() == 0


@pytest.mark.parametrize("whitened", [False, True])
def test_training_improves_the_warm_start_and_spares_the_teacher(trained, digits, whitened):
    (x, _), (unseen, _) = digits
    before = copy.deepcopy(trained.state_dict())
    method = ResidualDistillation(budget=0.6)
    student = method.convert(method.prepare(trained, [x]))
    start = F.mse_loss(student(unseen), trained(unseen))
    optimiser = StandardisedMuon(student, [x], 0, whitened)
    for step in range(100):
        for group in optimiser.param_groups:
            group["lr"] = 4e-3 * optimizers.OptimizerConfig("muon").share(step / 100)
        optimiser.zero_grad()
        extra_loss(method, student, x[torch.randint(len(x), (64,))]).backward()
        optimiser.step()
    assert F.mse_loss(student(unseen), trained(unseen)) < 0.8 * start
    assert all(torch.equal(value, before[name]) for name, value in trained.state_dict().items())
    assert all(parameter.grad is None for parameter in trained.parameters())


def test_a_whitened_step_moves_the_outputs_by_about_its_size_however_alike_the_pixels_are():
    torch.manual_seed(0)
    x = F.avg_pool2d(torch.randn(64, 4, 36, 36), 5, 1)
    moved = {}
    for whitened in (False, True):
        conv = torch.nn.Conv2d(4, 4, 3, padding=1, bias=False)
        optimiser, before = StandardisedMuon(conv, [x], 0.01, whitened), conv(x)
        before.square().mean().backward()
        optimiser.step()
        moved[whitened] = ((conv(x) - before).std((0, 2, 3)) / before.std((0, 2, 3))).mean().item()
    assert 0.007 < moved[True] < 0.015 and moved[False] > 1.3 * moved[True]


def test_auto_start_goes_by_batch_norm_statistics(trained, digits):
    fresh, warm = combine(ResidualDistillation(teacher=trained)), combine(ResidualDistillation())
    fresh.prepare(networks.Small(), [digits[0][0]])
    warm.prepare(trained, [digits[0][0]])
    assert (fresh.init, warm.init) == ("random", "teacher")
