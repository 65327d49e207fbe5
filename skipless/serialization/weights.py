"""Reading other people's weights files, without running anything in them."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from skipless.errors import InputError, first_line, name_list
from skipless.paths import check_weights

Weights = dict[str, Tensor]

OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # Such a file begins with its pickle.


class _Inert:
    """Stands in for any class or function that a checkpoint names, such as those of its saved settings."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return OrderedDict() if cls.__name__.lower().endswith("dict") else super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> Weights:
    """Every tensor in a safetensors file, state dict or training checkpoint, under its dotted path."""
    if weights := _flattened(read_checkpoint(path)):
        return weights
    raise InputError(
        f"{path} holds no state dict, and a pickled model is never loaded, as that would run its code. "
        "Save the weights with torch.save(model.state_dict(), ...)."
    )


def read_checkpoint(path: Path) -> Any:
    check_weights(path)
    with path.open("rb") as file:
        if OLD_FORMAT in file.read(32):
            raise InputError(
                f"{path} is in PyTorch's format from before 1.6, which cannot be read without running code from it. If "
                "you trust it, save it again in Python: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
            )
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(type(name, (_Inert,), {}), name) for name in foreign]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = "it is damaged, or holds code" if re.search("eights.only", str(error)) else first_line(error)
        raise InputError(
            f"Cannot read {path} as weights: {cause}. Give safetensors, a state dict or a Lightning checkpoint."
        ) from error


def weights_for(model: nn.Module, weights: Weights, path: Path) -> Weights:
    """The tensors of this model, freed of prefixes such as `state_dict.module.`. Shapes are not checked yet."""
    needed = [name for name in model.state_dict() if not name.endswith("num_batches_tracked")]
    prefixes = {
        name.removesuffix(wanted) for wanted in needed[:3] for name in weights if f".{name}".endswith(f".{wanted}")
    }
    options = {
        prefix: {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        for prefix in sorted(prefixes or {""})
    }
    whole = {prefix: option for prefix, option in options.items() if option.keys() >= set(needed)}
    if not whole:
        closest = max(options.values(), key=lambda option: len(option.keys() & set(needed)))
        raise _misfit(path, f"it lacks {name_list(name for name in needed if name not in closest)}")
    chosen, *others = whole.values()
    if any(not torch.equal(chosen[name], other[name]) for other in others for name in needed):
        raise InputError(
            f"{path} holds different weights for this model under {name_list(whole)}. Save the ones that you mean "
            "alone."
        )
    known, layers = model.state_dict().keys(), {name.split(".")[0] for name in needed}
    spare = [name for name in chosen if name not in known and not name.endswith("num_batches_tracked")]
    if extra := [name for name in spare if name.split(".")[0] in layers or name.endswith("running_var")]:
        raise _misfit(path, f"the model has no {name_list(extra)}")
    return {name: value for name, value in chosen.items() if name in known}


def load_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    own = model.state_dict()
    if wrong := [name for name, value in weights.items() if value.shape != own[name].shape]:
        shapes = f"{list(weights[wrong[0]].shape)} in the file and {list(own[wrong[0]].shape)} in the model"
        raise _misfit(path, f"{wrong[0]} is {shapes}")
    model.load_state_dict(own | weights)


def _misfit(path: Path, reason: str) -> InputError:
    return InputError(
        f"The weights in {path} do not fit the model: {reason}. Name the architecture that they were trained in, and "
        "check `num_classes`."
    )


def _flattened(content: Any, prefix: str = "") -> Weights:
    if isinstance(content, Tensor):
        return {prefix[:-1].replace("_orig_mod.", ""): content} if prefix else {}
    found: Weights = {}
    if isinstance(content, Mapping):
        for key, value in content.items():
            found |= _flattened(value, f"{prefix}{key}.")
    return found
