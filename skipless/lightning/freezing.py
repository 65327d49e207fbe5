"""Keeping frozen in a student what the user froze in the network that it replaces."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from skipless.errors import InputError
from skipless.methods.runner import MethodRunner
from skipless.nn.blocks import PlainBlock
from skipless.nn.fading import Fade
from skipless.nn.norms import Norm

type Weight = tuple[nn.Module, nn.Parameter]  # With its layer.


@dataclass(frozen=True)
class _Block:
    path: str
    new: list[Weight]
    norms_learn: set[bool]  # The values of `requires_grad` among the weights that it replaces.
    others_learn: set[bool]


def freeze_by_name(original: nn.Module, student: nn.Module) -> None:
    frozen = {name for name, parameter in original.named_parameters() if not parameter.requires_grad}
    for name, parameter in student.named_parameters():
        parameter.requires_grad_(name not in frozen)


def freeze_like(original: nn.Module, student: nn.Module) -> None:
    """By name, and in a rebuilt block as that block was. Its BatchNorm layers may be frozen apart from the rest."""
    freeze_by_name(original, student)
    for block in _rebuilt(original, student):
        for layer, parameter in block.new:
            like = (isinstance(layer, Norm) and block.norms_learn) or block.others_learn
            parameter.requires_grad_(like != {False})


def check_freezing(original: nn.Module, student: nn.Module, method: MethodRunner) -> None:
    """Raise if a student like this one could not leave alone just what is frozen, and still be of use."""
    keeper = method.keeper
    for block in _rebuilt(original, student):
        name = block.path or "the network's blocks"
        if len(block.norms_learn) > 1 or len(block.others_learn) > 1:
            raise InputError(
                f"Only some layers of {name} are frozen, and skipless rebuilds them together. Freeze whole blocks, "
                "each a module of its own, or only BatchNorm layers."
            )
        if block.others_learn == {False} and (keeper or not method.warm):
            raise InputError(
                f"{keeper.name if keeper else f'init={method.init!r}'} leaves a block useless until it is trained, and "
                f"you have frozen {name}. Unfreeze it, or use a warm start, such as ResidualDistillation()."
            )


def _rebuilt(original: nn.Module, student: nn.Module) -> Iterator[_Block]:
    before, after = _weights(original), _weights(student)
    gone = {name: weight for name, weight in before.items() if name not in after}
    blocks: dict[str, list[Weight]] = {}
    for name, weight in after.items():
        if name not in before and not isinstance(weight[0], Fade):  # α is the method's.
            blocks.setdefault(_nearest(name, list(gone)), []).append(weight)
    for path, new in blocks.items():
        old = [
            (isinstance(layer, Norm), each.requires_grad) for name, (layer, each) in gone.items() if _within(name, path)
        ]
        yield _Block(path, new, {learns for norm, learns in old if norm}, {learns for norm, learns in old if not norm})


def hold_statistics(original: nn.Module, student: nn.Module) -> None:
    """A frozen block whose statistics stood still must not drift through BatchNorm layers that it did not have."""
    drifting = [name for name, layer in original.named_modules() if isinstance(layer, Norm) and layer.training]
    for path, block in student.named_modules():
        frozen = isinstance(block, PlainBlock) and not any(each.requires_grad for each in block.parameters())
        if frozen and not any(_within(name, path.partition("skipless_block")[0].rstrip(".")) for name in drifting):
            block.eval()


def _weights(network: nn.Module) -> dict[str, Weight]:
    return {
        name: (layer, parameter)
        for path, layer in network.named_modules()
        for name, parameter in layer.named_parameters(path, recurse=False)
    }


def _within(name: str, path: str) -> bool:
    return not path or name.startswith(f"{path}.")


def _nearest(name: str, others: list[str]) -> str:
    """The innermost module around `name` that holds one of the `others`."""
    while name and not any(_within(other, name) for other in others):
        name = name.rpartition(".")[0]
    return name
