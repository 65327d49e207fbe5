"""Finding the pictures in a folder, with one subfolder a class or none."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from skipless.data.listing import Files

# HEIC needs a plug-in for Pillow. Without one such pictures are reported as unreadable, and not passed over.
SUFFIXES = {f".{kind}" for kind in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905


def pictures_in(folder: Path) -> Files:
    found = {
        child.name: paths
        for child in subfolders(folder)
        if len(paths := _packed(f"{child.name}{os.sep}{path}" for path in files_under(child, SUFFIXES)))
    }
    loose = _packed(_wanted((entry.name for entry in os.scandir(folder) if entry.is_file()), SUFFIXES))
    counts = [len(paths) for paths in found.values()]
    # A stray preview beside class folders is no sample, and a stray folder beside many pictures is no class.
    if not found or sum(counts) < len(loose):
        return Files(folder, loose, np.zeros(len(loose), np.int32))
    labels = np.arange(len(found), dtype=np.int32).repeat(counts)
    return Files(folder, np.concatenate(list(found.values())), labels, list(found))


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not _is_hidden(entry.name))


def files_under(top: Path, suffixes: set[str]) -> Iterator[str]:
    """Paths relative to `top`, in sorted order. Links are followed, but not in circles."""
    visited = set()
    for folder, children, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not _is_hidden(child))
        prefix = "".join(part + os.sep for part in Path(folder).relative_to(top).parts)
        yield from (prefix + name for name in _wanted(names, suffixes))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _wanted(names: Iterable[str], suffixes: set[str]) -> list[str]:
    return sorted(name for name in names if not _is_hidden(name) and name[name.rfind(".") :].lower() in suffixes)


def _packed(paths: Iterable[str]) -> np.ndarray:
    return np.array([os.fsencode(path) for path in paths], bytes)
