"""Decoded pictures, in batches of bytes."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skipless.data.classes import ClassMap
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import UNREADABLE, Listing, Picture, Source, class_names, opened
from skipless.errors import InputError, some

CACHE_BYTES = 2 * 1024**3
FEWEST_IMAGES = 20  # To train or to score a teacher on.

Batch = tuple[Tensor, Tensor | None]


class Images:
    """Pictures and their labels. They are decoded once if they fit in the cache, else for every batch."""

    def __init__(self, listing: Listing, preprocessing: Preprocessing, classes: ClassMap | None) -> None:
        self.pictures, self.preprocessing = [picture for picture, _ in listing], preprocessing
        self.members = torch.arange(len(listing))
        self.unreadable: set[str] = set()
        self.labels = self.cache = None
        if classes is not None and (folders := class_names(listing)):
            index = classes.index(folders)
            self.labels = torch.tensor([index[str(name)] for _, name in listing])
        if len(listing) * np.prod(preprocessing.shape) <= CACHE_BYTES:
            self.cache, readable = self._decode(self.pictures)
            self.members = self.members[readable]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def small(self) -> bool:
        return self.preprocessing.small

    def part(self, positions: Tensor | slice) -> "Images":
        part = copy.copy(self)
        part.members = self.members[positions]
        return part

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Channels-last bytes with their labels, in order."""
        for members in self.members.split(size or (128 if self.small else 8)):
            if self.cache is None:
                pixels, readable = self._decode([self.pictures[member] for member in members])
                pixels, members = pixels[readable], members[readable]
            else:
                pixels = self.cache[members]
            if len(members):
                yield pixels.permute(0, 3, 1, 2), None if self.labels is None else self.labels[members]

    def endless(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Full batches, in a new order on each pass."""
        size = min(size, len(self))
        while True:
            order = torch.randperm(len(self), generator=generator)
            yield from self.part(order[: len(order) // size * size]).batches(size)

    def _decode(self, pictures: Sequence[Picture]) -> tuple[Tensor, Tensor]:
        channels, height, width = self.preprocessing.shape
        pixels = np.empty((len(pictures), height, width, channels), np.uint8)

        def decode(position: int) -> bool:
            try:
                with opened(pictures[position]) as image:
                    pixels[position] = self.preprocessing.pixels(image)
            except UNREADABLE:
                self.unreadable.add(str(pictures[position]))
                return False
            return True

        # Tiny pictures spend their time in Python, where threads only contend.
        with ThreadPoolExecutor() as pool:
            readable = list((map if self.small else pool.map)(decode, range(len(pictures))))
        return torch.from_numpy(pixels), torch.tensor(readable, dtype=torch.bool)


@dataclass(frozen=True)
class Splits:
    fit: Images
    choose: Images  # Training images on which candidates are compared.
    quote: Images  # Nothing is fitted or chosen on these.
    quote_is_training: bool  # There was no validation folder, so a teacher has probably seen `quote`.

    @property
    def unreadable(self) -> list[str]:
        return sorted(self.fit.unreadable | self.quote.unreadable)


def split(
    source: Source,
    preprocessing: Preprocessing,
    classes: ClassMap | None,
    choose_share: float,
    most: int,
    most_to_fit: int | None = None,
) -> Splits:
    """The division depends on the files alone, so that runs with different seeds are quoted on the same images."""
    quote = Images(source.validation, preprocessing, classes)
    unseen = 0 if source.validation else max(1, min(10_000, len(source.train) // 5))
    held = min(most, int((len(source.train) - unseen) * choose_share))
    order = torch.randperm(len(source.train), generator=torch.Generator().manual_seed(0))
    order = order if most_to_fit is None else order[: unseen + held + most_to_fit]
    train = Images([source.train[at] for at in order.tolist()], preprocessing, classes)
    if not len(train) or (source.validation and not len(quote)):
        broken = sorted(quote.unreadable if len(train) else train.unreadable)
        raise InputError(
            f"None of these images in {source.name} can be read: {some(broken)}. Check that they are whole."
        )
    if not source.validation:
        quote, train = train.part(slice(unseen)), train.part(slice(unseen, None))
    return Splits(train.part(slice(held, None)), train.part(slice(held)), quote, not source.validation)
