"""An ordinary Lightning project. The second `fit` differs from the first by one callback, and ends plain."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import skipless
from skipless.zoo.cifar import CifarResNet


class Digits(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.network, self.lr = CifarResNet(depth=8), lr

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.network(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def main():
    pl.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None].repeat(1, 3, 1, 1) / 8 - 1
    train, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(validation, 360)
    options = {"max_epochs": 6, "devices": 1, "logger": False, "enable_checkpointing": False}

    module = Digits(lr=2e-3)
    pl.Trainer(**options).fit(module, *loaders)

    module.lr = 2e-4
    callback = skipless.ResidualDistillation()
    pl.Trainer(callbacks=[callback], **options).fit(module, *loaders)

    skipless.export_onnx(callback.plain_model(), images[:1], "digits-plain.onnx")


if __name__ == "__main__":
    main()
