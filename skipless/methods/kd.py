"""Knowledge distillation (Hinton et al., 2015): the teacher gives nothing but soft labels."""

from dataclasses import dataclass

from skipless.methods.base import Decision, DistillationMethod, Positive, Share, Terms
from skipless.methods.distances import output_distance
from skipless.methods.teacher_runner import ForwardPair


@dataclass(eq=False, kw_only=True)
class KD(DistillationMethod):
    name = "kd"
    decides = frozenset({Decision.OUTPUTS})

    temperature: Positive = 4.0
    weight: Share = 0.9

    def distillation_loss(self, pair: ForwardPair) -> Terms:
        return {"kd": self.weight * output_distance(pair.output, pair.teacher_output, pair.logits, self.temperature)}

    def task_weight(self) -> float:
        return 1 - self.weight
