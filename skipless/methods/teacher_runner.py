"""Running the frozen teacher beside the student, once for all the methods that learn from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skipless.errors import InputError
from skipless.graph.trace import computed, output_of, section
from skipless.nn.modes import forward_hooks, tensors_in
from skipless.rewrite.block_graph import BlockGraph

Maps = dict[str, Tensor]  # Blocks' outputs, by their paths in the teacher.
BlockMap = dict[str, str]  # From a block's path in the teacher to its counterpart's in the student.


@dataclass(frozen=True)
class ForwardPair:
    """One forward pass of the student, with the teacher's on the same input."""

    x: Tensor
    features: Maps
    output: Any
    teacher_features: Maps
    teacher_output: Any
    labels: Tensor | None  # Only if they are classes of `output`.
    logits: bool


class TeacherRunner:
    def __init__(self, teacher: BlockGraph, places: BlockMap) -> None:
        graph, nodes, self.places = teacher.graph, teacher.all_nodes, places
        maps = {path: nodes[path] for path in places}
        self.whole = section(graph, [next(computed(graph))], (maps, output_of(graph)))
        self._passes: list[tuple[Tensor, Maps, Any]] = []

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        paths = {network.get_submodule(own): path for path, own in self.places.items()}
        maps: Maps = {}

        def finish(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            if torch.is_grad_enabled():
                self._passes.append(([*args, *kwargs.values()][0], maps.copy(), output))
            maps.clear()

        self._passes.clear()
        with (
            forward_hooks(paths, lambda block, _, y: maps.update({paths[block]: y})),
            network.register_forward_hook(finish, with_kwargs=True),
        ):
            yield

    def pairs(self, labels: Tensor | None, logits: bool | None) -> Iterator[ForwardPair]:
        """The passes that were just watched. Without `logits`, outputs count as such if the labels fit them."""
        if not self._passes:
            raise InputError("The training step never called the network with gradients on. Call it as network(x).")
        passes, self._passes = self._passes, []
        for x, maps, output in passes:
            with torch.no_grad():
                wanted, answer = self.whole(x)
            own, other = ([tuple(y.shape[1:]) for y in tensors_in(each)] for each in (output, answer))
            if own != other:
                raise InputError(
                    f"The network's outputs are {own} and the teacher's {other}. Give a teacher of the same task."
                )
            classes = labels if _are_classes(labels, output) else None
            yield ForwardPair(
                x.detach(), maps, output, wanted, answer, classes, classes is not None if logits is None else logits
            )


def stage_ends(teacher: BlockGraph, source: BlockGraph, method: str) -> BlockMap:
    """The last block of each stage. The student, made from `source`, may have another depth but not other shapes."""
    ends = [[stage[-1] for stage in block_graph.stages()] for block_graph in (teacher, source)]
    shapes = [
        ", ".join("×".join(map(str, block_graph.nodes[path].meta["shape"][1:])) for path in paths)
        for block_graph, paths in zip((teacher, source), ends, strict=True)
    ]
    if shapes[0] != shapes[1] or not ends[0]:
        raise InputError(
            f"{method} works on residual stages, and the teacher's ({shapes[0] or 'none'}) must be the network's "
            f"({shapes[1] or 'none'}). Give a teacher with the same stages, or use kd."
        )
    return dict(zip(*ends, strict=True))


def _are_classes(labels: Tensor | None, output: Any) -> bool:
    return (
        labels is not None
        and isinstance(output, Tensor)
        and output.ndim == 2
        and labels.shape == output.shape[:1]
        and output.shape[1] > 1
    )
