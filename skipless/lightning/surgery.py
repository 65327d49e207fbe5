"""Putting a method's student in the place of a module's network, and keeping that in checkpoints."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from skipless.checkpoint.store import packed
from skipless.checkpoint.versions import CALLBACK_VERSION, read_stored
from skipless.checkpoint.weights import load_weights, read_checkpoint, read_weights, weights_for
from skipless.errors import InputError, gist, some
from skipless.methods.base import Method
from skipless.methods.combining import as_specs, from_specs

_DONE: WeakKeyDictionary[nn.Module, Surgery] = WeakKeyDictionary()  # So that a later trainer can go on.


class Surgery:
    student: nn.Module
    example: Tensor

    def __init__(
        self, method: Method, module: nn.Module, target: str | None, weights: str | Path | None = None
    ) -> None:
        self.method, self.target = method, target or _only_network(module)
        if self.target not in dict(module.named_modules()):
            children = some(dict(module.named_children()), 10)
            raise InputError(f"The module has no {self.target!r}. Choose target= among {children}.")
        self.original = module.get_submodule(self.target)
        if weights is not None:
            load_weights(module, weights_for(module, read_weights(Path(weights)), Path(weights)), Path(weights))

    @staticmethod
    def done_on(module: nn.Module) -> Surgery | None:
        surgery = _DONE.get(module)
        return surgery if surgery is not None and surgery.student in module.modules() else None

    def prepare(self, module: nn.Module, inputs: Iterable[Tensor], example: Tensor | None) -> None:
        like = next(self.original.parameters())

        def noting() -> Generator[Tensor]:
            for number, batch in enumerate(inputs):
                if not number:
                    self.example = (batch if example is None else example)[:1].to(like, copy=True)
                yield batch.to(like)

        with closing(noting()) as batches:
            self._install(module, self.method.prepare(self.original, batches))

    def restore(self, module: nn.Module, stored: dict[str, Any]) -> None:
        """Give the module the stored student's shape, ready for its weights."""
        layout = stored["layout"]
        if Surgery.done_on(module) is self:
            self.method.take_states(layout.get("parts", {}))
            self.method.turn = layout["turn"]
            return
        self.example = next(self.original.parameters()).new_zeros(1, *stored["input_shape"])
        # Drawing the placeholder weights must not shift a resumed run's random numbers.
        with torch.random.fork_rng([]):
            self._install(module, self.method.restore(self.original, self.example, layout))

    def stored(self) -> dict[str, Any]:
        return {
            "format_version": CALLBACK_VERSION,
            "target": self.target,
            "input_shape": list(self.example.shape[1:]),
            "methods": as_specs(self.method),
            "layout": self.method.layout(),
        }

    def plain_copy(self) -> dict[str, Any]:
        """What `skipless.load` reads from a checkpoint: the plain network, or why there is none."""
        try:
            plain = self.method.convert(self.student)
            return {"plain": packed(plain, self.example.to(next(plain.parameters())), {})}
        except InputError as error:
            return {"not_plain": str(error)}

    def _install(self, module: nn.Module, student: nn.Module) -> None:
        frozen = {name for name, parameter in self.original.named_parameters() if not parameter.requires_grad}
        for name, parameter in student.named_parameters():
            parameter.requires_grad_(name not in frozen)
        module.set_submodule(self.target, student)
        if len(self.method.extras):
            module.skipless_extras = self.method.extras
        self.student, _DONE[module] = student, self


def load_checkpoint(module: nn.Module, path: str | Path) -> None:
    """Give a new LightningModule the changed network and all the weights in a checkpoint of a skipless callback."""
    checkpoint = read_checkpoint(Path(path))
    stored = read_stored(checkpoint)
    if stored is None:
        raise InputError(f"No skipless callback wrote {path}. Load it with load_from_checkpoint.")
    surgery = Surgery.done_on(module) or Surgery(from_specs(stored["methods"]), module, stored["target"])
    surgery.restore(module, stored)
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the module: {gist(error)}. Give the class that it was trained in."
        ) from error


def _only_network(module: nn.Module) -> str:
    """The one child with convolutions in it."""
    names = [
        name
        for name, child in module.named_children()
        if sum(isinstance(part, nn.Conv2d) for part in child.modules()) > 1
    ]
    if len(names) != 1:
        raise InputError(
            f"The module holds {len(names)} convolutional networks ({some(names) or 'none'}). Keep the network in one "
            "attribute, and name it with target= if there are several."
        )
    return names[0]
