"""Dirac, RepVGG and phase-out from trained weights: the default's start, loss and optimiser."""

import copy
import re

import networks
import pytest
import torch

import skipless
from skipless.compress.calibration import calibration_batches
from skipless.compress.fisher import fisher_factors
from skipless.compress.plan import BlockPlan
from skipless.compress.warm_start import fitted
from skipless.methods.combining import from_specs
from skipless.methods.phase_out import PhaseOut
from skipless.nn.fading import CrossFade
from skipless.nn.folding import folded_copy
from skipless.nn.modes import relative_error
from skipless.rewrite.block_graph import extract_blocks
from skipless.training.muon import StandardisedMuon
from skipless.training.optimizers import default_optimizer

every_strategy = pytest.mark.parametrize("name", ["dirac", "repvgg", "phase-out"])


def prepared(name, trained, x, bare=False, **options):
    method = from_specs([(name, options)], init="teacher")
    method.bare = bare and method.can_be_bare
    return method, method.prepare(trained, [x])


def loss_on(method, student, x):
    with method.watching(student):
        student(x)
    return method.loss()


@every_strategy
def test_it_starts_with_the_defaults_function_and_loss_and_muon_improves_both(name, trained, digits):
    x = digits[0][0][:256]
    (default, start), (method, student) = (prepared(each, trained, x, True) for each in ("residual-distillation", name))
    method.end()
    assert relative_error(student(x), start(x)) < 1e-4 and default_optimizer(method, True, 64).name == "muon"
    loss_on(default, start, x), loss_on(method, student, x)
    first = method.terms["blocks"].item()
    assert first == pytest.approx(default.terms["blocks"].item(), rel=1e-3)
    before, optimiser = copy.deepcopy(student.blocks.state_dict()), StandardisedMuon(student, [x], 2e-3)
    for _ in range(15):
        optimiser.zero_grad()
        loss_on(method, student, x).backward()
        optimiser.step()
    still = [key for key, value in student.blocks.named_parameters() if torch.equal(value, before[key])]
    # A convolution's bias stands in for its BatchNorm's, and α has reached 1.
    assert method.terms["blocks"] < 0.95 * first and all(
        re.search(r"(norm.?|identity).bias|learned", key) for key in still
    )
    assert relative_error(method.convert(student)(x), student(x)) < 1e-4


@every_strategy
def test_as_published_it_has_no_teacher(name, trained, digits):
    x = digits[0][0][:64]
    method, student = prepared(name, trained, x, True, published=True)
    loss_on(method, student, x)
    assert method.terms.keys() <= {"constraint"} and default_optimizer(method, True, 64).name == "adamw"


@every_strategy
def test_a_layout_from_before_format_4_gets_no_teacher_and_its_own_form(name, trained, digits):
    x = digits[0][0][:64]
    old, student = prepared(name, trained, x, published=True)
    layout = {key: value for key, value in old.layout().items() if key not in ("guided", "bare")}
    method = from_specs([(name, {})], init="teacher")
    method.bare = method.can_be_bare
    method.restore(trained, x[:1], layout).load_state_dict(student.state_dict())
    assert not method.distills and default_optimizer(method, True, 64).name == "adamw"


def test_phase_out_leads_from_the_teacher_to_the_warm_start_at_any_budget(trained, digits):
    x = digits[0][0][:256]
    method, student = prepared("phase-out", trained, x, budget=0.7, multiplier=False, until=1)
    start = prepared("residual-distillation", trained, x, budget=0.7)[1]
    assert relative_error(student(x), trained(x)) < 1e-4
    method.step(0.3)
    stem = trained.stem(x)
    torch.testing.assert_close(student.blocks[0](stem), 0.7 * trained.blocks[0](stem) + 0.3 * start.blocks[0](stem))
    assert skipless.find_skips(folded_copy(student), x) and relative_error(folded_copy(student)(x), student(x)) < 1e-4
    method.end()
    assert relative_error(method.convert(student)(x), start(x)) < 1e-4


@torch.no_grad()
def test_blocks_that_are_deleted_merged_or_thinly_joined_fade_together(digits):
    x, teacher = digits[0][0][:64], networks.randomised(networks.Small(width=16, depth=4))
    source = extract_blocks(teacher, x)
    first, second, _, *pair, last = source.nodes
    plan = [BlockPlan(paths, (20,), (1, 1)) for paths in ((first,), (second,), tuple(pair))]
    batches = calibration_batches(source, [x])
    plan += [BlockPlan((last,), (20,), (1, 1), reads=24)]
    plan, start = fitted(source, plan, batches, fisher_factors(source, batches))
    student = (method := PhaseOut()).around(source, plan, start)
    assert [len(block.residual) for block in student.modules() if isinstance(block, CrossFade)] == [1, 1, 4]
    assert relative_error(student(x), teacher(x)) < 1e-4
    method.finish()
    assert relative_error(folded_copy(student)(x), start(x)) < 1e-4
