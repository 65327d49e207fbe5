"""What the commands were asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from skipless.commands.exporter import Exporter
from skipless.data.images import Images
from skipless.methods.combining import Spec
from skipless.targets.limits import TargetLimits
from skipless.training import optimizers
from skipless.training.clock import Duration
from skipless.training.cluster import Cluster
from skipless.training.loader import TrainLoader
from skipless.zoo.models import ModelOptions


@dataclass(frozen=True)
class RunOptions:
    model: ModelOptions
    data: str | None = None
    out: Path | None = None
    duration: Duration | None = None  # None: that of the resumed run, else ten minutes.
    resume: bool = False
    seed: int = 0
    flip: bool = True
    methods: tuple[str, ...] = ()
    exporter: Exporter = field(default_factory=Exporter)
    cluster: Cluster = field(default_factory=Cluster)
    batch_size: int | None = None
    budget: float | None = None

    @property
    def specs(self) -> list[Spec]:
        return [(name, {}) for name in self.methods]

    def loader(self, images: Images, mirror: bool, published: bool = False) -> TrainLoader:
        return TrainLoader(
            images, self.batch_size or optimizers.batch_size(images.small, published), self.flip and mirror
        )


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
    def constraints(self) -> TargetLimits:
        return TargetLimits(self.exporter.target, self.max_sram)
