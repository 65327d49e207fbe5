"""Saying what a job is doing. It all goes to the logger `skipless`, from which the command line draws its bars."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_EVERY_SECONDS = 20

log = logging.getLogger("skipless")
if log.level == logging.NOTSET:  # As Lightning does for its own messages, so that a notebook shows them.
    log.setLevel(logging.INFO)
if not log.hasHandlers():
    log.addHandler(logging.StreamHandler())
    log.propagate = False


@contextmanager
def phase(title: str) -> Iterator[None]:
    """Work of unknown length."""
    log.info("%s…", title, extra={"bar": title, "done": None})
    try:
        yield
    finally:
        log.debug("%s ended.", title, extra={"bar": title})


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Yields `show(share_done, note)`. Now and then its record is at the level INFO, and else at DEBUG."""
    began = logged = time.monotonic()

    def show(done: float, note: str = "") -> None:
        nonlocal logged
        due = (now := time.monotonic()) > logged + LOG_EVERY_SECONDS
        logged, left = now if due else logged, f", {(now - began) * (1 - done) / done:.0f} s left" if done else ""
        line = f"{title}: {done:.0%}{left} {note}".rstrip()
        log.log(logging.INFO if due else logging.DEBUG, "%s", line, extra={"bar": title, "done": done, "note": note})

    show(0.0)
    try:
        yield show
    finally:
        log.debug("%s ended.", title, extra={"bar": title})
