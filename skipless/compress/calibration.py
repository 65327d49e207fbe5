"""The images that a warm start is fitted on."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from skipless import ranks
from skipless.errors import InputError
from skipless.graph.trace import computed
from skipless.rewrite.block_graph import BlockGraph

FEWEST_IMAGES, MOST_IMAGES = 8, 2048
MOST_VALUES = 136_000_000  # In all the inputs.
STORED = torch.bfloat16


def most_images(teacher: BlockGraph) -> int:
    """How many one warm start can use."""
    return max(32, min(MOST_IMAGES, MOST_VALUES // teacher.example()[0].numel()))


def calibration_batches(teacher: BlockGraph, inputs: Iterable[Tensor], sets: float = 1) -> list[Tensor]:
    """As many of these inputs as `sets` warm starts can use, in small batches on the teacher's device."""
    _, *maps = [math.prod(node.meta["shape"][1:]) for node in computed(teacher.graph) if node.meta["shape"]]
    size, wanted = max(4, min(64, 6_500_000 // max(maps))), math.ceil(sets * most_images(teacher))
    size += -size % ranks.count()  # Each rank takes an equal share of every batch.
    pool, filled = torch.empty(0), 0
    for batch in inputs:
        if not filled:
            shape, layout = (wanted, *batch.shape[1:]), torch.channels_last
            pool = torch.empty(shape, dtype=STORED, device=teacher.device, memory_format=layout)
        if batch.shape[1:] == pool.shape[1:]:  # Of a stream of many sizes, the first serves.
            filled += len(pool[filled : filled + len(batch)].copy_(batch[: wanted - filled].detach()))
        if filled == wanted:
            break
    pool = ranks.first(pool[: filled - filled % ranks.count()])
    if not len(pool):
        raise InputError("There are no calibration images. Give a few hundred real ones.")
    batches = list(pool.split(size))
    if not all(batch.isfinite().all() for batch in batches):
        raise InputError("The calibration images hold NaN or infinity. Check how they are loaded and normalised.")
    return batches


def check_enough(batches: list[Tensor]) -> None:
    if (count := sum(map(len, batches))) < FEWEST_IMAGES:
        raise InputError(f"{count} calibration images are too few to fit on. Give a few hundred real ones.")
    if _distinct(image for batch in batches for image in batch) < FEWEST_IMAGES:
        raise InputError(
            f"The {count} calibration images are all alike. Give a few hundred real ones that differ from each other."
        )


def _distinct(images: Iterable[Tensor]) -> int:
    """How many differ from all before them, counted up to the fewest that will do."""
    seen: list[Tensor] = []
    for image in images:
        if not any(torch.equal(image, other) for other in seen):
            seen.append(image)
        if len(seen) == FEWEST_IMAGES:
            break
    return len(seen)
