"""Where networks run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.data.images import Images
from skipless.errors import InputError
from skipless.nn.modes import as_rows, evaluating

_chosen: ContextVar[str | torch.device] = ContextVar("device", default="auto")


@contextmanager
def using_device(device: str | torch.device) -> Iterator[None]:
    """Run every network on `cpu`, `cuda` or `mps`; with `auto`, on CUDA where there is one."""
    if device in ("cuda", "mps") and not torch.get_device_module(device).is_available():
        raise InputError(f"PyTorch finds no {device} device here. Give `device='cpu'`, or drop it.")
    with _chosen.set(device):
        yield


def best_device() -> torch.device:
    if isinstance(chosen := _chosen.get(), torch.device):
        return chosen
    if chosen == "cuda" or (chosen == "auto" and torch.cuda.is_available()):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps", 0) if chosen == "mps" else torch.device("cpu")


def device_name() -> str:
    if (device := best_device()).type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def to_device(network: nn.Module) -> nn.Module:
    return network.to(best_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def logits_of(network: nn.Module, images: Images) -> tuple[Tensor, Tensor | None]:
    """The network's float32 outputs for these images, and their labels."""
    with evaluating(to_device(network)):
        (logits,), labels = outputs_of([lambda x: as_rows(network(x.to(best_device())), len(x)).cpu()], images)
    return ranks.first((logits, labels))


def outputs_of(functions: Iterable[Callable[[Tensor], Tensor]], images: Images) -> tuple[list[Tensor], Tensor | None]:
    outputs, labels = [], []
    for pixels, batch_labels in images.batches():
        outputs.append([function(images.normalise(pixels)) for function in functions])
        labels += [] if batch_labels is None else [batch_labels]
    return [torch.cat(each) for each in zip(*outputs, strict=True)], torch.cat(labels) if labels else None
