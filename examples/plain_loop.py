"""A hand-written PyTorch loop. It trains a ResNet, then phases its skips out while the ResNet teaches it."""

import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import skipless
from skipless.methods.combining import combine
from skipless.methods.phase_out import PhaseOut
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.zoo.cifar import CifarResNet

EPOCHS = 6


def train_ordinarily(network, loader):
    optimiser = torch.optim.AdamW(network.parameters(), 2e-3)
    for x, y in (batch for _ in range(EPOCHS) for batch in loader):
        optimiser.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimiser.step()


def remove_skips(network, loader):
    method, steps = combine(PhaseOut(), ResidualDistillation()), EPOCHS * len(loader)
    student = method.prepare(network, (x for x, _ in loader))
    optimiser = torch.optim.AdamW([*student.parameters(), *method.extras.parameters()], 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step, (x, y) in enumerate(batch for _ in range(EPOCHS) for batch in loader):
        method.step(step / steps)
        with method.watching(student):
            loss = F.cross_entropy(student(x), y)
        optimiser.zero_grad()
        method.total(loss, y).backward()
        optimiser.step()
        schedule.step()
    return method.convert(student)


def main():
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8).repeat(1, 3, 1, 1) / 8 - 1
    loader = DataLoader(TensorDataset(images[360:], labels[360:]), 64, shuffle=True)

    network = CifarResNet(depth=14)
    train_ordinarily(network, loader)
    plain = remove_skips(network, loader)

    for name, each in (("residual", network.eval()), ("plain", plain)):
        print(f"{name}: {(each(images[:360]).argmax(1) == labels[:360]).float().mean():.1%}")
    skipless.export_onnx(plain, images[:1], "digits-plain.onnx")


if __name__ == "__main__":
    main()
