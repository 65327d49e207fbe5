"""Residual Distillation (Li et al., 2020): each student stage feeds the frozen teacher's remaining stages."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.graph.trace import computed, output_of, section
from skipless.methods.base import DistillationMethod, MethodContext, Terms
from skipless.methods.distances import channels_last, output_distance, relative_square_error
from skipless.methods.teacher_runner import BlockMap, ForwardPair, stage_ends
from skipless.nn.blocks import Unit
from skipless.nn.dirac import DiracConv2d
from skipless.nn.modes import tensors_in
from skipless.nn.norms import new_norm

OUTPUT_WEIGHT = 0.001  # Of KD on the student's and the tails' outputs, beside 1 for the blocks' mean error.
LAST_BLOCK_WEIGHT = 8.0  # Beside 1 for the first: later blocks can make up for an early one's error.
TAIL_SHARE = 8  # One image in so many goes through a tail.
WARM_LOSS_SCALE = 10.0  # Puts the whole loss on the scale of a cross-entropy.


@dataclass(frozen=True)
class Published:
    """The paper's weights on the teacher's terms."""

    final_eta: float
    falling_share: float  # Of the run, over which η falls from 1.
    distance: float  # λ


CIFAR = Published(0.5, 60 / 200, 1e-3)
IMAGENET = Published(0.005, 60 / 120, 1e-4)


@dataclass(eq=False, kw_only=True)
class ResidualDistillation(DistillationMethod):
    """From trained weights it matches every block and adds KD; from random ones it is the paper's."""

    name = "residual-distillation"
    matches_blocks = True

    feed_tails: bool = True

    def reparameterize_conv(self, conv: nn.Conv2d, warm: bool) -> Unit:
        return (
            super().reparameterize_conv(conv, warm) if warm else (DiracConv2d(conv, normalised=False), new_norm(conv))
        )

    def attach(self, context: MethodContext) -> BlockMap:
        teacher, places = context.teacher, stage_ends(context.teacher, context.source, self.name)
        self.ends, self.published = list(places), not context.warm
        graph, ends = teacher.graph, [teacher.nodes[path] for path in self.ends]
        self.recipe = CIFAR if next(computed(graph)).meta["shape"][-1] <= 64 else IMAGENET
        # A tail that also needs the input or earlier stages, as under a feature pyramid, takes the teacher's own.
        starts, fed = [next(computed(graph)), *ends], len(ends) - 1 if self.feed_tails else 0
        if teacher is context.source.reference and any(
            path in context.written or isinstance(context.student.get_submodule(path), nn.Identity)
            for path in self.ends
        ):
            fed = 0  # A tail takes all of a stage's channels.
        self.held = [section(graph, starts[: stage + 2], (ends[-1], output_of(graph))) for stage in range(fed)]
        if self.published:
            width = ends[-1].meta["shape"][1]
            self.added = nn.ModuleList(
                nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width)) for _ in range(fed + 1)
            ).to(next(teacher.model.parameters()))
        elif teacher is context.source.reference:
            # Blocks that were left as they are learn too, and would drift on the outputs' noisy gradient alone.
            blocks = {path: context.student.get_submodule(path) for path in teacher.all_nodes}
            places = {path: path for path, block in blocks.items() if not isinstance(block, nn.Identity)}
        self.written = {path: torch.tensor(kept) for path, kept in context.written.items()}
        return places

    def distillation_loss(self, pair: ForwardPair) -> Terms:
        return self._published(pair) if self.published else self._warm(pair)

    def is_scheduled(self) -> bool:
        return self.published

    def _published(self, pair: ForwardPair) -> Terms:
        fallen = (1 - math.cos(math.pi * min(1, self.progress / self.recipe.falling_share))) / 2
        paths = [self._through_tail(stage, pair) for stage in range(len(self.held))]
        finals = [*(final for final, _ in paths), pair.features[self.ends[-1]]]
        distances = [
            (pair.teacher_features[self.ends[-1]].float() - r(final).float()).square().sum() / len(final)
            for r, final in zip(self.added, finals, strict=True)
        ]
        tasks = [
            output_distance(y, pair.teacher_output, False) if pair.labels is None else F.cross_entropy(y, pair.labels)
            for _, y in paths
        ]
        eta = 1 + (self.recipe.final_eta - 1) * fallen
        terms = {"distance": eta * self.recipe.distance * torch.stack(distances).sum()}
        return terms | ({"tails": eta * torch.stack(tasks).sum()} if tasks else {})

    def _warm(self, pair: ForwardPair) -> Terms:
        terms = {"outputs": OUTPUT_WEIGHT * output_distance(pair.output, pair.teacher_output, pair.logits)}
        if tails := len(self.held):
            # One tail a step, on a few images, gives the same gradient on average for a fraction of the work.
            few = math.ceil(len(pair.x) / TAIL_SHARE)
            _, through = self._through_tail(self.turn % tails, pair, few)
            answers = [y[:few] for y in tensors_in(pair.teacher_output)]
            terms["tails"] = OUTPUT_WEIGHT / tails * output_distance(through, answers, pair.logits)
        self.written = {path: kept.to(pair.x.device) for path, kept in self.written.items()}
        wanted = pair.teacher_features | {
            path: channels_last(pair.teacher_features[path]).index_select(-1, kept).movedim(-1, 1)
            for path, kept in self.written.items()
            if path in pair.features
        }
        errors = torch.stack([relative_square_error(y, wanted[path]) for path, y in pair.features.items()])
        weights = torch.logspace(0, 1, len(errors), LAST_BLOCK_WEIGHT, device=errors.device)
        terms["blocks"] = (errors * weights).sum() / weights.sum()
        return {name: WARM_LOSS_SCALE * term for name, term in terms.items()}

    def _through_tail(self, stage: int, pair: ForwardPair, images: int | None = None) -> tuple[Tensor, Any]:
        """The teacher's last feature map and output when it goes on from the student's stage."""
        inputs = [pair.x, *(pair.teacher_features[path] for path in self.ends[:stage]), pair.features[self.ends[stage]]]
        # Copies, as a tail may begin in place.
        return self.held[stage](*(channels_last(x)[:images].clone().movedim(-1, 1) for x in inputs))
