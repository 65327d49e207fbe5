"""Putting a residual network together from its design."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from skipless.zoo.design import Design
from skipless.zoo.layers import Block, Dropping, Layers, Scale, Series, Shake, ZeroPadded

Chain = list[tuple[str, nn.Module]]  # Each layer with its kind, from which it gets its name.


class ResNet(Series):
    def __init__(self, design: Design, num_classes: int | None = None) -> None:
        super().__init__(_Parts(design).network(num_classes or (10 if design.layout == "cifar" else 1000)))
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.zeros_(module.bias)


class _Parts:
    def __init__(self, design: Design) -> None:
        self.design, self.normalised, self.original = design, design.start != "skipinit", design.order == "original"

    def network(self, classes: int) -> Layers:
        design, stages = self.design, self.design.stages()
        chain, channels, dense = self.stem(), design.stem_width, design.block == "dense"
        shares = (number / sum(map(len, stages)) for number in itertools.count(1))
        for stage, widths in enumerate(stages):
            between = dense or design.downsampling == "pool"
            chain += self.transition(channels) if stage and between else []
            blocks = []
            for number, hidden in enumerate(widths):
                outputs = hidden * (design.expansion if design.convs == 3 else 1)
                stride = 2 if stage and not (number or between) else 1
                blocks.append(self.block(channels, hidden, outputs, stride, next(shares)))
                channels = outputs + channels * dense
            chain.append(("layer", nn.Sequential(*blocks)))
        if not self.original:
            chain += [*(self.norm(channels) if design.head_norm else []), ("relu", nn.ReLU())]
        head = {"average": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(channels, classes)}
        return _numbered(chain) | head

    def stem(self) -> Chain:
        kind, width = self.design.stem, self.design.stem_width
        if kind == "space-to-depth":
            from timm.layers import SpaceToDepth

            chain = [("fold", SpaceToDepth(4)), *self.conv(48, width, 3)]
        elif kind == "deep":
            half = max(1, width // 2)
            chain = [*self.conv(3, half, 3, 2), *self.activated(half), *self.conv(half, half, 3)]
            chain += [*self.activated(half), *self.conv(half, width, 3)]
        else:
            chain = self.conv(3, width, 7, 2) if kind == "7x7" else self.conv(3, width, 3)
        chain += self.activated(width) if self.original else self.norm(width)
        if kind in ("7x7", "deep"):
            blurs = self.design.downsampling == "blur"
            chain += [("pool", nn.MaxPool2d(3, 2 - blurs, 1)), *(_blur(width) if blurs else [])]
        return chain

    def transition(self, channels: int) -> Chain:
        """Between two stages whose blocks do not stride."""
        kind = self.design.downsampling
        prune_in_rounds: Chain = (
            [("pool", nn.AvgPool2d(2))] if kind == "pool" else _blur(channels) if kind == "blur" else []
        )
        mixing = self.conv(channels, channels, 1, 1 if prune_in_rounds else 2) if self.design.block == "dense" else []
        return mixing + prune_in_rounds

    def block(self, inputs: int, hidden: int, outputs: int, stride: int, share: float) -> Block:
        """`share` is how much of the network's depth it ends."""
        design, chain = self.design, self.branch(inputs, hidden, outputs, stride)
        if design.block == "shake-shake":
            other = self.branch(inputs, hidden, outputs, stride)
            chain = [("shake", Shake(_sequence(chain), _sequence(other), design.shake == "coin"))]
        if design.start != "he":
            chain.append(("scale", Scale()))
        if design.dropping != "none":
            added = max(0, outputs - inputs) if design.dropping == "separate" else 0
            chain.append(("drop", Dropping(design.drop_rate * share, added)))
        shortcut = None if design.block == "dense" else self.shortcut(inputs, outputs, stride)
        return Block(_numbered(chain), shortcut, nn.ReLU(inplace=True) if self.original else nn.Identity())

    def branch(self, inputs: int, hidden: int, outputs: int, stride: int) -> Chain:
        design = self.design
        kernels = (1, 3, 1) if design.convs == 3 else (3,) * design.convs
        strided = 0 if design.downsampling == "first" else kernels.index(3)
        blurs = stride > 1 and design.downsampling == "blur"
        widths = [inputs, *[hidden] * (len(kernels) - 1), outputs]
        chain = [] if self.original else self.norm(inputs)
        chain += [("relu", nn.ReLU())] if design.order.startswith("pre-activation") else []
        for number, kernel in enumerate(kernels):
            groups = design.groups if design.block == "resnext" and kernel == 3 else 1
            step = stride if number == strided and not blurs else 1
            chain += self.conv(widths[number], widths[number + 1], kernel, step, groups)
            chain += self.activated(hidden) if number < len(kernels) - 1 else []
            chain += _blur(hidden) if blurs and number == strided else []
            chain += [("dropout", nn.Dropout(design.dropout))] if design.dropout and number == len(kernels) - 2 else []
        return chain + ([] if design.order == "pre-activation" else self.norm(outputs))

    def shortcut(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        if (inputs, stride) == (outputs, 1):
            return nn.Identity()
        pools = stride > 1 and self.design.shortcut.startswith("pool")
        chain: Chain = [("pool", nn.AvgPool2d(2, ceil_mode=True))] if pools else []
        if not self.design.projects:
            return _sequence([*chain, ("pad", ZeroPadded(outputs - inputs, 1 if pools else stride))])
        chain += self.conv(inputs, outputs, 1, 1 if pools else stride)
        return _sequence(chain + (self.norm(outputs) if self.original else []))

    def conv(self, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Chain:
        return [("conv", nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, not self.normalised))]

    def norm(self, channels: int) -> Chain:
        return [("bn", nn.BatchNorm2d(channels))] if self.normalised else []

    def activated(self, channels: int) -> Chain:
        return [*self.norm(channels), ("relu", nn.ReLU(inplace=True))]


def _blur(channels: int) -> Chain:
    from timm.layers import BlurPool2d  # Importing timm takes a second, which most designs can do without.

    return [("blur", BlurPool2d(channels))]


def _numbered(chain: Chain) -> Layers:
    numbers = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
    return {f"{kind}{next(numbers[kind])}": layer for kind, layer in chain}


def _sequence(chain: Chain) -> Series:
    return Series(_numbered(chain))
