"""Scenes of four handwritten digits. Each inked pixel is labelled with its digit, and the rest as background."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

CLASSES, SIDE = 11, 32


def scenes(ink, digits, count):
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randint(len(ink), (count, 2, 2), generator=generator)
    tiled = ink[chosen].permute(0, 1, 3, 2, 4).reshape(count, 1, 16, 16)
    images = F.interpolate(tiled, SIDE, mode="bilinear")
    classes = F.interpolate(1.0 + digits[chosen][:, None], SIDE)
    return TensorDataset(images.repeat(1, 3, 1, 1) * 2 - 1, (classes * (images > 0.3))[:, 0].long())


class DigitScenes(L.LightningDataModule):
    def __init__(self, count: int = 2000, batch_size: int = 32):
        super().__init__()
        self.count, self.batch_size = count, batch_size

    def setup(self, stage):
        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        ink = pixels.float().view(-1, 8, 8) / 16
        self.training = scenes(ink[400:], digits[400:], self.count)
        self.validation = scenes(ink[:400], digits[:400], 400)

    def train_dataloader(self):
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, 100)
