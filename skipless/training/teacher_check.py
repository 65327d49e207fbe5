"""Checking a teacher on the user's images, since every figure is relative to it."""

from dataclasses import replace

import torch
from torch import Tensor

from skipless.data.images import Images
from skipless.data.preprocessing import IMAGENET, for_channels, listed
from skipless.errors import InputError
from skipless.nn.modes import evaluating
from skipless.nn.precision import quickly
from skipless.scores import accuracy, compare
from skipless.training.hardware import best_device, logits_of, outputs_of, placed
from skipless.zoo.models import Classifier

COMMON_NORMALISATIONS = (
    IMAGENET,
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
    ((0.1307,), (0.3081,)),  # MNIST
)
CLEARLY = 3.0  # Points, and standard errors.


def sample_of(images: Images) -> Images:
    count = min(len(images), 1000 if images.small else 128)
    return images.part(torch.arange(count) * len(images) // max(1, count))


def check_teacher(teacher: Classifier, images: Images) -> float | None:
    """The teacher's accuracy on these images if they are labelled. Raises if it is being used wrongly."""
    logits, labels = logits_of(teacher.model, images)
    if not logits.isfinite().all():
        raise InputError("The teacher's outputs are not finite on these images. Check --weights, --mean and --std.")
    if labels is None:
        return None
    score, chance = accuracy(logits, labels), 100 / logits.shape[1]
    if score < 100 - CLEARLY:
        _check_normalisation(teacher, images, logits, labels)
    if score < max(5.0, chance + min(chance, 10.0)):
        raise InputError(
            f"The teacher scores {score:.1f}% on {len(labels)} images, where chance is {chance:.1f}%. Check "
            "--weights, --mean, --std, --input-size and the order of the class folders, or add --finetune to fit it to "
            "these classes."
        )
    return score


def tolerates_mirroring(teacher: Classifier, images: Images) -> bool:
    """Whether mirrored pictures are worth learning from. Those of digits and text are not."""
    device = best_device()
    with evaluating(placed(teacher.model)):
        views = [lambda x: teacher.model(x.to(device)), lambda x: teacher.model(x.to(device).flip(3))]
        (plain, mirrored), _ = outputs_of(views, images.part(slice(256 if images.small else 32)))
    return accuracy(mirrored, plain.argmax(1)) >= 60


def _check_normalisation(teacher: Classifier, images: Images, logits: Tensor, labels: Tensor) -> None:
    own, trials = images.preprocessing, []
    for mean, std in COMMON_NORMALISATIONS:
        other = replace(own, mean=for_channels(mean, len(own.mean)), std=for_channels(std, len(own.mean)))
        if other != own:
            view = images.part(slice(None))
            view.preprocessing = other
            with quickly(best_device()):
                trials.append((compare(logits, logits_of(teacher.model, view)[0].float(), labels), other))
    best, other = min(trials, key=lambda trial: trial[0].drop)
    chance = 100 / logits.shape[1]
    if -best.drop > CLEARLY * max(1.0, best.standard_error) and accuracy(logits, labels) - best.drop > chance + 20:
        raise InputError(
            f"The teacher scores {best.teacher_accuracy:.1f}% with mean {listed(own.mean)} and std {listed(own.std)}, "
            f"but {best.accuracy:.1f}% with another normalisation. Add --mean {listed(other.mean)} "
            f"--std {listed(other.std)}, or the values that it was trained with."
        )
