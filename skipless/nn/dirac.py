"""A convolution whose kernel is trained around the identity."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.nn.convs import bias_of, conv_with, identity_kernel
from skipless.nn.folding import Foldable


class DiracConv2d(nn.Conv2d, Foldable):
    """The kernel is `a·δ + b·W/‖W‖`, or `a·δ + b·W` if not `normalised`; `a` and `b` are per output channel."""

    delta: Tensor

    def __init__(self, like: nn.Conv2d, normalised: bool = True) -> None:
        geometry = (like.kernel_size, like.stride, like.padding, like.dilation, like.groups)
        super().__init__(like.in_channels, like.out_channels, *geometry, False, like.padding_mode)  # type: ignore[arg-type]
        nn.init.kaiming_normal_(self.weight)
        self.normalised = normalised
        self.a = nn.Parameter(torch.ones(self.out_channels))
        self.b = nn.Parameter(torch.full((self.out_channels,), 0.1))
        self.register_buffer("delta", identity_kernel(self), persistent=False)
        self.to(like.weight)

    @classmethod
    @torch.no_grad()
    def equal_to(cls, conv: nn.Conv2d) -> DiracConv2d:
        """With the kernel of `conv`: `a` takes all of the identity that is in it."""
        dirac = cls(conv)
        dirac.a.copy_((conv.weight * dirac.delta).sum((1, 2, 3)))
        rest = conv.weight - dirac.a.view(-1, 1, 1, 1) * dirac.delta
        dirac.b.copy_(rest.flatten(1).norm(dim=1))
        turned = dirac.b > 1e-6  # A filter that is all identity keeps its random direction, so that it can learn.
        dirac.weight[turned] = rest[turned]
        return dirac

    def kernel(self) -> Tensor:
        direction = F.normalize(self.weight, dim=(1, 2, 3)) if self.normalised else self.weight
        return self.b.view(-1, 1, 1, 1) * direction + self.a.view(-1, 1, 1, 1) * self.delta

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.kernel(), self.bias)

    @torch.no_grad()
    def folded(self) -> nn.Conv2d:
        return conv_with(self.kernel(), bias_of(self), self, self.groups)
