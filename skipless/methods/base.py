"""What every way of removing skips has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from skipless.nn.blocks import folded_copy


class Method(ABC):
    """One life cycle: prepare, train, convert.

    student = method.prepare(network, inputs)
    optimiser = AdamW([*student.parameters(), *method.extras.parameters()])
    for step, (x, y) in enumerate(loader):
        method.step(step / len(loader))
        with method.watching(student):
            loss = cross_entropy(student(x), y)
        (loss + method.loss(y)).backward()
        ...
    plain = method.convert(student)
    """

    def __init__(self) -> None:
        self.extras = nn.ModuleList()  # Trained beside the network, and not part of the result.
        self.progress = 0.0

    @abstractmethod
    def prepare(self, network: nn.Module, inputs: Iterable[Tensor]) -> nn.Module:
        """The network to train. `network` is left as it is; `inputs` are batches of what it takes."""

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """What `prepare` decided, in plain values, to be stored with the weights."""

    @abstractmethod
    def restore(self, network: nn.Module, example: Tensor, layout: dict[str, Any]) -> nn.Module:
        """As `prepare`, to an earlier layout and with placeholder weights."""

    def step(self, progress: float) -> None:
        """Move the schedules to this share of the run."""
        self.progress = progress

    @abstractmethod
    def watching(self, network: nn.Module) -> AbstractContextManager[None]:
        """Note what `loss` needs of the forward passes in this block."""

    @abstractmethod
    def loss(self, labels: Tensor | None = None) -> Tensor:
        """What to add to the task's own loss for the passes that were just watched."""

    def convert(self, network: nn.Module) -> nn.Module:
        """A plain copy of the trained network."""
        return folded_copy(network)

    @abstractmethod
    def to(self, *args: Any, **kwargs: Any) -> None:
        """Move what the method holds outside the network, as `nn.Module.to` does."""
