"""What the methods that remove skips over time have in common."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from skipless.methods.base import Decision, Method
from skipless.methods.starts import branch_of
from skipless.nn.fading import Fade, FadingBlock
from skipless.rewrite.block_graph import BlockGraph


@dataclass(eq=False, kw_only=True)
class Fading(Method):
    decides = frozenset({Decision.SKIPS})
    needs_end = True

    def faded(self, source: BlockGraph, fade_for: Callable[[int], Fade]) -> nn.Module:
        """The network as it is, each block with the Fade for its number of channels."""
        blocks = {}
        for path in source.nodes:
            block = source.block(path)
            fade = fade_for(len(block.shortcut.matrix)).to(block.shortcut.matrix)
            blocks[path] = FadingBlock(
                branch_of(block, None), copy.deepcopy(block.shortcut), block.nonlinearities[-1], fade
            )
        self.fades = list(dict.fromkeys(block.fade for block in blocks.values()))  # From the input side.
        return source.with_blocks(blocks)

    def deadline(self, position: int) -> float:
        """The least that α of this Fade may be by now."""
        raise NotImplementedError

    def advance(self) -> None:
        for position, fade in enumerate(self.fades):
            fade.floor.clamp_(min=min(1.0, self.deadline(position)))  # A second fit brings no skip back.

    def finish(self) -> None:
        for fade in self.fades:
            fade.floor.fill_(1)

    @torch.no_grad()
    def metrics(self) -> dict[str, Tensor]:
        alphas = torch.cat([fade.alpha for fade in self.fades]).float()
        return {"alpha": alphas.mean(), "alpha_min": alphas.min()}

    def is_scheduled(self) -> bool:
        return True
