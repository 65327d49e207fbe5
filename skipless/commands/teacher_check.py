"""Checking a teacher on the user's images, since every figure is relative to it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skipless.config import Config
from skipless.data.classes import ClassMap
from skipless.data.images import FEWEST_IMAGES, Images, Splits
from skipless.data.preprocessing import IMAGENET, Preprocessing, for_channels, listed
from skipless.errors import InputError
from skipless.nn.modes import evaluating, forward_hooks
from skipless.nn.norms import Norm
from skipless.nn.precision import autocast_bfloat16
from skipless.progress import log
from skipless.tasks import accuracy, compare
from skipless.training.hardware import best_device, logits_of, outputs_of, to_device
from skipless.zoo.models import Classifier

COMMON_NORMALISATIONS = (
    IMAGENET,
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
    ((0.1307,), (0.3081,)),  # MNIST
)
CLEAR_MARGIN = 3.0  # Points, and standard errors.
MISMATCH_LIMIT = 0.6
SCREENING_STEP = 4  # One image in so many finds the one other normalisation that is worth scoring on all.


def sample_of(images: Images, most: int | None = None) -> Images:
    count = min(len(images), most or (1000 if images.small else 128))
    return images.part(torch.arange(count) * len(images) // max(1, count))


def check_on_data(teacher: Classifier, splits: Splits, classes: ClassMap | None, config: Config) -> None:
    on_test = splits.train.labels is None and splits.test.labels is not None
    sample, kind = (sample_of(splits.test), "validation") if on_test else (sample_of(splits.train), "training")
    stated = not (teacher.guessed or config.model.mean or config.model.std)  # By the model's own makers.
    score = check_teacher(teacher, sample, stated) if len(sample) >= FEWEST_IMAGES else None
    scored = "not scored" if score is None else f"{score:.1f}% on {len(sample)} {kind} images"
    why = "as `ignore_labels` asks" if config.labels.ignore_labels else "as the images are not sorted into classes"
    mapping = f"no labels, {why}" if classes is None else classes.how
    outputs = f"{teacher.outputs} classes, {mapping}" if teacher.classifies else "its outputs are no classes"
    log.info("Teacher %s: %s; %s.", config.model.name, scored, outputs)
    log.info("Input: %s.", teacher.preprocessing)


def check_teacher(teacher: Classifier, images: Images, stated: bool = False) -> float | None:
    """The teacher's accuracy on these images if they are labelled. Raises if it is being used wrongly."""
    logits, labels = logits_of(teacher.model, images)
    if not logits.isfinite().all():
        raise InputError("The teacher's outputs are not finite on these images. Check `weights`, `mean` and `std`.")
    if labels is None:
        if teacher.guessed and not images.normalised:
            _check_statistics(teacher, images)
        return None
    score, chance = accuracy(logits, labels), 100 / logits.shape[1]
    if score < 100 - CLEAR_MARGIN and not images.normalised and not (stated and score > 50 + chance / 2):
        _check_normalisation(teacher, images, logits, labels)
    if score < max(5.0, chance + min(chance, 10.0)):
        raise InputError(
            f"The teacher scores {score:.1f}% on {len(labels)} images, where chance is {chance:.1f}%. Check "
            "`weights`, `mean`, `std`, `input_size` and the order of the class folders, or add `finetune=True` to fit "
            "it to these classes."
        )
    return score


def tolerates_mirroring(teacher: Classifier, images: Images) -> bool:
    """Whether mirrored pictures are worth learning from. Those of digits and text are not."""
    if not teacher.classifies:  # Its answers are meant to move with the picture.
        return not images.normalised
    device = best_device()
    with evaluating(to_device(teacher.model)):
        views = [lambda x: teacher.model(x.to(device)), lambda x: teacher.model(x.to(device).flip(3))]
        (plain, mirrored), _ = outputs_of(views, images.part(slice(256 if images.small else 32)))
    return accuracy(mirrored, plain.argmax(1)) >= 60


def _normalised_otherwise(images: Images) -> Iterator[Images]:
    own = images.preprocessing
    for mean, std in COMMON_NORMALISATIONS:
        view = images.part(slice(None))
        view.preprocessing = replace(own, mean=for_channels(mean, len(own.mean)), std=for_channels(std, len(own.mean)))
        if view.preprocessing != own:
            yield view


def _check_statistics(teacher: Classifier, images: Images) -> None:
    """Without labels, the first BatchNorm still remembers what it was given in training."""
    norms = (each for each in teacher.model.modules() if isinstance(each, Norm) and each.running_var is not None)
    if (norm := next(norms, None)) is None:
        return
    images, own = sample_of(images, 128 if images.small else 32), images.preprocessing
    if (usual := _statistics_mismatch(teacher, norm, images)) <= MISMATCH_LIMIT:
        return
    trials = [(_statistics_mismatch(teacher, norm, view), view.preprocessing) for view in _normalised_otherwise(images)]
    least, other = min(trials, key=lambda trial: trial[0])
    if least < usual / 2:
        raise InputError(
            f"The teacher's BatchNorm statistics do not fit the assumed {_keywords(own)} on these images. They fit "
            f"{_keywords(other)}. Add the values that it was trained with."
        )


def _statistics_mismatch(teacher: Classifier, norm: Any, images: Images) -> float:
    """The typical channel's shift, in deviations, plus the logarithm of its change of scale."""
    seen: list[Tensor] = []
    with forward_hooks([norm], lambda _, inputs, __: seen.append(inputs[0].movedim(1, 0).flatten(1).clone())):
        logits_of(teacher.model, images)
    if not seen:
        return 0.0
    variance, mean = torch.var_mean(torch.cat(seen, 1), 1)
    deviation, stored = (variance + norm.eps).sqrt(), (norm.running_var + norm.eps).sqrt()
    return ((mean - norm.running_mean).abs() / stored + (deviation / stored).log().abs()).median().item()


def _check_normalisation(teacher: Classifier, images: Images, logits: Tensor, labels: Tensor) -> None:
    def score_on_few(view: Images) -> float:
        outputs, answers = logits_of(teacher.model, view.part(slice(None, None, SCREENING_STEP)))
        assert answers is not None
        return accuracy(outputs.float(), answers)

    own = images.preprocessing
    with autocast_bfloat16(best_device()):
        rival = max((images, *_normalised_otherwise(images)), key=score_on_few)
    if rival is images:
        return
    best, other = compare(logits, logits_of(teacher.model, rival)[0], labels), rival.preprocessing
    chance = 100 / logits.shape[1]
    if -best.drop > CLEAR_MARGIN * max(1.0, best.standard_error) and accuracy(logits, labels) - best.drop > chance + 20:
        raise InputError(
            f"The teacher scores {best.teacher_accuracy:.1f}% with mean {listed(own.mean)} and std {listed(own.std)}, "
            f"but {best.accuracy:.1f}% with another normalisation. Add {_keywords(other)}, or the values that it was "
            "trained with."
        )


def _keywords(preprocessing: Preprocessing) -> str:
    return f"`mean=[{listed(preprocessing.mean)}], std=[{listed(preprocessing.std)}]`"
