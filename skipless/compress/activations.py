"""The teacher's and the student's feature maps as they move through the networks, in bounded memory."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor, fx, nn

from skipless import ranks
from skipless.compress.calibration import STORED
from skipless.graph.topology import nodes_between
from skipless.graph.trace import computed, section, sources
from skipless.nn.precision import autocast_bfloat16, fast_dtype, inference_copy
from skipless.rewrite.block_graph import BlockGraph

MOST_VALUES = 180_000_000  # In one network's maps at one place.
SLAB_VALUES = 20_000_000

Function = Callable[[Tensor], Tensor]


class ActivationCache:
    """One network's maps. Early layers have many pixels and need few images, so images join when a layer asks."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs = inputs
        self.maps: list[Tensor] = []
        self.steps: list[Function] = []

    def advance(self, step: Function | None, now: Function | None = None) -> None:
        """Move on by `step`; `now` does the same for the maps that are held, and may look at them."""
        if step is None:
            return
        self.steps.append(step)
        _move(self.maps, 0, [now or step])

    def hold(self, least: int, most: int) -> None:
        del self.maps[most:]
        held = len(self.maps)
        self.maps += self.inputs[held:least]
        _move(self.maps, held, self.steps)


class ActivationPair:
    """This rank's share of each batch."""

    def __init__(self, batches: list[Tensor]) -> None:
        inputs = [batch.chunk(ranks.count())[ranks.own()] for batch in batches]
        self.teacher, self.student = ActivationCache(inputs), ActivationCache(inputs)
        self.inputs, self.device = inputs, inputs[0].device

    def room(self, values: int) -> list[int]:
        """The sizes of the batches that can be held where an image's maps have this many values."""
        count = MOST_VALUES // (values * len(self.inputs[0]) * ranks.count())
        return [len(batch) for batch in self.inputs[: max(1, count)]]

    def hold(self, least: int, most: int) -> None:
        for stream in (self.teacher, self.student):
            stream.hold(least, most)

    def advance_to(self, teacher: BlockGraph, reached: str | None, path: str, fitted: Mapping[str, nn.Module]) -> None:
        """From the output of the block `reached` to the input of the one at `path`. `fitted` are the student's."""
        if _start_for(teacher, reached, path).op == "placeholder":
            for stream in (self.teacher, self.student):
                stream.maps, stream.steps = [], []
        self.teacher.advance(_between(teacher.reference, _start_for(teacher.reference, reached, path), path))
        if self.student is not self.teacher:
            self.student.advance(_between(teacher, _start_for(teacher, reached, path), path, fitted))


def _between(
    teacher: BlockGraph, start: fx.Node, path: str, fitted: Mapping[str, nn.Module] | None = None
) -> Function | None:
    """The layers after `start` and before the block at `path`. With `fitted`, blocks among them are those, or go."""
    if (end := sources(teacher.nodes[path])[0]) is start:
        return None
    part = section(teacher.graph, [start], end)
    for target in [node.target for node in part.graph.nodes if fitted is not None and node.target in teacher.nodes]:
        part.set_submodule(target, copy.deepcopy((fitted or {}).get(target, nn.Identity())))

    def run(x: Tensor) -> Tensor:
        with autocast_bfloat16(teacher.device):
            return part(x.to(teacher.dtype, copy=True))

    return run


def _start_for(teacher: BlockGraph, reached: str | None, path: str) -> fx.Node:
    """The block `reached` if the one at `path` needs nothing from before it, and else the network's input."""
    first = next(computed(teacher.graph))
    start, end = first if reached is None else teacher.nodes[reached], sources(teacher.nodes[path])[0]
    return first if first in nodes_between(start, end, sources) else start


def run_in_batches(module: nn.Module, batches: Iterable[Tensor]) -> Iterator[Tensor]:
    quick = None
    for batch in batches:
        quick = inference_copy(module, batch.device) if quick is None else quick
        yield quick(batch.to(fast_dtype(batch.device)))


def _move(batches: list[Tensor], start: int, steps: list[Function]) -> None:
    """Put the batches from `start` on through these steps. They are kept in slabs, as alone they fragment the heap."""
    slab: list[Tensor] = []
    for number in range(start, len(batches)):
        x = batches[number]
        for step in steps:
            x = step(x.to(fast_dtype(x.device)))
        if not slab:
            sizes = [len(batch) for batch in batches[number : number + 1 + SLAB_VALUES // x.numel()]]
            slab = list(x.new_empty(sum(sizes), *x.shape[2:], x.shape[1], dtype=STORED).movedim(-1, 1).split(sizes))
        batches[number] = slab.pop(0).copy_(x)
