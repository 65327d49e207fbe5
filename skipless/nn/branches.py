"""A convolution trained as parallel linear branches."""

import torch
from torch import Tensor, nn

from skipless.nn.convs import bias_of, centred, conv_with, identity_kernel, new_conv
from skipless.nn.folding import Foldable
from skipless.nn.norms import Norm, affine_of, new_norm, norm_with, with_norm


class Branches(Foldable):
    """`BN(k×k) + BN(1×1) + BN(identity)`, or if `quantisable`, `BN(BN(k×k) + 1×1 + identity)`.

    The identity is there only at stride 1 and equal widths.
    """

    def __init__(self, like: nn.Conv2d, quantisable: bool = False) -> None:
        super().__init__()
        self.dense, self.pointwise = new_conv(like), new_conv(like, (1, 1))
        self.dense_norm = new_norm(like)
        self.pointwise_norm = nn.Identity() if quantisable else new_norm(like)
        self.identity: nn.Module | None = None
        if like.stride == (1, 1) and like.in_channels == like.out_channels:
            self.identity = nn.Identity() if quantisable else new_norm(like)
        self.sum_norm = new_norm(like) if quantisable else nn.Identity()

    @classmethod
    @torch.no_grad()
    def equal_to(cls, conv: nn.Conv2d, quantisable: bool = False) -> Branches:
        """Computing what `conv` does: the other branches start silent, or are subtracted from its kernel."""
        branches, kernel, zeros = cls(conv, quantisable), conv.weight, torch.zeros_like(bias_of(conv))
        if quantisable:
            branches.pointwise.weight.zero_()
            branches.sum_norm = norm_with(zeros + 1, zeros)
            kernel = kernel if branches.identity is None else kernel - identity_kernel(conv)
        else:
            branches.pointwise_norm = norm_with(zeros, zeros)
            if branches.identity is not None:
                branches.identity = norm_with(zeros, zeros)
        branches.dense, branches.dense_norm = with_norm(conv_with(kernel, bias_of(conv), conv, conv.groups))
        return branches

    def forward(self, x: Tensor) -> Tensor:
        total = self.dense_norm(self.dense(x)) + self.pointwise_norm(self.pointwise(x))
        return self.sum_norm(total if self.identity is None else total + self.identity(x))

    @torch.no_grad()
    def folded(self) -> nn.Conv2d:
        dense = self.dense
        terms = [
            _through(self.dense_norm, dense.weight, bias_of(dense)),
            _through(self.pointwise_norm, centred(self.pointwise.weight, dense.kernel_size), bias_of(self.pointwise)),
        ]
        if self.identity is not None:
            terms.append(_through(self.identity, identity_kernel(dense), torch.zeros_like(bias_of(dense))))
        kernel, bias = _through(self.sum_norm, *(sum(each[1:], each[0]) for each in zip(*terms, strict=True)))
        return conv_with(kernel.to(dense.weight), bias.to(dense.weight), dense, dense.groups)


class MergedBranches(Foldable):
    """`a·(k×k) + b·(1×1) + c·identity` as one kernel, so one convolution. A BatchNorm follows in place of their own."""

    delta: Tensor

    def __init__(self, like: nn.Conv2d) -> None:
        super().__init__()
        self.dense, self.pointwise = new_conv(like), new_conv(like, (1, 1))
        passes = like.stride == (1, 1) and like.in_channels == like.out_channels
        self.register_buffer("delta", identity_kernel(like) * passes, persistent=False)
        self.scales = nn.Parameter(like.weight.new_ones(3, like.out_channels))

    @classmethod
    @torch.no_grad()
    def equal_to(cls, conv: nn.Conv2d) -> MergedBranches:
        """With the kernel of `conv`: the other branches start silent."""
        branches = cls(conv)
        branches.dense.weight.copy_(conv.weight)
        branches.scales[1:] = 0
        return branches

    def kernel(self) -> Tensor:
        a, b, c = self.scales[:, :, None, None, None]
        return a * self.dense.weight + centred(b * self.pointwise.weight, self.dense.kernel_size) + c * self.delta

    def forward(self, x: Tensor) -> Tensor:
        return self.dense._conv_forward(x, self.kernel(), None)

    @torch.no_grad()
    def folded(self) -> nn.Conv2d:
        return conv_with(self.kernel(), bias_of(self.dense), self.dense, self.dense.groups)


def _through(norm: nn.Module, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(norm, Norm):
        return kernel, bias
    scale, shift = affine_of(norm)
    return kernel * scale.view(-1, 1, 1, 1), bias * scale + shift
