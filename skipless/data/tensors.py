"""Inputs that are already as the model takes them: a tensor, a Dataset, or batches such as a DataLoader's."""

import tempfile
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from skipless.data.listing import Listing
from skipless.errors import InputError, first_line
from skipless.nn.modes import labels_in, tensors_in

LARGEST_BYTES = 16 * 1024**3  # Of what is read from a Dataset or a loader into a temporary file.


class Tensors(Listing):
    def __init__(self, inputs: np.ndarray, labels: np.ndarray | None, names: list[str] | None = None) -> None:
        """Without `names`, the labels are positions among the model's outputs."""
        present, positions = np.unique(np.zeros(len(inputs), int) if labels is None else labels, return_inverse=True)
        if present[0] < 0 or (names and present[-1] >= len(names)):
            raise InputError(f"The data has the label {present[-1 if present[0] >= 0 else 0]}, which is no class.")
        classes = [] if labels is None else names or [str(label) for label in present]
        super().__init__(labels if labels is not None and names else positions, classes)
        self.inputs, self.numbered = inputs, labels is not None and not names

    def place(self, position: int) -> str:
        return f"input {position}"

    def open(self, position: int) -> Image.Image:
        raise ValueError("it is a tensor")


def read_tensors(
    data: Any, most: int | None = None, shape: tuple[int, ...] | None = None, labelled: bool = True
) -> Tensors:
    """All the inputs, or of a stream the first `most`. Each has the `shape`, by default that of the first."""
    names = getattr(getattr(data, "dataset", data), "classes", None)  # As ImageFolder has them.
    names = [str(name) for name in names] if isinstance(names, list) else None
    whole = isinstance(data, Tensor) or (isinstance(data, tuple | list) and all(isinstance(x, Tensor) for x in data))
    if whole and (isinstance(data, Tensor) or labels_in(data) is not None):
        x, labels = next(_batches([data]), (np.empty(0), None))
        _check_shape(x, shape)
        return Tensors(x, labels if labelled else None)
    dataset = getattr(data, "dataset", data) if getattr(data, "sampler", None) is None else data.sampler
    expected = len(dataset) if most is None and isinstance(dataset, Sized) and not isinstance(data, list) else 0
    count, others, all_labels = 0, 0, list[np.ndarray | None]()
    with tempfile.TemporaryFile() as file:
        for x, labels in _batches(DataLoader(data, 64) if isinstance(data, Dataset) else data):
            if not count:
                shape = _check_shape(x, shape)
            if x.shape[1:] != shape:
                others += len(x)
                continue
            if max(expected, count + len(x)) * x[0].nbytes > LARGEST_BYTES:
                raise InputError(
                    f"The data is over the limit of {LARGEST_BYTES >> 30} GiB for tensors. Give a Subset, or a folder "
                    "of images, which is streamed."
                )
            file.write(x.tobytes())
            count, all_labels = count + len(x), [*all_labels, labels]
            if most is not None and count >= most:
                break
        if not count or shape is None:
            raise InputError("There are no calibration images in the data. Give a few hundred real ones.")
        file.flush()
        inputs = np.memmap(file, np.float32, "r", shape=(count, *shape))
    found = [labels for labels in all_labels if labels is not None and labelled]
    tensors = Tensors(inputs, np.concatenate(found) if len(found) == len(all_labels) else None, names)
    tensors.left_out = f"{others:,} inputs of another size than the first" if others else None
    return tensors


def read_npy(path: Path) -> Tensors:
    """Sequences and vectors become maps that are one pixel high."""
    try:
        inputs = np.load(path, mmap_mode="r", allow_pickle=False)
        if inputs.dtype.kind not in "fiu" or not 2 <= inputs.ndim <= 4 or not inputs.size:
            raise ValueError(f"it holds {inputs.dtype} of shape {inputs.shape}")
    except (ValueError, EOFError, OSError, AttributeError) as error:
        raise InputError(
            f"Cannot read {path}: {first_line(error)}. Save one array of numbers with numpy.save, inputs along its "
            "first axis."
        ) from error
    if not all(np.isfinite(part).all() for part in np.array_split(inputs, 1 + inputs.size // 10**7)):
        raise InputError(f"{path} holds NaN or infinity. Check how it was made.")
    return Tensors(np.expand_dims(inputs, {2: (1, 2), 3: (2,), 4: ()}[inputs.ndim]), None)


def _batches(data: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    try:
        for batch in data:
            x, labels = max(tensors_in(batch), key=lambda each: each.ndim >= 3).detach(), labels_in(batch)
            x = (x[None] if x.ndim == 3 else x).to("cpu", torch.float32)
            if not all(part.isfinite().all() for part in x.split(256)):
                raise InputError(
                    "The calibration images hold NaN or infinity. Check how they are loaded and normalised."
                )
            if len(x):
                yield x.numpy(), labels.cpu().numpy() if labels is not None and len(labels) == len(x) else None
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The data gives no tensors: {first_line(error)}. Give a folder's path, a tensor, or a Dataset or "
            "DataLoader whose transform ends in normalised tensors."
        ) from error


def _check_shape(x: np.ndarray, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    if x.ndim != 4 or shape not in (None, x.shape[1:]):
        wanted = "channels, height and width" if shape is None else "×".join(map(str, shape))
        raise InputError(f"The data's inputs are {'×'.join(map(str, x.shape[1:]))}. Give a batch of {wanted}.")
    return x.shape[1:]
