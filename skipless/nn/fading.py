"""Residual blocks that turn plain as α goes from 0 to 1."""

import copy
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from skipless.nn.blocks import PlainBlock, Shortcut, fix
from skipless.nn.convs import folded
from skipless.nn.folding import Foldable, folded_copy
from skipless.nn.nonlinearities import Nonlinearity, activate
from skipless.nn.norms import Norm, affine_of


class Fade(nn.Module):
    """α for a block or its channels. It never falls below `floor`, whatever an optimiser does to `learned`."""

    floor: Tensor
    multiplier: Tensor

    def __init__(self, size: int, learned: bool) -> None:
        super().__init__()
        self.learned = nn.Parameter(torch.zeros(size)) if learned else None
        self.register_buffer("floor", torch.zeros(size))
        self.register_buffer("multiplier", torch.zeros(size))

    @property
    def alpha(self) -> Tensor:
        if self.learned is None:
            return self.floor
        # The clamped value with the whole gradient; `clamp` would halve it on a bound, where α starts.
        return self.learned.detach().clamp(max=1).maximum(self.floor) + (self.learned - self.learned.detach())

    @property
    def done(self) -> bool:
        return bool((self.floor >= 1).all())


class _Sum(nn.Module):
    def __init__(self, branch: PlainBlock, shortcut: Shortcut, last: Nonlinearity) -> None:
        super().__init__()
        self.plain, self.skip, self.last = branch, shortcut, copy.deepcopy(last)

    def forward(self, x: Tensor) -> Tensor:
        return activate(self.last, self.joined(self.plain(x), self.skip(x)))

    def joined(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        return branch + shortcut


class FadingBlock(_Sum, Foldable):
    """`F(x) + (1 − α)·shortcut(x)`."""

    def __init__(self, branch: PlainBlock, shortcut: Shortcut, last: Nonlinearity, fade: Fade) -> None:
        super().__init__(branch, shortcut, last)
        self.fade = fade
        self.skip_norm: nn.Module = nn.Identity()  # A projection gets a BatchNorm.
        if not shortcut.projects:
            fix(shortcut, persistent=False)

    def joined(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        kept = (1 - self.fade.alpha).to(branch.dtype).view(-1, 1, 1)
        return torch.addcmul(branch, self.skip_norm(shortcut), kept)

    @torch.no_grad()
    def folded(self) -> nn.Module:
        """Plain once α is 1. Until then the skip stays, so that no check can miss it."""
        branch = self.plain.folded()
        if self.fade.done:
            convs, norms = zip(*branch.units(), strict=True)
            *nonlinearities, own = branch.nonlinearities
            return PlainBlock.of(
                convs, [*nonlinearities, self.last] if own is None else [*nonlinearities, own, self.last], norms
            )
        skip = copy.deepcopy(self.skip)
        mix = folded(skip.mix, *affine_of(self.skip_norm)) if isinstance(self.skip_norm, Norm) else skip.mix
        kept = (1 - self.fade.alpha).expand(mix.out_channels)
        skip.mix, skip.mixes = folded(mix, kept, torch.zeros_like(kept)), True
        return _Sum(branch, skip, self.last)


class _Mix(nn.Module):
    def __init__(self, residual: nn.Module, plain: nn.Module, alpha: Tensor) -> None:
        super().__init__()
        self.residual, self.plain = residual, plain
        self.kept, self.gained = (nn.Buffer(share.view(-1, 1, 1).clone()) for share in (1 - alpha, alpha))

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) * self.kept + self.plain(x) * self.gained


class CrossFade(Foldable):
    """`(1 − α)·residual(x) + α·plain(x)`, where both are good alone. Only the plain side learns."""

    def __init__(self, residual: Iterable[nn.Module], plain: Iterable[nn.Module], fade: Fade) -> None:
        super().__init__()
        self.residual, self.plain, self.fade = copy.deepcopy(nn.Sequential(*residual)), nn.Sequential(*plain), fade
        fix(self.residual, persistent=True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in (norm for norm in self.residual.modules() if isinstance(norm, Norm)):
            norm.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        plain = self.plain(x)
        alpha = self.fade.alpha.to(plain.dtype).view(-1, 1, 1)
        return torch.addcmul(plain * alpha, self.residual(x), 1 - alpha)

    @torch.no_grad()
    def folded(self) -> nn.Module:
        """Plain once α is 1. Until then the skips stay, so that no check can miss them."""
        plain = folded_copy(self.plain)
        return plain if self.fade.done else _Mix(copy.deepcopy(self.residual), plain, self.fade.alpha)
