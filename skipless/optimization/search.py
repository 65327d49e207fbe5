"""Best-first search. The most promising plan is fitted, then quantised and compiled, until the best one is confirmed.

Each measurement corrects the estimates for the plans that have not been tried.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skipless.compress.allocation import Constraints
from skipless.compress.calibration import calibration_batches
from skipless.compress.candidates import FitSettings
from skipless.compress.fisher import fisher_factors, output_scales
from skipless.compress.plan import Plan, as_stored, blank_student, from_stored
from skipless.compress.survey import survey
from skipless.compress.warm_start import SMALL_MODEL_FIT, SMALL_MODEL_MACS, fitted
from skipless.data.images import Images
from skipless.deploy.export import Exported
from skipless.memory import release_memory
from skipless.optimization.bench import Bench, Coarseness, Measured
from skipless.optimization.paying import paying_blocks
from skipless.optimization.proposals import Planner, Proposal
from skipless.optimization.ranking import ALIKE, Goal
from skipless.progress import log, phase, progress_bar
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.rewrite.gelu import with_gelu
from skipless.rewrite.scope import Scope
from skipless.targets.cost_model import CostModel, Estimate
from skipless.tasks import Allowance
from skipless.training.checkpoint import Checkpoint
from skipless.training.run_folder import Run

QUICK_FIT = FitSettings(rows_per_feature=12, fewest_rows=16_000, thinnest=24, relu_rounds=2, alternations=2)
MOST_CALIBRATION_VALUES = 40_000_000  # 256 photos of 224 px.
FITS, LARGE_MODEL_FITS, LARGE_MODEL_MACS = 5, 3, 1e9
LEAST_SCALE = 0.7
HOPE = 0.6
AIM = 0.85  # Of the allowed loss, for a plan whose loss is only estimated.
PROBED_LEVELS, FEWEST_LEVELS = 15, 7
WEIGHTS_SHARE = 0.25  # Of the loss that is left to spend, for coarser weights.
AMBITION = 4  # Training is given a plan that is expected to lose so many times what is allowed.


@dataclass(eq=False)
class Candidate:
    title: str
    proposal: Proposal
    coarseness: Coarseness
    estimate: Estimate  # By the cost model alone.
    network: nn.Module
    plan: Plan
    float_strain: float = 0.0
    measured: Measured | None = None
    strain: float = 0.0  # Of its INT8 file.
    has_gelu: bool = False

    @property
    def key(self) -> str:
        """The same in a resumed run."""
        return hashlib.sha256(repr((self.proposal, self.coarseness, self.has_gelu)).encode()).hexdigest()[:12]


class _Point(NamedTuple):
    sram_kib: float
    cycles: float
    flash_kib: float
    strain: float
    what: Candidate | Proposal


class Search:
    def __init__(
        self, teacher: BlockGraph, bench: Bench, goal: Goal, allowance: Allowance, constraints: Constraints, run: Run
    ) -> None:
        self.teacher, self.bench, self.goal, self.allowance = teacher, bench, goal, allowance
        self.constraints, self.run = constraints, run
        self.model = CostModel(teacher, bench.target, goal.sram_kib if goal.fastest else 0)
        self.coarseness = Coarseness()
        self.plain_floor: float | None = None  # What INT8 costs a plan that removes skips, once that is known.
        self.sram_scale = {True: 1.0, False: 1.0}  # On the estimates, by whether a plan removes skips.
        self.candidates: list[Candidate] = []
        self.proposals: dict[Proposal, tuple[float, Estimate]] = {}
        self.removable: list[str] = []  # The blocks whose skips were considered.

    def start(self, onnx: Exported) -> None:
        """Measure the original, and the rewrites that leave its blocks alone."""
        teacher, bench = self.teacher, self.bench
        self.original = self.base = self._unplanned("The original", bench.teacher, Coarseness())
        with phase("Quantising and compiling the original"):
            measured = bench.measure(onnx, Coarseness(), self._kept(self.original, "int8"))
        self.allowance.note_int8(bench.teacher_outputs, measured.outputs)
        if measured.sweep is not None:
            a_weight = 1024 * measured.flash_kib / teacher.cost.parameters
            self.model.weights_a_cycle = measured.sweep.chosen.weight_bytes_a_cycle / min(1.0, a_weight)
            self.original.estimate = self.model.estimate([])
        self._confirmed(self.original, measured)
        # Where the compiler does better than the cost model, plans that look too large are worth a try.
        self.sram_scale[True] = min(1.0, max(LEAST_SCALE, measured.sram_kib / self.original.estimate.sram_kib))
        self.goal = replace(self.goal, usual_cycles=measured.cycles)
        # The loss that an error of a given size causes, from INT8's own, enlarged until it shows.
        pairs = list(zip(bench.teacher_outputs, measured.outputs, output_scales(bench.teacher_outputs), strict=True))
        error = sum(((y - own) / scale).square().sum().item() for own, y, scale in pairs) / len(pairs[0][0])
        self.strain_an_error = self._strain([own.lerp(y, 3) for own, y, _ in pairs]) / (9 * error + 1e-30)
        self.floor = self.original.strain  # What INT8 costs any plan.
        if measured.sweep is not None:
            self._try_gelu()
            self._try_coarser_weights()

    def _try_gelu(self) -> None:
        example, before = self.teacher.example(), (self.teacher, self.model)
        inputs = torch.tensor(np.concatenate(self.bench.calibration[:16])).to(example)
        if (network := with_gelu(self.bench.teacher, inputs)) is None:
            return
        self.teacher = extract_blocks(network, example, True, Scope(optional=True))
        self.model = CostModel(self.teacher, self.bench.target, self.model.room_kib, self.model.weights_a_cycle)
        candidate = self._unplanned("GELU for SiLU", network, Coarseness())
        candidate.has_gelu = True
        self._confirm(candidate)
        if candidate.strain <= max(1, self.original.strain):
            self.base, self.floor = candidate, candidate.strain
        else:
            self.teacher, self.model = before

    def _try_coarser_weights(self) -> None:
        """One trial shows what a grid costs, as the error falls with the square of the number of levels."""
        base, model = self.base, self.model
        assert base.measured is not None
        too_large = base.measured.flash_kib / self.goal.flash_kib
        trial = Coarseness(PROBED_LEVELS, math.inf if too_large > 1 else model.macs_a_cycle / model.weights_a_cycle)
        faster = ALIKE * self._estimate(Proposal(), trial).cycles < base.estimate.cycles and self.goal.fastest
        if too_large <= 1 and not (faster and base.strain < 1 and self.allowance.trusted):
            return
        with phase("Trying coarser weights"):
            int8 = self.bench.quantised(base.measured.onnx, trial, self._kept(replace(base, coarseness=trial), "int8"))
            added = max(self._strain(self.bench.int8_outputs(int8)) - base.strain, 1e-3) * PROBED_LEVELS**2
        levels = max(PROBED_LEVELS, math.sqrt(added / max(1e-3, WEIGHTS_SHARE * (1 - base.strain))))
        if too_large > 1:
            levels = max(FEWEST_LEVELS, min(levels, 127 / 2 ** (7 * (1 - 0.95 / too_large))))
        self.coarseness = replace(trial, levels=min(127, int(levels)))
        self.floor = base.strain + added / self.coarseness.levels**2

    def plan(self, images: Images) -> None:
        """Measure the blocks, and list the plans that are worth a look."""
        teacher, self.batches = self.teacher, list[Tensor]()
        if not teacher.nodes:
            self.proposals = {Proposal(): (0.0, self._estimate(Proposal(), self.coarseness))}
            return
        with phase("Measuring what each block would lose"), torch.no_grad():
            count = max(64, MOST_CALIBRATION_VALUES // teacher.example().numel())
            self.batches = calibration_batches(teacher, images.part(slice(count)).inputs())
            few = self.batches[: max(1, len(self.batches) * 3 // 8)]
            self.fisher = fisher_factors(teacher, few[:: max(1, len(few) // 4)])
            planner = Planner(teacher, self.model, self.constraints, survey(teacher, few, self.fisher))
            self.removable, least = paying_blocks(self.model, self.goal)
            planner.add_plain(self.removable, few, self.fisher)
            everywhere = self.coarseness.pixels == math.inf and self.goal.flash_kib < math.inf
            errors = planner.proposals(least, self.goal.sram_kib, self.coarseness.bits_saved, everywhere)
            self.proposals = {each: (error, self._estimate(each, self.coarseness)) for each, error in errors.items()}
        release_memory()

    def search(self) -> None:
        fits = LARGE_MODEL_FITS if self.teacher.cost.macs > LARGE_MODEL_MACS else FITS
        if self._best_first(fits, lambda _: True).proposal.removed:
            self._best_first(1, lambda proposal: not proposal.removed)  # The fair rival keeps every skip.

    def best(self, among: list[Candidate] | None = None, whatever_the_loss: bool = False) -> Candidate:
        points = [self.point(each) for each in among or self.candidates if each.measured is not None]
        if whatever_the_loss:
            points = [point._replace(strain=point.strain / (1 + point.strain)) for point in points]
        best = self._pick(points)
        assert isinstance(best, Candidate)
        return best

    def _pick(self, points: list[_Point]) -> Candidate | Proposal:
        """Where the least SRAM is wanted, no change of blocks may need more than leaving them alone."""
        most = math.inf if self.goal.fastest else self.point(self.base).sram_kib
        return self.goal.best(
            [point for point in points if point.sram_kib <= most or point.what is self.original] or points
        ).what

    def worth_training(self) -> Candidate | None:
        """The plan that would be the best if training took away most of its loss."""
        if (best := self.best()).strain <= 1 or not best.plan:
            points = [self.point(each) for each in self.proposals if each.plan]
            points = [each._replace(strain=self.floor + (each.strain - self.floor) / AMBITION) for each in points]
            pick = self._pick([self.point(best), *points])
            if isinstance(pick, Proposal):
                return next((each for each in self.candidates if each.proposal == pick), None) or self._fit(pick)
        return best if best.plan else None

    def add_trained(self, start: Candidate, network: nn.Module, digest: str) -> None:
        self.candidates.append(trained := replace(start, title=f"{start.title}, trained", network=network))
        self._confirm(trained, kept=self.run.checkpoint(f"trained-{digest}"))

    def _best_first(self, fits: int, allowed: Callable[[Proposal], bool]) -> Candidate:
        while True:
            tried = [each for each in self.candidates if allowed(each.proposal)]
            done = {each.proposal for each in tried if each.coarseness == self.coarseness}
            points = [self.point(each) for each in self.proposals if fits and allowed(each) and each not in done]
            pick = self._pick([*map(self.point, tried), *self._prudent(points)])
            if isinstance(pick, Proposal):
                fits -= 1
                self._fit(pick)
            elif pick.measured is None:
                self._confirm(pick)
            else:
                return pick

    def _prudent(self, points: list[_Point]) -> list[_Point]:
        """Generated images do not show the loss. So a limit is met as accurately as the original's cycles allow."""
        original = self.point(self.original)
        if self.allowance.trusted or self.goal.excess(original) <= 1:
            return points
        fitting = [point for point in points if self.goal.excess(point) <= 1]
        no_slower = [point for point in fitting if point.cycles <= original.cycles]
        if any(self.goal.excess(self.point(each)) <= 1 for each in self.candidates):
            return []
        return [min(no_slower, key=lambda point: point.strain)] if no_slower else points

    def point(self, what: Candidate | Proposal) -> _Point:
        """As it was measured, or else as estimated and corrected by what was."""
        if isinstance(what, Candidate) and (measured := what.measured) is not None:
            return _Point(measured.sram_kib, measured.cycles, measured.flash_kib, what.strain, what)
        if isinstance(what, Candidate):
            proposal, estimate, doubt = what.proposal, what.estimate, 1.0
            strain = what.float_strain
        else:  # To be worth a fit it must promise a clear gain.
            proposal, (error, estimate), doubt = what, self.proposals[what], 1.02
            strain = self.strain_an_error * error / AIM
        known = next(
            each for each in reversed(self.candidates) if each.measured and each.has_gelu == self.base.has_gelu
        )
        assert known.measured is not None
        return _Point(
            estimate.sram_kib * self.sram_scale[bool(proposal.removed)] * (1 if self.goal.fastest else doubt),
            estimate.cycles * known.measured.cycles / known.estimate.cycles * doubt,
            estimate.flash_kib * known.measured.flash_kib / known.estimate.flash_kib * doubt,
            strain + self._floor(proposal),
            what,
        )

    def _floor(self, proposal: Proposal) -> float:
        """A sum rounds both its terms, so INT8 often costs less once the first skips have gone."""
        if not proposal.removed:
            return self.floor
        return HOPE * self.floor if self.plain_floor is None else self.plain_floor

    def _estimate(self, proposal: Proposal, coarseness: Coarseness) -> Estimate:
        everywhere = coarseness.pixels == math.inf
        return self.model.estimate(list(proposal.plan), proposal.deleted, coarseness.bits_saved, everywhere)

    def _strain(self, outputs: list[Tensor]) -> float:
        return self.allowance.strain(self.bench.teacher_outputs, outputs)

    def _unplanned(self, title: str, network: nn.Module, coarseness: Coarseness) -> Candidate:
        has_gelu = bool(self.candidates) and self.base.has_gelu
        estimate = self._estimate(Proposal(), coarseness)
        self.candidates.append(Candidate(title, Proposal(), coarseness, estimate, network, [], has_gelu=has_gelu))
        return self.candidates[-1]

    def _kept(self, candidate: Candidate, what: str) -> Checkpoint:
        return self.run.checkpoint(f"{what}-{candidate.key}")

    def _fit(self, proposal: Proposal) -> Candidate:
        error, estimate = self.proposals[proposal]
        narrowed, teacher = len(proposal.changed) - proposal.removed, self.teacher.limited_to(proposal.changed)
        title = f"Plan {1 + sum(bool(each.proposal.changed) for each in self.candidates)}"
        title = title if proposal.changed else f"{self.base.title}, weights within ±{self.coarseness.levels}"
        candidate = Candidate(
            title, proposal, self.coarseness, estimate, self.base.network, [], has_gelu=self.base.has_gelu
        )
        self.candidates.append(candidate)
        if not proposal.changed:
            return candidate
        if (kept := self._kept(candidate, "fit")).layout is None:
            settings = SMALL_MODEL_FIT if teacher.cost.macs <= SMALL_MODEL_MACS else QUICK_FIT
            with (
                progress_bar(f"{title}: {proposal.removed} skips go, {narrowed} blocks narrow") as show,
                torch.no_grad(),
            ):
                plan, network = fitted(teacher, list(proposal.plan), self.batches, self.fisher, settings, show)
            kept.layout, kept.best = {"plan": as_stored(plan)}, network.state_dict()
            kept.save()
        candidate.plan = from_stored(kept.layout["plan"], teacher)
        candidate.network = blank_student(teacher, candidate.plan)
        candidate.network.load_state_dict(kept.best)
        release_memory()
        if error > 0:
            candidate.float_strain = max(1e-3, self._strain(self.bench.float_outputs(candidate.network)))
            self.strain_an_error = candidate.float_strain / error
        point = self.point(candidate)
        log.info("%s: about %s.", title, self.allowance.in_words(point.sram_kib, point.cycles, point.strain))
        return candidate

    def _confirm(self, candidate: Candidate, kept: Checkpoint | None = None) -> None:
        with phase(f"{candidate.title}: quantising and compiling"):
            known = self.base.measured if candidate.network is self.base.network else None
            onnx = known.onnx if known else self.bench.to_onnx(candidate.network)
            measured = self.bench.measure(onnx, candidate.coarseness, kept or self._kept(candidate, "int8"))
        self._confirmed(candidate, measured)
        if removed := candidate.proposal.removed:
            self.plain_floor = max(0.0, candidate.strain - candidate.float_strain)
        least = measured.sweep.points[0].sram_kib if measured.sweep else measured.sram_kib
        if candidate.proposal.changed and (not self.goal.fastest or measured.sram_kib > self.goal.sram_kib):
            self.sram_scale[bool(removed)] = max(self.sram_scale[bool(removed)], least / candidate.estimate.sram_kib)

    def _confirmed(self, candidate: Candidate, measured: Measured) -> None:
        candidate.measured, candidate.strain = measured, self._strain(measured.outputs)
        log.info(
            "%s: %s.", candidate.title, self.allowance.in_words(measured.sram_kib, measured.cycles, candidate.strain)
        )
