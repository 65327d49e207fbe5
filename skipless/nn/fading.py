"""A residual block whose skip fades: `F(x) + (1 − α)·shortcut(x)`."""

import copy

import torch
from torch import Tensor, nn

from skipless.nn.blocks import PlainBlock, Shortcut
from skipless.nn.convs import folded
from skipless.nn.folding import Foldable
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
    def __init__(self, branch: PlainBlock, shortcut: Shortcut, last: Nonlinearity, fade: Fade) -> None:
        super().__init__(branch, shortcut, last)
        self.fade = fade
        self.skip_norm: nn.Module = nn.Identity()  # A projection gets a BatchNorm.
        if not shortcut.projects:
            shortcut.fix()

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
