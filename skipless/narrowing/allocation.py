"""Spending a budget: of all the ways to merge, delete and size the blocks, the one with the least expected error."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from skipless.errors import InputError
from skipless.graph.anatomy import Anatomy
from skipless.graph.cost import Cost, graph_cost, live_values
from skipless.graph.trace import readers, sources
from skipless.narrowing.plan import Group, Plan, group_cost, group_of, spreads, tie, unit_of, whole_levels, writes_of
from skipless.nn.blocks import ResidualBlock

STREAM = 1.6  # Between two blocks, so many channels for each hidden one are enough.

Shape = tuple[tuple[str, ...], bool]  # The blocks of a group, and whether it is split.
Curve = tuple[list[int], list[float]]  # Rising widths, and the error that the group adds at each.


@dataclass(frozen=True)
class Chip:
    """What the hardware asks of a student."""

    channel_step: int = 1
    width_step: int = 1  # For layers at least twice as wide.
    sram_kib: float | None = None  # For any layer's input and output in INT8.
    splits: bool = True  # It runs a convolution in two groups well.
    ceilings: bool = True  # It can clip each channel at a value of its own.
    peak_activations: float = math.inf  # Blocks are narrowed towards so many live values, as far as they can be.


@dataclass(frozen=True)
class Errors:
    curves: Mapping[Shape, Curve]
    deleted: Mapping[str, float] = field(default_factory=dict)
    measured_at: Mapping[str, int] = field(default_factory=dict)  # Each block's MACs when it was measured.
    doubt: float = 0.0  # A curve is surest there; this much error is added for twice those MACs, or for none.

    def doubts(self, paths: tuple[str, ...], macs: np.ndarray) -> np.ndarray:
        usual = sum(self.measured_at.get(path, 1) for path in paths)
        return self.doubt * len(paths) * (macs / usual - 1) ** 2


@dataclass(frozen=True)
class _Options:
    """For one run of blocks: its groups by rising width, or none if it is deleted."""

    length: int
    groups: list[Group | None]
    errors: np.ndarray
    costs: np.ndarray  # MACs and parameters, as shares of what may be spent.


def even_plan(anatomy: Anatomy, budget: float, chip: Chip) -> Plan:
    """With nothing measured: each block stays, with a share of the budget like its share of the teacher."""
    curves: dict[Shape, Curve] = {}
    for path in anatomy.nodes:
        block, widths = anatomy.block(path), list(widths_for(anatomy, (path,), False, chip))
        share = sum(conv.weight.numel() * size for conv, size in zip(block.convs, block.sizes[1:], strict=True))
        macs = [group_cost(anatomy, group_of(anatomy, (path,), width)).macs for width in widths]
        curves[(path,), False] = widths, [share**3 / cost**2 for cost in macs]
    return best_plan(anatomy, budget, chip, Errors(curves))


def feasible(anatomy: Anatomy, budgets: list[float], chip: Chip) -> list[float]:
    """Those of these rising budgets that can be met."""
    for number, budget in enumerate(budgets):
        with suppress(InputError):
            even_plan(anatomy, budget, chip)
            return budgets[number:]
    return []


def best_plan(anatomy: Anatomy, budget: float, chip: Chip, errors: Errors) -> Plan:
    """A price on MACs and parameters makes the blocks' choices independent; the least price that fits is searched."""
    rest, teacher = graph_cost(anatomy.graph), anatomy.cost
    room = np.array([budget * teacher.macs - rest.macs, budget * teacher.parameters - rest.parameters])
    starting = _options(anatomy, chip, errors, peak_allowed(anatomy, budget, chip), np.maximum(room, 1))

    def spent(picks: list[tuple[_Options, int]]) -> np.ndarray:
        plan = _joined(anatomy, picks)
        costs = [group_cost(anatomy, *pair) for pair in zip(plan, writes_of(plan), strict=True)]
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
        raise _too_low(anatomy, budget, rest, spent(picks), chip)
    picks = min(fitting, key=lambda picks: sum(options.errors[index] for options, index in picks))
    growing = set(range(len(picks)))
    while growing := {place for place in growing if picks[place][1] + 1 < len(picks[place][0].groups)}:
        place = max(growing, key=lambda place: _worth(*picks[place]))
        wider = [(options, index + (at == place)) for at, (options, index) in enumerate(picks)]
        picks, growing = (wider, growing) if (spent(wider) <= room).all() else (picks, growing - {place})
    return _joined(anatomy, picks)


def widths_for(anatomy: Anatomy, paths: tuple[str, ...], split: bool, chip: Chip) -> Iterator[int]:
    """The widths worth having, up to every hidden channel of the teacher and the whole input."""
    lead = anatomy.block(paths[0])
    levels, inputs, unit = range(spreads(lead), len(lead.convs) - 1), lead.convs[0].in_channels, unit_of(lead)
    if not levels:
        yield 1
        return
    own = sum(anatomy.block(path).convs[levels[-1]].out_channels for path in paths)
    most = min(own, inputs) if split else max(own, inputs) + inputs if whole_levels(lead) else own + inputs
    step = math.lcm(step_for(own, chip), unit)
    width = step if step <= most else unit
    while width <= max(most, unit):
        yield width * (1 + split)
        coarse = math.lcm(step, _vector_step(width))
        width += coarse - width % coarse


def step_for(channels: int, chip: Chip) -> int:
    return math.lcm(chip.channel_step, chip.width_step if channels >= 2 * chip.width_step else 1)


def _vector_step(channels: int) -> int:
    """Vector units work on channels in fours, eights and sixteens."""
    return 1 if channels < 8 else 4 if channels < 32 else 8 if channels < 512 else 16


def can_split(anatomy: Anatomy, path: str) -> bool:
    block = anatomy.block(path)
    dense = len(block.convs) == 3 and not (spreads(block) or tie(block, 1) or whole_levels(block))
    middle = block.convs[:2][-1]
    return dense and middle.kernel_size != (1, 1) and middle.in_channels == middle.out_channels


def can_join(anatomy: Anatomy, first: str, before: str, path: str) -> bool:
    """Whether the block at `path` can merge into a group that runs from `first` to `before`."""
    lead, block = anatomy.block(first), anatomy.block(path)

    def outline(each: ResidualBlock) -> list[object]:
        convs = [(conv.kernel_size, conv.dilation, tie(each, level)) for level, conv in enumerate(each.convs)]
        return [convs, each.sizes[1:], list(map(repr, each.joints))]

    return (
        readers(anatomy.nodes[before]) == [anatomy.nodes[path]]
        and can_delete(anatomy, path)
        and len(lead.convs) > 1
        and outline(block) == outline(lead)
        and not (spreads(lead) or spreads(block) or lead.between.state_dict())
    )


def can_delete(anatomy: Anatomy, path: str) -> bool:
    block = anatomy.block(path)
    return not block.shortcut.mixes and block.sizes[0] == block.sizes[-1]


def peak_allowed(anatomy: Anatomy, budget: float, chip: Chip) -> float:
    """The most values that a layer may hold."""
    cap = math.inf if chip.sram_kib is None else 1024 * chip.sram_kib
    name, most = max(live_values(anatomy.graph), key=lambda layer: layer[1] * (layer[0] not in anatomy.nodes))
    if most > cap and name not in anatomy.nodes:
        raise _over_sram(name, most, chip)
    return min(cap, chip.peak_activations, anatomy.cost.peak_activations if budget <= 1 else math.inf)


def _options(anatomy: Anatomy, chip: Chip, errors: Errors, peak: float, room: np.ndarray) -> list[list[_Options]]:
    """What can start at each block."""
    starting: dict[str, list[_Options]] = {path: [] for path in anatomy.nodes}
    narrowable = _narrowable(anatomy)
    for (paths, split), curve in errors.curves.items():
        if split and not chip.splits:
            continue
        groups, costs, widths = list[Group](), list[tuple[int, int]](), list[int]()
        for width in widths_for(anatomy, paths, split, chip):
            group = group_of(anatomy, paths, width, split)
            if (live := group_cost(anatomy, group).peak_activations) > peak and (groups or split or len(paths) > 1):
                break
            if chip.sram_kib is not None and live > 1024 * chip.sram_kib:
                raise _over_sram(paths[0], live, chip)
            lead, wanted = anatomy.block(paths[0]), math.ceil(STREAM * max(group.widths, default=1))
            step = math.lcm(step_for(wanted, chip), _vector_step(wanted))
            stream = step * math.ceil(wanted / step)
            if paths[0] in narrowable.values() and stream < lead.convs[0].in_channels:
                group = replace(group, reads=stream)
            # The next group decides how much this one writes; a neighbour of the same width is assumed.
            narrow = paths[-1] in narrowable and stream < lead.convs[-1].out_channels
            cost = group_cost(anatomy, group, stream if narrow else None)
            groups, costs, widths = [*groups, group], [*costs, (cost.macs, cost.parameters)], [*widths, width]
        if groups:
            expected = np.interp(widths, *curve) + errors.doubts(paths, np.array(costs)[:, 0])
            starting[paths[0]].append(_Options(len(paths), list(groups), expected, np.array(costs) / room))
    for path, error in errors.deleted.items():
        starting[path].append(_Options(1, [None], error + errors.doubts((path,), np.zeros(1)), np.zeros((1, 2))))
    return list(starting.values())


def _narrowable(anatomy: Anatomy) -> dict[str, str]:
    """Each block that may give out fewer channels, with the one block that reads it. Stages end as the teacher's do."""
    pairs = {}
    for stage in anatomy.stages():
        for path, after in pairwise(stage):
            blocks = anatomy.block(path), anatomy.block(after)
            dense = all(len(block.convs) > 1 for block in blocks) and not spreads(blocks[1])
            if dense and readers(anatomy.nodes[path]) == [anatomy.nodes[after]]:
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


def _joined(anatomy: Anatomy, picks: list[tuple[_Options, int]]) -> Plan:
    plan: Plan = []
    for options, index in picks:
        if (group := options.groups[index]) is not None:
            direct = plan and sources(anatomy.nodes[group.paths[0]]) == [anatomy.nodes[plan[-1].paths[-1]]]
            plan.append(group if direct or not group.reads else replace(group, reads=None))
    return plan


def _worth(options: _Options, index: int) -> float:
    """The error that the next width saves, for what it costs."""
    extra = (options.costs[index + 1] - options.costs[index]).sum()
    return (options.errors[index] - options.errors[index + 1]) / (extra + 1e-12)


def _too_low(anatomy: Anatomy, budget: float, rest: Cost, least: np.ndarray, chip: Chip) -> InputError:
    ratio = max((rest.macs + least[0]) / anatomy.cost.macs, (rest.parameters + least[1]) / anatomy.cost.parameters)
    smallest = "one channel" if chip.channel_step == 1 else f"the target's {chip.channel_step} channels"
    gated = anatomy.gates
    return InputError(
        f"A budget of {budget:g} cannot hold {smallest} a layer{' and all that the gates read' if gated else ''}. "
        f"Give at least {math.ceil(1000 * ratio) / 1000:g}{', or --drop-gates' if gated else ''}."
    )


def _over_sram(name: str, values: int, chip: Chip) -> InputError:
    return InputError(
        f"{name} needs {values / 1024:,.1f} KiB however narrow the blocks are, and --max-sram is {chip.sram_kib:g}. "
        "Raise it, give a smaller --input-size, or name a --target with a compiler, which can work in stripes."
    )
