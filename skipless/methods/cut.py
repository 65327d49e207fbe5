"""The baseline that simply removes the skips."""

from dataclasses import dataclass

from torch import nn

from skipless.methods.base import Decision, Method
from skipless.methods.starts import cut_student
from skipless.rewrite.block_graph import BlockGraph


@dataclass(eq=False, kw_only=True)
class Cut(Method):
    name = "cut"
    accepts_plain = True
    decides = frozenset({Decision.SKIPS})

    def start(self, source: BlockGraph) -> nn.Module:
        return cut_student(source)
