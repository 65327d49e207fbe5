"""Lightning projects as users write them, and every way to add skipless to one."""

import copy
import re

import lightning.pytorch
import networks
import pytorch_lightning
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import skipless
from skipless.methods.combining import METHODS
from skipless.tasks import accuracy

# Each case's callbacks. Those that end in "random" start from an untrained network.
CASES = {
    "residual-distillation": lambda _: [skipless.ResidualDistillation()],
    "dirac": lambda _: [skipless.Dirac()],
    "phase-out": lambda _: [skipless.PhaseOut()],
    "repvgg": lambda _: [skipless.RepVGG()],
    "merged-repvgg": lambda _: [skipless.RepVGG(merged=True)],
    "cut": lambda _: [skipless.Cut()],
    "kd": lambda _: [skipless.KD()],
    "lit": lambda _: [skipless.LIT()],
    "tailor": lambda _: [skipless.Tailor()],
    "qarepvgg+residual-distillation": lambda _: [skipless.RepVGG(quantisable=True), skipless.ResidualDistillation()],
    "phase-out+residual-distillation": lambda _: [skipless.PhaseOut(per="channel"), skipless.ResidualDistillation()],
    "neural-rejuvenation+residual-distillation": lambda _: [
        skipless.NeuralRejuvenation(),
        skipless.ResidualDistillation(),
    ],
    "magnitude-pruning+residual-distillation": lambda _: [skipless.MagnitudePruning(), skipless.ResidualDistillation()],
    "l1-pruning+cut random": lambda _: [skipless.L1Pruning(budget=0.6), skipless.Cut()],
    "dirac+kd random": lambda teacher: [skipless.Dirac(), skipless.KD(teacher)],
    "residual-distillation random": lambda teacher: [skipless.ResidualDistillation(teacher)],
    "phase-out+repvgg random": lambda _: [skipless.PhaseOut(per="network"), skipless.RepVGG()],
}
# A new method joins by itself, unless it is a setting of one of those.
_SETTINGS = {"network-slimming", "morphnet", "random-out", "dsd"}
for name in sorted(METHODS.keys() - _SETTINGS - {name for case in CASES for name in re.split("[+ ]", case)}):
    CASES[name] = lambda _, name=name: [getattr(skipless, METHODS[name].__name__)()]


def start(case, trained):
    """A network and the callbacks for it."""
    torch.manual_seed(1)
    return networks.Small() if case.endswith("random") else copy.deepcopy(trained).train(), CASES[case](trained)


def loader(pair, images=256, **options):
    return DataLoader(TensorDataset(50 * pair[0][:images], pair[1][:images]), 64, **options)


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

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.network.parameters(), 1e-3)


class Module(Steps, pytorch_lightning.LightningModule):
    pass


class UnifiedModule(Steps, lightning.pytorch.LightningModule):
    pass


def trainer(callbacks, package=pytorch_lightning, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(**{"max_epochs": 2, "accelerator": "cpu", "callbacks": callbacks, **quiet, **options})
