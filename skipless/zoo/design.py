"""The parts that a residual network is made of, and the depths and widths that follow from them."""

import math
from typing import Annotated, Literal

from pydantic import Field

from skipless.errors import InputError
from skipless.settings import Section

MOST_PARAMETERS = 2_000_000_000
# ImageNet networks spread their blocks unevenly: these are the stages at each total.
_IMAGENET_STAGES = {
    sum(stages): stages
    for stages in ((1, 1, 1, 1), (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3), (3, 24, 36, 3))
}
Rate = Annotated[float, Field(ge=0, lt=1)]


class Design(Section):
    """The defaults are the CIFAR ResNet-20 of He et al. (2016)."""

    layout: Literal["cifar", "imagenet"] = "cifar"
    depth: Annotated[int, Field(le=10_000)] = 20
    block: Literal["basic", "bottleneck", "resnext", "shake-shake", "dense"] = "basic"
    order: Literal["original", "pre-activation", "pre-activation-bn", "single-relu"] = "original"
    start: Literal["he", "skipinit", "rezero"] = "he"
    shortcut: Literal["zeros", "projection", "pool-projection", "pool"] = "zeros"
    downsampling: Literal["first", "3x3", "pool", "blur"] = "first"
    stem: Literal["3x3", "7x7", "deep", "space-to-depth"] = "3x3"
    widths: Literal["doubling", "additive", "multiplicative"] = "doubling"
    dropping: Literal["none", "branch", "separate"] = "none"

    width: Annotated[float, Field(gt=0, le=1000)] = 1.0
    wide_stem: bool = True  # Else a width above 1 leaves the stem alone.
    alpha: Annotated[float, Field(ge=1, le=100_000)] = 48.0
    expansion: Annotated[int, Field(ge=1, le=64)] = 4
    groups: Annotated[int, Field(ge=1)] = 32
    growth: Annotated[int, Field(ge=1, le=10_000)] = 12
    shake: Literal["uniform", "coin"] = "uniform"
    dropout: Rate = 0.0
    drop_rate: Rate = 0.5  # Of the last block.
    head_norm: bool = True

    @property
    def convs(self) -> int:
        """In a branch."""
        return {"dense": 1, "bottleneck": 3, "resnext": 3}.get(self.block, 2)

    @property
    def projects(self) -> bool:
        return self.shortcut.endswith("projection")

    @property
    def side(self) -> int:
        return 32 if self.layout == "cifar" else 224

    @property
    def stem_width(self) -> int:
        return max(1, round(self._base * (self.width if self.wide_stem else min(1, self.width))))

    @property
    def _base(self) -> int:
        return 16 if self.layout == "cifar" else 64

    def idle_options(self) -> dict[str, str]:
        """Those that have no effect here, and what would give them one."""
        stacked = self.block != "dense"
        needs = {
            "alpha": (self.widths != "doubling", "widths=additive or multiplicative"),
            "expansion": (self.convs == 3, "block=bottleneck or resnext"),
            "groups": (self.block == "resnext", "block=resnext"),
            "growth": (not stacked, "block=dense"),
            "shake": (self.block == "shake-shake", "block=shake-shake"),
            "drop_rate": (self.dropping != "none", "dropping=branch or separate"),
            "head_norm": (self.order != "original", "another order"),
            **dict.fromkeys(("shortcut", "widths", "dropout"), (stacked, "a block other than dense")),
        }
        return {option: need for option, (met, need) in needs.items() if not met}

    def stages(self) -> list[list[int]]:
        """Each block's hidden width, or the channels that a dense one adds."""
        counts = self._counts()
        total, stages = sum(counts), list[list[int]]()
        for stage, count in enumerate(counts):
            shares = [(sum(counts[:stage]) + number + 1) / total for number in range(count)]
            stages.append([self._hidden(stage, share) for share in shares])
        return stages

    def check(self) -> None:
        hidden = [width for stage in self.stages() for width in stage]
        if self.block == "dense" and self.order == "single-relu":
            raise InputError("A dense block in single-relu order would have no ReLU. Give order=pre-activation-bn.")
        if self.dropping == "separate" and (self.widths == "doubling" or self.projects or self.block == "dense"):
            raise InputError(
                "dropping=separate is for the channels that a pyramid adds. Give widths=additive and shortcut=pool, "
                "or dropping=branch."
            )
        outputs = [width * (self.expansion if self.convs == 3 else 1) for width in hidden]
        inputs = [sum(hidden) / 2] * len(hidden) if self.block == "dense" else outputs
        if sum(9 * width**2 + 2 * width * other for width, other in zip(hidden, inputs, strict=True)) > MOST_PARAMETERS:
            raise InputError(
                f"That network would have over {MOST_PARAMETERS:,} parameters. Give a lower depth, width or alpha."
            )

    def _counts(self) -> tuple[int, ...]:
        shapes = (
            _IMAGENET_STAGES
            if self.layout == "imagenet"
            else {3 * count: (count,) * 3 for count in range(1, max(1, self.depth) + 2)}
        )
        # Wide ResNet and DenseNet count the two 1×1 convolutions between their stages as layers.
        others = (2, 4) if self.layout == "cifar" and (self.projects or self.block == "dense") else (2,)
        depths = {total * self.convs + other: counts for total, counts in shapes.items() for other in others}
        if self.depth not in depths:
            near = sorted(sorted(depths, key=lambda depth: abs(depth - self.depth))[:2])
            raise InputError(
                f"{self.block.capitalize()} blocks in the {self.layout} layout cannot make depth={self.depth}. The "
                f"nearest are {near[0]} and {near[1]}."
            )
        return depths[self.depth]

    def _hidden(self, stage: int, share: float) -> int:
        """Of the block that ends this share of the depth."""
        base, groups = self._base, self.groups if self.block == "resnext" else 1
        if self.block != "dense" and self.widths != "doubling":
            grown = base + self.alpha * share if self.widths == "additive" else base * self.alpha**share
            return groups * max(1, round(self.width * grown / groups))
        unit = self.growth if self.block == "dense" else base
        if (channels := round(unit * self.width)) % groups or not channels:
            nearest = math.ceil(1e4 * groups * max(1, round(channels / groups)) / unit) / 1e4
            into = f", which {groups} groups cannot share" if channels else ""
            raise InputError(f"width={self.width:g} gives {channels} channels{into}. The nearest is width={nearest:g}.")
        return channels if self.block == "dense" else channels * 2**stage
