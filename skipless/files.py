"""Writing files so that none is ever seen half-written."""

import itertools
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skipless.errors import InputError

RUNS = Path("runs")


def write_all(files: Mapping[Path, bytes], outdated: Iterable[Path] = ()) -> None:
    """Nothing changes until all are on the disk. Then the `outdated` go, and the files take their places in order."""
    scratches = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in files}
    try:
        for path, scratch in scratches.items():
            _write(scratch, files[path], path)
        for path in outdated:
            path.unlink(missing_ok=True)
        for path, scratch in scratches.items():
            scratch.replace(path)
    finally:
        for scratch in filter(os.path.exists, scratches.values()):
            scratch.unlink()


def _write(scratch: Path, content: bytes, path: Path) -> None:
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)
        raise


def write_bytes(path: str | Path, content: bytes) -> None:
    write_all({Path(path): content})


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, as_json(content))


def as_json(content: Any) -> bytes:
    """A file name that is not UTF-8 has lone surrogates, which JSON can hold only as escapes."""
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def check_writable(folder: Path) -> None:
    """Refuse a folder that could not be made or written to, and leave no trace."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)), folder)
    if nearest.is_file():
        raise InputError(f"{nearest} is a file. Give `out` a new folder.")
    # Not by `tempfile`, which on Windows answers a refusal by trying two billion other names.
    probe = nearest / f".{uuid.uuid4().hex}.probe"
    try:
        probe.write_bytes(bytes(4096))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another `out`.") from error
    finally:
        with suppress(OSError):
            probe.unlink()


def locked(folder: Path) -> AbstractContextManager[Any]:
    """Hold the folder, which is made if need be, against every other skipless."""
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another skipless is running in {folder}. Wait for it, or give another `out`.") from None


def check_free(folder: Path, names: Iterable[str]) -> None:
    if taken := [path for name in names if (path := folder / name).exists()]:
        raise InputError(f"{taken[0]} exists, and was not changed. Give `out` a new folder.")


def fresh_folder(name: str, first: int = 1) -> Path:
    """A new `runs/<name>-<n>`."""
    for number in itertools.count(first):
        with suppress(FileExistsError):
            (folder := RUNS / f"{name}-{number}").mkdir(parents=True)
            break
    return folder
