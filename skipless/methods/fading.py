"""What the methods that remove skips over time have in common."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor, nn

from skipless.compress.plan import Plan, written
from skipless.graph.trace import readers
from skipless.methods.base import Decision, Method
from skipless.methods.starts import branch_of
from skipless.nn.fading import CrossFade, Fade, FadingBlock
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
        return self._with(source, blocks)

    def cross_faded(
        self, source: BlockGraph, plan: Plan, fitted: nn.Module, fade_for: Callable[[int], Fade]
    ) -> nn.Module:
        """The network as it is, each run of its blocks beside what stands for it in the warm start `fitted`."""
        blocks = {}
        for paths in _runs(source, plan):
            matrix = source.block(paths[-1]).shortcut.matrix
            plain = [block for block in map(fitted.get_submodule, paths) if not isinstance(block, nn.Identity)]
            blocks[paths[-1]] = CrossFade(map(source.block, paths), plain, fade_for(len(matrix)).to(matrix))
        return self._with(source, blocks)

    def _with(self, source: BlockGraph, blocks: Mapping[str, FadingBlock | CrossFade]) -> nn.Module:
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


def _runs(source: BlockGraph, plan: Plan) -> Iterator[list[str]]:
    """The blocks, cut wherever the warm start gives out all that the teacher does there."""
    whole = {block_plan.paths[-1] for block_plan in plan} - written(plan).keys()
    run: list[str] = []
    for path, after in zip_longest(source.nodes, list(source.nodes.values())[1:]):
        run.append(path)
        if path in whole or readers(source.nodes[path]) != [after]:
            yield run
            run = []
