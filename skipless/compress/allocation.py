"""Spending a budget: of all the ways to merge, delete and size the blocks, the one with the least expected error."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np

from skipless.compress.factoring import FILTERS, GROUP
from skipless.compress.plan import (
    BlockPlan,
    Plan,
    block_cost,
    gated_levels,
    plan_block,
    planned_convs,
    starts_depthwise,
    tied_group_size,
    unit_of,
    writes_of,
)
from skipless.errors import InputError
from skipless.graph.cost import Cost, graph_cost, live_values
from skipless.graph.trace import readers, sources
from skipless.nn.blocks import ResidualBlock
from skipless.rewrite.block_graph import BlockGraph

# The channels between two blocks, for each hidden one: what will usually do, and what is tried if that is measured.
STREAM, STREAMS = 1.6, (1.2, 1.6, 2.2, 1e3)

Shape = tuple[tuple[str, ...], bool]  # The blocks of a group, and whether it is split.
Curve = tuple[list[int], list[float]]  # Rising widths, and the error that the group adds at each.


@dataclass(frozen=True)
class Constraints:
    """What the hardware asks of a student."""

    channel_step: int = 1
    width_step: int = 1  # For layers at least twice as wide.
    sram_kib: float | None = None  # For any layer's input and output in INT8.
    # The most that a split block may hold: as a share of the teacher's peak, and in values.
    split_share: float = math.inf
    split_peak: float = math.inf
    ceilings: bool = True  # It can clip each channel at a value of its own.
    peak_activations: float = math.inf  # Blocks are narrowed towards so many live values, as far as they can be.


@dataclass(frozen=True)
class ErrorCurves:
    curves: Mapping[Shape, Curve]
    deleted: Mapping[str, float] = field(default_factory=dict)
    measured_at: Mapping[str, int] = field(default_factory=dict)  # Each block's MACs when it was measured.
    extrapolation_penalty: float = (
        0.0  # A curve is surest there; this much error is added for twice those MACs, or for none.
    )
    factored: Mapping[str, Mapping[int, float]] = field(default_factory=dict)  # What it adds, by the number of filters.
    streams: Mapping[str, Curve] = field(default_factory=dict)  # What it adds to read only so many channels.

    def extrapolation_penalties(self, paths: tuple[str, ...], macs: np.ndarray) -> np.ndarray:
        usual = sum(self.measured_at.get(path, 1) for path in paths)
        return self.extrapolation_penalty * len(paths) * (macs / usual - 1) ** 2


@dataclass(frozen=True)
class _Options:
    """For one run of blocks: its groups by rising width, or none if it is deleted."""

    length: int
    groups: list[BlockPlan | None]
    errors: np.ndarray
    costs: np.ndarray  # MACs and parameters, as shares of what may be spent.


def even_plan(teacher: BlockGraph, budget: float, constraints: Constraints) -> Plan:
    """With nothing measured: each block stays, with a share of the budget like its share of the teacher."""
    curves: dict[Shape, Curve] = {}
    for path in teacher.nodes:
        block, widths = teacher.block(path), list(widths_for(teacher, (path,), False, constraints))
        share = sum(conv.weight.numel() * size for conv, size in zip(block.convs, block.sizes[1:], strict=True))
        macs = [block_cost(teacher, plan_block(teacher, (path,), width)).macs for width in widths]
        curves[(path,), False] = widths, [share**3 / cost**2 for cost in macs]
    return best_plan(teacher, budget, constraints, ErrorCurves(curves))


def feasible(teacher: BlockGraph, budgets: list[float], constraints: Constraints) -> list[float]:
    """Those of these rising budgets that can be met."""
    for number, budget in enumerate(budgets):
        with suppress(InputError):
            even_plan(teacher, budget, constraints)
            return budgets[number:]
    return []


def best_plan(teacher: BlockGraph, budget: float, constraints: Constraints, errors: ErrorCurves) -> Plan:
    """A price on MACs and parameters makes the blocks' choices independent; the least price that fits is searched."""
    rest, whole = graph_cost(teacher.graph), teacher.cost
    room = np.array([budget * whole.macs - rest.macs, budget * whole.parameters - rest.parameters])
    starting = options_at_blocks(
        teacher, constraints, errors, peak_allowed(teacher, budget, constraints), np.maximum(room, 1)
    )

    def spent(picks: list[tuple[_Options, int]]) -> np.ndarray:
        plan = _joined(teacher, picks)
        costs = [block_cost(teacher, *pair) for pair in zip(plan, writes_of(plan), strict=True)]
        return np.array([sum(cost.macs for cost in costs), sum(cost.parameters for cost in costs)])

    scale = sum(np.ptp(options.errors) for here in starting for options in here) + 1e-30
    fitting = []
    for weight in (0.0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.9):
        prices, (low, high) = np.array([1 - weight, weight]) * scale, (-25.0, 25.0)
        picks = _cheapest(starting, prices * math.exp(high))
        for _ in range(16):
            trial = _cheapest(starting, prices * math.exp(middle := (low + high) / 2))
            picks, low, high = (trial, low, middle) if (spent(trial) <= room).all() else (picks, middle, high)
        fitting += [picks] if (spent(picks) <= room).all() else []
    if not fitting:
        raise _too_low(teacher, budget, rest, spent(picks), constraints)
    picks = min(fitting, key=lambda picks: sum(options.errors[index] for options, index in picks))
    growing = set(range(len(picks)))
    while growing := {place for place in growing if picks[place][1] + 1 < len(picks[place][0].groups)}:
        place = max(growing, key=lambda place: _worth(*picks[place]))
        wider = [(options, index + (at == place)) for at, (options, index) in enumerate(picks)]
        picks, growing = (wider, growing) if (spent(wider) <= room).all() else (picks, growing - {place})
    return _joined(teacher, picks)


def widened(teacher: BlockGraph, block_plan: BlockPlan, factor: float, constraints: Constraints) -> BlockPlan:
    """The same blocks, not split, in layers that are this much wider, as far as that is worth having."""
    widths = widths_for(teacher, block_plan.paths, False, constraints)
    plans = [plan_block(teacher, block_plan.paths, width) for width in widths]
    wider = next((each for each in plans if sum(each.widths) >= factor * sum(block_plan.widths)), plans[-1])
    return replace(wider, reads=block_plan.reads)


def widths_for(teacher: BlockGraph, paths: tuple[str, ...], split: bool, constraints: Constraints) -> Iterator[int]:
    """The widths worth having, up to every hidden channel of the teacher and the whole input."""
    first_block = teacher.block(paths[0])
    levels, inputs, unit = (
        range(starts_depthwise(first_block), len(first_block.convs) - 1),
        first_block.convs[0].in_channels,
        unit_of(first_block),
    )
    if not levels:
        yield 1
        return
    own = sum(teacher.block(path).convs[levels[-1]].out_channels for path in paths)
    most = min(own, inputs) if split else max(own, inputs) + inputs if gated_levels(first_block) else own + inputs
    step = math.lcm(step_for(own, constraints), unit)
    width = step if step <= most else unit
    while width <= max(most, unit):
        yield width * (1 + split)
        coarse = math.lcm(step, _vector_step(width))
        width += coarse - width % coarse


def step_for(channels: int, constraints: Constraints) -> int:
    return math.lcm(constraints.channel_step, constraints.width_step if channels >= 2 * constraints.width_step else 1)


def _vector_step(channels: int) -> int:
    """Vector units work on channels in fours, eights and sixteens."""
    return 1 if channels < 8 else 4 if channels < 32 else 8 if channels < 512 else 16


def can_split(teacher: BlockGraph, path: str) -> bool:
    block = teacher.block(path)
    dense = len(block.convs) == 3 and not (starts_depthwise(block) or tied_group_size(block, 1) or gated_levels(block))
    middle = block.convs[:2][-1]
    return dense and middle.kernel_size != (1, 1) and middle.in_channels == middle.out_channels


def can_join(teacher: BlockGraph, first: str, before: str, path: str) -> bool:
    """Whether the block at `path` can merge into a group that runs from `first` to `before`."""
    first_block, block = teacher.block(first), teacher.block(path)

    def outline(each: ResidualBlock) -> list[object]:
        convs = [
            (conv.kernel_size, conv.dilation, tied_group_size(each, level)) for level, conv in enumerate(each.convs)
        ]
        return [convs, each.sizes[1:], list(map(repr, each.nonlinearities))]

    return (
        readers(teacher.nodes[before]) == [teacher.nodes[path]]
        and can_delete(teacher, path)
        and len(first_block.convs) > 1
        and outline(block) == outline(first_block)
        and not (starts_depthwise(first_block) or starts_depthwise(block) or first_block.between.state_dict())
    )


def can_delete(teacher: BlockGraph, path: str) -> bool:
    block = teacher.block(path)
    return not block.shortcut.mixes and block.sizes[0] == block.sizes[-1]


def peak_allowed(teacher: BlockGraph, budget: float, constraints: Constraints) -> float:
    """The most values that a layer may hold."""
    cap = math.inf if constraints.sram_kib is None else 1024 * constraints.sram_kib
    name, most = max(live_values(teacher.graph), key=lambda layer: layer[1] * (layer[0] not in teacher.nodes))
    if most > cap and name not in teacher.nodes:
        raise _over_sram(name, most, constraints)
    return min(cap, constraints.peak_activations, teacher.cost.peak_activations if budget <= 1 else math.inf)


def options_at_blocks(
    teacher: BlockGraph, constraints: Constraints, errors: ErrorCurves, peak: float, room: np.ndarray
) -> list[list[_Options]]:
    """What can start at each block."""
    starting: dict[str, list[_Options]] = {path: [] for path in teacher.nodes}
    narrowed = set(narrowable(teacher).values())
    for (paths, split), curve in errors.curves.items():
        factors = split and all(path in errors.factored for path in paths)
        streams = STREAMS if paths[0] in errors.streams else (STREAM if paths[0] in narrowed else STREAMS[-1],)
        for filters, stream in product((None, *FILTERS) if factors else (None,), streams):
            groups = list(_sizes(teacher, paths, split, filters, stream, constraints, peak))
            if not groups:
                continue
            costs = np.array([_cost_with_stream(teacher, block_plan) for _, block_plan in groups])
            expected = np.interp([width for width, _ in groups], *curve)
            expected += errors.extrapolation_penalties(paths, costs[:, 0])
            expected += sum(errors.factored[path][filters] for path in paths) if filters else 0
            if paths[0] in errors.streams:
                expected += np.interp([each.reads or math.inf for _, each in groups], *errors.streams[paths[0]])
            starting[paths[0]].append(_Options(len(paths), [each for _, each in groups], expected, costs / room))
    for path, error in errors.deleted.items():
        starting[path].append(
            _Options(1, [None], error + errors.extrapolation_penalties((path,), np.zeros(1)), np.zeros((1, 2)))
        )
    return list(starting.values())


def _sizes(
    teacher: BlockGraph,
    paths: tuple[str, ...],
    split: bool,
    filters: int | None,
    stream: float,
    constraints: Constraints,
    peak: float,
) -> Iterator[tuple[int, BlockPlan]]:
    """The group in this shape at each width that is within the peak. A lone block always has its narrowest."""
    inputs = teacher.block(paths[0]).convs[0].in_channels
    if split:
        peak = min(peak, constraints.split_peak, constraints.split_share * teacher.cost.peak_activations)
    for number, width in enumerate(widths_for(teacher, paths, split, constraints)):
        if filters and width % (2 * GROUP):
            continue
        block_plan = plan_block(teacher, paths, width, split, filters)
        if (live := block_cost(teacher, block_plan).peak_activations) > peak and (number or split or len(paths) > 1):
            return
        if constraints.sram_kib is not None and live > 1024 * constraints.sram_kib:
            raise _over_sram(paths[0], live, constraints)
        wanted = math.ceil(stream * max(block_plan.widths, default=1))
        step = math.lcm(step_for(wanted, constraints), _vector_step(wanted))
        reads = step * math.ceil(wanted / step)
        yield width, replace(block_plan, reads=reads if reads < inputs else None)


def _cost_with_stream(teacher: BlockGraph, block_plan: BlockPlan) -> tuple[int, int]:
    """MACs and parameters, less what the block before need not compute, if that is as wide as this one."""
    cost, first_block = block_cost(teacher, block_plan), teacher.block(block_plan.paths[0])
    unread = first_block.convs[0].in_channels - block_plan.reads if block_plan.reads else 0
    saved = unread * math.prod(planned_convs(first_block, block_plan)[-1].weight_shape[1:])
    return cost.macs - saved * first_block.sizes[0], cost.parameters - saved


def narrowable(teacher: BlockGraph) -> dict[str, str]:
    """Each block that may give out fewer channels, with the one block that reads it. Stages end as the teacher's do."""
    pairs = {}
    for stage in teacher.stages():
        for path, after in pairwise(stage):
            blocks = teacher.block(path), teacher.block(after)
            dense = all(len(block.convs) > 1 for block in blocks) and not starts_depthwise(blocks[1])
            if dense and readers(teacher.nodes[path]) == [teacher.nodes[after]]:
                pairs[path] = after
    return pairs


def _cheapest(starting: list[list[_Options]], prices: np.ndarray) -> list[tuple[_Options, int]]:
    best: list[tuple[float, list[tuple[_Options, int]]]] = [(0.0, [])]  # From the last block backwards.
    for here in reversed(starting):
        choices = []
        for options in here:
            totals = options.errors + options.costs @ prices
            index, (later, picks) = int(totals.argmin()), best[-options.length]
            choices.append((totals[index] + later, [(options, index), *picks]))
        best.append(min(choices, key=lambda choice: choice[0]))
    return best[-1][1]


def _joined(teacher: BlockGraph, picks: list[tuple[_Options, int]]) -> Plan:
    plan: Plan = []
    for options, index in picks:
        if (block_plan := options.groups[index]) is not None:
            direct = plan and sources(teacher.nodes[block_plan.paths[0]]) == [teacher.nodes[plan[-1].paths[-1]]]
            plan.append(block_plan if direct or not block_plan.reads else replace(block_plan, reads=None))
    return plan


def _worth(options: _Options, index: int) -> float:
    """The error that the next width saves, for what it costs."""
    extra = (options.costs[index + 1] - options.costs[index]).sum()
    return (options.errors[index] - options.errors[index + 1]) / (extra + 1e-12)


def _too_low(teacher: BlockGraph, budget: float, rest: Cost, least: np.ndarray, constraints: Constraints) -> InputError:
    ratio = max((rest.macs + least[0]) / teacher.cost.macs, (rest.parameters + least[1]) / teacher.cost.parameters)
    smallest = "one channel" if constraints.channel_step == 1 else f"the target's {constraints.channel_step} channels"
    gated = teacher.gates
    return InputError(
        f"A budget of {budget:g} cannot hold {smallest} a layer{' and all that the gates read' if gated else ''}. "
        f"Give at least {math.ceil(1000 * ratio) / 1000:g}{', or `drop_gates=True`' if gated else ''}."
    )


def _over_sram(name: str, values: int, constraints: Constraints) -> InputError:
    return InputError(
        f"{name} needs {values / 1024:,.1f} KiB however narrow the blocks are, and `max_sram` is "
        f"{constraints.sram_kib:g}. Raise it, give a smaller `input_size`, or name a `target` with a compiler, which "
        "can work in stripes."
    )
