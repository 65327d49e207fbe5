"""Comparing a result with its teacher on the same images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURE = 4.0
Z_95 = 1.96
Z_NINE_IN_TEN = 1.282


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


def enough_to_verify(images: int, max_drop: float) -> bool:
    """Whether even a result that never disagrees could be shown to be within the limit on so many images."""
    logits = torch.zeros(images, 1)
    return images > 0 and compare(logits, logits, None).drop_upper_bound <= max_drop


def _correct(logits: Tensor, labels: Tensor) -> Tensor:
    return ((logits.argmax(1) == labels) & logits.isfinite().all(1)).cpu().double()
