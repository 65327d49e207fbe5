"""Quick estimates of a plan's SRAM, cycles and flash. Its constants were read off Vela's figures for single layers."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import fx, nn

from skipless.compress.plan import BlockPlan, Plan, PlannedConv, planned_convs, streams_into, writes_of
from skipless.graph.cost import Step, liveness, step_of
from skipless.graph.operators import POOL, VIEW, is_a, is_per_channel
from skipless.graph.trace import computed, layer, readers, sources
from skipless.nn.convs import pair
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.exact import cheapest_exact_block
from skipless.targets.target import Target

# What an Ethos-U spends, in the time of one MAC.
FOR_A_SUM, FOR_AN_OUTPUT, FOR_A_POOLED_VALUE, FOR_A_DEPTHWISE_MAC = 192, 64, 32, 8
BRICK, LANES = 16, 8  # Channels are stored and computed in runs of so many.
_FREE = {"relu", "relu6", "pad", "permute", "transpose", "getitem", "dropout"} | VIEW  # Part of a neighbour.
INPUT = "input"
STRIPED_BLOCKS = 4
# Vela begins stripes at the first layer or at one that hardly fits alone, and needs a little more than its rows.
STRIPING_FROM, STRIPED_EXCESS = 0.85, 1.08


@dataclass(frozen=True)
class Layer(Step):
    name: str = ""
    stripe: int = 0  # The values of its input that it holds when it works in stripes; 0 if it cannot.
    pixels: int = 0  # Of a convolution's or linear layer's output.
    rows: int = 0  # Of a convolution's output.


@dataclass(frozen=True)
class Estimate:
    sram_kib: float
    cycles: float
    flash_kib: float
    peak: str  # The layer that needs the most SRAM.


class CostModel:
    """Without a compiler SRAM is the live tensors, and a cycle is a MAC or an addition."""

    def __init__(
        self, teacher: BlockGraph, target: Target, room_kib: float = 0, weights_a_cycle: float = math.inf
    ) -> None:
        self.teacher, self.compiled = teacher, target.vela is not None
        self.splits_pools = "split-pool" in target.rewrites
        # An Ethos-U85 adds as part of the convolution before, which then cannot work in stripes.
        self.fuses_sums = target.vela is not None and "u85" in target.vela.accelerator
        self.macs_a_cycle = target.vela.macs_a_cycle if target.vela else 1
        self.weights_a_cycle = weights_a_cycle  # As they stream from flash at full precision.
        self.room_kib = room_kib  # The SRAM that a build may use to be faster.
        self._own = {node: self._layer_of(node) for node in computed(teacher.graph) if node.target not in teacher.nodes}
        self._exact: dict[str, list[PlannedConv]] = {}
        self.whole = {path: self.block_layers(self.unchanged(path)) for path in teacher.nodes}
        steps = [step_of(node) for node in computed(teacher.graph)]
        waiting = {step.output: held for step, (_, held) in zip(steps, liveness(steps), strict=True)}
        # What long skips hold while a block runs.
        self._waiting = {
            path: waiting[node] + self._size(sources(node)[0]) * (len(readers(sources(node)[0])) > 1)
            for path, node in teacher.nodes.items()
        }

    def unchanged(self, path: str) -> BlockPlan:
        convs = self.teacher.block(path).convs
        widths, groups = [conv.out_channels for conv in convs[:-1]], [conv.groups for conv in convs]
        return BlockPlan((path,), tuple(widths), tuple(groups), keeps_skip=True)

    def streams_slowly(self, pixels: int) -> bool:
        """Whether a layer with so many output pixels waits for its weights."""
        return pixels * self.weights_a_cycle < self.macs_a_cycle

    def block_layers(self, block_plan: BlockPlan, reads: int | None = None, writes: int | None = None) -> list[Layer]:
        """The first stands for its input. `reads` and `writes` are the channels of a narrowed stream."""
        path = block_plan.paths[-1]
        block, name = self.teacher.block(block_plan.paths[0]), self.teacher.names.get(path, path)
        if block_plan.exact:
            convs = self.exact_convs(path)
        else:
            convs = planned_convs(block, replace(block_plan, reads=block_plan.reads or reads), writes)
        pixels, width = block.sizes[0], block.input_size[1]
        layers = [Layer(INPUT, (), self._stored(convs[0].inputs) * pixels, name=name)]
        joined: list[Hashable] = [INPUT]
        if block_plan.keeps_skip and block.shortcut.mixes:
            projection = PlannedConv(None, convs[0].inputs, convs[-1].outputs, 1, convs[-1].pixels)
            layers.append(self._conv((path, "shortcut"), INPUT, projection, width, name))
            joined = [layers[-1].output]
        for level, conv in enumerate(convs):
            layers.append(self._conv((path, level), (path, level - 1) if level else INPUT, conv, width, name))
            pixels, width = conv.pixels, math.ceil(width * math.sqrt(conv.pixels / pixels))
        if block_plan.keeps_skip:
            work = layers[-1].size * (FOR_A_SUM if self.compiled and not self.fuses_sums else 1)
            layers[-1] = replace(layers[-1], stripe=0) if self.fuses_sums else layers[-1]
            layers.append(Layer((path, "sum"), [*joined, layers[-1].output], layers[-1].size, True, work, name=name))
        return layers

    def exact_convs(self, path: str) -> list[PlannedConv]:
        if path not in self._exact:
            block, self._exact[path] = self.teacher.block(path), []
            pixels = block.sizes[0]
            for conv in cheapest_exact_block(block).convs:
                pixels = math.ceil(pixels / math.prod(conv.stride))
                self._exact[path].append(PlannedConv(conv, conv.in_channels, conv.out_channels, conv.groups, pixels))
        return self._exact[path]

    def need(self, path: str, layers: list[Layer]) -> float:
        """The KiB that are in use at the peak of a block of these layers."""
        return (self._schedule(layers)[0] + self._waiting[path]) / 1024

    def need_in_stripes(self, path: str, layers: list[Layer]) -> float:
        """About that for a plain block, in stripes with a few others like it."""
        return min(
            self.need(path, layers), (STRIPED_BLOCKS * sum(each.stripe for each in layers) + self._waiting[path]) / 1024
        )

    def cycles_and_flash(
        self, layers: Sequence[Layer], bits_saved: float = 0, everywhere: bool = False
    ) -> tuple[float, float]:
        """With so many bits saved on the weights that a layer waits for, or `everywhere`."""
        cycles = flash = 0.0
        for each in layers:
            weights = each.parameters * (1 - bits_saved / 7 * (everywhere or self.streams_slowly(each.pixels)))
            cycles, flash = cycles + max(each.macs / self.macs_a_cycle, weights / self.weights_a_cycle), flash + weights
        return cycles, flash / 1024

    def estimate(
        self, plan: Plan, deleted: Sequence[str] = (), bits_saved: float = 0, everywhere: bool = False
    ) -> Estimate:
        """Of the network with this plan's blocks, without the `deleted` ones, and with the others as they are."""
        blocks: dict[str, list[Layer]] = self.whole | {
            path: [] for path in (*deleted, *(path for each in plan for path in each.paths))
        }
        for block_plan, reads, writes in zip(plan, streams_into(plan), writes_of(plan), strict=True):
            blocks[block_plan.paths[-1]] = self.block_layers(block_plan, reads, writes)
        layers: list[Layer] = []
        held: dict[Hashable, Hashable] = {}  # The tensor that each node's value is in.
        for node in computed(self.teacher.graph):
            inputs = [held[source] for source in sources(node)]
            if (own := self._own.get(node)) is not None:
                made = [replace(own, inputs=inputs)]
            else:
                made = blocks[str(node.target)][1:] if node.target in blocks else []
                made = [replace(each, inputs=[inputs[0] if x == INPUT else x for x in each.inputs]) for each in made]
            layers, held[node] = layers + made, made[-1].output if made else inputs[0]
        values, peak, restreaming = self._schedule(layers, 1024 * self.room_kib)
        cycles, flash = self.cycles_and_flash(layers, bits_saved, everywhere)
        return Estimate(values / 1024, cycles + restreaming, flash, peak)

    def restreaming(self, layer: Layer) -> float:
        """The cycles that a layer loses in stripes of one row, for each of which it fetches its weights again."""
        return layer.parameters * layer.rows / self.weights_a_cycle

    def _schedule(self, layers: list[Layer], limit: float = 0) -> tuple[float, str, float]:
        """The least peak, the layer that sets it, and the cycles that stripes cost within `limit` or else that peak.

        A run of layers that work in stripes holds its input and output whole, and between them a few rows.
        """
        alive, sizes = list(liveness(layers)), {each.output: each.size for each in layers}
        reads = Counter(name for each in layers for name in each.inputs)
        last_read = {name: place for place, each in enumerate(layers) for name in each.inputs}
        runs: list[list[tuple[int, float]]] = []  # For each layer, where a run to it can start and what that holds.
        peaks, losses = [(0.0, "")], [0.0]
        for last, own in enumerate(layers):
            first, stripes = last, 0
            runs.append([(last, alive[last][0])])
            while self.compiled and first and layers[first].stripe and layers[first - 1].stripe:
                if [*layers[first].inputs] != [layers[first - 1].output] or reads[layers[first - 1].output] > 1:
                    break
                stripes, first = stripes + layers[first].stripe, first - 1
                held, x = float(stripes + own.size + alive[last][1]), layers[first].inputs[0]
                if last_read[x] <= last:
                    held = STRIPED_EXCESS * (held + sizes[x])
                    begins = first == 1 or alive[first][0] > STRIPING_FROM * held
                else:  # A skip holds its input already.
                    begins = alive[first][0] > max(STRIPING_FROM * held, peaks[first][0])
                runs[-1] += [(first, held)] * begins
            peaks.append(min(max(peaks[first], (held, layers[first].name)) for first, held in runs[-1]))
        lost = [0.0, *itertools.accumulate(map(self.restreaming, layers))]
        for end, here in enumerate(runs, 1):
            fitting = (first for first, held in here if held <= max(limit, peaks[-1][0]))
            totals = (losses[first] + (lost[end] - lost[first]) * (end - first > 1) for first in fitting)
            losses.append(min(totals, default=math.inf))
        return *peaks[-1], losses[-1]

    def _stored(self, channels: int) -> int:
        return BRICK * math.ceil(channels / BRICK) if self.compiled and channels > 4 else channels

    def _size(self, node: fx.Node) -> int:
        shape = list(node.meta["shape"] or (0,))
        return self._stored(shape[1]) * math.prod(shape[2:]) if len(shape) == 4 else math.prod(shape)

    def _conv(self, output: Hashable, x: Hashable, conv: PlannedConv, width: int, name: str) -> Layer:
        weights, (outputs, inputs, rows, columns) = math.prod(conv.weight_shape), conv.weight_shape
        size, work = self._stored(outputs) * conv.pixels, weights * conv.pixels
        if self.compiled:
            lanes = FOR_A_DEPTHWISE_MAC if inputs == 1 else LANES * math.ceil(inputs / LANES) if inputs > 4 else 4
            work = conv.pixels * LANES * math.ceil(outputs / LANES) * max(lanes * rows * columns, FOR_AN_OUTPUT)
        stripe = 2 * rows * width * self._stored(conv.inputs) * (conv.groups == 1 or inputs == 1)
        return Layer(output, [x], size, False, work, weights, name, stripe, conv.pixels, math.isqrt(conv.pixels))

    def _layer_of(self, node: fx.Node) -> Layer | None:
        """None if it is part of a neighbour."""
        module, step, size = layer(node), step_of(node), self._size(node)
        name = node.name if module is None else str(node.target)
        if isinstance(module, nn.Conv2d):
            conv = PlannedConv(
                module, module.in_channels, module.out_channels, module.groups, math.prod(node.meta["shape"][2:])
            )
            return self._conv(node, INPUT, conv, sources(node)[0].meta["shape"][3], name)
        if step.parameters or node.op == "placeholder":
            return Layer(
                node, (), size, False, step.macs, step.parameters, name, 0, step.macs // max(1, step.parameters)
            )
        if is_a(node, _FREE) or is_per_channel(node) or node.meta["shape"] is None:
            return None
        if not self.compiled:
            return Layer(node, (), size, step.in_place, size, name=name)
        if is_a(node, POOL) and hasattr(module, "kernel_size"):
            kernel = pair((module.kernel_size,) * 2 if isinstance(module.kernel_size, int) else module.kernel_size)  # type: ignore[union-attr]
            _, channels, _, width = sources(node)[0].meta["shape"]
            stripe = 2 * kernel[0] * width * self._stored(channels) * (self.splits_pools or not module.padding)  # type: ignore[union-attr]
            return Layer(node, (), size, False, size * math.prod(kernel) * FOR_A_POOLED_VALUE, name=name, stripe=stripe)
        forks = is_a(node, {"silu"})
        work = size * (FOR_A_SUM * (forks or len(sources(node)) > 1) + FOR_AN_OUTPUT * (len(sources(node)) == 1))
        rows = 2 * size // node.meta["shape"][2] if step.in_place and len(node.meta["shape"]) == 4 else 0
        return Layer(node, (), size, step.in_place and not forks, work, name=name, stripe=rows * (not forks))
