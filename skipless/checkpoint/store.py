"""Saving a network as one safetensors file that holds its own architecture."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save as serialise
from torch import Tensor, nn

from skipless.checkpoint.manifest import describe, rebuild
from skipless.errors import InputError, gist
from skipless.files import write_bytes
from skipless.graph.trace import trace

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
LARGEST_MANIFEST = 8 * 1024**2


def save(model: nn.Module, path: str | Path, example: Tensor | None = None) -> None:
    """Write `model` so that `load` restores it without its source code.

    `example` is needed only if the forward branches on shapes.
    """
    write_bytes(_file(path), to_safetensors(model, example, {}))


def to_safetensors(model: nn.Module, example: Tensor | None, about: dict[str, Any]) -> bytes:
    graph = trace(model, example)
    manifest = {"format_version": FORMAT_VERSION, "about": about, **describe(graph)}
    weights = {name: value.detach().cpu().contiguous().clone() for name, value in graph.state_dict().items()}
    return serialise(weights, {"skipless": json.dumps(manifest)})


def load(path: str | Path) -> nn.Module:
    """The network in a file that `save` wrote, or in a run's folder, on the CPU and in eval mode."""
    return load_with_about(path)[0]


def load_with_about(path: str | Path) -> tuple[nn.Module, dict[str, Any]]:
    file = _file(path)
    try:
        with safe_open(file, "pt") as stored:
            text = (stored.metadata() or {}).get("skipless")
            if text is None:
                raise ValueError("it holds weights but no architecture")
            if len(text) > LARGEST_MANIFEST:
                raise ValueError(f"its manifest is over the limit of {LARGEST_MANIFEST >> 20} MiB")
            manifest = json.loads(text)
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer skipless wrote it, so upgrade")
            weights = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
        return rebuild(manifest, weights), manifest["about"]
    except Exception as error:
        raise InputError(
            f"Cannot load {file}: {gist(error)}. Give a file that skipless.save wrote, or a finished run's folder."
        ) from error


def _file(path: str | Path) -> Path:
    return Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
