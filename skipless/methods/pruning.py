"""What the methods that remove weights or channels have in common."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from skipless.compress.resizer import Change, ChannelResizer
from skipless.errors import InputError
from skipless.graph.channels import Channels
from skipless.methods.base import Decision, Method, MethodContext


@dataclass(eq=False, kw_only=True)
class PruningMethod(Method):
    """They need ordinary kernels, as one that is trained around the identity ties its outputs to its inputs."""

    decides = frozenset({Decision.KERNELS})
    removes_skips = False
    needs_end = True

    def check_beside(self, other: Method) -> None:
        if Decision.SKIPS in other.decides and other.needs_end:
            raise InputError(
                f"{self.name} cannot change layers whose skips {other.name} is still fading. Run one after the other, "
                "or use residual-distillation or cut."
            )

    def find_layers(self, context: MethodContext, watched: Collection[str], gamma: bool = False) -> None:
        self.channels = Channels(context.student, context.source.example(), watched, gamma)
        self.resizer = ChannelResizer(context.student, self.channels.layers)
        self.notes: dict[str, Any] = {}  # Plain values, which checkpoints hold.

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(self.notes) | {"widths": self.resizer.widths()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.notes = {name: copy.deepcopy(value) for name, value in state.items() if name != "widths"}
        if state["widths"] != self.resizer.widths():
            self.resizer.resize([Change(torch.arange(1), width) for width in state["widths"]])

    def finish(self) -> None:
        self.progress = 1.0
        self.after_step([])

    def is_scheduled(self) -> bool:
        return True
