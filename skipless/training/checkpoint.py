"""The state of one network's training, from which a run resumes: tensors and plain values only."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from skipless import ranks
from skipless.errors import InputError, first_line
from skipless.files import write_bytes
from skipless.serialization import migrations
from skipless.training.clock import Elapsed

Curve = list[tuple[float, float]]  # Epochs, and the mean loss since the last point.


@dataclass
class Checkpoint:
    path: Path | None = None  # None: it is never written.
    elapsed: Elapsed = field(default_factory=Elapsed)
    start: Elapsed = field(default_factory=Elapsed)  # When the present schedule began.
    layout: dict[str, Any] | None = None  # From which the method rebuilds its network.
    live: dict[str, Any] = field(default_factory=dict)  # The latest weights, optimiser, step size and methods' states.
    best: dict[str, Any] = field(default_factory=dict)  # The weights with the least loss on validation images.
    finished: Any = None  # The duration that it has been trained to the end of.
    curve: Curve = field(default_factory=list)
    scores: list[Any] = field(default_factory=list)  # Of each evaluation.
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path | None) -> Checkpoint:
        """An empty one if there is no file yet. Only the first rank needs to see the file."""
        stored = ranks.first(_read(path) if path is not None and not ranks.own() and path.exists() else {})
        elapsed, start = (Elapsed(**stored.pop(name, {})) for name in ("elapsed", "start"))
        return cls(path, elapsed, start, **stored)

    def save(self) -> None:
        if self.path is None or ranks.own():
            return
        state = {name: asdict(value) if isinstance(value, Elapsed) else value for name, value in vars(self).items()}
        del state["path"]
        # PyTorch's own writer would hide a full disk behind an error of its own.
        torch.save({"format_version": migrations.CHECKPOINT_VERSION, **state}, content := io.BytesIO())
        write_bytes(self.path, content.getvalue())


def _read(path: Path) -> dict[str, Any]:
    try:
        return migrations.checkpoint(torch.load(path, map_location="cpu", weights_only=True), path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read the checkpoint {path}: {first_line(error)}. Start again with a new `out`."
        ) from error
