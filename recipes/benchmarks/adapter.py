"""Steps of one plain network in a Lightning project, with the adapter and without, in turns."""

import json
import statistics
import time
from itertools import pairwise

import torch
from calls import Project, fit
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import skipless
from skipless.methods.cut import Cut
from skipless.zoo.names import build

ROUNDS, STEPS = 4, 12

x, network = torch.randn(64 * STEPS, 3, 32, 32), build("cifar_resnet20", False).model
loader = DataLoader(TensorDataset(x, torch.randint(10, [len(x)])), 64)
projects = {"without": (Project(Cut().prepare(network, [x[:8]])), []), "with": (Project(network), [skipless.Cut()])}
times = {name: [] for name in projects}
for _ in range(ROUNDS):
    for name, (project, callbacks) in projects.items():
        ends = []
        timer = LambdaCallback(on_train_batch_end=lambda *_, ends=ends: ends.append(time.perf_counter()))
        fit(project, loader, [*callbacks, timer], STEPS)
        times[name] += [later - earlier for earlier, later in pairwise(ends)]
print(json.dumps({"ratio": statistics.median(times["with"]) / statistics.median(times["without"])}))
