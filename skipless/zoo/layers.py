"""The layers of the residual families that no library has."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import stochastic_depth

Layers = dict[str, nn.Module]


class Series(nn.Module):
    """Named layers in turn. Unlike a Sequential, it can have other children too."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.names = list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        for name in self.names:
            x = getattr(self, name)(x)
        return x


class Block(Series):
    """With no shortcut, the branch's output is put beside the input."""

    def __init__(self, branch: Layers, shortcut: nn.Module | None, after: nn.Module) -> None:
        super().__init__(branch)
        self.shortcut, self.after = shortcut, after

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return self.after(torch.cat([x, y], 1) if self.shortcut is None else y + self.shortcut(x))


class ZeroPadded(nn.Module):
    def __init__(self, added: int, stride: int) -> None:
        super().__init__()
        self.added, self.stride = added, stride

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, :: self.stride, :: self.stride] if self.stride > 1 else x
        return F.pad(x, (0, 0, 0, 0, *_sides(self.added))) if self.added else x


class Scale(nn.Module):
    """SkipInit's and ReZero's learned scalar, which starts the block as the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.factor)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Dropping(nn.Module):
    """Stochastic depth as published: one draw a batch, and at test time the branch at its chance of surviving.

    The channels that the shortcut pads with zeros, if `added` counts them, have a draw of their own (PyramidSepDrop).
    """

    def __init__(self, rate: float, added: int = 0) -> None:
        super().__init__()
        self.rate, self.added = rate, added

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x * (1 - self.rate)
        old, new = (stochastic_depth(x.new_ones(1), self.rate, "batch").sign() for _ in range(2))
        before, after = _sides(self.added)
        factors = torch.cat([new.expand(before), old.expand(x.shape[1] - self.added), new.expand(after)])
        return x * factors.view(-1, 1, 1)


class Shake(nn.Module):
    """Two branches, mixed for each image by one draw on the way forward and by another on the way back."""

    def __init__(self, first: nn.Module, second: nn.Module, coin: bool) -> None:
        super().__init__()
        self.first, self.second, self.coin = first, second, coin

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.first(x), self.second(x)
        if not self.training:
            return (first + second) * 0.5
        draws = torch.rand(2, len(x), 1, 1, 1, device=x.device)
        forward, backward = (draws.round() if self.coin else draws).to(first.dtype)
        gap = first - second
        return second + backward * gap + (forward - backward) * gap.detach()


def _sides(added: int) -> tuple[int, int]:
    """New channels go on both sides of the old ones, as in the published CIFAR weights."""
    return added // 2, added - added // 2
