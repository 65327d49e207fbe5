"""Finding the pictures in a folder, with one subfolder a class or none."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from skipless.data.listing import Files
from skipless.errors import name_list

# HEIC needs a plug-in for Pillow. Without one such pictures are reported as unreadable, and not passed over.
SUFFIXES = {f".{kind}" for kind in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905


def pictures_in(folder: Path) -> Files:
    folder = unwrapped(folder)
    every = {
        child.name: _packed(f"{child.name}{os.sep}{path}" for path in files_under(child, SUFFIXES))
        for child in subfolders(folder)
    }
    found, loose = {name: paths for name, paths in every.items() if len(paths)}, _packed(_loose_pictures(folder))
    counts = [len(paths) for paths in found.values()]
    # A stray preview beside class folders is no sample, and a stray folder beside many pictures is no class.
    if not found or sum(counts) < len(loose):
        files = Files(folder, loose, np.zeros(len(loose), np.int32))
        files.left_out = (
            f"the {sum(counts):,} images in {name_list(found)}, as {folder} holds more outside any folder"
            if found
            else None
        )
        return files
    labels = np.arange(len(found), dtype=np.int32).repeat(counts)
    files = Files(folder, np.concatenate(list(found.values())), labels, list(found))
    files.imageless = [name for name in every if name not in found]
    files.left_out = f"the {len(loose):,} images in {folder} that are in no class folder" if len(loose) else None
    return files


def unwrapped(folder: Path) -> Path:
    """Past folders that only hold one other, as archives unpack: `seg_train/seg_train/<class>`."""
    while len(inner := picture_folders(folder)) == 1 and not (_loose_pictures(folder) or _loose_pictures(inner[0])):
        if inner[0].resolve() in (folder.resolve(), *folder.resolve().parents):  # A link in a circle.
            break
        folder = inner[0]
    return folder


def picture_folders(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if next(files_under(child, SUFFIXES), None)]


def is_empty(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir())
    return all(_is_hidden(name) or name.lower() in ("thumbs.db", "desktop.ini") for name in names)


def _loose_pictures(folder: Path) -> list[str]:
    return _wanted((entry.name for entry in os.scandir(folder) if entry.is_file()), SUFFIXES)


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
