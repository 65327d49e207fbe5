"""Best-first search. The most promising plan is fitted, then quantised and compiled, until the best is confirmed."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from skipless.compress.allocation import Constraints
from skipless.compress.calibration import calibration_batches
from skipless.compress.candidates import FitSettings
from skipless.compress.fisher import fisher_factors, output_scales
from skipless.compress.plan import as_stored, blank_student, from_stored
from skipless.compress.survey import Survey, survey
from skipless.compress.warm_start import SMALL_MODEL_FIT, SMALL_MODEL_MACS, fitted
from skipless.data.images import Images
from skipless.deploy.export import Exported
from skipless.memory import release_memory
from skipless.optimization.bench import Bench, Coarseness
from skipless.optimization.forecast import Candidate, Forecast, Option, Point
from skipless.optimization.paying import paying_blocks
from skipless.optimization.proposals import Planner, Proposal
from skipless.optimization.ranking import ALIKE, Goal
from skipless.progress import log, phase, progress_bar
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.rewrite.gelu import with_gelu
from skipless.rewrite.scope import Scope
from skipless.targets.cost_model import CostModel
from skipless.tasks import Allowance
from skipless.training.checkpoint import Checkpoint
from skipless.training.run_folder import Run

QUICK_FIT = FitSettings(rows_per_feature=12, fewest_rows=16_000, thinnest=24, relu_rounds=2, alternations=2)
MOST_CALIBRATION_VALUES = 40_000_000  # 256 photos of 224 px.
TRIES, LARGE_MODEL_TRIES, LARGE_MODEL_MACS = 5, 3, 1e9
LEVELS, PROBED_LEVELS, PLANNED_LEVELS = (44, 31, 22, 15, 11, 7), 15, 31
UNCHANGED, FINE = Proposal(), Coarseness()
HOPELESS = 1.25  # A rival that is estimated to be so far over a limit is not fitted.
SLOWER = 1.2  # Than the original, for accuracy that cannot be measured.
AMBITION = 4  # Training is given a plan that is expected to lose so many times what is allowed.


class Search:
    def __init__(
        self, teacher: BlockGraph, bench: Bench, goal: Goal, allowance: Allowance, constraints: Constraints, run: Run
    ) -> None:
        self.teacher, self.bench, self.goal, self.allowance = teacher, bench, goal, allowance
        self.constraints, self.run = constraints, run
        self.model = CostModel(teacher, bench.target, goal.sram_kib if goal.fastest else 0)
        self.grids = [FINE]
        self.candidates: list[Candidate] = []
        self.options: list[Option] = []  # That have not been tried.
        self.removable: list[str] = []  # The blocks whose skips were considered.

    def start(self, onnx: Exported) -> None:
        """Measure the original, and the rewrites that leave its blocks alone."""
        bench = self.bench
        self.original = self.base = original = Candidate("The original", self._option(), bench.teacher, [])
        self.candidates.append(original)
        self._measure(original, onnx)
        measured = original.measured
        assert measured is not None
        if bandwidth := measured.sweep and measured.sweep.chosen.weight_bytes_a_cycle:
            a_weight = 1024 * measured.flash_kib / self.teacher.cost.parameters
            self.model.weights_a_cycle = bandwidth / min(1.0, a_weight)
            original.option = self._option()
        # The loss that an error of a given size causes, from INT8's own, enlarged until it shows.
        pairs = list(zip(bench.teacher_outputs, measured.outputs, output_scales(bench.teacher_outputs), strict=True))
        error = sum(((y - own) / scale).square().sum().item() for own, y, scale in pairs) / len(pairs[0][0])
        strain_an_error = self._strain([own.lerp(y, 3) for own, y, _ in pairs]) / (9 * error + 1e-30)
        self.forecast = Forecast(original, strain_an_error, self.goal.fastest, self.goal.sram_kib)
        self.point = self.forecast.point
        if bench.target.vela is not None:
            self._try_gelu()
            self._try_coarser_weights()

    def _try_gelu(self) -> None:
        example, before = self.teacher.example(), (self.teacher, self.model)
        inputs = torch.tensor(np.concatenate(self.bench.calibration[:16])).to(example)
        if (network := with_gelu(self.bench.teacher, inputs)) is None:
            return
        self.teacher = extract_blocks(network, example, True, Scope(optional=True))
        self.model = CostModel(self.teacher, self.bench.target, self.model.room_kib, self.model.weights_a_cycle)
        self.candidates.append(candidate := Candidate("GELU for SiLU", self._option(), network, [], has_gelu=True))
        self._measure(candidate, self.bench.to_onnx(network))
        if candidate.strain <= max(1, self.original.strain):
            self.base = candidate
            self.forecast.start_from(candidate)
        else:
            self.teacher, self.model = before

    def _try_coarser_weights(self) -> None:
        """One trial shows what any grid costs, as the error falls with the square of the number of levels."""
        base, model = self.base, self.model
        assert base.measured is not None
        too_large = base.measured.flash_kib > self.goal.flash_kib
        trial = Coarseness(PROBED_LEVELS, math.inf if too_large else model.macs_a_cycle / model.weights_a_cycle)
        faster = ALIKE * self._option(coarseness=trial).estimate.cycles < base.option.estimate.cycles
        affordable = self.allowance.trusted and (base.strain < 1 or self.goal.excess(self.point(base)) > 1)
        if not (too_large or (faster and affordable and self.goal.fastest)):
            return
        with phase("Trying coarser weights"):
            int8 = self.bench.quantised(base.measured.onnx, trial, self._kept("int8", base.key(trial)))
            added = self._strain(self.bench.int8_outputs(int8)) - base.strain
        self.forecast.grid_strain = max(added, 0.2 * base.strain) * PROBED_LEVELS**2  # Any less is chance.
        self.grids += [replace(trial, levels=levels) for levels in LEVELS]

    def plan(self, images: Images) -> None:
        """Measure the blocks, and list the plans that are worth a look."""
        teacher, self.batches, errors = self.teacher, list[Tensor](), {UNCHANGED: 0.0}
        if teacher.nodes:
            with phase("Measuring what each block would lose"), torch.no_grad():
                count = max(64, MOST_CALIBRATION_VALUES // teacher.example().numel())
                self.batches = calibration_batches(teacher, images.part(slice(count)).inputs())
                few = self.batches[: max(1, len(self.batches) * 3 // 8)]
                self.fisher = fisher_factors(teacher, few[:: max(1, len(few) // 4)])
                # Generated images leave idle the channels that photos need, so by them nothing is narrowed or deleted.
                losses = survey(teacher, few, self.fisher) if self.allowance.trusted else Survey()
                planner = Planner(teacher, self.model, self.constraints, losses)
                self.removable, least = paying_blocks(self.model, self.goal)
                planner.add_plain(self.removable, few, self.fisher)
                grid = min(self.grids, key=lambda each: abs(each.levels - PLANNED_LEVELS))
                errors = planner.proposals(least, self.goal.sram_kib, grid.bits_saved, grid.everywhere)
        options = (self._option(proposal, grid, error) for proposal, error in errors.items() for grid in self.grids)
        self.options = [option for option in options if option != self.base.option]
        release_memory()

    def search(self) -> None:
        tries = LARGE_MODEL_TRIES if self.teacher.cost.macs > LARGE_MODEL_MACS else TRIES
        self._try_one_at_least()
        best = self._best_first(tries, lambda _: True)
        keeping = (each for each in self.options if not each.proposal.removed)
        nearest = min(map(self.point, keeping), key=self.goal.excess, default=None)
        if best.proposal.removed and nearest is not None:  # The fair rival keeps every skip.
            if self.goal.excess(nearest) < HOPELESS:
                self._best_first(1, lambda proposal: not proposal.removed)
            else:
                assert isinstance(nearest.what, Option)
                self.candidates.append(Candidate("Narrowed only", nearest.what, self.base.network, []))

    def _try_one_at_least(self) -> None:
        """Before any fit, the expected losses can be several times too high. They alone must not end the search."""
        tried = list(map(self.point, self.candidates))
        if self.allowance.trusted and not isinstance(self._pick([*tried, *map(self.point, self.options)]), Option):
            hopeful = (self.forecast.with_less_loss(each, 1 / AMBITION) for each in self.options)
            if isinstance(pick := self._pick([*tried, *hopeful]), Option):
                self.options.remove(pick)
                self._try(pick)

    def best(self, among: list[Candidate] | None = None, whatever_the_loss: bool = False) -> Candidate:
        points = [self.point(each) for each in among or self.candidates if each.measured is not None]
        if whatever_the_loss:
            points = [point._replace(strain=point.strain / (1 + point.strain)) for point in points]
        best = self._pick(points)
        assert isinstance(best, Candidate)
        return best

    def _pick(self, points: list[Point]) -> Candidate | Option:
        """Where the least SRAM is wanted, no change of blocks may need more, unless that is to fit the flash."""
        base = self.point(self.base)
        most = math.inf if self.goal.fastest or base.flash_kib > self.goal.flash_kib else base.sram_kib
        return self.goal.best(
            [point for point in points if point.sram_kib <= most or point.what is self.original] or points
        ).what

    def worth_training(self) -> Candidate | None:
        """The plan that would be the best if training took away most of its loss."""
        options = [*self.options, *(each.option for each in self.candidates)]
        points = [self.forecast.with_less_loss(each, 1 / AMBITION) for each in options if each.proposal.plan]
        pick = self._pick([self.point(best := self.best()), *points])
        if isinstance(pick, Option):
            tried = (each for each in self.candidates if each.option == pick and each.plan)
            return next(tried, None) or self._try(pick)
        return best if best.plan else None

    def add_trained(self, start: Candidate, network: nn.Module, digest: str) -> None:
        self.candidates.append(trained := replace(start, title=f"{start.title}, trained", network=network))
        self._measure(trained, self.bench.to_onnx(network), digest)

    def _best_first(self, tries: float, allowed: Callable[[Proposal], bool]) -> Candidate:
        """Each fit is a try, and each further grid for a plan that is fitted already is half of one."""
        while True:
            tried = [each for each in self.candidates if allowed(each.proposal)]
            points = [self.point(each) for each in self.options if tries > 0 and allowed(each.proposal)]
            pick = self._pick([*map(self.point, tried), *self._prudent(points)])
            if isinstance(pick, Option):
                self.options.remove(pick)
                if waiting := [each for each in tried if each.proposal == pick.proposal and each.measured is None]:
                    waiting[0].option = pick
                else:
                    tries -= 0.5 if any(each.proposal == pick.proposal for each in tried) else 1
                    self._try(pick)
            elif pick.measured is None:
                twin = next((each for each in tried if each.measured and each.network is pick.network), None)
                self._measure(pick, twin.measured.onnx if twin and twin.measured else self.bench.to_onnx(pick.network))
                self.forecast.note_measurement(pick)
            else:
                return pick

    def _prudent(self, points: list[Point]) -> list[Point]:
        """Generated images do not show the loss. So a limit is met as accurately as a few more cycles allow."""
        original = self.point(self.original)
        if self.allowance.trusted or self.goal.excess(original) <= 1:
            return points
        fitting = [point for point in points if self.goal.excess(point) <= 1]
        most = max(SLOWER * original.cycles, min((point.cycles for point in fitting), default=0))
        quick = [point for point in fitting if point.cycles <= most]
        if any(self.goal.excess(self.point(each)) <= 1 for each in self.candidates):
            return []
        return [min(quick, key=lambda point: point.strain)] if quick else points

    def _option(self, proposal: Proposal = UNCHANGED, coarseness: Coarseness = FINE, error: float = 0.0) -> Option:
        plan, deleted = list(proposal.plan), proposal.deleted
        estimate = self.model.estimate(plan, deleted, coarseness.bits_saved, coarseness.everywhere)
        return Option(proposal, coarseness, estimate, error)

    def _strain(self, outputs: list[Tensor]) -> float:
        return self.allowance.strain(self.bench.teacher_outputs, outputs)

    def _kept(self, what: str, key: str) -> Checkpoint:
        return self.run.checkpoint(f"{what}-{key}")

    def _try(self, option: Option) -> Candidate:
        title = f"Plan {1 + sum(each.title.startswith('Plan') for each in self.candidates)}"
        candidate = Candidate(title, option, self.base.network, [], self.base.has_gelu)
        if twins := [each for each in self.candidates if each.proposal == option.proposal and each.plan]:
            candidate.network, candidate.plan = twins[0].network, twins[0].plan
        elif option.proposal.changed:
            self._fit(candidate)
        self.candidates.append(candidate)
        return candidate

    def _fit(self, candidate: Candidate) -> None:
        proposal, teacher = candidate.proposal, self.teacher.limited_to(candidate.proposal.changed)
        if (kept := self._kept("fit", candidate.key())).layout is None:
            settings = SMALL_MODEL_FIT if teacher.cost.macs <= SMALL_MODEL_MACS else QUICK_FIT
            title = f"{candidate.title}: {proposal.removed} skips go, {proposal.narrowed} blocks narrow"
            with progress_bar(title) as show, torch.no_grad():
                plan, network = fitted(teacher, list(proposal.plan), self.batches, self.fisher, settings, show)
            kept.layout, kept.best = {"plan": as_stored(plan)}, network.state_dict()
            kept.save()
        candidate.plan = from_stored(kept.layout["plan"], teacher)
        candidate.network = blank_student(teacher, candidate.plan)
        candidate.network.load_state_dict(kept.best)
        release_memory()
        if candidate.option.error > 0:
            self.forecast.note_fit(candidate.option, max(1e-3, self._strain(self.bench.outputs_of(candidate.network))))
        point = self.point(candidate)
        log.info("%s: about %s.", candidate.title, self.allowance.in_words(point.sram_kib, point.cycles, point.strain))

    def _measure(self, candidate: Candidate, onnx: Exported, *trained: str) -> None:
        grid = candidate.option.coarseness
        with phase(f"{candidate.title}: quantising and compiling"):
            measured = self.bench.measure(onnx, grid, self._kept("int8", candidate.key(grid, *trained)))
        if candidate is self.original:
            self.allowance.note_int8(self.bench.teacher_outputs, measured.outputs)
        candidate.measured, candidate.strain = measured, self._strain(measured.outputs)
        words = self.allowance.in_words(measured.sram_kib, measured.cycles, candidate.strain)
        log.info("%s: %s.", candidate.title, words)
