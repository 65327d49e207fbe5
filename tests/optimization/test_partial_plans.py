"""Networks of which only some skips go: the rewrites and fits that `optimize` and `only` are made of."""

import copy
from dataclasses import replace

import networks
import pytest
import torch
from helpers import assert_refused
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import Block, Padded, Paths, conv_bn, randomised
from projects import Module, loader
from pytorch_lightning import Trainer
from torch import nn

import skipless
from skipless.compress.calibration import calibration_batches
from skipless.compress.fisher import fisher_factors
from skipless.compress.narrowing import free_levels, narrowed_plan
from skipless.compress.plan import as_stored, blank_student, plan_block
from skipless.compress.survey import survey
from skipless.compress.warm_start import fitted
from skipless.methods.combining import from_names
from skipless.methods.distances import output_distance
from skipless.nn.modes import relative_error
from skipless.rewrite.block_graph import extract_blocks
from skipless.rewrite.exact import cheapest_exact_block
from skipless.rewrite.gelu import with_gelu
from skipless.rewrite.scope import Scope

X = torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@settings(max_examples=10)
@given(st.sampled_from([3, 5]), st.sampled_from([1, 2]), st.sampled_from([0, 4]), st.sampled_from([1, 3]))
def test_a_branch_with_no_activation_folds_into_one_convolution(kernel, stride, extra, groups):
    branch = nn.Sequential(conv_bn(3, 3, kernel, stride, groups), conv_bn(3, 3 + extra, 1))
    model = randomised(nn.Sequential(Block(branch, Padded(extra, stride))))
    plain = cheapest_exact_block(extract_blocks(model, X[:1]).block("0"))
    assert len(plain.convs) == 1 and relative_error(plain(X), model(X)) < 1e-5


@settings(max_examples=12)
@given(st.sampled_from([3, 5]), st.sampled_from([7, 8]), st.sampled_from([8, 9]), st.booleans())
@torch.no_grad()
def test_a_kernel_that_is_padded_as_in_tensorflow_keeps_its_size(tmp_path_factory, kernel, height, width, keeps_skip):
    totals = [kernel - 2 + side % 2 for side in (width, height)]
    padding = nn.ZeroPad2d([margin for total in totals for margin in (total // 2, total - total // 2)])
    branch = nn.Sequential(padding, nn.Conv2d(3, 8, kernel, 2), nn.ReLU(), conv_bn(8, 7))
    model, x = randomised(nn.Sequential(Block(branch, Padded(4, 2)))), torch.randn(300, 3, height, width)
    teacher = extract_blocks(model, x[:1], scope=Scope(optional=True))
    assert relative_error(cheapest_exact_block(teacher.block("0"))(x), model(x)) < 1e-5
    batches, plan = calibration_batches(teacher, [x]), [plan_block(teacher, ("0",), 11)]
    plan = [narrowed_plan("0", teacher.block("0"), {})] if keeps_skip else plan
    _, student = fitted(teacher, plan, batches, fisher_factors(teacher, batches))
    assert next(layer for layer in student.modules() if isinstance(layer, nn.Conv2d)).kernel_size == (kernel, kernel)
    assert (student(x) - model(x)).std() < 0.05 * model(x).std()
    skipless.save(student, path := tmp_path_factory.mktemp("uneven") / "model.safetensors", x[:1])
    torch.testing.assert_close(skipless.load(path)(x), student(x))


def test_gelu_stands_in_for_silu_through_sums_and_concatenations():
    def unit(inputs, outputs):
        return nn.Sequential(conv_bn(inputs, outputs), nn.SiLU())

    stage = Paths("cat", unit(8, 4), nn.Sequential(unit(8, 4), Block(unit(4, 4), final_relu=False)))
    model = randomised(nn.Sequential(unit(3, 8), stage, nn.MaxPool2d(2), unit(8, 8)))
    before, rewritten = copy.deepcopy(model.state_dict()), with_gelu(model, X)
    kinds = [type(layer) for layer in rewritten.modules()]
    assert (kinds.count(nn.GELU), kinds.count(nn.SiLU)) == (4, 1)  # No layer could take in the last one's factor.
    assert 1e-4 < relative_error(rewritten(X), model(X)) < 0.05
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("block", [networks.basic, networks.bottleneck])
@torch.no_grad()
def test_a_stream_with_a_repeated_half_narrows_with_little_loss(block):
    stem = [conv_bn(3, 8), nn.ReLU()]
    model = randomised(nn.Sequential(*stem, block(8, 32), block(32, 32), block(32, 16, 2)))
    for layer in (model[2].branch[-1], model[2].shortcut, model[3].branch[-1]):
        for values in (value for value in layer.state_dict().values() if value.ndim):
            values[16:] = values[:16]
    teacher = extract_blocks(model, X[:1], scope=Scope(optional=True))
    batches = calibration_batches(teacher, [X])
    fisher = fisher_factors(teacher, batches)
    outputs = next(kept for kept, _ in survey(teacher, batches, fisher).streams["2"] if len(kept) == 16)
    plan = [narrowed_plan(path, teacher.block(path), {}) for path in teacher.nodes]
    plan[:2] = [replace(each, outputs=outputs) for each in plan[:2]]
    plan, student = fitted(teacher, plan, batches, fisher)
    assert student[:4](X).shape[1] == 16 and relative_error(student(X), model(X)) < 0.1
    (rebuilt := blank_student(teacher, plan)).load_state_dict(student.state_dict())
    assert torch.equal(rebuilt(X), student(X)) and len(skipless.find_skips(student, X[:1])) == 3


@torch.no_grad()
def test_a_depthwise_layer_narrows_with_its_neighbours_and_other_blocks_stay_as_given():
    model = randomised(nn.Sequential(conv_bn(3, 8), networks.inverted(8, 8), networks.inverted(8, 8)))
    model[1].branch[-1][0].weight[:, ::2] = 0
    whole = extract_blocks(model, X[:1], scope=Scope(optional=True))
    teacher, batches = whole.limited_to(["1"]), calibration_batches(whole, [X])
    assert free_levels(teacher.block("1")) == [1]
    plan = [narrowed_plan("1", teacher.block("1"), {1: 16})]
    _, student = fitted(teacher, plan, batches, fisher_factors(teacher, batches))
    assert [conv.out_channels for conv in student[1].branch.convs] == [16, 16, 8]
    assert relative_error(student(X), model(X)) < 0.03 and repr(student[2]) == repr(model[2])


def test_training_matches_the_blocks_that_were_left_alone_too(trained):
    whole = extract_blocks(trained, X[:1], scope=Scope(optional=True))
    teacher, method = whole.limited_to(["blocks.0"]), from_names(["residual-distillation"], init="teacher")
    method.plan = as_stored([narrowed_plan("blocks.0", teacher.block("blocks.0"), {})])
    method.build(teacher, teacher, None)
    assert list(method._teacher_runner.places) == list(whole.nodes)


def test_probabilities_are_distilled_as_their_logits_would_be():
    own, wanted = 6 * X[:2].flatten(2)
    on_logits = output_distance(own, wanted, logits=True).item()
    assert output_distance(own.softmax(1), wanted.softmax(1), logits=True).item() == pytest.approx(on_logits, rel=1e-3)


def u_net():
    """Blocks before, inside and beside a long skip."""
    down = nn.Sequential(conv_bn(8, 8, stride=2), nn.ReLU(), networks.basic(8, 8), nn.Upsample(scale_factor=2))
    heads = Paths("cat", down, nn.Sequential(networks.basic(8, 8)))
    return randomised(nn.Sequential(conv_bn(3, 8), nn.ReLU(), networks.basic(8, 8), Paths("cat", nn.Identity(), heads)))


def test_blocks_go_and_long_skips_stay():
    model = u_net()
    with pytest.warns(skipless.LimitMissed, match="keeps its skip, as it is a long skip"):
        exact, narrowed = (skipless.convert(model, X[:1], *more) for more in ((), (X, 1.6)))
    assert [skip.kind for skip in skipless.find_skips(narrowed, X[:1])] == ["concatenation"]
    assert relative_error(exact(X), model(X)) < 1e-4 and (narrowed(X) - model(X)).std() < 0.2 * model(X).std()


def test_only_the_named_skips_go(cli, teacher):
    result = cli("convert", *teacher[1:], "--only", "blocks.0", "blocks.[1]", "--out", "run")
    assert result.status == 0 and len(skipless.find_skips(skipless.load("run"), X[:1])) == 1
    assert_refused(cli("convert", *teacher[1:], "--only", "layer1"), "The skips are blocks.0, blocks.1, blocks.2")


def test_a_callback_removes_only_the_named_skips(trained, digits, tmp_path):
    callback, module = skipless.ResidualDistillation(only="blocks.0"), Module(copy.deepcopy(trained).train())
    trainer = Trainer(callbacks=[callback], max_epochs=1, devices=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(module, loader(digits[0]))
    assert [skip.block for skip in skipless.find_skips(callback.plain_model(), X[:1])] == ["blocks.1", "blocks.2"]
    again = skipless.load_checkpoint(Module(networks.Small()), trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(again.state_dict(), module.cpu().state_dict())
