"""The state of an unfinished or extendable training run: tensors and plain values only."""

import io
from pathlib import Path
from typing import Any

import torch

from skipless import ranks
from skipless.errors import InputError, first_line
from skipless.files import write_bytes

FORMAT_VERSION = 3


def write_progress(path: Path, state: dict[str, Any]) -> None:
    if not ranks.own():
        # PyTorch's own writer would hide a full disk behind an error of its own.
        torch.save({"format_version": FORMAT_VERSION, **state}, content := io.BytesIO())
        write_bytes(path, content.getvalue())


def read_progress(path: Path) -> dict[str, Any]:
    """The stored state, or nothing if there is no file yet. Only the first rank needs to see the file."""
    return ranks.first({} if ranks.own() else _read(path))


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        newer = state.pop("format_version") > FORMAT_VERSION
    except Exception as error:
        raise InputError(
            f"Cannot read the checkpoint {path}: {first_line(error)}. Start again with a new --out."
        ) from error
    if newer:
        raise InputError(f"A newer skipless wrote {path}. Upgrade to resume it.")
    return dict(state)
