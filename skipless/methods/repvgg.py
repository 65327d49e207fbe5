"""Structural reparameterisation (Ding et al., 2021), and its quantisation-aware form (Chu et al., 2022)."""

from dataclasses import dataclass

from torch import nn

from skipless.errors import InputError
from skipless.methods.base import Decision, TeacherlessMethod
from skipless.nn.blocks import Unit
from skipless.nn.branches import Branches, MergedBranches
from skipless.nn.norms import new_norm, with_norm


@dataclass(eq=False, kw_only=True)
class RepVGG(TeacherlessMethod):
    name = "repvgg"
    decides = frozenset({Decision.KERNELS})

    quantisable: bool = False
    merged: bool = False

    def check(self) -> None:
        super().check()
        if self.merged and self.quantisable:
            raise InputError(f"{self.name} cannot be both merged and quantisable. Keep one.")

    def suits_muon(self) -> bool:
        return not (self.merged or self.quantisable)  # Their branches have no outputs of their own to measure.

    def reparameterize_conv(self, conv: nn.Conv2d, warm: bool) -> Unit:
        if conv.kernel_size == (1, 1):
            return super().reparameterize_conv(conv, warm)
        if self.merged:
            rescaled, norm = with_norm(conv) if warm else (conv, new_norm(conv))
            return (MergedBranches.equal_to if warm else MergedBranches)(rescaled), norm
        return (Branches.equal_to if warm else Branches)(conv, self.quantisable), None


@dataclass(eq=False, kw_only=True)
class QARepVGG(RepVGG):
    """The option under a name of its own, for the command line."""

    name = "qarepvgg"

    quantisable: bool = True


@dataclass(eq=False, kw_only=True)
class MergedRepVGG(RepVGG):
    """Likewise."""

    name = "merged-repvgg"

    merged: bool = True
