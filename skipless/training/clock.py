"""Counting what gradient steps have used of their duration."""

import time
from dataclasses import astuple, dataclass

from skipless.config import Duration


@dataclass
class Elapsed:
    seconds: float = 0.0
    epochs: float = 0.0
    steps: int = 0
    waiting_seconds: float = 0.0  # For data, as part of `seconds`.

    def __add__(self, other: Elapsed) -> Elapsed:
        return Elapsed(*(own + more for own, more in zip(astuple(self), astuple(other), strict=True)))

    def of(self, duration: Duration) -> float:
        return self.seconds if duration.unit == "seconds" else self.epochs


@dataclass
class Clock:
    """One schedule's stretch of a run: it began at `start`, and ends when `elapsed` reaches `end`."""

    elapsed: Elapsed
    start: Elapsed
    end: Duration

    @property
    def progress(self) -> float:
        start = self.start.of(self.end)
        left, length = self.end.amount - self.elapsed.of(self.end), self.end.amount - start
        return 1 - left / length if left > 1e-9 and length > 0 else 1.0

    def tick(self, seconds: float, epochs: float, waiting_seconds: float = 0.0) -> None:
        self.elapsed += Elapsed(seconds, epochs, 1, waiting_seconds)


class Stopwatch:
    """The seconds that each phase of a command took."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, phase: str) -> dict[str, float]:
        began, self._last = self._last, time.perf_counter()
        self.laps[phase] = self._last - began
        return self.laps
