"""The layers whose widths can change alone, and what a network would cost at other widths."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from skipless.graph import operators as ops
from skipless.graph.cost import Cost, Step, step_of, total_cost
from skipless.graph.operators import is_a
from skipless.graph.trace import computed, layer, owners, readers, sources, trace
from skipless.nn.convs import is_depthwise
from skipless.nn.norms import Norm

_HOMOGENEOUS = ops.RELU | ops.POOL | ops.VIEW | {"leakyrelu", "mean"}  # f(a·x) = a·f(x) for a > 0.


@dataclass(frozen=True)
class FreeLayer:
    """A convolution whose channels meet no others until dense layers read them. Modules are named by their paths."""

    members: list[str]  # It, and the BatchNorm layers and depthwise convolutions that follow.
    readers: list[str]
    norm: str | None  # The last member, if it has a γ.
    scalable: bool  # The readers can make up for a change in that γ's scale.
    width: int  # When it was traced.
    pixels: int


class Channels:
    def __init__(self, network: nn.Module, example: Tensor, fixed: Collection[str] = (), gamma: bool = False) -> None:
        """The outputs of the modules at `fixed` keep their channels. With `gamma`, so do layers that have no γ."""
        graph = trace(network, example, leaves=(Norm,))
        self.layers: list[FreeLayer] = []
        holds: dict[fx.Node, int] = {}
        for node in computed(graph):
            run = _run_from(node, fixed) if type(layer(node)) is nn.Conv2d and _is_dense(node) else []
            if run and (not gamma or _free_layer(run).norm):
                holds |= dict.fromkeys(run, len(self.layers))
                self.layers.append(_free_layer(run))
        self._outputs = graph.graph.output_node().all_input_nodes
        self._steps = [
            (step_of(node), holds.get(node), holds.get(sources(node)[0]) if _is_dense(node) else None, _biases(node))
            for node in computed(graph)
        ]

    def cost(self, widths: Sequence[int]) -> Cost:
        def scaled(count: int, place: int | None) -> int:
            return count if place is None else count * widths[place] // self.layers[place].width

        steps = []
        for step, holds, reads, biases in self._steps:
            macs, weights = scaled(step.macs, reads), scaled(step.parameters - biases, reads)
            size, macs, parameters = (scaled(count, holds) for count in (step.size, macs, weights + biases))
            steps.append(Step(step.output, step.inputs, size, step.in_place, macs, parameters))
        return total_cost(steps, self._outputs)


def _run_from(conv: fx.Node, fixed: Collection[str]) -> list[fx.Node]:
    """The nodes that hold this convolution's channels, or none if those are tied to something."""
    run, channels = [conv], conv.meta["shape"][1]
    while len(after := readers(run[-1])) == 1 and _keeps_apart(after[0], channels):
        run.append(after[0])
    leaves = any(set(owners(node)).intersection(fixed) - set(owners(each)) for node in run for each in readers(node))
    modules = [module for module in map(layer, [*run, *after]) if module is not None]
    frozen = not all(parameter.requires_grad for module in modules for parameter in module.parameters())
    return [] if leaves or frozen or not all(map(_is_dense, after)) else run


def _is_dense(node: fx.Node) -> bool:
    module = layer(node)
    if isinstance(module, nn.Linear):
        return len(node.meta["shape"]) == 2
    return isinstance(module, nn.Conv2d) and module.groups == 1


def _is_member(node: fx.Node) -> bool:
    module = layer(node)
    return isinstance(module, Norm) or (isinstance(module, nn.Conv2d) and is_depthwise(module) and module.groups > 1)


def _keeps_apart(node: fx.Node, channels: int) -> bool:
    """It treats each channel alone, and would take any number of them."""
    if node.op == "output" or len(sources(node)) > 1 or (node.meta["shape"] or ())[1:2] != (channels,):
        return False
    if _is_member(node) or node.meta["no_op"]:
        return True
    weighted = is_a(node, {"prelu"}) or any(each.op == "get_attr" for each in node.all_input_nodes)
    numbers = [each for each in tree_leaves((node.args, node.kwargs)) if type(each) is int]
    counts_them = is_a(node, ops.VIEW) and channels in numbers
    averages_them = is_a(node, {"mean"}) and {1, 1 - len(sources(node)[0].meta["shape"])} & set(numbers)
    return is_a(node, ops.ACTIVATION | _HOMOGENEOUS) and not (weighted or counts_them or averages_them)


def _free_layer(run: list[fx.Node]) -> FreeLayer:
    members = [run[0], *filter(_is_member, run[1:])]
    last, (_, width, *size) = layer(members[-1]), run[0].meta["shape"]
    later = run[run.index(members[-1]) + 1 :]
    # timm's subclass of BatchNorm holds an activation too.
    scalable = type(last) is nn.BatchNorm2d and all(is_a(node, _HOMOGENEOUS) or node.meta["no_op"] for node in later)
    norm = str(members[-1].target) if isinstance(last, Norm) and last.affine else None
    own, reading = ([str(node.target) for node in nodes] for nodes in (members, readers(run[-1])))
    return FreeLayer(own, reading, norm, scalable and norm is not None, width, size[0] * size[1])


def _biases(node: fx.Node) -> int:
    return node.meta["shape"][1] if _is_dense(node) else 0
