"""Counting what gradient steps have used of `--time` or `--epochs`."""

import re
import time
from dataclasses import astuple, dataclass
from typing import Literal

from skipless.errors import InputError

NUMBER = r"(\d+\.?\d*|\.\d+)"
_DURATION = re.compile(rf"(?:{NUMBER}h)?(?:{NUMBER}m(?:in)?)?(?:{NUMBER}s)?")


def seconds_in(text: str, option: str) -> float:
    match = _DURATION.fullmatch(text.lower().replace(" ", "")) if 0 < len(text.strip()) < 40 else None
    if match is None:
        raise InputError(f"{option} {text} is not a duration. Give a number with its unit, such as 20s, 10m or 1h30m.")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Literal["seconds", "epochs"]

    def __str__(self) -> str:
        return f"--time {self.amount:g}s" if self.unit == "seconds" else f"--epochs {self.amount:g}"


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
    """One schedule's stretch of a run: it began at `start`, and ends when `spent` reaches `end`."""

    spent: Elapsed
    start: Elapsed
    end: Duration

    @property
    def progress(self) -> float:
        start = self.start.of(self.end)
        left, length = self.end.amount - self.spent.of(self.end), self.end.amount - start
        return 1 - left / length if left > 1e-9 and length > 0 else 1.0

    def tick(self, seconds: float, epochs: float, waiting_seconds: float = 0.0) -> None:
        self.spent += Elapsed(seconds, epochs, 1, waiting_seconds)


class Stopwatch:
    """The seconds that each phase of a command took."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, phase: str) -> dict[str, float]:
        began, self._last = self._last, time.perf_counter()
        self.laps[phase] = self._last - began
        return self.laps
