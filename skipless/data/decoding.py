"""Decoding pictures as they are asked for, and keeping as many as fit."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from skipless.data.listing import UNREADABLE, Listing
from skipless.data.preprocessing import Preprocessing
from skipless.data.tensors import Tensors

ON_DISK, BROKEN = -1, -2


class Decoder:
    def __init__(self, listing: Listing, preprocessing: Preprocessing, cache_bytes: int) -> None:
        self.listing, self.preprocessing = listing, preprocessing
        self.shape = (*preprocessing.size, preprocessing.shape[0])
        self.cache = np.empty((min(len(listing), cache_bytes // math.prod(self.shape)), *self.shape), np.uint8)
        self.rows = np.full(len(listing), ON_DISK, np.int32)  # Where each picture is in the cache.
        self._filled, self._lock = 0, threading.Lock()
        self._witness: int | None = None  # The latest that could be read.

    @property
    def unreadable(self) -> list[str]:
        """Of those that were asked for."""
        return [self.listing.place(position) for position in np.flatnonzero(self.rows == BROKEN).tolist()]

    def pixels(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of those that can be read, channels last, and their positions."""
        if isinstance(self.listing, Tensors):
            return np.ascontiguousarray(self.listing.inputs[positions], np.float32).transpose(0, 2, 3, 1), positions
        pixels = np.empty((len(positions), *self.shape), np.uint8)

        def decode(at: int) -> None:
            try:
                with self.listing.open(positions[at]) as image:
                    pixels[at] = self.preprocessing.pixels(image)
                self._witness = positions[at]
            except UNREADABLE:
                if self._witness is not None and (file := self.listing.file(self._witness)):
                    file.stat()  # Raises if the fault is not this picture's, but a disk that has gone.
                self.rows[positions[at]] = BROKEN

        with self._lock, ThreadPoolExecutor() as pool:
            rows = self.rows[positions]
            pixels[rows >= 0] = self.cache[rows[rows >= 0]]
            new = np.flatnonzero(rows == ON_DISK)
            # In the order of storage. Tiny pictures spend their time in Python, where threads only contend.
            list((map if self.preprocessing.small else pool.map)(decode, new[positions[new].argsort()]))
            readable = self.rows[positions] != BROKEN
            kept, start = new[readable[new]][: len(self.cache) - self._filled], self._filled
            self._filled += len(kept)
            self.cache[start : self._filled], self.rows[positions[kept]] = pixels[kept], np.arange(start, self._filled)
        return (pixels, positions) if readable.all() else (pixels[readable], positions[readable])
