"""The plans worth trying: for each cap on SRAM and each price on cycles, the one with the least expected error."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from skipless.compress.allocation import Constraints, options_at_blocks, widths_for
from skipless.compress.error_curves import error_curves
from skipless.compress.fisher import FisherFactors
from skipless.compress.narrowing import narrowed_plan
from skipless.compress.plan import BlockPlan, plan_block, unit_of
from skipless.compress.survey import Survey
from skipless.nn.nonlinearities import ChannelClip
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.exact import cheapest_exact_block
from skipless.rewrite.linearize import CannotCarry
from skipless.targets.cost_model import CostModel

WIDTH_SHARES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)
PRICES = np.geomspace(1e-4, 1e2, 37)  # Of the teacher's cycles, as shares of the error of deleting a typical block.
CAP_STEP = 0.93
MOST_WIDENING = 2.5  # Beyond that a plain block is slow to fit and to run, and gains little.
# Between two blocks the stream is whole, or has so many channels, or can be narrowed as the reader likes.
WHOLE, AS_READ = 0, -1


@dataclass(frozen=True)
class Proposal:
    """The blocks that it does not name stay as they are."""

    plan: tuple[BlockPlan, ...] = ()
    deleted: tuple[str, ...] = ()

    @property
    def changed(self) -> set[str]:
        return {*self.deleted, *(path for block_plan in self.plan for path in block_plan.paths)}

    @property
    def removed(self) -> int:
        """How many skips go."""
        return len(self.changed) - self.narrowed

    @property
    def narrowed(self) -> int:
        """How many blocks change and keep their skips."""
        return sum(block_plan.keeps_skip for block_plan in self.plan)


@dataclass(frozen=True)
class _Way:
    """What can be done with one block, or with a run of them."""

    proposal: Proposal
    error: float
    reads: int = WHOLE
    writes: int = WHOLE
    length: int = 1


@dataclass(frozen=True)
class _Ways:
    """Those that start at one block and differ only in their widths."""

    ways: list[_Way]
    errors: np.ndarray
    costs: np.ndarray  # Cycles, and flash in KiB.
    needs: np.ndarray  # In KiB.
    # For each way's layers: the KiB below which it works in stripes, and the cycles that it then loses.
    striping: np.ndarray


class Planner:
    def __init__(self, teacher: BlockGraph, model: CostModel, constraints: Constraints, survey: Survey) -> None:
        self.teacher, self.model, self.survey = teacher, model, survey
        self.constraints = replace(constraints, split_peak=0, sram_kib=None)  # Groups cannot work in stripes.
        self.ways = {path: [*self._kept(path), *self._exact(path, folding=True)] for path in teacher.nodes}
        for path, error in survey.deleted.items():
            self.ways[path].append(_Way(Proposal(deleted=(path,)), error))

    def add_plain(self, paths: list[str], batches: list[Tensor], fisher: FisherFactors) -> None:
        """Measure what these blocks lose without their skips."""
        teacher = self.teacher.limited_to([path for path in paths if len(self.teacher.block(path).convs) > 1])
        if not teacher.nodes:
            return
        widest = {path: max(widths_for(teacher, (path,), False, self.constraints)) for path in teacher.nodes}
        usual = [plan_block(teacher, (path,), width) for path, width in widest.items()]
        curves = error_curves(teacher, usual, batches, fisher, last_weight=1)
        curves = replace(curves, deleted={}, extrapolation_penalty=0)
        starting = options_at_blocks(teacher, self.constraints, curves, math.inf, np.ones(2))
        for path, here in zip(teacher.nodes, starting, strict=True):
            self.ways[path] += self._exact(path, folding=False)
            hidden = max(conv.out_channels for conv in teacher.block(path).convs[:-1])
            for options in here:
                for block_plan, error in zip(options.groups, options.errors, strict=True):
                    assert block_plan is not None
                    if self.model.compiled and block_plan.groups[0] > 1:
                        continue  # Vela has no depthwise convolution with two filters a channel, one of them a carry.
                    if max(block_plan.widths) > MOST_WIDENING * options.length * hidden:
                        break
                    reads = AS_READ if block_plan.reads else WHOLE
                    self.ways[path].append(_Way(Proposal((block_plan,)), error, reads, AS_READ, options.length))

    def proposals(
        self, least_kib: float, limit_kib: float, bits_saved: float, flash_matters: bool
    ) -> dict[Proposal, float]:
        """Each with its expected error, down to about this much SRAM."""
        whole = self.model.estimate([], (), bits_saved, flash_matters)
        starting = [self._grouped(path, bits_saved, flash_matters) for path in self.teacher.nodes]
        caps = [whole.sram_kib * CAP_STEP**step for step in range(20)]
        caps = [math.inf, *(cap for cap in caps[1:] if cap > least_kib), least_kib, limit_kib]
        errors = [way.error for ways in self.ways.values() for way in ways if way.error > 0]
        scale = float(np.quantile(errors, 0.9)) * len(starting) if errors else 1.0
        prices = [
            np.outer([1 / whole.cycles, share / whole.flash_kib], scale * PRICES)
            for share in (0, 3)[: 1 + flash_matters]
        ]
        found = {Proposal(): 0.0}
        for here in (starting, [[each for each in ways if not each.ways[0].proposal.removed] for ways in starting]):
            for cap in caps:
                found |= _cheapest(here, np.concatenate(prices, 1), cap, 1e3 * scale * PRICES[-1])
        return found

    def _kept(self, path: str) -> Iterator[_Way]:
        block, curves, paths = self.teacher.block(path), self.survey.hidden.get(path), list(self.teacher.nodes)
        yield _Way(Proposal(), 0.0)
        if curves is None:
            return
        streams, before = self.survey.streams, paths[paths.index(path) - 1] if path != paths[0] else ""
        narrowed = [((), 0.0), *streams.get(path, ())]
        read = [WHOLE, *(len(outputs) for outputs, _ in streams.get(before, ()))]
        widths = []
        for level in curves:
            own = block.convs[level].out_channels
            step = math.lcm(self.constraints.channel_step, unit_of(block))
            widths.append({own, *(min(own, step * math.ceil(share * own / step)) for share in WIDTH_SHARES)})
        for chosen in itertools.product(*widths):
            error = sum(np.interp(width, *curve) for width, curve in zip(chosen, curves.values(), strict=True))
            block_plan = narrowed_plan(path, block, dict(zip(curves, chosen, strict=True)))
            for outputs, lost in narrowed:
                for reads in read if block.shortcut.mixes else [len(outputs)]:
                    if reads or outputs or block_plan != self.model.unchanged(path):
                        proposal = Proposal((replace(block_plan, outputs=outputs),))
                        yield _Way(proposal, error + lost * block.shortcut.mixes, reads, len(outputs))

    def _exact(self, path: str, folding: bool) -> list[_Way]:
        """A fold has one convolution. Any other exact form is wider than the block."""
        block = self.teacher.block(path)
        if folding != all(nonlinearity is None for nonlinearity in block.nonlinearities[:-1]):
            return []
        try:
            plain: nn.Module = cheapest_exact_block(block)
        except CannotCarry:
            return []
        clips = not self.constraints.ceilings and any(isinstance(part, ChannelClip) for part in plain.modules())
        convs = self.model.exact_convs(path)
        grouped = self.model.compiled and any(conv.groups > 1 and conv.outputs != conv.groups for conv in convs)
        return [] if clips or grouped else [_Way(Proposal((BlockPlan((path,), (), (), exact=True),)), 0.0)]

    def _grouped(self, path: str, bits_saved: float, everywhere: bool) -> list[_Ways]:
        kinds, model, grouped = defaultdict(list), self.model, []
        for way in self.ways[path]:
            kinds[way.reads, way.writes, way.length, way.proposal.removed].append(way)
        for ways in kinds.values():
            costs, needs, striping = [], [], np.zeros((len(ways), 2, 1 + len(model.whole[path])))
            for number, way in enumerate(ways):
                layers = [] if way.proposal.deleted else model.whole[path]
                for block_plan in way.proposal.plan:  # The block before writes only what this one reads.
                    layers = model.block_layers(block_plan, max(0, way.reads), max(0, way.writes) or block_plan.reads)
                costs.append(model.cycles_and_flash(layers, bits_saved, everywhere))
                in_stripes = model.compiled and way.proposal.removed
                needs.append(model.need_in_stripes(path, layers) if in_stripes else model.need(path, layers))
                for at, own in enumerate(layers[1 : striping.shape[2]] if in_stripes else ()):
                    before = layers[at].size + max(
                        own.size, layers[at - 1].size if at else 0
                    )  # A run ends a layer late.
                    striping[number, :, at] = before / 1024, model.restreaming(own)
            errors = np.array([way.error for way in ways])
            grouped.append(_Ways(ways, errors, np.array(costs), np.array(needs), striping))
        return grouped


def _cheapest(starting: list[list[_Ways]], prices: np.ndarray, cap: float, penalty: float) -> dict[Proposal, float]:
    """For each column of prices. A block that cannot keep within the cap comes as near as it can."""
    count = prices.shape[1]
    totals: list[dict[int, np.ndarray]] = [{} for _ in starting] + [dict.fromkeys((WHOLE, AS_READ), np.zeros(count))]
    picks: list[dict[int, np.ndarray]] = [{} for _ in starting]
    for place in reversed(range(len(starting))):
        for number, group in enumerate(starting[place]):
            first = group.ways[0]
            if (later := totals[place + first.length].get(first.writes)) is None:
                continue
            own = group.costs @ prices + (group.errors + penalty * np.maximum(group.needs / cap - 1, 0))[:, None]
            own += np.outer(((group.striping[:, 0] > cap) * group.striping[:, 1]).sum(1), prices[0])
            total, pick = own.min(0) + later, np.stack([np.full(count, number), own.argmin(0)])
            for stream in (WHOLE, AS_READ) if first.reads == WHOLE else (first.reads,):
                better = total < totals[place].setdefault(stream, total)
                picks[place][stream] = np.where(better, pick, picks[place].get(stream, pick))
                totals[place][stream] = np.minimum(total, totals[place][stream])
    found = {}
    for column in range(count):
        place, stream, ways = 0, WHOLE, []
        while place < len(starting):
            number, index = picks[place][stream][:, column]
            ways.append(way := starting[place][number].ways[index])
            place, stream = place + way.length, way.writes
        plan, deleted = (sum((getattr(way.proposal, part) for way in ways), ()) for part in ("plan", "deleted"))
        found[Proposal(plan, deleted)] = float(sum(way.error for way in ways))
    return found
