"""Stands for someone else's training script. It leaves a checkpoint, and a folder of other scans with no labels."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from their_model import Reader
from torch.nn import functional as F

args = argparse.Namespace(steps=300, lr=1e-2, out=Path("checkpoint.pth.tar"))
torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, (12, 10), mode="bilinear")

model = torch.nn.DataParallel(Reader(10))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.steps)
for chosen in torch.randint(900, (args.steps, 64)):
    optimizer.zero_grad()
    F.cross_entropy(model(images[chosen]), labels[chosen]).backward()
    optimizer.step()
    schedule.step()
torch.save({"args": args, "state_dict": model.half().state_dict(), "optimizer": optimizer.state_dict()}, args.out)

Path("scans").mkdir()
for number, image in enumerate(images[900:]):
    Image.fromarray((255 * image[0]).round().byte().numpy()).save(f"scans/scan {number}.PNG")
