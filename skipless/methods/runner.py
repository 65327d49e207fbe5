"""The life cycle that every way of removing skips shares."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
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
from skipless.methods.part import Decision, MethodContext, Part, Terms
from skipless.methods.reparameterize import calibrate_batch_norm, reinitialise, reparameterize
from skipless.methods.starts import chain_student, cut_student
from skipless.methods.teacher_runner import TeacherRunner
from skipless.nn.copying import standard_copy
from skipless.nn.dirac import DiracConv2d
from skipless.nn.fading import Fade, FadingBlock
from skipless.nn.folding import folded_copy
from skipless.nn.gradients import safe_gradients
from skipless.nn.modes import looks_untrained
from skipless.nn.nonlinearities import Gate
from skipless.rewrite.block_graph import BlockGraph, extract_blocks, no_skips

UNTRAINED = (
    "The teacher is untrained: its BatchNorm layers have seen no data. Load trained weights before fitting or "
    "resuming, or give the callback weights=FILE or teacher=NETWORK."
)
STATISTICS_BATCHES = 16

log = logging.getLogger("skipless")


@dataclass(eq=False, kw_only=True)
class Method(Part):
    """One life cycle: prepare, train, convert.

    student = method.prepare(network, inputs)
    optimiser = AdamW([*student.parameters(), *method.extras.parameters()])
    for step, (x, y) in enumerate(loader):
        method.step(step / len(loader))
        with method.watching(student):
            loss = cross_entropy(student(x), y)
        method.total(loss, y).backward()
        optimiser.step()
        method.stepped((step + 1) / len(loader), [optimiser])
    plain = method.convert(student)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parts: list[Method] = [self]
        self.extras = nn.ModuleList()  # Trained beside the network, and not part of the result.
        self.plan: list[dict[str, Any]] = []  # As it is stored.
        self.logits: bool | None = None  # Whether the outputs are logits; None goes by whether there are labels.
        self.constraints, self.drop_gates = Constraints(), False
        self.bare = False  # Leave a warm start's blocks without BatchNorm, for an optimiser that needs none.
        self.freeze: Callable[[nn.Module], Any] | None = None  # Sets which of a new student's weights may change.
        self._from_teacher = self._padded = self._teacher_untrained = False
        self.terms: Terms = {}  # Of the latest loss, without their gradients.
        self._recalled: dict[str, dict[str, Any]] = {}
        self.has_skips = False  # The student has, for good.
        self._teacher_runner: TeacherRunner | None = None
        self._guard: Any = nullcontext()
        self.check()

    @property
    def warm(self) -> bool:
        return self.init == "teacher"

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def distills(self) -> bool:
        return any(isinstance(part, DistillationMethod) for part in self.parts)

    @property
    def scheduled(self) -> bool:
        return any(part.is_scheduled() for part in self.parts)

    @property
    def keeps_skips(self) -> bool:
        return not any(part.removes_skips for part in self.parts)

    @property
    def resized(self) -> bool:
        return any(part.resizes for part in self.parts)

    @property
    def first_budget(self) -> float:
        """Of the student as it starts."""
        return max(1.0, self.budget) if self.resized else self.budget

    @property
    def can_be_bare(self) -> bool:
        return self.warm and not (self.decider(Decision.SKIPS) or self.decider(Decision.KERNELS))

    def decider(self, choice: Decision) -> Method | None:
        return next((part for part in self.parts if choice in part.decides), None)

    def check(self) -> None:
        keeper = "init='dirac'" if self.init == "dirac" else getattr(self.decider(Decision.SKIPS), "name", None)
        if keeper and self.first_budget < 1:
            raise InputError(
                f"{keeper} keeps the network's layers, so a budget of {self.budget:g} is too low. Give at least 1."
            )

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
        replaces = any(part.starts_from_teacher for part in self.parts)
        self._from_teacher = self.warm and (untrained or (replaces and self.decider(Decision.SKIPS) is None))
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
        facts = {"from_teacher": self._from_teacher, "padded": self._padded, "turn": self.turn}
        return {"init": self.init, "plan": self.plan, "parts": self.states(), **facts}

    def recall(self, layout: dict[str, Any]) -> None:
        self.init, self.plan, self.turn = layout["init"], layout["plan"], layout["turn"]
        self._from_teacher, self._padded = layout["from_teacher"], layout["padded"]
        self._recalled = layout.get("parts", {})

    def states(self) -> dict[str, dict[str, Any]]:
        """The part of the layout that changes in training, such as the widths."""
        return {part.name: state for part in self.parts if (state := part.state())}

    def load_states(self, states: dict[str, dict[str, Any]]) -> None:
        for part in self.parts:
            if part.name in states:
                part.load_state(states[part.name])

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
        narrows = self.decider(Decision.SKIPS) is None and bool(batches or self.plan or self.first_budget < 1)
        source = freeze_dynamic_ops(
            source, batches, dynamic_ops_to_freeze(self.drop_gates) if narrows else (Gate,) * self.drop_gates
        )
        student = self._start(source, batches, report)
        if not self.warm and not looks_untrained(source.model):
            reinitialise(student)
        if not (self.warm and self.bare):
            reparameterize(student, self._reparameterizer().reparameterize_conv, self.warm)
            calibrate_batch_norm(student, [x.to(source.dtype) for x in batches[:STATISTICS_BATCHES]])
        return self._attached(student, source, teacher)

    def step(self, progress: float) -> None:
        """Move the schedules to this share of the run. Call it once before each optimiser step."""
        for part in self.parts:
            part.progress, part.epochs = progress, self.epochs
            part.advance()

    def stepped(self, progress: float, optimisers: Sequence[Optimizer]) -> bool:
        """Call it after each optimiser step. True means that parameters were replaced, in the optimisers too."""
        for part in self.parts:
            part.progress = progress
        return any([part.after_step(optimisers) for part in self.parts])  # noqa: C419 (Each must be called.)

    def end(self) -> None:
        """Bring the schedules to their ends, after a run of the whole length."""
        for part in self.parts:
            part.finish()

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        """Note what `loss` needs of the forward passes in this block."""
        self._guard = safe_gradients(network)
        with (
            self._guard,
            nullcontext() if self._teacher_runner is None else self._teacher_runner.watching(network),
            ExitStack() as stack,
        ):
            for part in self.parts:
                stack.enter_context(part.watch())
            yield

    def loss(self, labels: Tensor | None = None) -> Tensor:
        """The method's own terms for the passes that were just watched."""
        terms = {name: term for part in self.parts for name, term in part.penalty_loss().items()}
        if self._teacher_runner is not None:
            if self._teacher_untrained:
                raise InputError(UNTRAINED)
            passes = list(self._teacher_runner.pairs(labels, self.logits))
            for part, pair in itertools.product(self.parts, passes):
                part.turn = self.turn
                with self._guard:
                    terms |= {
                        name: terms.get(name, 0) + term / len(passes)
                        for name, term in part.distillation_loss(pair).items()
                    }
            self.turn += 1
        self.terms = {name: term.detach() for name, term in terms.items()}
        return sum(terms.values(), torch.zeros(()))

    def total(self, task_loss: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss to step on: the task's, at the weight that the method gives it, and the method's own."""
        task, own = math.prod(part.task_weight() for part in self.parts) * task_loss, self.loss(labels)
        self.terms["task"] = task.detach()
        return task + own

    def logs(self) -> dict[str, Tensor]:
        return {name: value for part in self.parts for name, value in part.metrics().items()}

    def why_unfinished(self, network: nn.Module) -> str | None:
        return _skips_left(network) or next(filter(None, (part.unfinished() for part in self.parts)), None)

    def why_forked(self) -> str | None:
        """Why the network will not be plain even when it is finished."""
        if any(part.forks() for part in self.parts):
            return "cross-attention forks it. Give cross='connected' for a plain one"
        return "its skips stay. Add ResidualDistillation or Cut, or use skipless.convert" if self.has_skips else None

    def convert(self, network: nn.Module) -> nn.Module:
        """A folded copy of the trained network, in eval mode. It is plain unless `why_forked` says otherwise."""
        if reason := self.why_unfinished(network):
            raise InputError(reason)
        return folded_copy(network)

    def to(self, *args: Any, **kwargs: Any) -> None:
        """Move what the method holds outside the network, as `nn.Module.to` does."""
        held = [module for part in self.parts for module in part.held]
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
        kept = written(from_stored(self.plan, source))
        context = MethodContext(student.eval(), source, teacher, self.warm, kept, self.budget, self.constraints)
        places = {path: own for part in self.parts for path, own in part.attach(context).items()}
        for part in self.parts:
            part.after_attach(context, places.values())
        self.load_states(self._recalled)
        self._teacher_runner = TeacherRunner(teacher, places) if self.distills else None
        self.extras = nn.ModuleList(module for part in self.parts for module in part.added)
        return student

    def _teacher(self, network: nn.Module) -> nn.Module:
        given = [
            part.teacher for part in self.parts if isinstance(part, DistillationMethod) and part.teacher is not None
        ]
        return given[0] if given else network

    def _block_graphs(self, network: nn.Module, example: Tensor) -> tuple[BlockGraph, BlockGraph]:
        teacher = self._teacher(network)
        if teacher is network or self._from_teacher:
            return (block_graph := extract_blocks(teacher, example, may_be_plain=True)), block_graph
        return extract_blocks(network, example, may_be_plain=True), extract_blocks(teacher, example, may_be_plain=True)

    def _like(self, network: nn.Module, student: nn.Module) -> nn.Module:
        dtype = next(network.parameters()).dtype
        self.to(dtype)
        modes = {path: module.training for path, module in network.named_modules()}
        for path, module in student.named_modules():  # Parents come first, so new layers take their block's mode.
            if path in modes:
                module.train(modes[path])
        return student.to(dtype)

    def _start(self, source: BlockGraph, batches: list[Tensor], report: Callable[[float], None]) -> nn.Module:
        keeper, budget = self.decider(Decision.SKIPS), self.first_budget
        if not source.nodes and source.original is None:
            if (self.decider(Decision.KERNELS) is None and self.names != ["cut"]) or (keeper and keeper.is_scheduled()):
                raise no_skips(type(source.model).__name__)
            if budget < 1:
                raise InputError("A network without skips keeps its layers. Give a budget of at least 1.")
            return chain_student(source)
        if keeper is not None:
            return keeper.start(source)
        if batches:
            constraints = (
                replace(self.constraints, splits=False) if self.resized else self.constraints
            )  # Groups would tie the widths.
            plan, student = warm_start(source, budget, constraints, batches, report)
            self.plan = as_stored(plan)
            return student
        if budget < 1 and not self.plan:
            self.plan = as_stored(even_plan(source, budget, self.constraints))
        return blank_student(source, from_stored(self.plan, source)) if self.plan else cut_student(source, self._padded)

    def _reparameterizer(self) -> Part:
        own_kernels = (part for part in self.parts if type(part).reparameterize_conv is not Part.reparameterize_conv)
        return self.decider(Decision.KERNELS) or self.decider(Decision.SKIPS) or next(own_kernels, self)


@dataclass(eq=False)
class DistillationMethod(Method):
    """A method with a teacher: by default a frozen copy of the network."""

    teacher: nn.Module | None = field(default=None, repr=False)

    def check(self) -> None:
        super().check()
        if not isinstance(self.teacher, nn.Module | None):
            raise InputError(f"The teacher of {self.name} is {type(self.teacher).__name__}. Give a torch.nn.Module.")


def _skips_left(network: nn.Module) -> str | None:
    fades = [block.fade for block in network.modules() if isinstance(block, FadingBlock)]
    if left := [fade for fade in fades if not fade.done]:
        return (
            f"The network is not plain yet: {len(left)} of its {len(fades)} skips remain (α is as low as "
            f"{min(fade.alpha.min().item() for fade in left):.2f}). Train on to the end of the run, or use a later "
            "checkpoint."
        )
    return None


def undecayed(network: nn.Module) -> set[nn.Parameter]:
    """The parameters that weight decay must leave alone."""
    scales = {scale for conv in network.modules() if isinstance(conv, DiracConv2d) for scale in (conv.a, conv.b)}
    return scales | {alpha for fade in network.modules() if isinstance(fade, Fade) for alpha in fade.parameters()}
