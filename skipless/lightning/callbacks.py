"""The methods under their public names, for `Trainer(callbacks=[...])`."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn

from skipless.lightning.adapter import MethodCallback
from skipless.methods.base import Method
from skipless.methods.combining import METHODS


class _Named(MethodCallback):
    kind: ClassVar[type[Method]]

    def __init__(
        self,
        budget: float = 1.0,
        init: str = "auto",
        target: str | None = None,
        example: Tensor | None = None,
        calibration: Iterable[Tensor] | None = None,
        **options: Any,
    ) -> None:
        options |= {"budget": budget, "init": init}
        super().__init__(self.kind(**options), target, example, calibration)


class _Taught(_Named):
    def __init__(self, teacher: nn.Module | None = None, *args: Any, **options: Any) -> None:
        super().__init__(*args, teacher=teacher, **options)


class ResidualDistillation(_Taught):
    """Each stage of a plain student feeds the frozen teacher's remaining stages. Option: `feed_tails`."""

    kind = METHODS["residual-distillation"]


class PhaseOut(_Named):
    """Fades the skips out. Options: `per`, `schedule`, `begin`, `until`, `multiplier`, `rate`, `damping`."""

    kind = METHODS["phase-out"]


class Dirac(_Named):
    """Trains each kernel as the identity plus a normalised rest."""

    kind = METHODS["dirac"]


class RepVGG(_Named):
    """Trains each 3×3 convolution as parallel branches that fold into one. Options: `quantisable`, `merged`."""

    kind = METHODS["repvgg"]


class KD(_Taught):
    """Learns from the teacher's soft labels. Options: `temperature`, `weight`."""

    kind = METHODS["kd"]


class LIT(_Taught):
    """Trains each stage on the teacher's input to it. Options: KD's, `stage_weight`, `until`."""

    kind = METHODS["lit"]


class Tailor(_Taught):
    """Drops the skips one at a time under the teacher's logits. Options: `every`, `until`, `weight`."""

    kind = METHODS["tailor"]


class Cut(_Named):
    """Simply removes the skips."""

    kind = METHODS["cut"]


class NeuralRejuvenation(_Named):
    """Drops dead channels and widens every layer with what they cost.

    Options: `measure`, `threshold`, `by`, `rounds`, `rescale`, `cross`, `score`, `penalty`, `strength`, `regrowth`.
    """

    kind = METHODS["neural-rejuvenation"]


class NetworkSlimming(_Named):
    """Penalises γ, and drops the channels with the least. It has NeuralRejuvenation's options."""

    kind = METHODS["network-slimming"]


class MorphNet(_Named):
    """Penalises γ by its channel's cost, shrinks, then widens. It has NeuralRejuvenation's options."""

    kind = METHODS["morphnet"]


class L1Pruning(_Named):
    """Drops the shortest filters, where the output suffers least. It has NeuralRejuvenation's options."""

    kind = METHODS["l1-pruning"]


class RandomOut(_Named):
    """Restarts the filters that get no gradient. It has NeuralRejuvenation's options."""

    kind = METHODS["random-out"]


class MagnitudePruning(_Named):
    """Holds the smallest weights at zero. Options: `sparsity`, `begin`, `until`."""

    kind = METHODS["magnitude-pruning"]


class DSD(_Named):
    """Dense, sparse, then dense again. It has MagnitudePruning's options."""

    kind = METHODS["dsd"]
