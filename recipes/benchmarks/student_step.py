"""The default distillation step and an ordinary one of the same student, in turns: `student_step.py WEIGHTS DATA`."""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import torch

from skipless.config import ModelConfig
from skipless.data.images import split
from skipless.data.sources import find_data
from skipless.methods.combining import combine
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.nn.precision import autocast_bfloat16
from skipless.training.hardware import to_device
from skipless.training.loader import TrainLoader
from skipless.training.muon import StandardisedMuon
from skipless.zoo.models import open_teacher

teacher = open_teacher(ModelConfig("cifar_resnet20", Path(sys.argv[1])), None)
loader = TrainLoader(split(find_data(sys.argv[2]), teacher.preprocessing, None, 0, 0).train, 64, True)
method = combine(ResidualDistillation())
method.logits = method.bare = True
student = to_device(method.prepare(to_device(teacher.model), loader.calibration()))
x = next(loader.calibration())
ordinary = to_device(combine(ResidualDistillation()).restore(teacher.model, x[:1], method.layout())).train()
muon, adamw = StandardisedMuon(student, [x], 1e-4, True), torch.optim.AdamW(ordinary.parameters(), 1e-4, fused=True)


def distilling(x: torch.Tensor) -> torch.Tensor:
    with method.watching(student):
        student(x)
    return method.loss()


def labelled(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(ordinary(x), x.new_zeros(len(x), dtype=torch.long))


times = {distilling: [], labelled: []}
for x, _ in itertools.islice(loader, 40):
    for loss_on, optimiser in ((distilling, muon), (labelled, adamw)):
        began = time.perf_counter()
        with autocast_bfloat16(x.device):
            loss = loss_on(x)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
        times[loss_on].append(time.perf_counter() - began)
print(json.dumps({"ratio": statistics.median(times[distilling]) / statistics.median(times[labelled])}))
