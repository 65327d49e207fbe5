"""Which of several networks to deliver."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

ALIKE = 1.05  # Within this factor on the chip, the more accurate network wins.


class Point(Protocol):
    @property
    def sram_kib(self) -> float: ...
    @property
    def cycles(self) -> float: ...
    @property
    def flash_kib(self) -> float: ...
    @property
    def strain(self) -> float:
        """Its loss of accuracy, as a share of what is allowed."""


@dataclass(frozen=True)
class Goal:
    sram_kib: float = math.inf
    flash_kib: float = math.inf
    fastest: bool = False  # Else the smallest.

    def excess(self, point: Point) -> float:
        """Above 1 if it does not fit."""
        return max(point.sram_kib / self.sram_kib, point.flash_kib / self.flash_kib)

    def best[P: Point](self, points: Sequence[P]) -> P:
        """If none will do: the most accurate that fits, or else the accurate one that comes nearest."""
        fitting = [point for point in points if self.excess(point) <= 1]
        if fitting and not any(point.strain <= 1 for point in fitting):
            return min(_near_least(fitting, lambda point: point.strain), key=lambda point: point.cycles)
        pool = fitting or points
        pool = [point for point in pool if point.strain <= max(1, min(other.strain for other in pool))]
        if not fitting:
            pool = _near_least(pool, self.excess)
        elif not self.fastest:
            pool = _near_least(pool, lambda point: point.sram_kib)
        return min(_near_least(pool, lambda point: point.cycles), key=lambda point: point.strain)


def _near_least[P](points: Sequence[P], figure: Callable[[P], float]) -> list[P]:
    least = min(map(figure, points))
    return [point for point in points if figure(point) <= ALIKE * least]
