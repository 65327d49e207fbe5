"""Putting a method's student in the place of a module's network, and keeping that in checkpoints."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from skipless.errors import InputError, first_line, name_list
from skipless.lightning.freezing import check_freezing, freeze_by_name, freeze_like, hold_statistics
from skipless.methods.combining import as_specs, from_specs
from skipless.methods.runner import MethodRunner
from skipless.methods.starts import cut_student
from skipless.rewrite.block_graph import extract_blocks
from skipless.rewrite.scope import Scope
from skipless.serialization.migrations import CALLBACK_VERSION, callback_state
from skipless.serialization.store import packed
from skipless.serialization.weights import load_weights, read_checkpoint, read_weights, weights_for

# A key of no weights in a checkpoint's state dict. `load_from_checkpoint` builds the residual class with no skipless in
# reach, and its error lists the keys that it did not expect, so this is the one way to tell the user what to do.
HINT_KEY = "[skipless changed this network: open the file with skipless.load_checkpoint(module, path)]"

_DONE: WeakKeyDictionary[nn.Module, ModelSwap] = WeakKeyDictionary()  # So that a later trainer can go on.


class ModelSwap:
    student: nn.Module
    example: Tensor

    def __init__(
        self, method: MethodRunner, module: nn.Module, target: str | None, weights: str | Path | None = None
    ) -> None:
        self.method, self.target = method, target or _only_network(module)
        if self.target not in dict(module.named_modules()):
            children = name_list(dict(module.named_children()), 10)
            raise InputError(f"The module has no {self.target!r}. Choose target= among {children}.")
        self.original = module.get_submodule(self.target)
        self.freezes_blocks, method.freeze = True, self._freeze
        if weights is not None:
            load_weights(module, weights_for(module, read_weights(Path(weights)), Path(weights)), Path(weights))

    @staticmethod
    def done_on(module: nn.Module) -> ModelSwap | None:
        swap = _DONE.get(module)
        return swap if swap is not None and swap.student in module.modules() else None

    def prepare(self, module: nn.Module, inputs: Iterable[Tensor], example: Tensor | None) -> None:
        like = next(self.original.parameters())

        def noting() -> Generator[Tensor]:
            for number, batch in enumerate(inputs):
                if not number:
                    self.example = (batch if example is None else example)[:1].to(like, copy=True)
                    self._check_freezing()
                yield batch.to(like)

        with closing(noting()) as batches:
            self._install(module, self.method.prepare(self.original, batches))

    def _freeze(self, student: nn.Module) -> None:
        (freeze_like if self.freezes_blocks else freeze_by_name)(self.original, student)

    def _check_freezing(self) -> None:
        """On the network's own layers, so that it need not wait for the warm start."""
        if not all(parameter.requires_grad for parameter in self.original.parameters()) and not self.method.keeps_skips:
            student = cut_student(extract_blocks(self.original, self.example, True, Scope(self.method.only)))
            check_freezing(self.original, student, self.method)

    def restore(self, module: nn.Module, stored: dict[str, Any]) -> None:
        """Give the module the stored student's shape, ready for its weights."""
        layout = stored["layout"]
        if ModelSwap.done_on(module) is self:
            self.method.load_states(layout.get("parts", {}))
            self.method.turn = layout["turn"]
            return
        self.example = next(self.original.parameters()).new_zeros(1, *stored["input_shape"])
        self.freezes_blocks = stored["freezes_blocks"]
        # Drawing the placeholder weights must not shift a resumed run's random numbers.
        with torch.random.fork_rng([]):
            self._install(module, self.method.restore(self.original, self.example, layout))

    def stored(self) -> dict[str, Any]:
        return {
            "format_version": CALLBACK_VERSION,
            "target": self.target,
            "input_shape": list(self.example.shape[1:]),
            "freezes_blocks": self.freezes_blocks,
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
        hold_statistics(self.original, student)
        module.register_load_state_dict_pre_hook(_drop_hint)
        module.set_submodule(self.target, student)
        if len(self.method.extras):
            module.skipless_extras = self.method.extras
        self.student, _DONE[module] = student, self


def _drop_hint(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    state.pop(prefix + HINT_KEY, None)


def load_checkpoint[M: nn.Module](module: M, path: str | Path) -> M:
    """Give a new LightningModule the changed network and all the weights in a skipless callback's checkpoint."""
    if not isinstance(module, nn.Module):
        raise InputError(
            "load_checkpoint takes a new module, not its class. Write load_checkpoint(MyModule(...), path)."
        )
    checkpoint = read_checkpoint(Path(path))
    stored = callback_state(checkpoint)
    if stored is None:
        raise InputError(f"No skipless callback wrote {path}. Load it with load_from_checkpoint.")
    swap = ModelSwap.done_on(module) or ModelSwap(from_specs(stored["methods"]), module, stored["target"])
    swap.restore(module, stored)
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the module: {first_line(error)}. Give the class that it was trained in."
        ) from error
    return module


def _only_network(module: nn.Module) -> str:
    """The one child with convolutions in it."""
    names = [
        name
        for name, child in module.named_children()
        if sum(isinstance(part, nn.Conv2d) for part in child.modules()) > 1
    ]
    if len(names) != 1:
        raise InputError(
            f"The module holds {len(names)} convolutional networks ({name_list(names) or 'none'}). Keep the network "
            "in one attribute, and name it with target= if there are several."
        )
    return names[0]
