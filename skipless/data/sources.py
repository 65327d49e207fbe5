"""What `data` can be: folders of pictures, Parquet files, a built-in set, or tensors."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps

from skipless.data.folders import SUFFIXES, files_under, pictures_in, unwrapped
from skipless.data.layout import TRAINING_WORDS, VALIDATION_WORDS, split_folders, words_in
from skipless.data.listing import NOTHING, UNREADABLE, Arrays, Listing
from skipless.data.shards import Shards
from skipless.data.tensors import Tensors, read_npy, read_tensors
from skipless.errors import InputError, first_line, name_list
from skipless.paths import BUILT_IN_DATA, PARQUET, check_data

TENSORS = "the data"  # The name of a source that has no path.


@dataclass(frozen=True)
class DataSource:
    name: str
    train: Listing
    validation: Listing = NOTHING
    mirrors: bool = True  # A mirrored picture keeps its class.
    generated: bool = False  # Nothing can be verified on it.

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of each input, if they are tensors."""
        return self.train.inputs.shape[1:] if isinstance(self.train, Tensors) else None

    def common_size(self) -> tuple[int, ...] | None:
        """The height and width of the training pictures, if a sample of them are all alike."""
        if self.shape is not None:
            return self.shape[1:]
        sizes = set()
        for position in range(0, len(self.train), 1 + len(self.train) // 20):
            try:
                with self.train.open(position) as image:
                    sizes.add(ImageOps.exif_transpose(image).size[::-1])
            except UNREADABLE:
                continue
        return sizes.pop() if len(sizes) == 1 else None


def find_data(data: Any) -> DataSource:
    if isinstance(data, str | os.PathLike):
        return _named(os.fspath(data))
    parts = data if isinstance(data, Mapping) else {"train": data}
    if "train" not in parts or parts.keys() - {"train", "val"}:
        raise InputError(f"The data has the keys {name_list(parts)}. Give a dict just train and val.")
    train = read_tensors(parts["train"])
    validation = read_tensors(parts["val"], shape=train.inputs.shape[1:]) if "val" in parts else NOTHING
    return DataSource(TENSORS, train, validation)


def _named(name: str) -> DataSource:
    check_data(name)
    if (root := Path(name).expanduser()).is_dir():
        return _folder(root)
    if name in BUILT_IN_DATA:
        return _digits() if name == "digits" else _cifar(name)
    if root.suffix.lower() == PARQUET:
        return _parquet(root.parent, [root.name], name)
    return DataSource(name, read_npy(root), mirrors=False)


def _folder(root: Path) -> DataSource:
    training, validation = split_folders(unwrapped(root))
    train = pictures_in(training)
    if len(train) < 10 and (files := list(files_under(root, {PARQUET}))):  # A data card may have a figure or two.
        return _parquet(root, files, str(root))
    parts = [train] if validation is None else [train, pictures_in(validation)]
    for empty in (part for part in parts if not part):
        raise InputError(
            f"There are no images in {empty.folder}. Put them there, or in one folder a class "
            f"({name_list(sorted(SUFFIXES), 20)})."
        )
    return DataSource(str(root), train, parts[1] if len(parts) > 1 else NOTHING)


def _parquet(root: Path, paths: list[str], name: str) -> DataSource:
    """The last word in a file's path that names a split says which it is in."""
    splits = defaultdict(list)
    for path in paths:
        words = [word for word in words_in(path) if word in (*TRAINING_WORDS, *VALIDATION_WORDS)]
        splits[words[-1] if words and len(paths) > 1 else ""].append(root / path)
    train, validation = (
        next((splits[name] for name in names if name in splits), [])
        for names in ((*TRAINING_WORDS, ""), VALIDATION_WORDS)
    )
    if not train:
        raise InputError(f"{root} has {validation[0].name} but no training files. Name them train-*.parquet.")
    if len(folders := sorted({path.parent for path in train})) > len({path.name for path in train}):
        raise InputError(f"{root} holds several data sets ({name_list(folders)}). Give `data` one of them.")
    parts = [Shards(files) for files in (train, validation) if files]
    if not all(parts):
        raise InputError(f"The Parquet files of a split in {root} have no rows. Fill them, or move them away.")
    return DataSource(name, parts[0], parts[1] if validation else NOTHING)


def _digits() -> DataSource:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pictures = (digits.images * (255 / 16)).round().astype(np.uint8)
    parts = train_test_split(np.arange(len(pictures)), test_size=0.2, stratify=digits.target, random_state=0)
    train, validation = (Arrays(pictures[part], digits.target[part], "0123456789") for part in parts)
    return DataSource("digits", train, validation, mirrors=False)


def _cifar(name: str) -> DataSource:
    from torchvision.datasets import CIFAR10, CIFAR100

    cache = Path(torch.hub.get_dir()) / "datasets"
    try:
        parts = [(CIFAR10 if name == "cifar10" else CIFAR100)(cache, train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download {name} to {cache}: {first_line(error)}. Give it as a folder of images."
        ) from error
    train, validation = (Arrays(part.data, np.array(part.targets), part.classes) for part in parts)
    return DataSource(name, train, validation)
