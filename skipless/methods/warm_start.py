"""The warm start: a plain student of a planned size that already computes nearly what its teacher does."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.errors import InputError
from skipless.graph.anatomy import Anatomy
from skipless.graph.trace import computed, section, sources
from skipless.methods.narrowing import Narrowing
from skipless.methods.plan import Plan, candidate_plans
from skipless.methods.sensitivity import error_metrics
from skipless.nn.modes import tensors_in

MOST_IMAGES = 2048
MOST_VALUES = 600_000_000  # In one layer's feature maps over all calibration images; two such sets are held.
STORED = torch.bfloat16


def calibration_size(anatomy: Anatomy) -> int:
    """How many images the warm start will use, if it is given that many."""
    largest = max(node.meta["shape"][1] * anatomy.block(path).sizes[-1] for path, node in anatomy.nodes.items())
    return max(32, min(MOST_IMAGES, MOST_VALUES // largest))


def calibration_batches(anatomy: Anatomy, inputs: Iterable[Tensor], sets: int = 1) -> list[Tensor]:
    """As many of these inputs as `sets` warm starts can use, in small batches on the teacher's device."""
    like, wanted = next(anatomy.model.parameters()), calibration_size(anatomy)
    size, wanted = max(4, min(64, wanted // 64)), sets * wanted
    batches: list[Tensor] = []
    for batch in inputs:
        batches += batch[:wanted].detach().to(like, memory_format=torch.channels_last).split(size)
        wanted -= len(batch)
        if wanted <= 0:
            break
    if not batches or all(torch.equal(image, batches[0][0]) for batch in batches for image in batch):
        raise InputError("The warm start needs images that differ from each other. Give a few hundred real ones.")
    return batches


@torch.no_grad()
def best_warm_start(
    anatomy: Anatomy, budget: float, batches: list[Tensor], report: Callable[[float], None] = lambda _: None
) -> tuple[Plan, nn.Module]:
    """Of the plans worth trying, the one whose student comes closest. `report` gets the share done."""
    plans = candidate_plans(anatomy, budget)
    done, total = itertools.count(1), sum(map(len, plans))
    students = [(plan, warm_start(anatomy, plan, batches, lambda: report(next(done) / total))) for plan in plans]

    def error(student: nn.Module) -> float:
        outputs = [(tensors_in(student(x)), tensors_in(anatomy.model(x))) for x in batches[-16:]]
        return sum(F.mse_loss(*pair).item() for got, wanted in outputs for pair in zip(got, wanted, strict=True))

    return students[0] if len(students) == 1 else min(students, key=lambda student: error(student[1]))


@torch.no_grad()
def warm_start(
    anatomy: Anatomy, plan: Plan, batches: list[Tensor], advance: Callable[[], None] = lambda: None
) -> nn.Module:
    """Fit the planned blocks in order, calling `advance` after each."""
    metrics = error_metrics(anatomy, batches[:: max(1, len(batches) // 12)])
    dtype, sizes = batches[0].dtype, [len(batch) for batch in batches]
    teacher, student = list(batches), list(batches)
    reached = next(computed(anatomy.graph))
    blocks: dict[str, nn.Module] = {}
    for group in plan:
        between = section(anatomy.graph, [reached], sources(anatomy.nodes[group.paths[0]])[0])
        narrowing = Narrowing([anatomy.block(path) for path in group.paths], group.width, sizes, dtype)
        for number in range(len(batches)):
            x = between(teacher[number].to(dtype, copy=True))
            teacher[number] = narrowing.observe(number, x).to(STORED)
            student[number] = (between(student[number].to(dtype, copy=True)) if blocks else x).to(STORED)
        block = blocks[group.paths[-1]] = narrowing.fit(student, metrics)
        for number in range(len(batches)):
            student[number] = block(student[number].to(dtype)).to(STORED)
        reached = anatomy.nodes[group.paths[-1]]
        advance()
    return anatomy.with_blocks(blocks)
