"""Keeping a student's BatchNorm statistics up with its weights."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from skipless.nn.modes import evaluating
from skipless.nn.norms import Norm

BATCHES = 10


class BatchNormRecalibration:
    """At a constant step size the running statistics lag. With no skips the errors compound, by up to ten points."""

    def __init__(self, student: nn.Module) -> None:
        self.student = student
        self.inputs: deque[Tensor] = deque(maxlen=BATCHES)
        self.norms: list[Norm] = []

    def noting(self) -> AbstractContextManager[Any]:
        def note(student: nn.Module, args: tuple[Any, ...]) -> None:
            if not (args and student.training and torch.is_grad_enabled()):
                return
            if not self.inputs:  # Layers that the user froze stay frozen.
                self.norms = [norm for norm in student.modules() if isinstance(norm, Norm) and norm.training]
            self.inputs.append(args[0].detach().clone())

        return self.student.register_forward_pre_hook(note)

    def recalibrate(self) -> None:
        """Measure the statistics on the latest inputs with the weights as they are; the old ones count as one batch."""
        momenta, like = [norm.momentum for norm in self.norms], next(self.student.parameters())
        with evaluating(self.student):
            for number, x in enumerate(self.inputs, 2):
                for norm in self.norms:
                    norm.training, norm.momentum = True, 1 / number
                self.student(x.to(like))
        for norm, momentum in zip(self.norms, momenta, strict=True):
            norm.momentum = momentum
        self.inputs.clear()
