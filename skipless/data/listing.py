"""Pictures that have been found but not decoded, at a few dozen bytes each."""

import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# A damaged file can make Pillow's readers raise any of these.
UNREADABLE = (
    *(OSError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError, EOFError),
    *(RuntimeError, struct.error, Image.DecompressionBombError),
)


class Listing(ABC):
    def __init__(self, labels: np.ndarray, classes: Sequence[str] = ()) -> None:
        """`labels` are positions in `classes`. Without classes the pictures are unlabelled."""
        self.labels, self.classes = labels, list(classes)
        self.imageless: list[str] = []  # Folders beside the classes' that hold no pictures, and may be classes too.
        self.left_out: str | None = None  # In words, pictures that were found and are not listed.
        self.numbered = False  # Each class is named by the position of its output.

    def __len__(self) -> int:
        return len(self.labels)

    def class_names(self) -> list[str]:
        """One for each output of a new last layer."""
        return [str(number) for number in range(int(self.classes[-1]) + 1)] if self.numbered else self.classes

    def label(self, position: int) -> str | None:
        return self.classes[self.labels[position]] if self.classes else None

    @abstractmethod
    def place(self, position: int) -> str:
        """Where a user finds the picture."""

    @abstractmethod
    def open(self, position: int) -> Image.Image: ...

    def file(self, position: int) -> Path | None:
        """The one that holds the picture."""
        return None

    def shuffled(self, positions: Tensor, generator: torch.Generator) -> Tensor:
        """A random order in which they are quick to read."""
        return positions[torch.randperm(len(positions), generator=generator)]


class Files(Listing):
    def __init__(self, folder: Path, paths: np.ndarray, labels: np.ndarray, classes: Sequence[str] = ()) -> None:
        """`paths` are bytes, relative to `folder`."""
        super().__init__(labels, classes)
        self.folder, self.paths = folder, paths

    def place(self, position: int) -> str:
        return str(self.file(position))

    def file(self, position: int) -> Path:
        return self.folder / os.fsdecode(self.paths[position])

    def open(self, position: int) -> Image.Image:
        return Image.open(self.place(position))


class Arrays(Listing):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray, classes: Sequence[str] = ()) -> None:
        super().__init__(labels, classes)
        self.pixels = pixels

    def place(self, position: int) -> str:
        return ""

    def open(self, position: int) -> Image.Image:
        return Image.fromarray(self.pixels[position])


NOTHING = Arrays(np.empty(0), np.empty(0, int))
