"""The methods under their public names, for `Trainer(callbacks=[...])`."""

from collections.abc import Iterable

from torch import Tensor, nn

from skipless.lightning.adapter import MethodCallback
from skipless.methods import residual_distillation


class ResidualDistillation(MethodCallback):
    """Train a plain student of at most `budget` times the teacher's cost; `plain_model()` returns it."""

    def __init__(
        self,
        teacher: nn.Module | None = None,
        budget: float = 1.0,
        init: str = "auto",
        target: str | None = None,
        example: Tensor | None = None,
        calibration: Iterable[Tensor] | None = None,
    ) -> None:
        super().__init__(
            residual_distillation.ResidualDistillation(teacher, budget, init), target, example, calibration
        )
