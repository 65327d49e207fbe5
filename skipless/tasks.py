"""How a result's outputs are compared with its teacher's on the same inputs."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURE = 4.0
Z_95 = 1.96
Z_NINE_IN_TEN = 1.282
FIDELITY = 1.25  # An output may be so many times as far from the teacher's as that of the original's INT8 file.
# On the estimated loss: a teacher is surer of the held-out training images than of new ones.
CAUTION = 1.5
RANKS, NEIGHBOURS = 5, 50
FAR = 0.3  # For outputs that are no logits: their error as a share of their deviation.


@dataclass(frozen=True)
class Comparison:
    """All figures are in percentage points."""

    images: int
    classes: int
    teacher_accuracy: float | None
    accuracy: float | None
    agreement: float
    drop: float  # Without labels, the loss expected under the teacher's probabilities.
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.drop - Z_95 * self.standard_error, self.drop + Z_95 * self.standard_error

    @property
    def drop_upper_bound(self) -> float:
        """A loss that other images will stay under nine times in ten."""
        return self.drop + Z_NINE_IN_TEN * self.standard_error


@dataclass(frozen=True)
class Score:
    loss: float  # By which candidates are ranked.
    summary: str
    comparison: Comparison | None = None  # Of classifiers.


class Task(Protocol):
    def can_verify(self, images: int, max_drop: float) -> bool:
        """Whether so many images could show that a result is within the limit."""

    def score(self, teacher: list[Tensor], result: list[Tensor], labels: Tensor | None) -> Score:
        """Each holds a tensor for each of the network's outputs, from any runtime."""

    def shortfall(self, score: Score, max_drop: float) -> str | None:
        """In words, how a result misses the limit."""


class Classification:
    def can_verify(self, images: int, max_drop: float) -> bool:
        logits = torch.zeros(images, 1)  # Of a result that never disagrees.
        return images > 0 and compare(logits, logits, None).drop_upper_bound <= max_drop

    def score(self, teacher: list[Tensor], result: list[Tensor], labels: Tensor | None) -> Score:
        wanted, got = as_logits(teacher[0], result[0])
        found, loss = compare(wanted, got, labels), divergence(got, wanted).nan_to_num(1e9).item()
        return Score(
            loss, f"{found.agreement:.1f}% agreement and divergence {loss:.3g} on {found.images} held-out images", found
        )

    def shortfall(self, score: Score, max_drop: float) -> str | None:
        if (found := score.comparison) is None or found.drop <= max_drop:
            return None
        return (
            f"loses an estimated {found.drop:.1f} points on {found.images} held-out inputs, more than "
            f"`max_drop={max_drop:g}`"
        )


class Fidelity:
    """For outputs that are no logits, where there are no points to lose."""

    def can_verify(self, images: int, max_drop: float) -> bool:
        return False

    def score(self, teacher: list[Tensor], result: list[Tensor], labels: Tensor | None) -> Score:
        error = max(distances(teacher, result))
        return Score(error, f"outputs that are off by {error:.0%} of their deviation on held-out inputs")

    def shortfall(self, score: Score, max_drop: float) -> str | None:
        return f"has {score.summary}" if score.loss > FAR else None


@dataclass
class Allowance:
    """How much of the accuracy that may be lost a result uses up."""

    task: Task
    max_drop: float
    trusted: bool  # The inputs are real ones.
    int8_distances: list[float] = field(default_factory=list)

    def note_int8(self, teacher: list[Tensor], int8: list[Tensor]) -> None:
        self.int8_distances = distances(teacher, int8)

    def strain(self, teacher: list[Tensor], result: list[Tensor]) -> float:
        """1 at the limit. It grows about as the squared error does, so the strains of separate errors add up."""
        if isinstance(self.task, Classification):
            return CAUTION * expected_drop(teacher[0], result[0]) / max(self.max_drop, 1e-6)
        pairs = zip(distances(teacher, result), self.int8_distances, strict=True)
        return max(own / (FIDELITY * usual + 1e-12) for own, usual in pairs) ** 2

    def loss(self, strain: float) -> float:
        """In points for a classifier, and else as a multiple of the distance of the original's INT8 file."""
        classifies = isinstance(self.task, Classification)
        return strain * max(self.max_drop, 1e-6) / CAUTION if classifies else FIDELITY * math.sqrt(strain)

    def in_words(self, sram_kib: float, cycles: float, strain: float) -> str:
        unit = " points lost" if isinstance(self.task, Classification) else "× the original's INT8 error"
        return f"{sram_kib:,.0f} KiB, {cycles / 1e6:,.2f} M cycles, {self.loss(strain):.2f}{unit}"


def distances(teacher: list[Tensor], result: list[Tensor]) -> list[float]:
    """Each output's error as a share of its deviation. One that hardly varies is measured against its size."""
    spreads = [y.var(correction=0).maximum(0.01 * y.square().mean()) + 1e-30 for y in teacher]
    errors = [(b - a).square().mean() / spread for a, b, spread in zip(teacher, result, spreads, strict=True)]
    return torch.stack(errors).sqrt().nan_to_num(1e9).tolist()


def expected_drop(teacher: Tensor, result: Tensor) -> float:
    """In points, under the teacher's probabilities, and steadier than a count of the few answers that change.

    Each image's errors, on the teacher's first few classes, are also tried on the images of about the same margin.
    """
    teacher, result = as_logits(teacher.cpu(), result.cpu())
    top, classes = teacher.topk(min(RANKS, teacher.shape[1]))
    got = result.gather(1, classes)
    got[:, -1] = result.scatter(1, classes[:, :-1], -math.inf).amax(1)  # The last stands for all the others.
    order = (top[:, 0] - top[:, 1]).argsort()
    probabilities = teacher.softmax(1).gather(1, classes)[order]
    top, errors = top[order], (got - top)[order].nan_to_num(-1e9)
    near = (torch.arange(len(top))[:, None] + torch.arange(-NEIGHBOURS, NEIGHBOURS + 1)).abs().clamp(max=len(top) - 1)
    given = probabilities.gather(1, (top[:, None] + errors[near]).argmax(2))
    return 100 * (probabilities[:, :1] - given).mean().item() if result.isfinite().all() else 100.0


def as_logits(teacher: Tensor, result: Tensor, least: float = 1e-3) -> tuple[Tensor, Tensor]:
    """A model file often ends in a softmax, which INT8 gives in steps of 1/256. No branch here waits for a GPU."""
    probabilities = (teacher >= 0).all() & ((teacher.sum(1) - 1).abs() < 0.1).all()
    first, second = (torch.where(probabilities, each.clamp(min=least).log(), each) for each in (teacher, result))
    return first, second


def task_for(outputs: list[Tensor]) -> Task:
    first, *others = outputs
    return Classification() if not others and first.ndim == 2 and first.shape[1] > 1 else Fidelity()


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * _correct(logits, labels).mean().item()


def divergence(logits: Tensor, teacher: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """The loss of knowledge distillation (KD). On a few hundred images it is far steadier than accuracy."""
    softened, wanted = ((values.float() / temperature).log_softmax(1) for values in (logits, teacher))
    return temperature**2 * F.kl_div(softened, wanted, reduction="batchmean", log_target=True)


def compare(teacher: Tensor, result: Tensor, labels: Tensor | None) -> Comparison:
    """Compare two sets of logits, image by image."""
    teacher, result = as_logits(teacher.cpu(), result.cpu())  # Apple's GPUs have no float64.
    answers = teacher.argmax(1)
    if labels is None:
        probabilities = teacher.double().softmax(1)
        given = probabilities.gather(1, result.argmax(1, keepdim=True))[:, 0] * result.isfinite().all(1)
        losses = probabilities.amax(1) - given
        # The variance is that of the labels that are not known, drawn from those probabilities.
        squares = (probabilities.amax(1) + given) * (1 - _correct(result, answers))
    else:
        losses = _correct(teacher, labels) - _correct(result, labels)
        squares = losses.square()
    # Bonett and Price's adjustment: one more disagreement each way, so that few images never look certain.
    count = len(losses) + 2
    variance = (squares.sum().item() + 2) / count - (losses.sum().item() / count) ** 2
    return Comparison(
        images=len(losses),
        classes=teacher.shape[1],
        teacher_accuracy=None if labels is None else accuracy(teacher, labels),
        accuracy=None if labels is None else accuracy(result, labels),
        agreement=accuracy(result, answers),
        drop=100 * losses.mean().item(),
        standard_error=100 * math.sqrt(variance / count),
    )


def _correct(logits: Tensor, labels: Tensor) -> Tensor:
    return ((logits.argmax(1) == labels) & logits.isfinite().all(1)).cpu().double()
