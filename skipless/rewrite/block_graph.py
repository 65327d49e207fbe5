"""A teacher taken apart: every skip in a ResidualBlock of its own, the rest as it was."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, fx, nn

from skipless.errors import InputError, name_list
from skipless.graph.cost import Cost, graph_cost
from skipless.graph.skips import forks
from skipless.graph.trace import check_arguments, check_no_hooks, computed, layer, owners, sources, trace
from skipless.nn.blocks import ResidualBlock
from skipless.nn.folding import Foldable, folded_copy
from skipless.nn.modes import EXACT, noise_like, relative_error
from skipless.nn.nonlinearities import DynamicOp, gates_in
from skipless.rewrite.gates import with_products_as_layers
from skipless.rewrite.parallel import fold_branches, has_parallel_branches
from skipless.rewrite.regions import blocks_in, read_block, regions_in
from skipless.rewrite.replacing import inputs_of_outermost, rewritten


@dataclass(frozen=True)
class BlockGraph:
    model: nn.Module  # Frozen, and equal to the teacher.
    graph: fx.GraphModule  # Of `model`, with each block as one node.
    nodes: dict[str, fx.Node]  # The blocks by module path, in order.
    cost: Cost  # Of the teacher as it was given.
    original: BlockGraph | None = None  # If constants stand in for dynamic ops here, the network that still has them.
    replaced: tuple[type[DynamicOp], ...] = ()  # The kinds of those dynamic ops.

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

    def with_blocks(self, blocks: Mapping[str, nn.Module]) -> nn.Module:
        """A trainable copy of the network with these blocks. Blocks that are not named go."""
        replaced = {id(self.block(path)): blocks.get(path, nn.Identity()) for path in self.nodes}
        return copy.deepcopy(self.model, replaced).requires_grad_(True).eval()


def no_skips(name: str) -> InputError:
    return InputError(
        f"{name} has no skip connections, so there is nothing to remove. Give a residual network, such as resnet18."
    )


@torch.no_grad()
def extract_blocks(teacher: nn.Module, example: Tensor, may_be_plain: bool = False) -> BlockGraph:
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
    model = _isolate_blocks(model, original, probe).eval().requires_grad_(False)
    if relative_error(model(probe.clone()), expected) > EXACT:
        raise InputError(
            f"The traced {type(teacher).__name__} does not compute what the model does. Remove randomness, state and "
            "in-place changes of shared tensors from its forward in eval mode."
        )
    return block_graph_of(model.to(device), probe.to(device), cost)


def block_graph_of(model: nn.Module, example: Tensor, cost: Cost) -> BlockGraph:
    graph = trace(model, example, leaves=(ResidualBlock,))
    nodes = {str(node.target): node for node in computed(graph) if isinstance(layer(node), ResidualBlock)}
    for earlier, later in pairwise(nodes.values()):
        node = later
        while node is not earlier and sources(node):
            node = sources(node)[0]
        if node is not earlier:
            raise InputError(f"{earlier.target} and {later.target} lie on parallel paths. Convert each path alone.")
    return BlockGraph(model, graph, nodes, cost)


def _check_untied(model: nn.Module) -> None:
    owner: dict[Tensor, str] = {}
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv2d) and owner.setdefault(conv.weight, name) != name:
            raise InputError(f"{owner[conv.weight]} and {name} share their weights. Give each a copy of its own.")


def _isolate_blocks(model: nn.Module, graph: fx.GraphModule, example: Tensor) -> nn.Module:
    """Replace each module that is just a block; rewrite the graph of one that holds more."""
    regions, inside = regions_in(graph), defaultdict(set)
    for node in computed(graph):
        for path in owners(node):
            inside[path].add(node)
    mixed = {region.owner for region in regions if inside[region.owner] != {*region.nodes, region.end}}
    if inputs_of_outermost(model, {region.owner for region in regions}, example) is None:
        mixed = {""}
    for region in regions if "" not in mixed else ():
        if not any(f"{region.owner}.".startswith(f"{other}.") for other in mixed):
            model.set_submodule(region.owner, read_block(graph, region, example))
    return rewritten(model, graph, mixed, lambda part: blocks_in(part, example), "skipless_block", example)
