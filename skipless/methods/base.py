"""A method is its options and these hooks. `MethodRunner` calls them."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.optim import Optimizer

from skipless.compress.allocation import Constraints
from skipless.compress.plan import Plan
from skipless.errors import InputError
from skipless.methods.reparameterize import normalised
from skipless.methods.teacher_runner import BlockMap, ForwardPair
from skipless.nn.blocks import Unit
from skipless.nn.dirac import DiracConv2d
from skipless.nn.fading import Fade
from skipless.rewrite.block_graph import BlockGraph

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Init = Literal["auto", "teacher", "random", "dirac"]
Terms = dict[str, Tensor]  # What is added to the loss, under the names that it is logged by.
_LOOP_CALLS = {"prepare", "extras", "step", "watching", "loss", "total", "stepped", "logs", "terms", "convert"}


class Decision(Enum):
    """Two methods that make the same decision cannot be combined."""

    SKIPS = "when the skips go"
    KERNELS = "how the convolutions are trained"
    OUTPUTS = "how the teacher's outputs weigh against the task's loss"


@dataclass(frozen=True)
class MethodContext:
    student: nn.Module
    source: BlockGraph  # What the student was made from.
    teacher: BlockGraph
    warm: bool
    written: dict[str, tuple[int, ...]]  # The teacher's channels that a block gives out, if not all.
    budget: float
    constraints: Constraints


@dataclass(eq=False)
class Method:
    """The fields are a method's options, and their annotations are checked."""

    name: ClassVar[str]
    decides: ClassVar[frozenset[Decision]] = frozenset()
    matches_blocks: ClassVar[bool] = False  # From a warm start of the teacher, each block learns the teacher's.
    accepts_plain: ClassVar[bool] = False  # It may be given a network that has no skips.
    removes_skips: ClassVar[bool] = True
    resizes: ClassVar[bool] = False  # It meets the budget itself, from a student that is larger.
    needs_end: ClassVar[bool] = False  # It has nothing to deliver unless it knows how long the run is.

    budget: Positive = 1.0
    init: Init = "auto"

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        for name, value in self.options().items():
            try:
                setattr(self, name, TypeAdapter(hints[name]).validate_python(value))
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input should be", "Give", 1)
                raise InputError(f"{self.name} cannot take {name}={value!r}. {reason}.") from None
        self.added = nn.ModuleList()  # Trained beside the network.
        self.held: list[nn.Module] = []  # Parts of the teacher.
        self.progress, self.turn = 0.0, 0  # The share of the run that is done, and the losses taken so far.
        self.epochs: float | None = None  # The run's length, where it is known in epochs.
        self.check()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """In a loop of your own, one method can stand for `combine(method)`."""
            if name not in _LOOP_CALLS:
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            return getattr(self._alone, name)

    @cached_property
    def _alone(self) -> Any:
        from skipless.methods.combining import combine

        return combine(self)

    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "teacher"}

    def check(self) -> None:
        """Raise if the options contradict each other."""

    def check_beside(self, other: Method) -> None:
        """Raise if the two cannot work together, for a reason other than a shared Decision."""

    def start(self, source: BlockGraph) -> nn.Module:
        """For Decision.SKIPS: the student, with the weights of `source`."""
        raise NotImplementedError

    def fades_to_warm_start(self) -> bool:
        """For Decision.SKIPS: whether, from trained weights, `around` makes the student in the place of `start`."""
        return False

    def around(self, source: BlockGraph, plan: Plan, fitted: nn.Module) -> nn.Module:
        """The student, made of `source` and its warm start."""
        raise NotImplementedError

    def wants_teacher(self) -> bool:
        """Whether a warm start learns by the default's loss, if no other method brings a teacher."""
        return False

    def spare_width(self) -> float:
        """By what share a warm start's hidden layers are to be wider than the budget allows."""
        return 0.0

    def suits_muon(self) -> bool:
        """Whether a warm start can train in eval mode, by StandardisedMuon."""
        return True

    def reparameterize_conv(self, conv: nn.Conv2d, warm: bool) -> Unit:
        """What a block's convolution trains as."""
        return normalised(conv, warm)

    def attach(self, context: MethodContext) -> BlockMap:
        """Get ready to train this student, and name the blocks whose outputs `distillation_loss` needs."""
        return {}

    def after_attach(self, context: MethodContext, watched: Collection[str]) -> None:
        """After all have attached. `watched` are the student's blocks whose outputs some method needs."""

    def watch(self) -> AbstractContextManager[Any]:
        """Around the student's forward passes."""
        return nullcontext()

    def advance(self) -> None:
        """Called before each optimiser step, with `progress` set."""

    def after_step(self, optimisers: Sequence[Optimizer]) -> bool:
        """Called after each optimiser step, with `progress` set. True means that it has replaced parameters."""
        return False

    def after_epoch(self) -> None:
        """Called by the callbacks. What `state` does not hold must go here, for a resumed run to be the same."""

    def finish(self) -> None:
        """The run has had its whole length."""

    def penalty_loss(self) -> Terms:
        """Losses that need no data."""
        return {}

    def distillation_loss(self, pair: ForwardPair) -> Terms:
        """Losses that need the teacher."""
        return {}

    def task_weight(self) -> float:
        """The weight of the task's own loss."""
        return 1.0

    def metrics(self) -> dict[str, Tensor]:
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold beside the weights, in plain values."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Go back to that, before the weights are loaded."""

    def unfinished(self) -> str | None:
        """Why the student cannot be delivered yet."""
        return None

    def forks(self) -> bool:
        """Whether it has put forks into the student."""
        return False

    def is_scheduled(self) -> bool:
        """Whether it needs to know how much of the run is done."""
        return False


@dataclass(eq=False, kw_only=True)
class TeacherlessMethod(Method):
    """Its paper has no teacher. From trained weights it gets one all the same, unless it is to be as `published`."""

    published: bool = False

    def wants_teacher(self) -> bool:
        return not self.published


@dataclass(eq=False)
class _HasTeacher:
    teacher: nn.Module | None = field(default=None, repr=False)


@dataclass(eq=False)
class DistillationMethod(Method, _HasTeacher):
    """A method whose first argument is a teacher: by default a frozen copy of the network."""

    def check(self) -> None:
        if not isinstance(self.teacher, nn.Module | None):
            raise InputError(f"The teacher of {self.name} is {type(self.teacher).__name__}. Give a torch.nn.Module.")


def undecayed(network: nn.Module) -> set[nn.Parameter]:
    """The parameters that weight decay must leave alone."""
    scales = {scale for conv in network.modules() if isinstance(conv, DiracConv2d) for scale in (conv.a, conv.b)}
    return scales | {alpha for fade in network.modules() if isinstance(fade, Fade) for alpha in fade.parameters()}
