"""What a resumed run must share with the first. Each key is named in the message if it differs."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from skipless.config import ModelConfig
from skipless.data.sources import DataSource
from skipless.data.tensors import Tensors
from skipless.graph.trace import trace
from skipless.nn.folding import folded_copy
from skipless.serialization.manifest import describe

CONTENT, ARCHITECTURE, WEIGHTS = "set of images under the same names", "architecture", "weights file"
SAMPLED_FILES, SAMPLED_BYTES = 16, 2**20


def data_identity(source: DataSource | None) -> dict[str, Any]:
    """The data may move, but not change its pictures or its splits."""
    return {"set of images": source and _digest(_names(source)), CONTENT: source and _digest(_sample(source))}


def model_identity(config: ModelConfig, model: nn.Module) -> dict[str, Any]:
    """Of a model whose own weights may be random."""
    shapes = [list(value.shape) for value in model.state_dict().values()]
    weights = config.weights and _digest([config.weights.read_bytes()])
    return {ARCHITECTURE: _digest([json.dumps(shapes).encode()]), WEIGHTS: weights}


def code_digest(model: nn.Module, example: Tensor) -> str:
    """Of what it computes, whatever its weights."""
    return _digest([json.dumps(describe(trace(folded_copy(model), example))).encode()])


def weights_digest(model: nn.Module) -> str:
    return _digest(value.detach().cpu().contiguous().numpy().tobytes() for value in model.state_dict().values())


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _names(source: DataSource) -> Iterator[bytes]:
    """The pictures' names and classes as JSON, a piece at a time."""
    for opening, part in ((b"[[", source.train), (b"], [", source.validation)):
        yield opening
        for start in range(0, len(part), 10_000):
            positions = range(start, min(len(part), start + 10_000))
            entries = json.dumps([(Path(part.place(at)).name, part.label(at)) for at in positions])[1:-1]
            yield f"{', ' if start else ''}{entries}".encode()
    yield b"]]"


def _sample(source: DataSource) -> Iterator[bytes]:
    for part in (source.train, source.validation):
        if isinstance(part, Tensors):
            yield part.inputs[:: 1 + len(part) // SAMPLED_FILES].tobytes()
        for file in filter(None, map(part.file, range(0, len(part), 1 + len(part) // SAMPLED_FILES))):
            with suppress(OSError), file.open("rb") as opened:
                yield opened.read(SAMPLED_BYTES)
