"""The two forms of a block: residual, as every teacher's is read, and plain."""

import copy
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import bias_of, conv_with, folded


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

    def resample(self, x: Tensor) -> Tensor:
        if self.stride == (1, 1):
            return x
        return F.avg_pool2d(x, self.stride) if self.pooled else x[:, :, :: self.stride[0], :: self.stride[1]]

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.resample(x)) if self.mixes else self.resample(x)


class ResidualBlock(nn.Module):
    """Convolutions with ReLU between them, BatchNorm folded in, added to a shortcut."""

    def __init__(
        self, convs: list[nn.Conv2d], shortcut: Shortcut, final_relu: bool, signed_input: bool, sizes: list[int]
    ) -> None:
        super().__init__()
        self.branch = nn.ModuleList(convs)
        self.shortcut = shortcut
        self.sum = nn.Identity()  # Lets hooks see the value before the last ReLU.
        self.final_relu, self.signed_input = final_relu, signed_input
        self.sizes = sizes  # Pixels in the input and in each convolution's output.

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [conv for conv in self.branch if isinstance(conv, nn.Conv2d)]

    def preactivations(self, x: Tensor) -> list[Tensor]:
        values: list[Tensor] = []
        for conv in self.branch:
            values.append(conv(values[-1].relu() if values else x))
        return [*values[:-1], self.sum(values[-1] + self.shortcut(x))]

    def forward(self, x: Tensor) -> Tensor:
        total = self.preactivations(x)[-1]
        return total.relu() if self.final_relu else total


class PlainBlock(nn.Sequential):
    """A chain of convolutions. Its layers' names fit no residual class, so its weights cannot load into one."""

    @classmethod
    def of(cls, convs: Iterable[nn.Module], final_relu: bool, norms: Iterable[nn.Module] = ()) -> "PlainBlock":
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        remaining_norms = list(norms)
        for number, conv in enumerate(convs, 1):
            layers[f"plain{number}"] = conv
            if remaining_norms:
                layers[f"norm{number}"] = remaining_norms.pop(0)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
        if not final_relu:
            layers.popitem()
        return cls(layers)

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in self if isinstance(layer, nn.Conv2d)]

    @property
    def final_relu(self) -> bool:
        return isinstance(self[-1], nn.ReLU)

    @torch.no_grad()
    def folded(self) -> "PlainBlock":
        """The same function in eval mode, with nothing but ordinary convolutions and ReLU."""
        convs = []
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                kernel = layer.kernel() if isinstance(layer, DiracConv2d) else layer.weight
                convs.append(conv_with(kernel, bias_of(layer), layer, layer.groups))
            elif isinstance(layer, nn.modules.batchnorm._BatchNorm):
                assert layer.running_mean is not None and layer.running_var is not None
                scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
                convs[-1] = folded(convs[-1], scale, layer.bias - layer.running_mean * scale)
        return PlainBlock.of(convs, self.final_relu).train(self.training)


class DiracConv2d(nn.Conv2d):
    """A convolution trained as `a·δ + b·W`, with δ the identity kernel and `a`, `b` learned per output channel."""

    delta: Tensor

    def __init__(self, like: nn.Conv2d) -> None:
        geometry = (like.kernel_size, like.stride, like.padding, like.dilation, like.groups)
        super().__init__(like.in_channels, like.out_channels, *geometry, bias=False)  # type: ignore[arg-type]
        nn.init.kaiming_normal_(self.weight)
        self.a = nn.Parameter(torch.ones(self.out_channels))
        self.b = nn.Parameter(torch.full((self.out_channels,), 0.1))
        self.register_buffer("delta", nn.init.dirac_(torch.empty_like(self.weight), self.groups), persistent=False)
        self.to(like.weight)

    def kernel(self) -> Tensor:
        return self.a.view(-1, 1, 1, 1) * self.delta + self.b.view(-1, 1, 1, 1) * self.weight

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.kernel(), None)


def folded_copy(model: nn.Module) -> nn.Module:
    """A copy of the network in eval mode, whose plain blocks hold only ordinary convolutions and ReLU."""
    blocks = {id(block): block.folded() for block in model.modules() if isinstance(block, PlainBlock)}
    return copy.deepcopy(model, blocks).eval()
