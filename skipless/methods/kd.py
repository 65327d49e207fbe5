"""Knowledge distillation (Hinton et al., 2015): the teacher gives nothing but soft labels."""

from dataclasses import dataclass

from skipless.methods.base import Taught
from skipless.methods.distances import output_distance
from skipless.methods.part import Choice, Positive, Share, Terms
from skipless.methods.teaching import Seen


@dataclass(eq=False, kw_only=True)
class KD(Taught):
    name = "kd"
    makes = frozenset({Choice.OUTPUTS})

    temperature: Positive = 4.0
    weight: Share = 0.9

    def lesson(self, seen: Seen) -> Terms:
        return {"kd": self.weight * output_distance(seen.output, seen.answer, seen.logits, self.temperature)}

    def task_share(self) -> float:
        return 1 - self.weight
