"""Residual Distillation (Li et al., 2020): each student stage feeds the frozen teacher's remaining stages."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.errors import InputError
from skipless.graph.anatomy import Anatomy, dissect
from skipless.graph.trace import computed, output_of, section
from skipless.methods.base import Method
from skipless.methods.calibration import calibration_batches
from skipless.methods.dirac_start import dirac_student
from skipless.methods.plan import Plan, as_stored, blank_student, from_stored
from skipless.methods.renormalise import restore_batch_norm
from skipless.methods.warm_start import best_warm_start
from skipless.nn.blocks import PlainBlock
from skipless.nn.modes import looks_untrained, tensors_in, watching
from skipless.scores import divergence

OUTPUT_WEIGHT = 0.004  # Of KD on the student's and the tails' outputs, beside 1 for the blocks' mean error.
TAIL_SHARE = 8  # One image in so many goes through a tail.
WARM_LOSS_SCALE = 10.0  # Puts the whole loss on the scale of a cross-entropy.

UNTRAINED = (
    "The teacher is untrained: its BatchNorm layers have seen no data. Load trained weights before fitting or "
    "resuming, or pass a trained network as ResidualDistillation(teacher=...)."
)

Maps = dict[str, Tensor]  # Blocks' outputs, by path.
INPUT = ""  # Where Maps holds the network's input.

log = logging.getLogger("skipless")


@dataclass(frozen=True)
class Published:
    """The paper's weights on the teacher's terms."""

    final_eta: float
    falling_share: float  # Of the run, over which η falls from 1.
    distance: float  # λ


CIFAR = Published(0.5, 60 / 200, 1e-3)
IMAGENET = Published(0.005, 60 / 120, 1e-4)


class ResidualDistillation(Method):
    """`init="teacher"` warm-starts within `budget` and adds KD and block matching; `"dirac"` is the paper's.

    `"auto"` takes the first for a trained network and the second for an untrained one. The teacher defaults to a frozen
    copy of the network.
    """

    def __init__(self, teacher: nn.Module | None = None, budget: float = 1.0, init: str = "auto") -> None:
        super().__init__()
        if init not in ("auto", "teacher", "dirac"):
            raise InputError(f"init={init!r} is unknown. Choose 'auto', 'teacher' or 'dirac'.")
        if not 0 < budget < math.inf or (init == "dirac" and budget < 1):
            raise InputError(f"budget={budget} is too low. Give a number above 0, or at least 1 with the Dirac start.")
        self.teacher, self.budget, self.init = teacher, budget, init
        self.logits: bool | None = None  # Whether the outputs are logits; None goes by whether there are labels.
        self._passes: list[tuple[Tensor, Maps, Any]] = []
        self.plan: Plan = []
        self._teacher_untrained = False
        self._turns = itertools.count()

    def prepare(self, network: nn.Module, inputs: Iterable[Tensor]) -> nn.Module:
        teacher = network if self.teacher is None else self.teacher
        if looks_untrained(teacher):
            raise InputError(UNTRAINED)
        if self.init == "auto":
            untrained = looks_untrained(network)
            self.init = "dirac" if untrained and self.budget >= 1 else "teacher"
            log.info("skipless: the network looks %s, so init=%r.", "untrained" if untrained else "trained", self.init)
        first = next(batches := iter(inputs))
        anatomy = dissect(teacher, first)
        if self.init == "dirac":
            student = dirac_student(anatomy if teacher is network else dissect(network, first))
        else:
            calibration = calibration_batches(anatomy, itertools.chain([first], batches))
            self.plan, student = best_warm_start(anatomy, self.budget, calibration)
            restore_batch_norm(student, [x.to(first) for x in calibration[:16]])
        self.attach(anatomy, student)
        return student.train(network.training)

    def layout(self) -> dict[str, Any]:
        return {"init": self.init, "plan": as_stored(self.plan)}

    def restore(self, network: nn.Module, example: Tensor, layout: dict[str, Any]) -> nn.Module:
        self.init, self.plan = layout["init"], from_stored(layout["plan"])
        teacher = network if self.teacher is None else self.teacher
        self._teacher_untrained = looks_untrained(teacher)  # No fault until there is a loss to compute.
        anatomy = dissect(teacher, example)
        if self.init == "dirac":
            student = dirac_student(anatomy if teacher is network else dissect(network, example))
        else:
            student = blank_student(anatomy, self.plan)
            restore_batch_norm(student, [example])
        self.attach(anatomy, student)
        return student.train(network.training)

    def attach(self, anatomy: Anatomy, student: nn.Module) -> None:
        """Get ready to train a student whose stages end where this teacher's do."""
        plain = {path for path, block in student.named_modules() if isinstance(block, PlainBlock)}
        self.ends = [stage[-1] for stage in anatomy.stages()]
        if missing := set(self.ends) - plain:
            raise InputError(f"The network has no block {min(missing)}. Give a teacher with the same stages.")
        self.matched = self.ends if self.init == "dirac" else [path for path in anatomy.nodes if path in plain]
        graph, ends = anatomy.graph, [anatomy.nodes[path] for path in self.ends]
        self.small = next(computed(graph)).meta["shape"][-1] <= 64
        self.whole = section(
            graph, [next(computed(graph))], ({path: anatomy.nodes[path] for path in self.matched}, output_of(graph))
        )
        # A tail that also needs the input or earlier stages, as under a feature pyramid, takes the teacher's own.
        starts = [next(computed(graph)), *ends]
        self.tails = [
            section(graph, starts[: stage + 2], (ends[-1], output_of(graph))) for stage in range(len(ends) - 1)
        ]
        if self.init == "dirac":
            width = ends[-1].meta["shape"][1]
            self.extras = nn.ModuleList(
                nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width)) for _ in ends
            )
            self.extras.to(next(anatomy.model.parameters()))

    def to(self, *args: Any, **kwargs: Any) -> None:
        for module in (self.whole, *self.tails, self.extras):
            module.to(*args, **kwargs)

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        paths = {network.get_submodule(path): path for path in self.matched}
        maps: Maps = {}

        def finish(_: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
            if torch.is_grad_enabled():
                self._passes.append((inputs[0], maps.copy(), output))
            maps.clear()

        self._passes.clear()
        with watching(paths, lambda block, _, y: maps.update({paths[block]: y})), watching([network], finish):
            yield

    def loss(self, labels: Tensor | None = None) -> Tensor:
        if self._teacher_untrained:
            raise InputError(UNTRAINED)
        if not self._passes:
            raise InputError("The training step never called the network with gradients on. Call it as network(x).")
        losses = []
        for x, maps, output in self._passes:
            with torch.no_grad():
                wanted, answer = self.whole(x)
            wanted = {INPUT: x.detach(), **wanted}
            fitting = labels if _are_classes(labels, output) else None
            losses.append(
                (self._published if self.init == "dirac" else self._warm)(maps, output, wanted, answer, fitting)
            )
        self._passes.clear()
        return torch.stack(losses).mean()

    def _published(self, maps: Maps, _: Any, wanted: Maps, answer: Any, labels: Tensor | None) -> Tensor:
        recipe = CIFAR if self.small else IMAGENET
        fallen = (1 - math.cos(math.pi * min(1, self.progress / recipe.falling_share))) / 2
        paths = [self._through_tail(stage, maps, wanted) for stage in range(len(self.tails))]
        finals = [*(final for final, _ in paths), maps[self.ends[-1]]]
        distances = [
            (wanted[self.ends[-1]].float() - r(final).float()).square().sum() / len(final)
            for r, final in zip(self.extras, finals, strict=True)
        ]
        tasks = [
            self._output_loss(y, answer, False) if labels is None else F.cross_entropy(y, labels) for _, y in paths
        ]
        return (1 + (recipe.final_eta - 1) * fallen) * (sum(tasks) + recipe.distance * torch.stack(distances).sum())

    def _warm(self, maps: Maps, output: Any, wanted: Maps, answer: Any, labels: Tensor | None) -> Tensor:
        logits = labels is not None if self.logits is None else self.logits
        outputs = self._output_loss(output, answer, logits)
        if self.tails:
            # One tail a step, on a few images, gives the same gradient on average for a fraction of the work.
            stage, few = next(self._turns) % len(self.tails), math.ceil(len(maps[self.ends[0]]) / TAIL_SHARE)
            _, through = self._through_tail(stage, maps, wanted, few)
            outputs = outputs + self._output_loss(through, [y[:few] for y in tensors_in(answer)], logits) / len(
                self.tails
            )
        matching = torch.stack([_relative_square_error(maps[path], wanted[path]) for path in maps]).mean()
        return WARM_LOSS_SCALE * (matching + OUTPUT_WEIGHT * outputs)

    def _through_tail(self, stage: int, maps: Maps, wanted: Maps, images: int | None = None) -> tuple[Tensor, Any]:
        """The teacher's last feature map and output when it goes on from the student's stage."""
        inputs = [*(wanted[path] for path in (INPUT, *self.ends[:stage])), maps[self.ends[stage]]]
        # Copies, as a tail may begin in place.
        return self.tails[stage](*(_channels_last(x)[:images].clone().movedim(-1, 1) for x in inputs))

    @staticmethod
    def _output_loss(output: Any, answer: Any, logits: bool) -> Tensor:
        pairs = zip(tensors_in(output), tensors_in(answer), strict=True)
        return torch.stack([(divergence if logits else _relative_square_error)(*pair) for pair in pairs]).mean()


def _are_classes(labels: Tensor | None, output: Any) -> bool:
    return (
        labels is not None
        and isinstance(output, Tensor)
        and output.ndim == 2
        and labels.shape == output.shape[:1]
        and output.shape[1] > 1
    )


def _channels_last(maps: Tensor) -> Tensor:
    """Gradients through this view come back in the maps' own layout; converting them would double a step's time."""
    return maps.movedim(1, -1) if maps.ndim == 4 else maps


def _relative_square_error(values: Tensor, wanted: Tensor) -> Tensor:
    scale = wanted[:4].float().square().mean().clamp_min(1e-12)
    difference = _channels_last(values.float() - wanted if values.dtype == torch.float16 else values - wanted)
    return _MeanSquare.apply(difference) / scale


class _MeanSquare(torch.autograd.Function):
    """One pass over the values each way, where `square().mean()` takes five."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return torch.linalg.vector_norm(values, dim=-1).float().square().sum() / values.numel()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        return values * (gradient * (2 / values.numel()))
