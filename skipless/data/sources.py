"""What `--data` names: a folder of pictures or a built-in set, listed but not yet decoded."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from skipless.errors import InputError, gist, some

Picture = Path | np.ndarray
Listing = list[tuple[Picture, str | None]]  # Each picture with the name of its class.

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif"}
TRAINING_FOLDERS = ("train", "training")
VALIDATION_FOLDERS = ("val", "valid", "validation", "test")
UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Source:
    name: str
    train: Listing
    validation: Listing
    mirrors: bool = True  # A mirrored picture keeps its class.

    def common_size(self) -> tuple[int, int] | None:
        """The height and width of the training pictures, if a sample of them are all alike."""
        sizes = set()
        for picture, _ in self.train[:: 1 + len(self.train) // 20]:
            try:
                with opened(picture) as image:
                    sizes.add(ImageOps.exif_transpose(image).size[::-1])
            except UNREADABLE:
                continue
        return sizes.pop() if len(sizes) == 1 else None


def opened(picture: Picture) -> Image.Image:
    return Image.open(picture) if isinstance(picture, Path) else Image.fromarray(picture)


def class_names(listing: Listing) -> list[str]:
    return sorted({name for _, name in listing if name is not None})


def find_data(name: str) -> Source:
    root = Path(name).expanduser()
    if root.is_dir():
        return _folder(root)
    if name == "digits":
        return _digits()
    if name in ("cifar10", "cifar100"):
        return _cifar(name)
    raise InputError(
        f"The data folder {name} {'is a file' if root.exists() else 'does not exist'}. Give a folder of images, or one "
        "of the built-in sets digits, cifar10 and cifar100."
    )


def _folder(root: Path) -> Source:
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    train = next((folders[name] for name in TRAINING_FOLDERS if name in folders), None)
    validations = [folders[name] for name in VALIDATION_FOLDERS if name in folders]
    if train is None and validations and len(validations) == len(folders):
        raise InputError(f"{root} has {validations[0].name}/ but no train/. Put the training images in train/.")
    if train is None:
        return Source(str(root), _listing(root), [])
    return Source(str(root), _listing(train), _listing(validations[0]) if validations else [])


def _listing(folder: Path) -> Listing:
    labelled: Listing = [(path, child.name) for child in _subfolders(folder) for path in _pictures_under(child)]
    loose = _pictures(folder, (entry.name for entry in folder.iterdir() if entry.is_file()))
    if not labelled and not loose:
        raise InputError(
            f"There are no images in {folder}. Put them there, or in one folder a class ({some(sorted(SUFFIXES), 20)})."
        )
    # A stray preview beside class folders is no sample, and a stray folder beside many pictures is no class.
    return labelled if len(labelled) >= len(loose) else [(path, None) for path in loose]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not _is_hidden(child.name))


def _pictures(folder: Path, names: Iterable[str]) -> list[Path]:
    return [
        folder / name for name in sorted(names) if not _is_hidden(name) and name[name.rfind(".") :].lower() in SUFFIXES
    ]


def _pictures_under(top: Path) -> list[Path]:
    found, visited = [], set()
    for folder, children, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        children[:] = [] if real in visited else sorted(child for child in children if not _is_hidden(child))
        found += [] if real in visited else _pictures(Path(folder), names)
        visited.add(real)
    return found


def _digits() -> Source:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pictures = (digits.images * (255 / 16)).round().astype(np.uint8)
    listing = [(picture, str(label)) for picture, label in zip(pictures, digits.target, strict=True)]
    train, validation = train_test_split(listing, test_size=0.2, stratify=digits.target, random_state=0)
    return Source("digits", train, validation, mirrors=False)


def _cifar(name: str) -> Source:
    from torchvision.datasets import CIFAR10, CIFAR100

    cache = Path(torch.hub.get_dir()) / "datasets"
    try:
        parts = [(CIFAR10 if name == "cifar10" else CIFAR100)(cache, train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot download {name} to {cache}: {gist(error)}. Give it as a folder of images.") from error
    train, validation = (
        [(picture, part.classes[label]) for picture, label in zip(part.data, part.targets, strict=True)]
        for part in parts
    )
    return Source(name, train, validation)
