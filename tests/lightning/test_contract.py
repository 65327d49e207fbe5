"""What every method and combination promises inside a Lightning trainer."""

import copy
import logging
import subprocess
import sys
from dataclasses import asdict

import lightning.pytorch
import networks
import pytest
import pytorch_lightning as pl
import torch
from helpers import TESTS
from projects import CASES, Module, UnifiedModule, loader, start, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import skipless
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.modes import evaluating, relative_error

every_case = pytest.mark.parametrize("case", CASES)
# Lightning's reminders to tests that resume with no ModelCheckpoint, or in mid-epoch, on purpose.
reminders = "ignore:Be aware that when using `ckpt_path`", "ignore:You're resuming from a checkpoint that ended before"
pytestmark = [pytest.mark.filterwarnings(*reminders), pytest.mark.quick_cases(4)]  # The four strategies come first.
FADING = [case for case in CASES if case.startswith(("phase-out", "tailor"))]


class At(pl.Callback):
    """Calls each function before the optimiser step of its number."""

    def __init__(self, functions):
        self.functions = functions

    def on_train_batch_start(self, fitter, module, *_):
        self.functions.get(fitter.global_step, lambda *_: None)(fitter, module)


def assert_plain_and_equal(callback, network, x):
    plain = callback.plain_model()
    with evaluating(network):
        assert skipless.find_skips(plain, x) == [] and relative_error(plain(x), network(x)) < 1e-4
    return plain


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@every_case
def test_the_file_is_plain_within_budget_and_equal_to_the_module(case, trained, digits, tmp_path):
    (network, callbacks), x = start(case, trained), digits[1][0]
    module = Module(network)
    trainer(callbacks).fit(module, loader(digits[0]))
    content = skipless.export_onnx(callbacks[-1].plain_model(), x[:1], tmp_path / "plain.onnx").read_bytes()
    structure, most = read_structure(content), asdict(graph_cost(trace(trained, x)))
    assert structure.plain and all(value <= most[name] for name, value in asdict(structure.cost).items())
    assert relative_error(Session(content).logits(x), module.network.eval()(x)) < 1e-4


@every_case
def test_resuming_at_an_epochs_end_equals_an_unbroken_run(case, trained, digits, tmp_path):
    def run(extra=(), **fitting):
        network, callbacks = start(case, trained)
        module, fitter = Module(network), trainer([*callbacks, *extra], max_epochs=4, enable_checkpointing=bool(extra))
        fitter.fit(module, loader(digits[0], 192), **fitting)
        return module.state_dict(), fitter.optimizers[0].state_dict()["state"]

    whole = run([pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    assert_same(run(ckpt_path=tmp_path / "epoch=0.ckpt"), whole)


@pytest.mark.parametrize("case", [*FADING, "lit", "residual-distillation random"])
def test_resuming_in_an_epoch_restarts_no_schedule(case, trained, digits, tmp_path):
    def run(extra=(), **fitting):
        (network, callbacks), noted = start(case, trained), []

        def note(*_):
            parts = callbacks[0]._swap.method.methods
            floors = [value.tolist() for name, value in module.named_buffers() if name.endswith("floor")]
            noted.append(([part.progress for part in parts], floors))

        module = Module(network)
        fitter = trainer([*callbacks, At({7: note}), *extra], max_epochs=5, enable_checkpointing=bool(extra))
        fitter.fit(module, loader(digits[0]), **fitting)
        return noted

    whole = run([pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=6)])
    assert run(ckpt_path=tmp_path / "step=6.ckpt") == whole and whole[0][0][0] == pytest.approx(0.35)


@every_case
def test_fit_twice_with_validation_and_tests_around(case, trained, digits):
    (network, callbacks), held = start(case, trained), loader(digits[1])
    module, fitter = Module(network), trainer(callbacks)

    def scores():
        return [run(module, held, verbose=False)[0]["val_acc"] for run in (fitter.validate, fitter.test)]

    untouched = trainer([]).validate(module, held, verbose=False)[0]["val_acc"]
    assert scores() == [untouched] * 2 and module.network is network
    fitter.fit(module, loader(digits[0]), held)
    student, weights = module.network, module.network.fc.weight.clone()
    assert [float(fitter.callback_metrics["val_acc"])] * 2 == scores()
    for again in (callbacks, start(case, trained)[1]):
        trainer([*again, At({1: lambda *_, again=again: again[0].plain_model()})]).fit(module, loader(digits[0]))
        assert module.network is student and not torch.equal(student.fc.weight, weights)
        assert_plain_and_equal(again[0], student, digits[1][0])


@every_case
def test_the_best_checkpoint_loads_with_or_without_the_callback(case, trained, digits, tmp_path):
    (network, callbacks), held, x = start(case, trained), loader(digits[1]), digits[1][0]
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val_acc", mode="max", save_weights_only="+" in case)
    module = Module(network)
    trainer([*callbacks, best], max_epochs=4, check_val_every_n_epoch=3, enable_checkpointing=True).fit(
        module, loader(digits[0]), held
    )
    fresh, loaded = Module(networks.Small()), Module(networks.Small())
    for fitter, each in ((trainer(start(case, trained)[1]), fresh), (trainer([]), module)):
        assert fitter.test(each, held, best.best_model_path, False)[0]["val_acc"] == float(best.best_model_score)
    assert skipless.load_checkpoint(loaded, best.best_model_path) is loaded
    assert_same(loaded.state_dict(), fresh.state_dict())
    assert relative_error(skipless.load(best.best_model_path)(x), loaded.network.eval()(x)) < 1e-4
    with pytest.raises(RuntimeError, match=r"open the file with skipless\.load_checkpoint"):
        Module.load_from_checkpoint(best.best_model_path, network=networks.Small())


@every_case
def test_saving_and_exporting_in_mid_run_change_nothing(case, trained, digits, tmp_path):
    def meddle(fitter, module):
        fitter.save_checkpoint(tmp_path / "middle.ckpt")
        skipless.save(module.network, tmp_path / "middle.safetensors")
        skipless.export_onnx(module.network, digits[1][0][:1], tmp_path / "middle.onnx")

    states = []
    for functions in ({}, {1: meddle}):
        network, callbacks = start(case, trained)
        module = Module(network)
        trainer([*callbacks, At(functions)]).fit(module, loader(digits[0], shuffle=True))
        states.append(module.state_dict())
    assert_same(*states)


# A resize is refitted in eval mode, on running statistics.
@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("l1", "neural"))])
def test_accumulating_half_batches_takes_the_same_steps(case, trained, digits):
    """Each half is the same images, so BatchNorm and the losses' scales see no difference."""
    (x, y), states = (values[:64] for values in digits[0]), []

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    for accumulated in (1, 2):
        network, callbacks = start(case, trained)
        callbacks[0].calibration, module = [digits[0][0][:256]], Plain(network)
        batches = loader((x.repeat(8, 1, 1, 1), y.repeat(8)), 256 * accumulated)
        trainer(callbacks, max_epochs=1, accumulate_grad_batches=accumulated).fit(module, batches)
        states.append({name: value for name, value in module.state_dict().items() if ".running_" not in name})
    torch.testing.assert_close(*({k: v for k, v in state.items() if v.is_floating_point()} for state in states))


@every_case
def test_a_stream_of_dicts_in_mixed_precision_into_a_late_network(case, trained, digits):
    (network, callbacks), (x, y) = start(case, trained), digits[0]

    class Stream(IterableDataset):
        def __iter__(self):
            return ({"image": 50 * x[number], "label": y[number], "path": "a.png"} for number in range(384))

    class Late(UnifiedModule):
        def configure_model(self):
            self.network = self.network or network

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.network(batch["image"] / 50), batch["label"])

    module = Late(None)
    trainer(callbacks, lightning.pytorch, max_epochs=1, precision="bf16-mixed").fit(module, DataLoader(Stream(), 64))
    assert_plain_and_equal(callbacks[0], module.network, x[:8])


class Pyramid(nn.Module):
    def __init__(self, small):
        super().__init__()
        self.stem, self.blocks = small.stem, small.blocks

    def forward(self, x):
        fine = self.blocks[0](self.stem(x))
        return {"fine": fine, "coarse": self.blocks[2](self.blocks[1](fine))}


@every_case
def test_a_backbone_with_several_outputs_under_a_custom_loss(case, trained, digits):
    class Detector(Module):
        def training_step(self, batch):
            maps = self.network(batch[0] / 50)
            return (
                F.smooth_l1_loss(self.head(maps["coarse"].mean((2, 3)))[:, 0], batch[1].float()) + maps["fine"].mean()
            )

    module, callbacks = Detector(Pyramid(start(case, trained)[0])), CASES[case](Pyramid(trained))
    module.head = nn.Linear(16, 1)
    trainer(callbacks).fit(module, loader(digits[0]))
    assert set(assert_plain_and_equal(callbacks[0], module.network, digits[1][0])(digits[1][0])) == {"fine", "coarse"}


@every_case
def test_the_teacher_stays_out_and_every_added_parameter_moves(case, trained, digits, tmp_path):
    teacher, first = copy.deepcopy(trained).train(), {}
    network, callbacks = start(case, teacher)
    module = Module(network)

    def note(*_):
        first.update(copy.deepcopy(module.state_dict()))
        first["teacher"] = tutor and copy.deepcopy(tutor[0].whole.state_dict())

    tutor = []
    find = At({0: lambda *_: tutor.extend(filter(None, [callbacks[0]._swap.method._teacher_runner]))})
    fitter = trainer([*callbacks, find, At({0: note})])
    fitter.fit(module, loader(digits[0]))
    assert {p for group in fitter.optimizers[0].param_groups for p in group["params"]} == set(module.parameters())
    assert [name for name, value in module.named_parameters() if torch.equal(value, first[name])] == []
    assert_same(teacher.state_dict(), trained.state_dict())
    for each in tutor:
        assert_same(each.whole.state_dict(), first["teacher"])
        assert not set(each.whole.parameters()) & set(module.parameters())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    stored = torch.load(tmp_path / "last.ckpt", weights_only=True)
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(stored) if isinstance(leaf, torch.Tensor)]
    assert not any(torch.equal(leaf, teacher.fc.weight) for leaf in tensors)


@pytest.mark.parametrize("case", FADING)
def test_a_run_that_ends_early_cannot_pass_for_plain(case, trained, digits, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("skipless"), "propagate", True)
    (network, callbacks), x = start(case, trained), digits[1][0]
    module = Module(network)
    fitter = trainer([*callbacks, At({5: lambda fitter, _: setattr(fitter, "should_stop", True)})], max_epochs=5)
    fitter.fit(module, loader(digits[0]))
    assert "ended early" in caplog.text and "network is plain" not in caplog.text
    fitter.save_checkpoint(tmp_path / "early.ckpt")
    for claim in (callbacks[0].plain_model, lambda: skipless.load(tmp_path / "early.ckpt")):
        with pytest.raises(skipless.InputError, match="not plain yet"):
            claim()
    assert not read_structure(skipless.export_onnx(module.network, x[:1], tmp_path / "early.onnx").read_bytes()).plain


@every_case
def test_manual_optimisation_is_refused(case, trained, digits):
    network, callbacks = start(case, trained)
    module = Module(network)
    module.automatic_optimization = False
    with pytest.raises(skipless.InputError, match="needs automatic optimisation"):
        trainer(callbacks).fit(module, loader(digits[0]))
    assert module.network is network


@pytest.mark.journey
def test_two_processes_agree(trained, digits, tmp_path, loopback):
    torch.save({"weights": trained.state_dict(), "digits": digits[0]}, tmp_path / "given.pt")
    script = TESTS / "two_processes.py"
    subprocess.run([sys.executable, script], cwd=tmp_path, env=loopback, check=True, timeout=500)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)]
    assert list(ranks[0]) == list(CASES) and ranks[0]["phase-out"]["network.blocks.0.fade.multiplier"] < 0
    assert_same(*ranks)
    alone, shared = torch.load(tmp_path / "calibration.pt")
    torch.testing.assert_close(shared["statistics"], alone["statistics"], rtol=1e-3, atol=2e-4)
    assert shared["widths"] == alone["widths"]
    # Rounding can tip a choice between two channels, so the networks are close and not equal.
    assert (shared["errors"] - alone["errors"]).norm() < 0.05 * alone["errors"].norm()
