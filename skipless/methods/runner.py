"""The life cycle that all methods share: prepare a student, train it, convert it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipless.compress.allocation import Constraints, even_plan
from skipless.compress.calibration import calibration_batches
from skipless.compress.dynamic_ops import freeze_dynamic_ops
from skipless.compress.plan import as_stored, blank_student, from_stored, written
from skipless.compress.warm_start import dynamic_ops_to_freeze, warm_start
from skipless.errors import InputError
from skipless.methods.base import Decision, DistillationMethod, Method, MethodContext, Terms
from skipless.methods.reparameterize import add_biases, calibrate_batch_norm, reinitialise, reparameterize
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.methods.starts import chain_student, cut_student
from skipless.methods.teacher_runner import TeacherRunner
from skipless.nn.copying import standard_copy
from skipless.nn.fading import CrossFade, FadingBlock
from skipless.nn.folding import folded_copy
from skipless.nn.gradients import safe_gradients
from skipless.nn.modes import looks_untrained
from skipless.nn.nonlinearities import Gate
from skipless.progress import log
from skipless.rewrite.block_graph import BlockGraph, extract_blocks, no_skips
from skipless.rewrite.scope import Scope
from skipless.serialization import migrations

UNTRAINED = (
    "The teacher is untrained: its BatchNorm layers have seen no data. Load trained weights before fitting or "
    "resuming, or give the callback weights=FILE or teacher=NETWORK."
)
STATISTICS_BATCHES = 16


class MethodRunner:
    """Calls the hooks of one or several methods, which `combine` has checked against each other."""

    def __init__(self, methods: list[Method], budget: float, init: str) -> None:
        self.given, self.budget, self.init = methods, budget, init
        self._guide = ResidualDistillation()
        # Whether a warm start learns by the default's loss, as none of the methods brings a teacher.
        self.guided = any(method.wants_teacher() for method in methods) and not _any_distills(methods)
        self._own_layers = False  # A stored student has them, though a new one would not.
        self.turn = 0  # The losses taken so far.
        self.epochs: float | None = None  # The run's length, where it is known in epochs.
        self.extras = nn.ModuleList()  # Trained beside the network, and not part of the result.
        self.plan: list[dict[str, Any]] = []  # As it is stored.
        self.logits: bool | None = None  # Whether the outputs are logits; None goes by whether there are labels.
        self.constraints, self.drop_gates = Constraints(), False
        self.only: tuple[str, ...] = ()  # Patterns for the blocks whose skips are to go, if not all.
        self.bare = False  # A warm start trains in eval mode, with only the BatchNorm layers that a method asks for.
        self.freeze: Callable[[nn.Module], Any] | None = None  # Sets which of a new student's weights may change.
        self._from_teacher = self._padded = self._teacher_untrained = False
        self.terms: Terms = {}  # Of the latest loss, without their gradients.
        self._recalled: dict[str, dict[str, Any]] = {}
        self.has_skips = False  # The student has, for good.
        self._teacher_runner: TeacherRunner | None = None
        self._guard: Any = nullcontext()
        if init != "auto" or not any(method.fades_to_warm_start() for method in methods):
            self._check_budget()

    def _check_budget(self) -> None:
        keeper = "`init='dirac'`" if self.init == "dirac" else getattr(self.keeper, "name", None)
        if keeper and self.first_budget < 1:
            raise InputError(
                f"{keeper} keeps the network's layers, so a budget of {self.budget:g} is too low. Give at least 1."
            )

    @property
    def methods(self) -> list[Method]:
        return [*self.given, self._guide] if self.guided and self.warm else self.given

    @property
    def keeper(self) -> Method | None:
        """The method that keeps the network's own layers, where others would start from narrowed ones."""
        decider = self.decider(Decision.SKIPS)
        return None if decider and decider.fades_to_warm_start() and self.warm and not self._own_layers else decider

    @property
    def warm(self) -> bool:
        return self.init == "teacher"

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.given]

    @property
    def distills(self) -> bool:
        return _any_distills(self.methods)

    @property
    def matches_blocks(self) -> bool:
        return any(method.matches_blocks for method in self.methods)

    @property
    def scheduled(self) -> bool:
        return any(method.is_scheduled() for method in self.methods)

    @property
    def keeps_skips(self) -> bool:
        return not any(method.removes_skips for method in self.methods)

    @property
    def resized(self) -> bool:
        return any(method.resizes for method in self.methods)

    @property
    def first_budget(self) -> float:
        """That the student is planned for. Only a warm start is resized from about the budget, not from full size."""
        fitted = self.warm and self.keeper is None and not self.keeps_skips
        return max(1.0, self.budget) if self.resized and not fitted else self.budget

    @property
    def can_be_bare(self) -> bool:
        return self.warm and self.distills and not self.keeper and all(method.suits_muon() for method in self.methods)

    def decider(self, decision: Decision) -> Method | None:
        return next((method for method in self.methods if decision in method.decides), None)

    def prepare(self, network: nn.Module, inputs: Iterable[Tensor]) -> nn.Module:
        """The network to train. `network` is left as it is; `inputs` are batches of what it takes."""
        teacher, untrained = self._teacher(network), looks_untrained(network)
        if (self.distills or self.warm) and looks_untrained(teacher):
            raise InputError(
                UNTRAINED if self.distills else "The network is untrained. Load weights, or drop init='teacher'."
            )
        if self.init == "auto":
            self.init = "random" if untrained and not (self.distills and self.first_budget < 1) else "teacher"
            log.info("skipless: the network looks %s, so init=%r.", "untrained" if untrained else "trained", self.init)
            self._check_budget()
        self._from_teacher = self.warm and (untrained or (self.matches_blocks and self.keeper is None))
        first = next(batches := iter(inputs), None)
        if first is None:
            raise InputError("There are no inputs to prepare the network on. Give at least one batch.")
        return self._like(network, self._student(network, first, itertools.chain([first], batches)))

    def try_on(self, network: nn.Module, example: Tensor) -> None:
        """Raise what `prepare` would about the architecture, in a moment and with no data."""
        with torch.random.fork_rng([]):
            self._student(network, example, None)
        self.plan = []

    def layout(self) -> dict[str, Any]:
        """What `prepare` decided and how far the run is, in plain values, to be stored with the weights."""
        facts: dict[str, Any] = {"from_teacher": self._from_teacher, "padded": self._padded, "turn": self.turn}
        facts |= {"guided": self.guided, "bare": self.bare, "only": list(self.only)}
        return {"init": self.init, "plan": self.plan, "parts": self.states(), **facts}

    def recall(self, layout: dict[str, Any]) -> None:
        layout = migrations.layout(layout)
        self.init, self.plan, self.turn = layout["init"], layout["plan"], layout["turn"]
        self.only = tuple(layout["only"])
        self._from_teacher, self._padded = layout["from_teacher"], layout["padded"]
        self._recalled, self.guided, self._own_layers = layout["parts"], layout["guided"], not self.plan
        had_muon = self.bare and not (self.decider(Decision.SKIPS) or self.decider(Decision.KERNELS))
        self.bare = had_muon if layout["bare"] is None else layout["bare"]

    def states(self) -> dict[str, dict[str, Any]]:
        """The part of the layout that changes in training, such as the widths."""
        return {method.name: state for method in self.methods if (state := method.state())}

    def load_states(self, states: dict[str, dict[str, Any]]) -> None:
        for method in self.methods:
            if method.name in states:
                method.load_state(states[method.name])

    def restore(self, network: nn.Module, example: Tensor, layout: dict[str, Any]) -> nn.Module:
        """As `prepare`, to an earlier layout and with placeholder weights."""
        self.recall(layout)
        self._teacher_untrained = looks_untrained(self._teacher(network))  # No fault until there is a loss to compute.
        return self._like(network, self._student(network, example, None))

    def build(
        self,
        source: BlockGraph,
        teacher: BlockGraph,
        inputs: Iterable[Tensor] | None,
        report: Callable[[float], None] = lambda _: None,
    ) -> nn.Module:
        """`prepare` for networks that are already taken apart; without `inputs`, `restore`."""
        batches = calibration_batches(source, inputs) if self.warm and inputs is not None else []
        self.guided &= bool(source.nodes)
        narrows = self.keeper is None and bool(batches or self.plan or self.first_budget < 1)
        source = freeze_dynamic_ops(
            source, batches, dynamic_ops_to_freeze(self.drop_gates) if narrows else (Gate,) * self.drop_gates
        )
        student = self._start(source, batches, report)
        if not self.warm and not looks_untrained(source.model):
            reinitialise(student)
        if not (self.warm and self.bare) or self.decider(Decision.KERNELS):
            reparameterize(student, self._reparameterizer().reparameterize_conv, self.warm)
            if self.bare:
                add_biases(student)
            calibrate_batch_norm(student, [x.to(source.dtype) for x in batches[:STATISTICS_BATCHES]])
        return self._attached(student, source, teacher)

    def step(self, progress: float) -> None:
        """Move the schedules to this share of the run. Call it once before each optimiser step."""
        for method in self.methods:
            method.progress, method.epochs = progress, self.epochs
            method.advance()

    def stepped(self, progress: float, optimisers: Sequence[Optimizer]) -> bool:
        """Call it after each optimiser step. True means that parameters were replaced, in the optimisers too."""
        for method in self.methods:
            method.progress = progress
        return any([method.after_step(optimisers) for method in self.methods])  # noqa: C419 (Each must be called.)

    def end_epoch(self) -> None:
        for method in self.methods:
            method.after_epoch()

    def end(self) -> None:
        """Bring the schedules to their ends, after a run of the whole length."""
        for method in self.methods:
            method.finish()

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        """Note what `loss` needs of the forward passes in this block."""
        self._guard = safe_gradients(network)
        with (
            self._guard,
            nullcontext() if self._teacher_runner is None else self._teacher_runner.watching(network),
            ExitStack() as stack,
        ):
            for method in self.methods:
                stack.enter_context(method.watch())
            yield

    def penalties(self) -> Terms:
        return {name: term for method in self.methods for name, term in method.penalty_loss().items()}

    def loss(self, labels: Tensor | None = None) -> Tensor:
        """The method's own terms for the passes that were just watched."""
        terms = self.penalties()
        if self._teacher_runner is not None:
            if self._teacher_untrained:
                raise InputError(UNTRAINED)
            passes = list(self._teacher_runner.pairs(labels, self.logits))
            for method, pair in itertools.product(self.methods, passes):
                method.turn = self.turn
                with self._guard:
                    terms |= {
                        name: terms.get(name, 0) + term / len(passes)
                        for name, term in method.distillation_loss(pair).items()
                    }
            self.turn += 1
        self.terms = {name: term.detach() for name, term in terms.items()}
        return sum(terms.values(), torch.zeros(()))

    def total(self, task_loss: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss to step on: the task's, at the weight that the method gives it, and the method's own."""
        task, own = math.prod(method.task_weight() for method in self.methods) * task_loss, self.loss(labels)
        self.terms["task"] = task.detach()
        return task + own

    def logs(self) -> dict[str, Tensor]:
        return {name: value for method in self.methods for name, value in method.metrics().items()}

    def why_unfinished(self, network: nn.Module) -> str | None:
        return _skips_left(network) or next(filter(None, (method.unfinished() for method in self.methods)), None)

    def why_forked(self) -> str | None:
        """Why the network will not be plain even when it is finished."""
        if any(method.forks() for method in self.methods):
            return "cross-attention forks it. Give cross='connected' for a plain one"
        return "its skips stay. Add ResidualDistillation or Cut, or use skipless.convert" if self.has_skips else None

    def convert(self, network: nn.Module) -> nn.Module:
        """A folded copy of the trained network, in eval mode. It is plain unless `why_forked` says otherwise."""
        if reason := self.why_unfinished(network):
            raise InputError(reason)
        return folded_copy(network)

    def with_extras(self, network: nn.Module) -> nn.ModuleDict:
        return nn.ModuleDict({"network": network, "extras": self.extras})

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Move what the method holds outside the network, as `nn.Module.to` does."""
        held = [module for method in self.methods for module in method.held]
        for module in (self.extras, *held, *([self._teacher_runner.whole] if self._teacher_runner else [])):
            module.to(*args, **kwargs)

    def _student(self, network: nn.Module, example: Tensor, inputs: Iterable[Tensor] | None) -> nn.Module:
        source, teacher = self._block_graphs(network, example)
        self.has_skips = self.keeps_skips and bool(source.nodes)
        if not self.has_skips:
            return self.build(source, teacher, inputs)
        if self.first_budget < 1:
            raise InputError(
                f"{self.names[0]} alone keeps the network's layers, so a budget of {self.budget:g} is too low. Give at "
                "least 1, or add residual-distillation."
            )
        student = standard_copy(network).to(source.dtype)
        if not self.warm and not looks_untrained(network):
            reinitialise(student)
        return self._attached(student, source, teacher)

    def _attached(self, student: nn.Module, source: BlockGraph, teacher: BlockGraph) -> nn.Module:
        if self.freeze is not None:
            self.freeze(student)
        self.block_plans = from_stored(self.plan, source)
        kept = written(self.block_plans)
        context = MethodContext(student.eval(), source, teacher, self.warm, kept, self.budget, self.constraints)
        places = {path: own for method in self.methods for path, own in method.attach(context).items()}
        for method in self.methods:
            method.after_attach(context, places.values())
        self.load_states(self._recalled)
        self._teacher_runner = TeacherRunner(teacher, places) if self.distills else None
        self.extras = nn.ModuleList(module for method in self.methods for module in method.added)
        return student

    def _teacher(self, network: nn.Module) -> nn.Module:
        given = [
            method.teacher
            for method in self.methods
            if isinstance(method, DistillationMethod) and method.teacher is not None
        ]
        return given[0] if given else network

    def _block_graphs(self, network: nn.Module, example: Tensor) -> tuple[BlockGraph, BlockGraph]:
        teacher = self._teacher(network)
        blocks = extract_blocks(teacher, example, True, scope := Scope(self.only))
        return blocks if teacher is network or self._from_teacher else extract_blocks(
            network, example, True, scope
        ), blocks

    def _like(self, network: nn.Module, student: nn.Module) -> nn.Module:
        dtype = next(network.parameters()).dtype
        self.to(dtype)
        modes = {path: module.training for path, module in network.named_modules()}
        for path, module in student.named_modules():  # Parents come first, so new layers take their block's mode.
            if path in modes:
                module.train(modes[path])
        return student.to(dtype)

    def _start(self, source: BlockGraph, batches: list[Tensor], report: Callable[[float], None]) -> nn.Module:
        fader, budget = self.decider(Decision.SKIPS), self.first_budget
        if not source.nodes and source.original is None:
            changes_kernels = self.decider(Decision.KERNELS) or all(method.accepts_plain for method in self.given)
            if not changes_kernels or (fader and fader.is_scheduled()):
                raise no_skips(type(source.model).__name__)
            if budget < 1:
                raise InputError("A network without skips keeps its layers. Give a budget of at least 1.")
            return chain_student(source)
        if self.keeper is not None:
            return self.keeper.start(source)
        student = self._plain_start(source, batches, report)
        return student if fader is None else fader.around(source, from_stored(self.plan, source), student)

    def _plain_start(self, source: BlockGraph, batches: list[Tensor], report: Callable[[float], None]) -> nn.Module:
        budget = self.first_budget
        # Groups would tie the widths that resizing changes.
        constraints = replace(self.constraints, split_peak=0) if self.resized else self.constraints
        if batches:
            spare = max(method.spare_width() for method in self.methods)
            plan, student = warm_start(source, budget, constraints, batches, report, spare)
            self.plan = as_stored(plan)
            return student
        if budget < 1 and not self.plan:
            self.plan = as_stored(even_plan(source, budget, constraints))
        return blank_student(source, from_stored(self.plan, source)) if self.plan else cut_student(source, self._padded)

    def _reparameterizer(self) -> Method:
        own_kernels = (
            method for method in self.methods if type(method).reparameterize_conv is not Method.reparameterize_conv
        )
        return self.decider(Decision.KERNELS) or self.decider(Decision.SKIPS) or next(own_kernels, self.methods[0])


def _any_distills(methods: list[Method]) -> bool:
    return any(isinstance(method, DistillationMethod) for method in methods)


def _skips_left(network: nn.Module) -> str | None:
    fades = [block.fade for block in network.modules() if isinstance(block, FadingBlock | CrossFade)]
    if left := [fade for fade in fades if not fade.done]:
        return (
            f"The network is not plain yet: {len(left)} of its {len(fades)} skips remain (α is as low as "
            f"{min(fade.alpha.min().item() for fade in left):.2f}). Train on to the end of the run, or use a later "
            "checkpoint."
        )
    return None
