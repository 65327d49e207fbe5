"""Saving a network as one safetensors file that holds its own architecture."""

import json
import operator
import zipfile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import save as serialise
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from skipless.data.preprocessing import Preprocessing
from skipless.errors import InputError, first_line
from skipless.files import write_bytes
from skipless.graph.trace import check_no_hooks, trace
from skipless.nn.folding import Foldable, folded_copy
from skipless.nn.hooks import has_hooks
from skipless.serialization.manifest import describe, rebuild
from skipless.serialization.migrations import callback_state
from skipless.serialization.weights import read_checkpoint

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
LARGEST_MANIFEST = 8 * 1024**2


def save(model: nn.Module, path: str | Path, example: Tensor | None = None) -> None:
    """Write `model` so that `load` restores it without its source code.

    `example` is needed only if the forward branches on shapes.
    """
    write_bytes(_file(path), to_safetensors(model, example, {}))


def to_safetensors(model: nn.Module, example: Tensor | None, about: dict[str, Any]) -> bytes:
    manifest, weights = packed(model, example, about)
    return serialise(weights, {"skipless": manifest})


def packed(model: nn.Module, example: Tensor | None, about: dict[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """The manifest and the weights."""
    if any(isinstance(part, Foldable) or has_hooks(part) or is_parametrized(part) for part in model.modules()):
        model = folded_copy(model)
    graph, watches = trace(model, example), "" if example is not None else " If it only watches, give save an example."
    check_no_hooks(model, graph.graph.nodes, example, f"A file cannot hold it, so move it into a forward.{watches}")
    manifest = {"format_version": FORMAT_VERSION, "about": about, **describe(graph)}
    # A state dict leaves out buffers that are not persistent, such as BlurPool's kernel.
    read = {node.target: operator.attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")}
    weights = {name: value.detach().cpu().contiguous().clone() for name, value in (graph.state_dict() | read).items()}
    return json.dumps(manifest), weights


def load(path: str | Path) -> nn.Module:
    """The network in a file that `save` wrote, a run's folder or a callback's checkpoint; on the CPU, in eval mode."""
    return load_with_about(path)[0]


def load_with_about(path: str | Path) -> tuple[nn.Module, dict[str, Any]]:
    file = _file(path)
    stored = (
        callback_state(read_checkpoint(file)) if file.suffix != ".safetensors" and zipfile.is_zipfile(file) else None
    )
    if stored is not None and "plain" not in stored:
        raise InputError(f"{file} holds no plain network. {stored['not_plain']}")
    try:
        text, weights = _unpacked(file) if stored is None else stored["plain"]
        if len(text) > LARGEST_MANIFEST:
            raise ValueError(f"its manifest is over the limit of {LARGEST_MANIFEST >> 20} MiB")
        manifest = json.loads(text)
        if manifest["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer skipless wrote it, so upgrade")
        return rebuild(manifest, weights), _checked(manifest["about"])
    except Exception as error:
        raise InputError(
            f"Cannot load {file}: {first_line(error)}. Give a file that skipless.save wrote, a finished run's folder, "
            "or a checkpoint from a trainer with a skipless callback."
        ) from error


def _checked(about: dict[str, Any]) -> dict[str, Any]:
    if about != {}:
        Preprocessing.from_dict(about["preprocessing"])
        TypeAdapter(dict[str, Any]).validate_python(about.get("interface", {}))
        TypeAdapter(list[str] | None).validate_python(about["classes"], strict=True)
    return about


def _unpacked(file: Path) -> tuple[str, dict[str, Tensor]]:
    with safe_open(file, "pt") as stored:
        text = (stored.metadata() or {}).get("skipless")
        if text is None:
            raise ValueError("it holds weights but no architecture")
        return text, {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118


def _file(path: str | Path) -> Path:
    return Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
