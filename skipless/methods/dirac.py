"""Dirac parametrisation (Zagoruyko and Komodakis, 2017): the identity lives inside each kernel."""

from dataclasses import dataclass

from torch import nn

from skipless.methods.base import Decision, TeacherlessMethod
from skipless.nn.blocks import Unit
from skipless.nn.dirac import DiracConv2d
from skipless.nn.norms import new_norm, with_norm


@dataclass(eq=False, kw_only=True)
class Dirac(TeacherlessMethod):
    name = "dirac"
    decides = frozenset({Decision.KERNELS})

    def reparameterize_conv(self, conv: nn.Conv2d, warm: bool) -> Unit:
        if not warm:
            return DiracConv2d(conv), new_norm(conv)
        rescaled, norm = with_norm(conv)
        return DiracConv2d.equal_to(rescaled), norm
