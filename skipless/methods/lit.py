"""LIT (Koratana et al., 2019): each student stage gets the teacher's input to it, and must give its output."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import fx

from skipless.graph.trace import computed, readers, section, trace
from skipless.methods.base import MethodContext, Positive, Share, Terms
from skipless.methods.distances import square_error
from skipless.methods.kd import KD
from skipless.methods.teacher_runner import BlockMap, ForwardPair, stage_ends
from skipless.nn.folding import Foldable


@dataclass(eq=False, kw_only=True)
class LIT(KD):
    name = "lit"

    temperature: Positive = 6.0
    weight: Share = 0.95
    stage_weight: Share = 0.25
    until: Share = 0.6  # KD alone fine-tunes from here on.

    def attach(self, context: MethodContext) -> BlockMap:
        places, teacher = stage_ends(context.teacher, context.source, self.name), context.teacher
        if not context.warm:  # The stem and the classifier are the teacher's.
            own, blocks = context.student.state_dict(), tuple(f"{path}." for path in teacher.nodes)
            for name, value in teacher.model.state_dict().items():
                if not name.startswith(blocks) and name in own and own[name].shape == value.shape:
                    own[name].copy_(value)
        graph = trace(context.student, teacher.example(), leaves=(Foldable,))
        nodes = {node.target: _after_in_place(node) for node in computed(graph) if node.op == "call_module"}
        self.ends = list(places)
        self.stages = [section(graph, [nodes[start]], nodes[end]) for start, end in pairwise(places.values())]
        return places

    def distillation_loss(self, pair: ForwardPair) -> Terms:
        if not (share := self._stage_share()):
            return super().distillation_loss(pair)
        # The first stage has the same input in both networks.
        later = [
            stage(pair.teacher_features[path].clone()) for stage, path in zip(self.stages, self.ends, strict=False)
        ]
        maps = zip([pair.features[self.ends[0]], *later], self.ends, strict=True)
        errors = torch.stack([square_error(y, pair.teacher_features[path]) for y, path in maps])
        return {"kd": (1 - share) * super().distillation_loss(pair)["kd"], "stages": share * errors.sum()}

    def task_weight(self) -> float:
        return (1 - self._stage_share()) * super().task_weight()

    def is_scheduled(self) -> bool:
        return True

    def _stage_share(self) -> float:
        return self.stage_weight if self.progress < self.until else 0.0


def _after_in_place(node: fx.Node) -> fx.Node:
    """An in-place ReLU after a block also changes the map that was noted of it."""
    while len(after := readers(node)) == 1 and after[0].meta.get("in_place"):
        node = after[0]
    return node
