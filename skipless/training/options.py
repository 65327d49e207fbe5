"""What the commands were asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from skipless.constraints import Constraints
from skipless.data.images import Images
from skipless.methods.combining import Spec
from skipless.training import regimes
from skipless.training.clock import Allowance
from skipless.training.cluster import Cluster
from skipless.training.feed import Feed
from skipless.training.shipping import Shipping
from skipless.zoo.models import ModelOptions


@dataclass(frozen=True)
class RunOptions:
    model: ModelOptions
    data: str | None = None
    out: Path | None = None
    allowance: Allowance | None = None  # None: that of the resumed run, else ten minutes.
    resume: bool = False
    seed: int = 0
    flip: bool = True
    methods: tuple[str, ...] = ()
    shipping: Shipping = field(default_factory=Shipping)
    cluster: Cluster = field(default_factory=Cluster)
    batch_size: int | None = None
    budget: float | None = None

    @property
    def specs(self) -> list[Spec]:
        return [(name, {}) for name in self.methods]

    def feed(self, images: Images, mirror: bool, published: bool = False) -> Feed:
        return Feed(images, self.batch_size or regimes.batch_size(images.small, published), self.flip and mirror)


@dataclass(frozen=True)
class DistillOptions(RunOptions):
    max_drop: float = 1.0
    init: str = "teacher"
    finetune: bool = False
    only_these_classes: bool = False
    ignore_labels: bool = False
    max_sram: float | None = None
    drop_gates: bool = False
    keep_gates: bool = False
    command: str = "distill"  # Or "convert", which takes no gradient steps.

    @property
    def constraints(self) -> Constraints:
        return Constraints(self.shipping.target, self.max_sram)
