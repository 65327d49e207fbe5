"""Sets of pictures, in batches of bytes."""

import copy
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skipless import ranks
from skipless.data.classes import ClassMap
from skipless.data.decoding import BROKEN, Decoder
from skipless.data.listing import Listing
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import DataSource
from skipless.data.tensors import Tensors
from skipless.errors import InputError, name_list
from skipless.memory import release_memory

RELEASED_BYTES = 4 * 1024**2
CACHE_BYTES, VALIDATION_CACHE_BYTES = 512 * 1024**2, 32 * 1024**2
READ_IMAGES, READ_BYTES = 512, 32 * 1024**2  # The most that is decoded at a time.
BATCHES_AHEAD = 4
FEWEST_IMAGES = 20  # To train or to score a teacher on.
SAMPLED_IMAGES = 128
CHECKED_IMAGES = 2048  # So many training pictures are read before a run starts.

Batch = tuple[Tensor, Tensor | None]


class Images:
    """Pictures and their labels. Those that cannot be read are left out as they are met."""

    def __init__(
        self, listing: Listing, preprocessing: Preprocessing, classes: ClassMap | None, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self.decoder, self.preprocessing = Decoder(listing, preprocessing, cache_bytes), preprocessing
        self.members, self.labels = torch.arange(len(listing)), None
        if classes is not None and listing.classes:
            index = classes.index(listing.classes)
            self.labels = torch.tensor([index[name] for name in listing.classes])[listing.labels]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def small(self) -> bool:
        return self.preprocessing.small

    @property
    def normalised(self) -> bool:
        """Whether they came as the model takes them."""
        return isinstance(self.decoder.listing, Tensors)

    def normalise(self, pixels: Tensor) -> Tensor:
        return pixels if self.normalised else self.preprocessing.normalise(pixels)

    def inputs(self) -> Iterator[Tensor]:
        return (self.normalise(pixels) for pixels, _ in self.batches())

    def part(self, positions: Tensor | slice) -> Images:
        part = copy.copy(self)
        part.members = self.members[positions]
        return part

    def readable(self, checking: int = 0) -> Images:
        """Without those that are known to be unreadable, once so many have been tried."""
        deque(self.part(slice(checking)).batches(), maxlen=0)
        return self.part(torch.from_numpy(self.decoder.rows[self.members.numpy()] != BROKEN))

    def check_usable(self, name: str) -> None:
        """Raise if a sample from all over the set holds no picture that can be read, or only one colour."""
        colours: set[tuple[int, ...]] = set()
        for pixels, _ in self.part(slice(None, None, 1 + len(self) // SAMPLED_IMAGES)).batches():
            colours |= {tuple(pixels.amin((0, 2, 3)).tolist()), tuple(pixels.amax((0, 2, 3)).tolist())}
            if len(colours) > 1:
                return
        if not colours:
            raise InputError(
                f"None of these images in {name} can be read: {name_list(self.decoder.unreadable)}. Check that they "
                "are whole."
            )
        if len(self) >= FEWEST_IMAGES // 2:  # A few may be blank by chance.
            raise InputError(
                f"The images in {name} are all alike: each decodes to the one colour {name_list(colours.pop())}, as "
                f"{self.decoder.listing.place(int(self.members[0]))} does. Save them as ordinary 8-bit pictures."
            )

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Channels-last bytes with their labels, in order."""
        size, fitting = size or (128 if self.small else 8), READ_BYTES // math.prod(self.preprocessing.shape)
        for members in self.members.split(size * max(1, min(READ_IMAGES, fitting) // size)):
            pixels, positions = self.decoder.pixels(members.numpy())
            for start in range(0, len(positions), size):
                yield self._batch(pixels[start : start + size], positions[start : start + size])
            if pixels.size > RELEASED_BYTES:  # The small results that a caller keeps would pin every batch's memory.
                release_memory()

    def endless(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        """This rank's share of each pass, in a new order each time. Batches are decoded ahead of their use."""
        share, ahead = len(self) // ranks.count(), deque[Future[tuple[np.ndarray, np.ndarray]]]()
        size = min(size, share)
        with ThreadPoolExecutor(1) as pool:
            while True:
                order = self.decoder.listing.shuffled(self.members, generator)[ranks.own() * share :]
                for positions in order[: share // size * size].view(-1, size).numpy():
                    ahead.append(pool.submit(self.decoder.pixels, positions))
                    if len(ahead) > BATCHES_AHEAD and len((decoded := ahead.popleft().result())[1]):
                        yield self._batch(*decoded)

    def _batch(self, pixels: np.ndarray, positions: np.ndarray) -> Batch:
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), None if self.labels is None else self.labels[positions]


@dataclass(frozen=True)
class Splits:
    train: Images  # In random order.
    val: Images  # Training images on which candidates are compared.
    test: Images  # Nothing is fitted or chosen on these.
    test_is_training: bool  # There was no validation folder, so a teacher has probably seen `test`.

    @property
    def unreadable(self) -> list[str]:
        return sorted({*self.train.decoder.unreadable, *self.test.decoder.unreadable})


def split(
    source: DataSource,
    preprocessing: Preprocessing,
    classes: ClassMap | None,
    val_share: float,
    most: int,
    max_train: int | None = None,
    tested: bool = True,
) -> Splits:
    """The division depends on the files alone, so that runs with different seeds are quoted on the same images."""
    unseen = 0 if source.validation or not tested else max(1, min(10_000, len(source.train) // 5))
    held = unseen + min(most, int((len(source.train) - unseen) * val_share))
    order = torch.randperm(len(source.train), generator=torch.Generator().manual_seed(0))
    every = Images(source.train, preprocessing, classes)
    train = every.part(order[held:][:max_train])
    val, test = (every.part(part.sort().values) for part in (order[unseen:held], order[:unseen]))
    if source.validation:
        test = Images(source.validation, preprocessing, classes, VALIDATION_CACHE_BYTES)
    for images in filter(None, (train, val, test)):
        images.check_usable(source.name)
    checked = min(CHECKED_IMAGES, len(every.decoder.cache))
    return Splits(train.readable(checked), val, test, not source.validation)
