"""Pictures in Parquet files, as Hugging Face stores image sets. They are read a row group at a time."""

import functools
import io
import json
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet
from torch import Tensor

from skipless.data.classes import class_key
from skipless.data.listing import Listing
from skipless.errors import InputError, first_line, name_list

WINDOW_BYTES = 256 * 1024**2  # Of row groups that are held, and whose rows are shuffled together.
LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


class Shards(Listing):
    def __init__(self, files: Sequence[Path]) -> None:
        self.groups: list[tuple[Path, int, int]] = []  # The file, the group's number in it, and its first row there.
        with _reading(files[0]):
            schema = parquet.read_schema(files[0])
        self.column, (label_column, names) = _picture_column(files[0], schema), _label_column(schema)
        rows, labels, largest = list[int](), list[Any](), 1
        for path in files:
            with _reading(path), parquet.ParquetFile(path) as file:
                columns = set(file.schema_arrow.names)
                if missing := {self.column, label_column or self.column} - columns:
                    raise ValueError(f"it lacks the column {name_list(missing)} of {files[0].name}")
                labels += file.read([label_column])[0].chunks if label_column else []
                groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
            self.groups += [(path, number, start) for number, start in enumerate(starts[:-1])]
            rows += [group.num_rows for group in groups]
            largest = max([largest, *(group.total_byte_size for group in groups)])
        self.starts, self.window = np.cumsum([0, *rows]), max(1, WINDOW_BYTES // largest)
        self._group, self._lock = functools.lru_cache(self.window)(self._read_group), threading.Lock()
        with _reading(files[0].parent):
            super().__init__(*_numbered(labels, names, self.starts[-1]))

    def place(self, position: int) -> str:
        group, row = self._find(position)
        path, _, start = self.groups[group]
        return f"{path}, row {start + row}"

    def file(self, position: int) -> Path:
        return self.groups[self._find(position)[0]][0]

    def open(self, position: int) -> Image.Image:
        group, row = self._find(position)
        with self._lock:
            cell = self._group(group)[row].as_py()
        return Image.open(io.BytesIO((cell["bytes"] if isinstance(cell, dict) else cell) or b""))

    def shuffled(self, positions: Tensor, generator: torch.Generator) -> Tensor:
        positions = super().shuffled(positions, generator)
        windows = torch.randperm(len(self.groups), generator=generator) // self.window
        groups = torch.searchsorted(torch.from_numpy(self.starts), positions, right=True) - 1
        return positions[windows[groups].argsort(stable=True)]

    def _find(self, position: int) -> tuple[int, int]:
        group = int(np.searchsorted(self.starts, position, "right")) - 1
        return group, int(position - self.starts[group])

    def _read_group(self, group: int) -> Any:
        path, number, _ = self.groups[group]
        with parquet.ParquetFile(path) as file:
            return file.read_row_group(number, [self.column], use_threads=False)[0]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}. Replace it, or move it away.") from error


def _picture_column(path: Path, schema: Any) -> str:
    images = [field.name for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    images = images or [field.name for field in schema if field.type in (pa.binary(), pa.large_binary())]
    if len(images) != 1 and "image" not in images:
        raise InputError(
            f"{path} has {len(images)} columns of images among {name_list(schema.names, 10)}. Store each picture's "
            "encoded bytes in a column named image."
        )
    return "image" if "image" in images else images[0]


def _label_column(schema: Any) -> tuple[str | None, list[str] | None]:
    """Its name, and the classes that its numbers stand for if they are stored."""
    with_case = {name.lower(): name for name in schema.names}
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        names = {name: list(map(str, each["names"])) for name, each in features.items() if "names" in each}
    except KeyError, TypeError, ValueError:
        names = {}
    usual = [with_case[name] for name in LABEL_COLUMNS if name in with_case]
    columns = [name for name in (*usual, *names) if name in schema.names and not schema.field(name).type.num_fields]
    return next(((name, names.get(name)) for name in columns), (None, None))


def _numbered(chunks: list[Any], names: list[str] | None, rows: int) -> tuple[np.ndarray, list[str]]:
    """Hugging Face marks a row without a label by −1."""
    column = pa.chunked_array(chunks) if chunks else pa.nulls(rows)
    if column.null_count == rows:
        return np.zeros(rows, np.int32), []
    if column.null_count:
        raise ValueError(f"{column.null_count} of {rows} rows have no label")
    values, labels = np.unique(np.asarray(column), return_inverse=True)
    if values.dtype.kind not in "iu":
        return labels, list(map(str, values))
    if values[-1] < 0:
        return labels, []
    if values[0] < 0 or (names and values[-1] >= len(names)):
        raise ValueError(f"some rows have the label {values[0] if values[0] < 0 else values[-1]}, which is no class")
    if not names:
        return labels, list(map(str, values))
    keys = Counter(map(class_key, names))  # ImageNet has a crane that is a bird, and one that is not.
    return values[labels], [f"{name} ({at})" if keys[class_key(name)] > 1 else name for at, name in enumerate(names)]
