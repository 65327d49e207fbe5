"""Stands for someone else's model file: a grey, non-square ResNet in their own style."""

from torch import nn
from torch.nn import functional as F


class Unit(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.a, self.a_norm = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.b, self.b_norm = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
        self.side = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.b_norm(self.b(F.relu(self.a_norm(self.a(x)))))
        out += x if self.side is None else self.side(x)
        return F.relu(out)


class Reader(nn.Module):
    def __init__(self, num_classes=1000):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.units = nn.ModuleList([Unit(16, 16, 1), Unit(16, 32, 2), Unit(32, 32, 1)])
        self.out = nn.Linear(32, num_classes)

    def forward(self, x):
        x = self.stem(x)
        for unit in self.units:
            x = unit(x)
        return self.out(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))
