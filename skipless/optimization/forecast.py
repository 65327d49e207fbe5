"""The networks of a search, and what is expected of those that have not been measured yet."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from skipless.compress.plan import Plan
from skipless.optimization.bench import Coarseness, Measured
from skipless.optimization.proposals import Proposal
from skipless.targets.cost_model import Estimate

LEAST_SCALE = 0.7
HOPE = 0.6  # A sum rounds both its terms, so INT8 often costs less once the first skips have gone.
AIM = 0.85  # Of the allowed loss, for a plan that has not been fitted.
DOUBT = 1.02  # To be worth a try, an option must promise a clear gain.


@dataclass(frozen=True)
class Option:
    proposal: Proposal
    coarseness: Coarseness
    estimate: Estimate = field(compare=False)  # By the cost model alone.
    error: float = field(default=0.0, compare=False)  # That the survey expects of the plan.


@dataclass(eq=False)
class Candidate:
    title: str
    option: Option
    network: nn.Module
    plan: Plan
    has_gelu: bool = False
    measured: Measured | None = None
    strain: float = 0.0  # Of its INT8 file.

    @property
    def proposal(self) -> Proposal:
        return self.option.proposal

    def key(self, *more: object) -> str:
        """The same in a resumed run."""
        return hashlib.sha256(repr((self.proposal, *more, self.has_gelu)).encode()).hexdigest()[:12]


class Point(NamedTuple):
    sram_kib: float
    cycles: float
    flash_kib: float
    strain: float
    what: Candidate | Option


class Forecast:
    """The cost model's and the survey's estimates, corrected by each measurement. Strains add up."""

    def __init__(self, original: Candidate, strain_an_error: float, fastest: bool, limit_kib: float) -> None:
        assert original.measured is not None
        self.strain_an_error, self.fastest, self.limit_kib = strain_an_error, fastest, limit_kib
        # Where the compiler does better than the cost model, plans that look too large are worth a try.
        scale = max(LEAST_SCALE, original.measured.sram_kib / original.option.estimate.sram_kib)
        self._sram_scale = {True: min(1.0, scale), False: min(1.0, scale)}  # By whether a plan removes skips.
        self._float_strains: dict[Proposal, float] = {}
        self.grid_strain = 0.0  # Of coarser weights, times the square of their levels.
        self.start_from(original)

    def start_from(self, base: Candidate) -> None:
        """Every plan will be made of this network."""
        self._known, self._int8_strains = [base], {False: base.strain, True: HOPE * base.strain}

    def note_fit(self, option: Option, strain: float) -> None:
        self._float_strains[option.proposal] = strain
        self.strain_an_error = strain / option.error

    def note_measurement(self, candidate: Candidate) -> None:
        option, measured, plain = candidate.option, candidate.measured, bool(candidate.proposal.removed)
        assert measured is not None
        self._known.append(candidate)
        if plain:
            self._int8_strains[True] = max(0.0, candidate.strain - self._own_strain(option))
        least = measured.sweep.points[0].sram_kib if measured.sweep else measured.sram_kib
        if option.proposal.changed and (not self.fastest or measured.sram_kib > self.limit_kib):
            self._sram_scale[plain] = max(self._sram_scale[plain], least / option.estimate.sram_kib)

    def point(self, what: Candidate | Option) -> Point:
        if isinstance(what, Candidate) and (measured := what.measured) is not None:
            return Point(measured.sram_kib, measured.cycles, measured.flash_kib, what.strain, what)
        option, doubt = (what.option, 1.0) if isinstance(what, Candidate) else (what, DOUBT)
        estimate, plain = option.estimate, bool(option.proposal.removed)
        like = min(
            self._known,
            key=lambda each: (bool(each.proposal.removed) != plain, abs(each.option.estimate.cycles - estimate.cycles)),
        )
        assert like.measured is not None
        return Point(
            estimate.sram_kib * self._sram_scale[plain] * (1 if self.fastest else doubt),
            estimate.cycles * like.measured.cycles / like.option.estimate.cycles * doubt,
            estimate.flash_kib * like.measured.flash_kib / like.option.estimate.flash_kib * doubt,
            self._own_strain(option) + self._int8_strains[plain],
            what,
        )

    def with_less_loss(self, option: Option, left: float) -> Point:
        """With only the share `left` of what the plan itself is expected to lose."""
        point = self.point(option)
        return point._replace(strain=point.strain - (1 - left) * self._plan_strain(option))

    def _plan_strain(self, option: Option) -> float:
        return self._float_strains.get(option.proposal, self.strain_an_error * option.error / AIM)

    def _own_strain(self, option: Option) -> float:
        """What its plan and its grid add to the usual cost of INT8."""
        return self._plan_strain(option) + self.grid_strain * (option.coarseness.levels**-2 - 127**-2)
