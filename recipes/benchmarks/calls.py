"""One call of the Python API, as in a user's program: `calls.py CALL MODEL WEIGHTS DATA OUT [METHOD]`."""

import json
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import skipless
from skipless.config import ModelConfig
from skipless.methods.combining import METHODS
from skipless.zoo.models import open_model

STEPS = 50


class Project(pl.LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def fit(project: Project, loader: DataLoader, callbacks: list[pl.Callback], steps: int = STEPS) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(max_steps=steps, devices=1, callbacks=callbacks, **quiet).fit(project, loader)


def main(call: str, name: str, weights: str, data: str, out: str, method: str = "") -> None:
    trained = call != "train"
    given = open_model(ModelConfig(name, Path(weights) if weights and trained else None), None, pretrained=trained)
    model, fields, file = given.model, given.preprocessing, Path(out, "model.onnx")
    resizing = [transforms.Resize(min(fields.size)), transforms.CenterCrop(fields.size)]
    transform = transforms.Compose([*resizing, transforms.ToTensor(), transforms.Normalize(fields.mean, fields.std)])
    loader = DataLoader(datasets.ImageFolder(Path(data, "train"), transform), 64 if fields.small else 24, shuffle=True)
    example = fields.example()
    if call == "report":
        skipless.export_onnx(model, example, file)
    calls = {
        "inspect": lambda: skipless.find_skips(model, example),
        "exact": lambda: skipless.convert(model, example),
        "convert": lambda: skipless.convert(model, example, loader, budget=1),
        "export": lambda: skipless.export_onnx(model, example, file),
        "report": lambda: skipless.report(file),
    }
    began = time.perf_counter()
    calls.get(call, lambda: fit(Project(model.train()), loader, [getattr(skipless, METHODS[method].__name__)()]))()
    print(json.dumps({"call_seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main(*sys.argv[1:])
