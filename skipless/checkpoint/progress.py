"""The state of an unfinished or extendable training run: tensors and plain values only."""

from pathlib import Path
from typing import Any

import torch

from skipless import ranks
from skipless.errors import InputError, gist
from skipless.files import atomic

FORMAT_VERSION = 3


def write_progress(path: Path, state: dict[str, Any]) -> None:
    if not ranks.own():
        with atomic(path) as scratch, scratch.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)


def read_progress(path: Path) -> dict[str, Any]:
    """The stored state, or nothing if there is no file yet. Only the first rank needs to see the file."""
    return ranks.first({} if ranks.own() else _read(path))


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state.pop("format_version")
    except Exception as error:
        raise InputError(f"Cannot read the checkpoint {path}: {gist(error)}. Start again with a new --out.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"A newer skipless wrote {path}. Upgrade to resume it.")
    return dict(state)
