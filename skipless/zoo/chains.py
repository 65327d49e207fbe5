"""Networks that were designed without skips, in their training forms: RepVGG and DiracNet."""

from collections import OrderedDict

from torch import nn

from skipless.nn.blocks import PlainBlock
from skipless.nn.branches import Branches
from skipless.nn.dirac import DiracConv2d

_A, _B = (2, 4, 14, 1), (4, 6, 16, 1)
# Layers in each stage, width factors of the first three and of the last, and groups in every second layer.
REPVGG = {
    "a0": (_A, 0.75, 2.5, 1),
    "a1": (_A, 1, 2.5, 1),
    "a2": (_A, 1.5, 2.75, 1),
    "b0": (_B, 1, 2.5, 1),
    **{
        name + suffix: (_B, factor, last, groups)
        for name, factor, last in (("b1", 2, 4), ("b2", 2.5, 5), ("b3", 3, 5))
        for suffix, groups in (("", 1), ("g2", 2), ("g4", 4))
    },
}
DIRACNET = {18: (4, 4, 4, 4), 34: (6, 8, 12, 6)}


def repvgg(variant: str, num_classes: int = 1000) -> nn.Module:
    """Ding et al., 2021."""
    depths, factor, last, groups = REPVGG[variant]
    widths = [int(64 * factor), int(128 * factor), int(256 * factor), int(512 * last)]
    inputs, number = min(64, widths[0]), 0
    stages = [PlainBlock.of([Branches(_shape(3, inputs, 2))], [nn.ReLU()])]
    for depth, width in zip(depths, widths, strict=True):
        layers = []
        for position in range(depth):
            number += 1
            layers.append(Branches(_shape(inputs, width, 1 if position else 2, 1 if number % 2 else groups)))
            inputs = width
        stages.append(PlainBlock.of(layers, [nn.ReLU()] * depth))
    return _classifier(stages, inputs, num_classes)


def diracnet(depth: int, num_classes: int = 1000) -> nn.Module:
    """Zagoruyko and Komodakis, 2017, in its second version."""
    inputs = 64
    stem = PlainBlock.of([nn.Conv2d(3, inputs, 7, 2, 3, bias=False)], [nn.ReLU()], [nn.BatchNorm2d(inputs)])
    layers: list[nn.Module] = [stem]
    for count, width in zip(DIRACNET[depth], (64, 128, 256, 512), strict=True):
        convs = [DiracConv2d(_shape(width if position else inputs, width)) for position in range(count)]
        layers.append(nn.MaxPool2d(2) if len(layers) > 1 else nn.MaxPool2d(3, 2, 1))
        layers.append(PlainBlock.of(convs, [nn.ReLU()] * count, [nn.BatchNorm2d(width) for _ in convs]))
        inputs = width
    return _classifier(layers, inputs, num_classes)


def _shape(inputs: int, outputs: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, groups=groups, bias=False)


def _classifier(layers: list[nn.Module] | list[PlainBlock], width: int, classes: int) -> nn.Module:
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(width, classes)}
    return nn.Sequential(OrderedDict({"features": nn.Sequential(*layers), **head}))
