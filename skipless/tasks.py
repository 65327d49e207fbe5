"""How a result's outputs are compared with its teacher's on the same inputs."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURE = 4.0
Z_95 = 1.96
Z_NINE_IN_TEN = 1.282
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
        found, loss = compare(teacher[0], result[0], labels), divergence(result[0], teacher[0]).nan_to_num(1e9).item()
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
        # An output of one value, or one that never varies, is measured against its size.
        spreads = [y.var(correction=0).maximum(0.01 * y.square().mean()) + 1e-30 for y in teacher]
        errors = [(b - a).square().mean() / spread for a, b, spread in zip(teacher, result, spreads, strict=True)]
        error = torch.stack(errors).max().sqrt().nan_to_num(1e9).item()
        return Score(error, f"outputs that are off by {error:.0%} of their deviation on held-out inputs")

    def shortfall(self, score: Score, max_drop: float) -> str | None:
        return f"has {score.summary}" if score.loss > FAR else None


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
    teacher, result = teacher.cpu(), result.cpu()  # Apple's GPUs have no float64.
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
