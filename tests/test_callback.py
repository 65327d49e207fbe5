import copy
import logging
import pickle

import lightning.pytorch
import networks
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import skipless
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.modes import relative_error
from skipless.scores import accuracy


class Steps:
    """A user's module. It scales its input in the step, so the batch is not what the network takes."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        x, y = batch
        return {"loss": F.cross_entropy(self.network(x / 50), y)}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_acc", accuracy(self.network(x / 50), y))
        self.log("val_layers", float(len(list(self.network.modules()))))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.network.parameters(), 1e-3)


class Module(Steps, pytorch_lightning.LightningModule):
    pass


class UnifiedModule(Steps, lightning.pytorch.LightningModule):
    pass


def trainer(callback, package=pytorch_lightning, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(**{"max_epochs": 2, "accelerator": "cpu", "callbacks": [callback], **quiet, **options})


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


def test_dirac_start_trains_every_added_parameter(trained, loaders):
    module, callback = Module(networks.Small()), skipless.ResidualDistillation(teacher=trained)
    fitter = trainer(callback, max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=2)
    fitter.fit(module, *loaders)
    assert set(fitter.optimizers[0].state) == set(module.parameters())
    assert not set(trained.parameters()) & set(module.parameters())
    assert (module.skipless_extras[0][1].weight != 1).all() and (module.network.blocks[0].plain1.a != 1).any()


def test_fit_twice_and_resume(network, trained, digits, loaders, tmp_path):
    module, callback = Module(network), skipless.ResidualDistillation()
    trainer(callback, max_epochs=1).fit(module, *loaders)
    student, fitter = module.network, trainer(callback, max_epochs=1)
    fitter.fit(module, *loaders)
    assert module.network is student
    fitter.save_checkpoint(tmp_path / "last.ckpt")

    again = skipless.ResidualDistillation()
    trainer(again, max_epochs=1).fit(Module(copy.deepcopy(trained).train()), *loaders, ckpt_path=tmp_path / "last.ckpt")
    assert relative_error(again.plain_model()(digits[1][0]), callback.plain_model()(digits[1][0])) == 0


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
