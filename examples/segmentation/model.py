"""A ResNet backbone under a segmentation head. It knows nothing of skipless."""

import lightning as L
import timm
import torch
from data import CLASSES
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex


class Segmenter(L.LightningModule):
    def __init__(self, backbone: str = "resnet18", stages: int = 2):
        super().__init__()
        self.backbone = timm.create_model(backbone, features_only=True, out_indices=[stages], output_stride=8)
        width = self.backbone.feature_info.channels()[0]
        self.head = nn.Sequential(
            nn.ConvTranspose2d(width, 32, 4, 4), nn.ReLU(), nn.ConvTranspose2d(32, CLASSES, 4, 2, padding=1)
        )
        self.iou = MulticlassJaccardIndex(CLASSES)

    def forward(self, images):
        return self.head(self.backbone(images)[-1])

    def training_step(self, batch, batch_idx):
        images, masks = batch
        logits = self(images)
        given, wanted = logits.softmax(1), F.one_hot(masks, CLASSES).movedim(-1, 1)
        dice = 2 * (given * wanted).sum((0, 2, 3)) / (given + wanted).sum((0, 2, 3))
        return F.cross_entropy(logits, masks) + torch.mean(1 - dice)

    def validation_step(self, batch, batch_idx):
        images, masks = batch
        self.iou.update(self(images), masks)
        self.log("val_iou", self.iou)
