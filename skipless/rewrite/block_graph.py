"""A teacher taken apart: every skip in a ResidualBlock of its own, the rest as it was."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx, nn

from skipless.errors import InputError, name_list
from skipless.graph.cost import Cost, graph_cost
from skipless.graph.skips import forks
from skipless.graph.trace import check_arguments, check_no_hooks, computed, layer, owners, section, trace
from skipless.nn.blocks import ResidualBlock
from skipless.nn.folding import Foldable, folded_copy
from skipless.nn.modes import EXACT, noise_like, relative_error
from skipless.nn.nonlinearities import DynamicOp, gates_in
from skipless.rewrite.gates import with_products_as_layers
from skipless.rewrite.parallel import fold_branches, has_parallel_branches
from skipless.rewrite.regions import regions_in
from skipless.rewrite.replacing import Replacement, inputs_of_outermost, rewritten
from skipless.rewrite.scope import Reading, Scope, innermost, read_regions

WHOLE = Scope()


@dataclass(frozen=True)
class BlockGraph:
    model: nn.Module  # Frozen, and equal to the teacher.
    graph: fx.GraphModule  # Of `model`, with each block as one node.
    nodes: dict[str, fx.Node]  # The blocks by module path, in order.
    cost: Cost  # Of the teacher as it was given.
    original: BlockGraph | None = None  # If constants stand in for dynamic ops here, the network that still has them.
    replaced: tuple[type[DynamicOp], ...] = ()  # The kinds of those dynamic ops.
    names: Mapping[str, str] = field(default_factory=dict)  # Of the blocks in the user's model, by path.
    kept: Sequence[tuple[str, str]] = ()  # The name of each skip that is in no block, and why it stays.
    given: Mapping[str, nn.Module] = field(default_factory=dict)  # If skips are optional, each block as it came.

    @property
    def reference(self) -> BlockGraph:
        return self.original or self

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def gates(self) -> list[str]:
        return gates_in(self.model)

    def example(self) -> Tensor:
        return next(self.model.parameters()).new_zeros(next(computed(self.graph)).meta["shape"])

    def block(self, path: str) -> ResidualBlock:
        block = self.model.get_submodule(path)
        assert isinstance(block, ResidualBlock)
        return block

    def stages(self) -> list[list[str]]:
        """Runs of blocks with one output size."""
        stages: list[list[str]] = []
        for path in self.nodes:
            if not stages or self.block(path).sizes[-1] != self.block(stages[-1][-1]).sizes[-1]:
                stages.append([])
            stages[-1].append(path)
        return stages

    @property
    def all_nodes(self) -> dict[str, fx.Node]:
        """With the blocks that `limited_to` left out."""
        return _block_nodes(self.graph)

    def limited_to(self, paths: Collection[str]) -> BlockGraph:
        """With the other blocks as mere layers, which a student has as they were given."""
        return replace(self, nodes={path: node for path, node in self.nodes.items() if path in paths})

    def with_blocks(self, blocks: Mapping[str, nn.Module]) -> nn.Module:
        """A trainable copy of the network with these blocks. Blocks that are not named go."""
        others = {
            path: copy.deepcopy(block).to(self.device) for path, block in self.given.items() if path not in self.nodes
        }
        replaced = {
            id(self.block(path)): others.get(path, blocks.get(path, nn.Identity())) for path in (*self.nodes, *others)
        }
        return copy.deepcopy(self.model, replaced).requires_grad_(True).eval()


def no_skips(name: str) -> InputError:
    return InputError(
        f"{name} has no skip connections, so there is nothing to remove. Give a residual network, such as resnet18."
    )


@torch.no_grad()
def extract_blocks(teacher: nn.Module, example: Tensor, may_be_plain: bool = False, scope: Scope = WHOLE) -> BlockGraph:
    """Take a copy of the teacher apart, in at least float32, or say why its skips cannot go."""
    check_arguments(teacher, example)
    if broken := [name for name, value in teacher.state_dict().items() if not value.isfinite().all()]:
        raise InputError(f"The weights hold NaN or infinity ({name_list(broken)}). Use a checkpoint from before that.")
    # On the CPU, as the reduced precision of CUDA convolutions would hide a wrong reading.
    dtype = torch.promote_types(example.dtype, torch.float32)
    device, probe = example.device, noise_like(example[:1].to("cpu", dtype))
    model = folded_copy(teacher).to("cpu", dtype)
    original = trace(model, probe)
    calls = Counter(layer(node) for node in computed(original) if isinstance(layer(node), nn.Conv2d))
    if shared := [name for name, module in model.named_modules() if calls[module] > 1]:
        raise InputError(f"{name_list(shared)} runs more than once in a pass. Give each use a layer of its own.")
    _check_untied(model)
    expected, cost, leaves = model(probe.clone()), graph_cost(original), (DynamicOp,)
    if forks(original):
        original = trace(model := with_products_as_layers(model, original, probe), probe, leaves)
    inside = (node for region in regions_in(original) for node in (*region.nodes, region.end))
    check_no_hooks(model, inside, probe, "It cannot stay on a block that is rebuilt, so move it into a forward.")
    if not (forks(original) or may_be_plain or any(isinstance(part, Foldable) for part in teacher.modules())):
        raise no_skips(type(teacher).__name__)
    if has_parallel_branches(original):
        original = trace(model := fold_branches(model, original, probe), probe, leaves)
    reading = read_regions(original, probe, scope)
    model, origins = _isolate_blocks(model, original, reading, probe, scope)
    for block in origins if scope.optional else ():  # The training methods need centred kernels.
        block.trim()
    model.eval().requires_grad_(False)
    if relative_error(model(probe.clone()), expected) > EXACT:
        raise InputError(
            f"The traced {type(teacher).__name__} does not compute what the model does. Remove randomness, state and "
            "in-place changes of shared tensors from its forward in eval mode."
        )
    teacher_graph = block_graph_of(model.to(device), probe.to(device), cost)
    found = {path: origins[teacher_graph.block(path)] for path in teacher_graph.nodes}
    given = {path: module for path, (_, module) in found.items() if scope.optional}
    return replace(
        teacher_graph, names={path: name for path, (name, _) in found.items()}, kept=reading.kept, given=given
    )


def block_graph_of(model: nn.Module, example: Tensor, cost: Cost) -> BlockGraph:
    graph = trace(model, example, leaves=(ResidualBlock,))
    return BlockGraph(model, graph, _block_nodes(graph), cost)


def _block_nodes(graph: fx.GraphModule) -> dict[str, fx.Node]:
    return {str(node.target): node for node in computed(graph) if isinstance(layer(node), ResidualBlock)}


def _check_untied(model: nn.Module) -> None:
    owner: dict[Tensor, str] = {}
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv2d) and owner.setdefault(conv.weight, name) != name:
            raise InputError(f"{owner[conv.weight]} and {name} share their weights. Give each a copy of its own.")


def _isolate_blocks(
    model: nn.Module, graph: fx.GraphModule, reading: Reading, example: Tensor, scope: Scope
) -> tuple[nn.Module, dict[ResidualBlock, tuple[str, nn.Module]]]:
    """Replace each module that is just a block; rewrite the graph of one that holds more.

    Each block's name and its layers as they were come back too.
    """
    regions, inside = list(reading.blocks), defaultdict(set)
    origins: dict[ResidualBlock, tuple[str, nn.Module]] = {}
    for node in computed(graph):
        for path in owners(node):
            inside[path].add(node)
    mixed = {region.owner for region in regions if inside[region.owner] != {*region.nodes, region.end}}
    if inputs_of_outermost(model, {region.owner for region in regions}, example) is None:
        mixed = {""}
    for region in regions if "" not in mixed else ():
        if not any(f"{region.owner}.".startswith(f"{other}.") for other in mixed):
            origins[reading.blocks[region]] = region.name, model.get_submodule(region.owner)
            model.set_submodule(region.owner, reading.blocks[region])

    def blocks_in(part: fx.GraphModule) -> list[Replacement]:
        read = innermost if reading.kept or scope != WHOLE else read_regions
        own = reading if part is graph else read(part, example, scope)
        for region, block in own.blocks.items():
            origins[block] = region.name, section(part, [region.fork], region.end)
        return [(region.fork, region.end, block) for region, block in own.blocks.items()]

    return rewritten(model, graph, mixed, blocks_in, "skipless_block", example), origins
