"""What a compiler made of a network, and what it estimates that to cost."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Compiled:
    budget_kib: float | None  # None: as little as it can.
    sram_kib: float
    flash_kib: float  # All that is stored outside SRAM.
    external_traffic_kib: float
    cycles: int
    milliseconds: float
    cpu_operators: list[str]
    weight_bytes_a_cycle: float | None  # That the memory with the weights can give, if the compiler says.
    content: bytes = field(repr=False)

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "content"}


@dataclass(frozen=True)
class Sweep:
    split_pools: bool
    points: list[Compiled]  # From the least SRAM upwards.
    chosen: Compiled  # The fastest that fits the target's SRAM; if none does, the smallest.

    @classmethod
    def of(cls, only: Compiled) -> Sweep:
        return cls(False, [only], only)

    def facts(self) -> dict[str, Any]:
        points, rewrites = [point.facts() for point in self.points], ["split-pool"] if self.split_pools else []
        return {"rewrites": rewrites, "least": points[0], "chosen": self.chosen.facts(), "sweep": points}

    def as_only_form(self) -> dict[str, Any]:
        """A network's entry in a report, if no rewritten form is to be shown beside it."""
        return {"exported": self.facts(), "best": self.facts(), "rewritten": None}
