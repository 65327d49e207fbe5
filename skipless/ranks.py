"""Sharing one piece of work between processes. Outside `together`, each function is that of a lone process."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

# Values on the host go through a group of their own, so that agreeing on them never waits for a GPU.
_hosts: ContextVar[Any] = ContextVar("hosts", default=None)


@contextmanager
def together() -> Iterator[None]:
    """Every process of the default group, if there is one, must enter this and make the same calls in it."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    token = _hosts.set(dist.new_group(backend="gloo") if several else None)
    try:
        yield
    finally:
        _hosts.reset(token)


def count() -> int:
    return 1 if _hosts.get() is None else dist.get_world_size()


def own() -> int:
    return 0 if _hosts.get() is None else dist.get_rank()


def mean(values: Tensor) -> Tensor:
    """Over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(values, group=_hosts.get() if values.is_cpu else None)
        values /= count()
    return values


def largest(*values: float) -> list[float]:
    if count() == 1:
        return list(values)
    dist.all_reduce(most := torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX, _hosts.get())
    return most.tolist()


def first[T](value: T) -> T:
    """The first rank's. A choice made from it cannot differ between ranks, even by rounding."""
    if count() == 1:
        return value
    held: list[Any] = [value.cpu() if isinstance(value, Tensor) else value]
    dist.broadcast_object_list(held, 0, _hosts.get())
    return held[0].to(value.device) if isinstance(value, Tensor) else held[0]


@torch.no_grad()
def agree(tensors: Iterable[Tensor]) -> None:
    """Overwrite these with the first rank's."""
    for tensor in tensors if count() > 1 else ():
        tensor.copy_(first(tensor.detach()))
