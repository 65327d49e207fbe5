"""From a teacher and a budget to the network to deliver: the one search behind `convert` and `distill`."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from skipless.catalogue import BLOCKLESS_METHOD, DEFAULT_METHOD
from skipless.compress.allocation import feasible
from skipless.compress.calibration import check_enough
from skipless.compress.dynamic_ops import freeze_dynamic_ops
from skipless.compress.plan import Plan, from_stored
from skipless.compress.ratios import TRAINED_EXPONENTS, UNTRAINED_EXPONENTS, cheapest
from skipless.compress.warm_start import dynamic_ops_to_freeze
from skipless.config import Budget, TrainConfig
from skipless.data.images import Splits
from skipless.errors import InputError
from skipless.methods.combining import combine, from_names
from skipless.nn.modes import tensors_in
from skipless.progress import log
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.rewrite.exact import exact_network
from skipless.rewrite.scope import Scope
from skipless.student import SearchContext, Student
from skipless.targets.limits import TargetLimits
from skipless.targets.target import Target
from skipless.tasks import Score, task_for
from skipless.training.checkpoint import Checkpoint
from skipless.training.clock import Elapsed
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import Run

if TYPE_CHECKING:
    from skipless.training.cluster import Cluster

FIRST_SHARE = 0.6  # Of what is left of the duration, for each size but the last.


def with_default_method(config: TrainConfig) -> TrainConfig:
    """It is added to the published recipe, and to methods that say how to reclaim capacity but not how to be plain."""
    keeps_skips = from_names(config.methods).keeps_skips
    if keeps_skips or (config.init == "dirac" and DEFAULT_METHOD not in config.methods):
        return replace(config, methods=(*config.methods, DEFAULT_METHOD))
    return config


class Job:
    """A teacher and what is asked of it. Making one raises all that can be known to fail, before anything is slow."""

    def __init__(
        self,
        teacher: nn.Module,
        example: Tensor,
        budget: Budget,
        config: TrainConfig,
        target: Target | None,
        has_data: bool,
    ) -> None:
        self.budget, self.config = budget, with_default_method(config)
        self.method = from_names(self.config.methods, init=config.init, budget=budget.ratio or 1.0)
        self.limits = TargetLimits(target, budget.max_sram)
        self.teacher, self.constraints = (
            extract_blocks(teacher, example, scope=Scope(budget.only)),
            self.limits.constraints,
        )
        self.task = task_for(tensors_in(self.teacher.model(self.teacher.example())))
        self.exact, network = self.limits.try_exact(self.teacher, budget.ratio, budget.drop_gates)
        # It can be many times the teacher's size, so it is kept only if it is sure to be the result.
        self.exact_network = network if not has_data or self.exact_suffices else None
        if not self.teacher.nodes:
            self._check_blockless()
        if self.must_narrow and not has_data:
            cause = self.exact.obstacle or f"The exact conversion costs {self.exact.ratio:.2f} times the teacher."
            raise InputError(
                f"{cause} A narrowed network needs images. Give a few hundred as `data`; they need no labels."
            )
        if self.must_narrow and ((budget.ratio or 1) < 1 or not self.keeps_layers):
            self.constraints = self.limits.constraints_for(self.outline(), budget.ratio or self.exact.last_resort)
        if self.must_narrow and self.method.resized:
            combine(self.method).build(self.teacher, self.teacher, None)

    @property
    def keeps_layers(self) -> bool:
        """Whether the student has the teacher's own layers, whatever the budget above 1."""
        return not self.method.warm or self.method.keeper is not None

    @property
    def must_narrow(self) -> bool:
        return not self.exact.fits(self.budget.ratio or math.inf)

    @property
    def searches(self) -> bool:
        """Whether the size is left to the limit on accuracy."""
        return self.budget.ratio is None and not self.keeps_layers

    def outline(self) -> BlockGraph:
        """The teacher as a narrowed student is planned on it."""
        return freeze_dynamic_ops(self.teacher, [], dynamic_ops_to_freeze(self.budget.drop_gates))

    def check_data(self, splits: Splits) -> None:
        verifies = self.searches and self.task.can_verify(len(splits.val), self.budget.max_drop)
        if (self.must_narrow or verifies) and not self.keeps_layers:
            check_enough([pixels for pixels, _ in splits.train.part(slice(256)).batches()])

    @property
    def exact_suffices(self) -> bool:
        return not self.keeps_layers and self.exact.fits(self.budget.ratio or 1.0)

    def _check_blockless(self) -> None:
        drops_gates = self.budget.drop_gates and self.teacher.gates
        too_low = (self.budget.ratio or math.inf) < min(self.exact.ratio, 1 if drops_gates else math.inf)
        if self.keeps_layers or too_low or (self.exact.obstacle and not drops_gates):
            raise InputError(
                f"{self.exact.obstacle or ''} The model folds into a plain network of {self.exact.ratio:.2f} times its "
                "cost, so there is nothing to train or narrow. Drop `budget`, `max_sram`, `init` and `method`.".strip()
            )
        if all(method.matches_blocks for method in self.method.given):
            self.config = replace(self.config, methods=(BLOCKLESS_METHOD,))


@dataclass
class Selection:
    network: nn.Module
    why_exact: str | None = None  # If it is the exact conversion.
    plan: Plan = field(default_factory=list)
    score: Score | None = None  # On the validation images.
    tried: dict[str, Checkpoint] = field(default_factory=dict)  # Each student's, by its title.


def run(job: Job, splits: Splits | None, may_mirror: bool, folder: Run, cluster: Cluster | None = None) -> Selection:
    """The cheapest student that meets the budget, or else the exact conversion."""
    budget, exact = job.budget, job.exact

    def exactly(reason: str, tried: dict[str, Checkpoint] | None = None) -> Selection:
        network, job.exact_network = job.exact_network, None
        return Selection(exact_network(job.teacher) if network is None else network, reason, tried=tried or {})

    if splits is None:
        return exactly("There were no images.")
    if job.exact_suffices:
        return exactly("The exact conversion fits the budget, so no training was done.")
    blind = job.searches and not job.task.can_verify(len(splits.val), budget.max_drop)
    if blind and exact.obstacle is None:
        few = f"{len(splits.val)} held-out images are too few to show a loss within {budget.max_drop:g} points"
        return exactly(f"{few}, so this is the exact conversion and no training was done.")
    if job.searches:
        exponents = () if blind else TRAINED_EXPONENTS if folder.duration.amount else UNTRAINED_EXPONENTS
        ratios = feasible(job.outline(), exact.candidate_ratios(exponents), job.constraints)
    else:
        ratios = [min(budget.ratio or 1.0, 1.0 if job.keeps_layers else math.inf)]
    loader = TrainLoader.of(splits.train, job.config, may_mirror)
    context = SearchContext(
        job.teacher,
        job.task,
        job.config,
        job.constraints,
        budget.drop_gates,
        loader,
        splits.val or splits.train,
        folder,
        cluster,
    )
    students = {ratio: Student(context, ratio) for ratio in ratios}

    def passes(ratio: float) -> bool:
        student, last = students[ratio], ratio == ratios[-1]
        elsewhere = sum((other.checkpoint.elapsed for other in students.values() if other is not student), Elapsed())
        student.fit(1.0 if last else FIRST_SHARE, elsewhere)
        if last and (not job.searches or exact.obstacle):  # There is nothing to fall back on.
            return True
        assert student.score is not None and student.score.comparison is not None
        if (drop := student.score.comparison.drop_upper_bound) > budget.max_drop:
            log.info("%s may lose %.1f points, more than %g.", student.title, drop, budget.max_drop)
        return drop <= budget.max_drop

    # Training time is best spent on the cheap sizes, in turn; untrained ones can be bisected.
    chosen = next(filter(passes, ratios), None) if folder.duration.amount else cheapest(ratios, passes)
    tried = {student.title: student.checkpoint for student in students.values()}
    if chosen is None:
        within = f"No cheaper student was shown to be within `max_drop={budget.max_drop:g}`"
        return exactly(f"{within}, so this is the exact conversion.", tried)
    student = students[chosen]
    plan = from_stored((student.checkpoint.layout or {})["plan"], job.teacher)
    return Selection(student.best(), None, plan, student.score, tried)
