"""Choosing free layers' widths: the weakest channels go until a cost is met, and layers grow until another is."""

import bisect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from skipless.compress.allocation import Constraints, step_for
from skipless.graph.channels import Channels
from skipless.graph.cost import Cost

Measure = Literal["macs", "parameters"]
CLOSE, LOOSE = 0.99, 0.9  # Below the second share of the budget, no limit is in the way.
NARROWEST = 8  # A layer keeps one in so many of its channels, as all that a plain network knows must pass it.
# One factor for all layers can use up the MACs before the parameters, or the reverse.
TILTS = (0.0, *(sign * 0.05 * 2**power for power in range(6) for sign in (1, -1)))


@dataclass(frozen=True)
class WidthAllocator:
    """What a network may cost."""

    channels: Channels
    original: Cost
    budget: float
    peak: float
    measure: Measure
    constraints: Constraints

    def share(self, widths: Sequence[int]) -> float:
        return getattr(self.channels.cost(widths), self.measure) / getattr(self.original, self.measure)

    def budget_for(self, widths: Sequence[int]) -> float:
        return self._ratio(self.channels.cost(widths))

    def fits(self, widths: Sequence[int]) -> bool:
        cost = self.channels.cost(widths)
        return self._ratio(cost) <= self.budget and cost.peak_activations <= self.peak

    def aligned(self, widths: Sequence[int]) -> list[int]:
        return [width + -width % step_for(width, self.constraints) for width in widths]

    def floors(self) -> list[int]:
        usual = [max(1, layer.width // NARROWEST) for layer in self.channels.layers]
        return usual if self.fits(self.aligned(usual)) else [1] * len(usual)

    def strongest(self, scores: list[Tensor], share: float) -> list[int]:
        """How many channels each layer keeps when the weakest of all go, down to this share and within the budget."""
        return self._spending(share, lambda leans: self._left(list(map(torch.mul, scores, leans, strict=True)), share))

    def widened(self, least: list[int], shape: list[int], most: list[int] | None = None) -> list[int]:
        """Widths between `least` and `most`, in the proportions of `shape`, that spend the budget."""
        start = self.aligned(least)
        return self._spending(
            self.budget, lambda leans: self._filled(start, list(map(operator.mul, shape, leans, strict=True)), most)
        )

    def _spending(self, share: float, choose: Callable[[list[float]], list[int]]) -> list[int]:
        """The choice that comes near this share with the least lean towards layers of large or of small maps."""
        tried = []
        for tilt in TILTS:
            tried.append(choose([layer.pixels**tilt for layer in self.channels.layers]))
            if self.share(tried[-1]) >= CLOSE * share or self.budget_for(tried[-1]) < LOOSE * self.budget:
                break
        return max(tried, key=self.share)

    def _left(self, scores: list[Tensor], share: float) -> list[int]:
        # Among equals, every layer gives up the same share.
        spread = [each.cpu().double() + 1e-9 * each.cpu().argsort().argsort() / len(each) for each in scores]
        owners = torch.arange(len(scores)).repeat_interleave(torch.tensor(list(map(len, scores))))
        owners, floors = owners[torch.cat(spread).argsort(stable=True)], self.floors()

        def counts(dropped: int) -> list[int]:
            left = owners[dropped:].bincount(minlength=len(scores)).tolist()
            return [min(len(each), max(count, floor)) for each, count, floor in zip(scores, left, floors, strict=True)]

        def enough(dropped: int) -> bool:
            return self.share(left := counts(dropped)) <= share and self.fits(self.aligned(left))

        return counts(bisect.bisect_left(range(len(owners)), True, key=enough))

    def _filled(self, widths: list[int], wishes: list[float], most: list[int] | None) -> list[int]:
        for fineness in (32, None):  # In strides of a 32nd first, as each trial counts the whole network.
            growing = set(range(len(widths)))
            while growing:
                place = min(growing, key=lambda place: (widths[place] + 0.5) / wishes[place])
                stride = 1 if fineness is None else max(1, widths[place] // fineness)
                wider = [*widths[:place], *self.aligned([widths[place] + stride]), *widths[place + 1 :]]
                if (most is None or wider[place] <= most[place]) and self.fits(wider):
                    widths = wider
                else:
                    growing.remove(place)
        return widths

    def _ratio(self, cost: Cost) -> float:
        return max(cost.macs / self.original.macs, cost.parameters / self.original.parameters)
