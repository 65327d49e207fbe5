"""A callback for each method, for `Trainer(callbacks=[...])`. Each takes its method's options and the adapter's."""

from dataclasses import dataclass

from skipless.lightning.adapter import MethodCallback
from skipless.methods import cut, dirac, kd, lit, masking, phase_out, repvgg, residual_distillation, resizing, tailor


@dataclass(eq=False)
class ResidualDistillation(MethodCallback, residual_distillation.ResidualDistillation):
    """Narrows each block to a plain one, and teaches it by the network's own blocks."""


@dataclass(eq=False)
class PhaseOut(MethodCallback, phase_out.PhaseOut):
    """Fades each block into a plain one over the run."""


@dataclass(eq=False)
class PublishedPhaseOut(MethodCallback, phase_out.PublishedPhaseOut):
    """Fades each skip out, and keeps the network's own layers."""


@dataclass(eq=False)
class Dirac(MethodCallback, dirac.Dirac):
    """Trains a plain network with the identity inside each kernel."""


@dataclass(eq=False)
class RepVGG(MethodCallback, repvgg.RepVGG):
    """Trains each convolution as parallel branches, which fold into one."""


@dataclass(eq=False)
class QARepVGG(MethodCallback, repvgg.QARepVGG):
    """RepVGG in the form that quantises well."""


@dataclass(eq=False)
class MergedRepVGG(MethodCallback, repvgg.MergedRepVGG):
    """RepVGG with the branches summed into one kernel at each step."""


@dataclass(eq=False)
class KD(MethodCallback, kd.KD):
    """Knowledge distillation: learns from the teacher's outputs alone."""


@dataclass(eq=False)
class LIT(MethodCallback, lit.LIT):
    """Gives each stage the teacher's input to it, and matches its output."""


@dataclass(eq=False)
class Tailor(MethodCallback, tailor.Tailor):
    """Removes one skip every few epochs, under the teacher's logits."""


@dataclass(eq=False)
class Cut(MethodCallback, cut.Cut):
    """Removes the skips at once."""


@dataclass(eq=False)
class NeuralRejuvenation(MethodCallback, resizing.NeuralRejuvenation):
    """Drops weak channels, and spends what is freed on new ones."""


@dataclass(eq=False)
class NetworkSlimming(MethodCallback, resizing.NetworkSlimming):
    """Drops the channels whose BatchNorm scale a penalty has shrunk."""


@dataclass(eq=False)
class MorphNet(MethodCallback, resizing.MorphNet):
    """Shrinks layers by their cost, and widens all again."""


@dataclass(eq=False)
class L1Pruning(MethodCallback, resizing.L1Pruning):
    """Drops the filters of least length."""


@dataclass(eq=False)
class RandomOut(MethodCallback, resizing.RandomOut):
    """Draws the filters with the least gradient anew."""


@dataclass(eq=False)
class MagnitudePruning(MethodCallback, masking.MagnitudePruning):
    """Holds each layer's smallest weights at zero."""


@dataclass(eq=False)
class DSD(MethodCallback, masking.DSD):
    """Dense, sparse, then dense training again."""
