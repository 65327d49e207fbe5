"""The two forms of a block: residual, as every teacher's is read, and plain."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from itertools import zip_longest
from string import ascii_lowercase

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import bias_of, conv_with, folded, trimmed
from skipless.nn.folding import Foldable
from skipless.nn.nonlinearities import DynamicOp, Nonlinearity, layers_of
from skipless.nn.norms import Norm, affine_of


class Shortcut(nn.Module):
    """Subsample or average, then mix channels. Identity, projection and zero padding are all of this form."""

    def __init__(self, matrix: Tensor, bias: Tensor, stride: tuple[int, int], pooled: bool) -> None:
        super().__init__()
        self.mix = conv_with(matrix[:, :, None, None], bias)
        self.stride, self.pooled = stride, pooled
        self.mixes = bool(bias.any()) or not torch.equal(matrix, torch.eye(len(matrix)).to(matrix))

    @property
    def matrix(self) -> Tensor:
        return self.mix.weight.flatten(1)

    @property
    def bias(self) -> Tensor:
        return bias_of(self.mix)

    @property
    def projects(self) -> bool:
        """Whether it has learnt weights, as the identity and zero padding do not."""
        return bool(self.bias.any() or ((self.matrix != 0) & (self.matrix != 1)).any())

    def resample(self, x: Tensor) -> Tensor:
        if self.stride == (1, 1):
            return x
        rows, columns = self.stride
        return F.avg_pool2d(x, self.stride, ceil_mode=True) if self.pooled else x[:, :, ::rows, ::columns]

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.resample(x)) if self.mixes else self.resample(x)


def fix(module: nn.Module, persistent: bool) -> None:
    """Turn its weights into constants, which a state dict holds if they are `persistent`."""
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
            layer.register_buffer(name, parameter.detach(), persistent)


class ResidualBlock(nn.Module):
    """A chain of convolutions with BatchNorm folded in, added to a shortcut. The last nonlinearity follows the add."""

    def __init__(
        self,
        convs: list[nn.Conv2d],
        nonlinearities: list[Nonlinearity],
        shortcut: Shortcut,
        signed_input: bool,
        input_size: tuple[int, int],
        sizes: list[int],
    ) -> None:
        super().__init__()
        self.branch = nn.ModuleList(convs)
        self.between = nn.ModuleList(
            nn.Identity() if nonlinearity is None else nonlinearity for nonlinearity in nonlinearities
        )
        self.shortcut = shortcut
        self.sum = nn.Identity()  # Lets hooks see the value before the last nonlinearity.
        self.signed_input, self.input_size = signed_input, input_size
        self.sizes = sizes  # Pixels in the input and in each convolution's output.

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [conv for conv in self.branch if isinstance(conv, nn.Conv2d)]

    @property
    def nonlinearities(self) -> list[Nonlinearity]:
        return [None if isinstance(nonlinearity, nn.Identity) else nonlinearity for nonlinearity in self.between]

    def trim(self) -> None:
        """Give the first strided convolution back its own kernel, if it was read as a larger, centred one."""
        for level, conv in enumerate(self.convs[:-1]):
            if conv.stride != (1, 1):
                self.branch[level] = trimmed(conv, self.input_size)
                return

    def preactivations(self, x: Tensor, past: tuple[type[DynamicOp], ...] = ()) -> list[Tensor]:
        """Each convolution's output, after the ops of the kinds in `past` that follow it at once; then the sum."""
        values, hidden = [], x
        for conv, nonlinearity in zip(self.branch[:-1], self.nonlinearities, strict=False):
            hidden, parts = conv(hidden), layers_of(nonlinearity)
            while parts and isinstance(parts[0], past):
                hidden = parts.pop(0)(hidden)
            values.append(hidden)
            for part in parts:
                hidden = part(hidden)
        return [*values, self.sum(self.branch[-1](hidden) + self.shortcut(x))]

    def forward(self, x: Tensor) -> Tensor:
        return self.between[-1](self.preactivations(x)[-1])


Unit = tuple[nn.Module | None, nn.Module | None]  # A convolution, and the normalisation after it.


class PlainBlock(nn.Sequential, Foldable):
    """A chain of convolutions. Its layers' names fit no residual class, so its weights cannot load into one."""

    @classmethod
    def of(
        cls,
        convs: Iterable[nn.Module | None],
        nonlinearities: Iterable[Nonlinearity],
        norms: Iterable[nn.Module | None] = (),
    ) -> PlainBlock:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (conv, norm, nonlinearity) in enumerate(zip_longest(convs, norms, nonlinearities), 1):
            nonlinearity = (
                nn.ReLU(inplace=bool(conv or norm))
                if isinstance(nonlinearity, nn.ReLU)
                else copy.deepcopy(nonlinearity)
            )
            unit = {"plain": conv, "norm": norm, "joint": nonlinearity}
            layers |= {f"{name}{number}": layer for name, layer in unit.items() if layer is not None}
        return cls(layers)

    def _layers(self, name: str) -> list[nn.Module | None]:
        layers = dict(self.named_children())
        numbers = dict.fromkeys(name.lstrip(ascii_lowercase) for name in layers)
        return [layers.get(f"{name}{number}") for number in numbers]

    def units(self) -> list[Unit]:
        return list(zip(self._layers("plain"), self._layers("norm"), strict=True))

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in self if isinstance(layer, nn.Conv2d)]

    @property
    def nonlinearities(self) -> list[Nonlinearity]:
        return self._layers("joint")

    @torch.no_grad()
    def folded(self) -> PlainBlock:
        convs, norms = zip(*(_folded_unit(*unit) for unit in self.units()), strict=True)
        return PlainBlock.of(convs, self.nonlinearities, norms).train(self.training)


class SkipBlock(nn.Module):
    """A narrowed block that has kept its skip."""

    def __init__(self, branch: PlainBlock, projection: nn.Conv2d | None, like: Shortcut, last: Nonlinearity) -> None:
        """`like` says how the shortcut resamples."""
        super().__init__()
        layers: list[nn.Module] = [] if projection is None else [projection]
        if projection is not None and not like.pooled:
            projection.stride = like.stride
        elif like.stride != (1, 1):
            layers.insert(0, nn.AvgPool2d(like.stride if like.pooled else 1, like.stride, ceil_mode=True))
        self.branch, self.shortcut, self.last = branch, nn.Sequential(*layers), copy.deepcopy(last) or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # Vela computes a sum's second term first. With the projection done, the input can go sooner.
        return self.last(self.branch(x) + self.shortcut(x))


def _folded_unit(layer: nn.Module | None, norm: nn.Module | None) -> Unit:
    conv = layer.folded() if isinstance(layer, Foldable) else layer
    if not isinstance(conv, nn.Conv2d):
        return copy.deepcopy(conv), copy.deepcopy(norm)
    if isinstance(norm, Norm):
        return folded(conv, *affine_of(norm)), None
    return conv_with(conv.weight, bias_of(conv), conv, conv.groups), None
