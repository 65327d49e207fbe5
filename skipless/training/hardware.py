"""Where and in which type networks run."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.data.images import Images
from skipless.errors import InputError
from skipless.graph.utilisation import utilisation
from skipless.nn.modes import evaluating
from skipless.training.console import say

_chosen = "auto"


def use_device(kind: str) -> None:
    """Run every network from now on on `cpu`, `cuda` or `mps`; with `auto`, on CUDA where there is one."""
    global _chosen
    if kind in ("cuda", "mps") and not torch.get_device_module(kind).is_available():
        raise InputError(f"PyTorch finds no {kind} device here. Give --device cpu, or drop it.")
    _chosen = kind


def best_device() -> torch.device:
    if _chosen == "cuda" or (_chosen == "auto" and torch.cuda.is_available()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps", 0) if _chosen == "mps" else torch.device("cpu")


def device_name() -> str:
    if (device := best_device()).type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def say_device() -> None:
    say(f"Device: {device_name()}.")


def to_device(network: nn.Module) -> nn.Module:
    return network.to(best_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def logits_of(network: nn.Module, images: Images) -> tuple[Tensor, Tensor | None]:
    """The network's float32 outputs for these images, and their labels."""
    with evaluating(to_device(network)):
        (logits,), labels = outputs_of([lambda x: network(x.to(best_device())).cpu()], images)
    return ranks.first((logits, labels))


def utilisation_on(network: nn.Module, images: Images) -> list[dict[str, Any]]:
    """A few images have pixels enough to show which channels vary."""
    fields, few = images.preprocessing, images.part(slice(32 if images.small else 8))
    return utilisation(network, fields.example(), [fields.normalise(pixels) for pixels, _ in few.batches()])


def outputs_of(functions: Iterable[Callable[[Tensor], Tensor]], images: Images) -> tuple[list[Tensor], Tensor | None]:
    outputs, labels = [], []
    for pixels, batch_labels in images.batches():
        outputs.append([function(images.preprocessing.normalise(pixels)) for function in functions])
        labels += [] if batch_labels is None else [batch_labels]
    return [torch.cat(each) for each in zip(*outputs, strict=True)], torch.cat(labels) if labels else None
