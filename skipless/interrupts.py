"""Stopping between two training steps, where all ranks can save and stop together."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_pending: list[int] | None = None  # The signals that wait for the step to end, while there are steps.


def interrupt(number: int, *_: object) -> None:
    """A signal handler. A second Ctrl-C does not wait."""
    if _pending is None or (_pending and number == signal.SIGINT):
        raise KeyboardInterrupt
    _pending.append(number)


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    global _pending
    _pending = pending = list[int]()
    try:
        yield pending
    finally:
        _pending = None
