"""What the methods that remove weights or channels have in common."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from skipless.errors import InputError
from skipless.graph.channels import Channels
from skipless.methods.base import Method
from skipless.methods.part import Choice, Part, Setting
from skipless.methods.rewiring import Change, Rewiring


@dataclass(eq=False, kw_only=True)
class Reclaiming(Method):
    """They need ordinary kernels, as one that is trained around the identity ties its outputs to its inputs."""

    makes = frozenset({Choice.KERNELS})
    removes_skips = False
    needs_end = True

    def check_beside(self, other: Part) -> None:
        if Choice.SKIPS in other.makes and other.needs_end:
            raise InputError(
                f"{self.name} cannot change layers whose skips {other.name} is still fading. Run one after the other, "
                "or use residual-distillation or cut."
            )

    def find_layers(self, setting: Setting, watched: Collection[str], gamma: bool = False) -> None:
        self.channels = Channels(setting.student, setting.source.example(), watched, gamma)
        self.wiring = Rewiring(setting.student, self.channels.layers)
        self.notes: dict[str, Any] = {}  # Plain values, which checkpoints hold.

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(self.notes) | {"widths": self.wiring.widths()}

    def take_state(self, state: dict[str, Any]) -> None:
        self.notes = {name: copy.deepcopy(value) for name, value in state.items() if name != "widths"}
        if state["widths"] != self.wiring.widths():
            self.wiring.resize([Change(torch.arange(1), width) for width in state["widths"]])

    def finish(self) -> None:
        self.progress = 1.0
        self.after_step([])

    def is_scheduled(self) -> bool:
        return True
