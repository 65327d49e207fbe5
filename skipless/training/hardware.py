"""Where and in which type networks run."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.data.images import Images
from skipless.graph.utilisation import utilisation
from skipless.nn.modes import evaluating


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def placed(network: nn.Module) -> nn.Module:
    return network.to(best_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def logits_of(network: nn.Module, images: Images) -> tuple[Tensor, Tensor | None]:
    """The network's float32 outputs for these images, and their labels."""
    with evaluating(placed(network)):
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
