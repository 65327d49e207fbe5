import copy
import csv
import inspect
import logging
import pickle
from pathlib import Path

import lightning.pytorch
import networks
import pytest
import pytorch_lightning
import torch
from helpers import ROOT
from projects import Module, UnifiedModule, loader, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipless
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.methods.combining import METHODS
from skipless.nn.modes import relative_error
from skipless.tasks import accuracy


@pytest.fixture
def loaders(digits):
    torch.manual_seed(0)
    return [DataLoader(TensorDataset(50 * x, y), 64, shuffle=len(x) > 1000) for x, y in digits]


@pytest.fixture
def network(trained):
    return copy.deepcopy(trained).train()


@pytest.mark.parametrize(("package", "kind"), [(pytorch_lightning, Module), (lightning.pytorch, UnifiedModule)])
def test_one_line_gives_a_plain_network(package, kind, network, trained, digits, loaders, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("skipless"), "propagate", True)
    module, callback, (x, y) = kind(network), skipless.ResidualDistillation(), digits[1]
    with caplog.at_level(logging.INFO, "skipless"):
        trainer(callback, package).fit(module, *loaders)
    plain = callback.plain_model()
    assert skipless.find_skips(plain, x) == []
    assert graph_cost(trace(plain, x)).macs <= graph_cost(trace(trained, x)).macs
    assert relative_error(plain(x), module.network.eval()(x)) < 1e-4
    assert accuracy(plain(x), y) > accuracy(trained(x), y) - 3
    assert f"val_acc {accuracy(trained(x), y):.4g} → {accuracy(plain(x), y):.4g}" in caplog.text
    assert f"val_layers {len(list(trained.modules()))} → {len(list(module.network.modules()))}" in caplog.text
    assert set(module.state_dict()) == {f"network.{name}" for name in module.network.state_dict()}
    pickle.dumps(module.network)
    assert "training_step" not in vars(module)


@pytest.mark.journey
def test_a_checkpoint_validates_in_a_new_module(network, trained, loaders, tmp_path):
    fitter = trainer(skipless.ResidualDistillation(budget=0.7), max_epochs=1)
    fitter.fit(Module(network), *loaders)
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    expected = float(fitter.callback_metrics["val_acc"])
    fresh = trainer(skipless.ResidualDistillation())
    metrics = fresh.validate(Module(networks.Small()), loaders[1], ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert metrics[0]["val_acc"] == pytest.approx(expected)


def test_backbone_under_a_head_with_data_made_in_setup(network, digits):
    class Regressor(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.other = nn.Sequential(network.stem, network.blocks), networks.Small()
            self.head = nn.Conv2d(16, 1, 1)

        def setup(self, stage):
            self.images = [{"image": image} for image in digits[0][0][:400]]

        def train_dataloader(self):
            return DataLoader(self.images, 50)

        def training_step(self, batch):
            self.log("brightness", batch["image"].mean())
            return self.head(self.backbone(batch["image"])).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    with pytest.raises(skipless.InputError, match=r"backbone, other.*target="):
        trainer(skipless.ResidualDistillation()).fit(Regressor())
    module, x = Regressor(), digits[1][0]
    trainer(skipless.ResidualDistillation(target="backbone")).fit(module)
    assert (len(skipless.find_skips(module.backbone, x)), len(skipless.find_skips(module.other, x))) == (0, 3)


def test_refusals(network, loaders):
    with pytest.raises(skipless.InputError, match="untrained"):
        trainer(skipless.ResidualDistillation()).fit(Module(networks.Small()), *loaders)
    module = Module(network)
    module.automatic_optimization = False
    with pytest.raises(skipless.InputError, match="automatic optimisation"):
        trainer(skipless.ResidualDistillation()).fit(module, *loaders)
    with pytest.raises(skipless.InputError, match="no plain model yet"):
        skipless.ResidualDistillation().plain_model()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [skipless.RepVGG(), skipless.Dirac()], "dirac and repvgg cannot be combined"),
        (lambda: [skipless.PhaseOut(), skipless.Cut()], "cut and phase-out cannot be combined"),
        (lambda: [skipless.PhaseOut(), skipless.Tailor()], "phase-out and tailor cannot be combined"),
        (lambda: [skipless.LIT(), skipless.KD()], "kd and lit cannot be combined"),
        (lambda: [skipless.Dirac(), skipless.Dirac()], "dirac is given twice"),
        (lambda: [skipless.Dirac(budget=2), skipless.KD(budget=3)], "another budget"),
        (lambda: [skipless.PhaseOut(published=True), skipless.KD(budget=0.5)], "phase-out keeps the network's layers"),
        (lambda: [skipless.Dirac(target="a"), skipless.KD(target="b")], "same target"),
        (lambda: [skipless.PhaseOut(per="layer")], "'network', 'block' or 'channel'"),
        (lambda: [skipless.RepVGG(budget=float("nan"))], "budget=nan"),
        (lambda: [skipless.KD(networks.randomised(networks.Small(3)))], "teacher of the same task"),
        (lambda: [skipless.LIT(networks.randomised(networks.Small(width=4)))], "same stages"),
    ],
)
def test_meaningless_requests_are_refused_by_name(callbacks, message, network, digits):
    with pytest.raises(skipless.InputError, match=message):
        trainer(callbacks()).fit(Module(network), loader(digits[0]))


def test_a_schedule_needs_an_end_and_a_checkpoint_its_own_method(network, trained, digits, tmp_path):
    with pytest.raises(skipless.InputError, match="this run has no end"):
        trainer(skipless.PhaseOut(), max_epochs=-1).fit(Module(copy.deepcopy(trained)), loader(digits[0]))
    module, fitter = Module(network), trainer(skipless.Dirac())
    fitter.fit(module, loader(digits[0]))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(skipless.InputError, match="made by dirac, and this trainer has repvgg"):
        trainer(skipless.RepVGG()).fit(Module(networks.Small()), loader(digits[0]), ckpt_path=tmp_path / "last.ckpt")
    with pytest.raises(skipless.InputError, match="changed by dirac, and this trainer has cut"):
        trainer(skipless.Cut()).fit(module, loader(digits[0]))


def test_alpha_and_lambda_reach_the_logger(network, digits, tmp_path):
    logger = pytorch_lightning.loggers.CSVLogger(tmp_path)
    trainer(skipless.PhaseOut(), logger=logger, log_every_n_steps=1).fit(Module(network), loader(digits[0]))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    alphas, multipliers = ([float(row[f"skipless/{name}"]) for row in rows] for name in ("alpha", "lambda"))
    assert (len(alphas), alphas[0], alphas[-1]) == (8, 0, 1) and alphas == sorted(alphas)
    assert multipliers[-1] < multipliers[0] == pytest.approx(-1e-3)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_weight_decay_spares_the_dirac_scales(optimiser, digits):
    class Idle(Module):
        def training_step(self, batch):
            return 0 * self.network(batch[0]).sum()

        def configure_optimizers(self):
            return optimiser(self.parameters(), 0.1, weight_decay=0.5)

    module = Idle(networks.Small())
    trainer(skipless.Dirac()).fit(module, loader(digits[0]))
    block = module.network.blocks[0]
    torch.testing.assert_close(torch.stack([block.plain1.a, 10 * block.plain1.b]), torch.ones(2, 8))
    assert (block.norm1.weight < 0.9).all()


def test_weight_averaging_averages_the_student(network, digits):
    averaging = pytorch_lightning.callbacks.EMAWeightAveraging(decay=0.9)
    module, callback, x = Module(network), skipless.PhaseOut(), digits[1][0]
    trainer([averaging, callback]).fit(module, loader(digits[0]), loader(digits[1]))
    assert torch.equal(module.network.fc.weight, averaging._average_model.module.network.fc.weight)
    assert relative_error(callback.plain_model()(x), module.network.eval()(x)) < 1e-4


def test_a_time_limit_drives_the_schedule(network, digits):
    callback = skipless.PhaseOut(until=0.1)
    trainer(callback, max_epochs=-1, max_time={"seconds": 1}).fit(Module(network), loader(digits[0]))
    assert skipless.find_skips(callback.plain_model(), digits[1][0]) == []


class OneCycle(Module):
    def configure_optimizers(self):
        optimiser = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]


@pytest.fixture(scope="module")
def deeper(digits):
    """A trained network, and the random state that its training left."""
    torch.manual_seed(0)
    module = OneCycle(networks.Small(depth=2))
    trainer([], max_epochs=10).fit(module, loader(digits[0], 2000, shuffle=True))
    return module.network, torch.get_rng_state()


@pytest.mark.journey
@pytest.mark.parametrize("kind", ["Dirac", "PhaseOut", "RepVGG", "ResidualDistillation"])
def test_with_no_arguments_it_ends_within_three_points(kind, deeper, digits):
    module, batches, (x, y) = OneCycle(copy.deepcopy(deeper[0])), loader(digits[0], 2000, shuffle=True), digits[1]
    teacher, callback = copy.deepcopy(module.network).eval(), getattr(skipless, kind)()
    torch.set_rng_state(deeper[1])
    trainer(callback, max_epochs=10).fit(module, batches)
    plain = callback.plain_model()
    assert 0.9 < graph_cost(trace(plain, x)).macs / graph_cost(trace(teacher, x)).macs <= 1
    assert accuracy(plain(x), y) > accuracy(teacher(x), y) - 3 > 90


def test_only_fading_skips_need_to_know_the_runs_length(trained, digits):
    def fit(callback):
        trainer(callback, max_epochs=1).fit(Module(networks.Small()), iter(loader(digits[0])))
        return callback

    given = {"calibration": digits[0][0][:64]}
    assert skipless.find_skips(fit(skipless.ResidualDistillation(trained, **given)).plain_model(), digits[1][0]) == []
    with pytest.raises(skipless.InputError, match="no end that is known"):
        fit(skipless.PhaseOut(**given))


@pytest.mark.parametrize("validated", [False, True])
def test_batch_norm_statistics_keep_up_with_the_weights(validated, network, digits):
    class Jolt(pytorch_lightning.Callback):
        """The last step moves the weights far, which running statistics cannot know."""

        def on_train_batch_end(self, fitter, module, *_):
            if fitter.is_last_batch:
                module.network.blocks[0].plain1.weight.data *= 4

    module, callback, (x, y) = Module(network), skipless.KD(), digits[1]
    network.stem.eval()
    fitter, frozen = trainer([callback, Jolt()], max_epochs=1), network.stem[0][1].running_mean.clone()
    with pytest.warns(UserWarning, match="in eval mode"):
        fitter.fit(module, loader(digits[0], 1280), loader(digits[1], 360) if validated else None)
    assert accuracy(callback.plain_model()(x), y) > 90 and fitter.callback_metrics.get("val_acc", 100) > 90
    assert (
        torch.equal(module.network.stem[0][1].running_mean, frozen) and module.network.blocks[0].norm1.momentum == 0.1
    )


def test_weights_come_from_the_residual_modules_checkpoint(trained, digits, tmp_path):
    torch.save({"state_dict": Module(trained).state_dict()}, tmp_path / "residual.ckpt")
    path = None
    for epochs in (1, 2):  # The second goes on from the first.
        callback = skipless.ResidualDistillation(weights=str(tmp_path / "residual.ckpt"))
        (fitter := trainer([callback], max_epochs=epochs)).fit(
            Module(networks.Small()), loader(digits[0]), ckpt_path=path
        )
        fitter.save_checkpoint(path := tmp_path / "plain.ckpt")
        assert accuracy(callback.plain_model()(digits[1][0]), digits[1][1]) > 90


def test_an_optimiser_made_beforehand_gives_the_student_its_networks_step_size(network, digits):
    module = Module(network)
    module.head = torch.nn.Linear(1, 1)
    groups = [{"params": module.head.parameters(), "lr": 1.0}, {"params": network.parameters()}]
    optimiser = torch.optim.SGD(groups, 1e-4)
    module.configure_optimizers = lambda: optimiser
    trainer([skipless.Dirac()], max_epochs=1).fit(module, loader(digits[0]))
    assert set(module.network.parameters()) <= set(optimiser.param_groups[1]["params"])


def test_every_method_is_a_callback_with_its_options_and_has_a_card():
    cards = (ROOT / "docs/methods/README.md").read_text(encoding="utf-8")
    for name, kind in METHODS.items():
        callback = getattr(skipless, kind.__name__)
        assert callback().method.names == [name] and f"`{name}`" in cards
        assert inspect.signature(callback).parameters.keys() >= kind().options().keys()
    assert pickle.loads(pickle.dumps(skipless.KD(None, 0.5, temperature=2))).method.budget == 0.5
    with pytest.raises(skipless.InputError, match="Did you mean temperature"):
        skipless.KD(temprature=2)


@pytest.mark.parametrize("kind", ["ResidualDistillation", "Dirac", "RepVGG", "KD", "MagnitudePruning"])
def test_a_frozen_block_stays_frozen(kind, network, digits):
    network.blocks[1].requires_grad_(False).eval()
    module, first = Module(network), {}

    class Note(pytorch_lightning.Callback):
        def on_train_start(self, *_):
            first.update(copy.deepcopy(module.network.state_dict()))

    with pytest.warns(UserWarning, match="in eval mode"):
        trainer([getattr(skipless, kind)(), Note()]).fit(module, loader(digits[0]))
    moved = [name for name, value in module.network.state_dict().items() if not torch.equal(value, first[name])]
    assert any(name.startswith("blocks.1.") for name in first) and any(name.startswith("blocks.2.") for name in moved)
    assert not [name for name in moved if name.startswith("blocks.1.")]


@pytest.mark.parametrize(
    ("frozen", "callback", "message"),
    [
        ("blocks.1.branch.0", "KD", "Only some layers of blocks.1"),
        ("blocks.1", "PublishedPhaseOut", "you have frozen blocks.1"),
    ],
)
def test_freezing_that_cannot_be_honoured_is_refused(frozen, callback, message, network, digits):
    network.get_submodule(frozen).requires_grad_(False)
    with pytest.raises(skipless.InputError, match=message):
        trainer(getattr(skipless, callback)()).fit(Module(network), loader(digits[0]))


def test_the_best_checkpoint_is_one_that_can_be_delivered(network, digits, tmp_path):
    """The score here only ever falls, so the best of all epochs would be the first, which still has its skips."""

    class Falling(Module):
        def validation_step(self, *_):
            self.log("score", -float(self.current_epoch), batch_size=1)

    best = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, monitor="score", mode="max")
    stopper = pytorch_lightning.callbacks.EarlyStopping("score", mode="max", patience=2)
    fitter = trainer([skipless.PhaseOut(until=0.5), best, stopper], max_epochs=10, enable_checkpointing=True)
    fitter.fit(Falling(network), loader(digits[0]), loader(digits[1], 64))
    assert skipless.find_skips(skipless.load(best.best_model_path), digits[1][0]) == [] and fitter.current_epoch < 10
