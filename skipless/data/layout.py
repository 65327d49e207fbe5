"""Telling a data set's split folders from its class folders. CIFAR-100 has a class called `train`."""

import re
from pathlib import Path

from skipless.data.folders import picture_folders, subfolders
from skipless.errors import InputError, name_list

TRAINING_WORDS = ("train", "training")
VALIDATION_WORDS = (
    "val",
    "valid",
    "validation",
    "eval",
    "evaluation",
    "dev",
    "test",
    "testing",
    "holdout",
)  # The best first.
MOST_OTHERS = 2  # Folders of pictures beside the splits', such as `unlabelled` or `masks`.


def words_in(name: str) -> list[str]:
    """`seg_train`, `TrainSet` and `train2017` all hold `train`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [re.sub("(?<=.)(set|data|images)$", "", word) for word in words]


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder with the training pictures, which may be `root`, and the one with those for validation."""
    filled = picture_folders(root)
    # An empty `val` is a mistake to point out, but an empty `test_results` is not.
    folders = [
        each for each in subfolders(root) if each in filled or each.name.lower() in (*TRAINING_WORDS, *VALIDATION_WORDS)
    ]
    trains = _named(folders, TRAINING_WORDS)
    validations = _named([each for each in folders if each not in trains], VALIDATION_WORDS)
    others = [each for each in filled if each not in trains and each not in validations]
    few, nested = len(others) <= MOST_OTHERS, any(len(picture_folders(each)) > 1 for each in trains)
    if trains and ((nested and (validations or few)) or (few and validations) or len(folders) == 1):
        if (
            len(rivals := [each for each in trains if _rank(each, TRAINING_WORDS) == _rank(trains[0], TRAINING_WORDS)])
            > 1
        ):
            raise InputError(
                f"{name_list(each.name for each in rivals)} in {root} could each hold the training images. Rename the "
                "one that does to train, and the others to something else."
            )
        return trains[0], next(iter(validations), None)
    if validations and filled and (not others or (few and len(picture_folders(validations[0])) > 1)):
        raise InputError(f"{root} has {validations[0].name}/ but no train/. Put the training images in train/.")
    _check_not_splits(root, filled)
    return root, None


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """Those with one of these words in their names, the likeliest first."""
    return sorted(
        (each for each in folders if set(words_in(each.name)) & set(words)), key=lambda each: _rank(each, words)
    )


def _rank(folder: Path, words: tuple[str, ...]) -> tuple[bool, int]:
    return folder.name.lower() not in words, min(words.index(word) for word in words_in(folder.name) if word in words)


def _check_not_splits(root: Path, folders: list[Path]) -> None:
    if not 2 <= len(folders) <= 2 + MOST_OTHERS:
        return
    first, *others = ({child.name.casefold() for child in picture_folders(each)} for each in folders)
    shared = first.intersection(*filter(None, others)) - {*TRAINING_WORDS, *VALIDATION_WORDS}
    if len(shared) > 1 and any(others):
        raise InputError(
            f"{name_list(each.name for each in folders)} in {root} hold the same folders "
            f"({name_list(sorted(shared))}), so they look like splits and not like classes. Rename them to train and "
            "val or, if they are the classes, move their images up into them."
        )
