"""GELU in the place of SiLU. A chip runs `x·sigmoid(x)` as a fork and a join, and GELU as one table look-up."""

import torch
from torch import Tensor, fx, nn

from skipless.graph.operators import ADD, CONCATENATE, POOL, is_a
from skipless.graph.trace import computed, layer, readers, sources, trace
from skipless.nn.folding import folded_copy

GAIN = 1.702  # silu(x) ≈ GAIN · gelu(x / GAIN)
# These commute with a positive factor on all their inputs.
_COMMUTING = POOL | CONCATENATE | {"getitem", "chunk", "split", "upsample", "interpolate", "mean", "flatten", "dropout"}


@torch.no_grad()
def with_gelu(model: nn.Module, example: Tensor) -> fx.GraphModule | None:
    """A copy with each SiLU replaced whose two factors the layers around it can take in; None if there is none."""
    graph, replaced = trace(folded_copy(model), example), 0
    waiting = [node for node in computed(graph) if is_a(node, {"silu"})]
    while waiting:
        tensors = _sharing_a_factor(waiting[0])
        waiting = [node for node in waiting if node not in tensors]
        silus = [node for node in tensors if not _commutes(node)]
        after = {reader for node in tensors for reader in readers(node) if not _commutes(reader)}
        if not all(is_a(node, {"silu"}) and _has_own_scale(sources(node)[0]) for node in silus):
            continue
        if not all(isinstance(layer(reader), nn.Conv2d | nn.Linear) for reader in after):
            continue
        for reader in after:
            graph.get_parameter(f"{reader.target}.weight").mul_(GAIN)
        for node in silus:
            for parameter in graph.get_submodule(str(sources(node)[0].target)).parameters():
                parameter.div_(GAIN)
            graph.add_submodule(name := f"gelu{(replaced := replaced + 1)}", nn.GELU())
            node.op, node.target, node.args, node.kwargs = "call_module", name, node.args[:1], {}
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph.eval() if replaced else None


def _commutes(node: fx.Node) -> bool:
    return is_a(node, _COMMUTING) or (is_a(node, ADD) and len(sources(node)) == 2)


def _has_own_scale(node: fx.Node) -> bool:
    module = layer(node)
    weighted = isinstance(module, nn.Conv2d | nn.Linear) or (isinstance(module, nn.BatchNorm2d) and module.affine)
    return weighted and len(readers(node)) == 1


def _sharing_a_factor(first: fx.Node) -> set[fx.Node]:
    found, waiting = set[fx.Node](), [first]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [*filter(_commutes, readers(node)), *(sources(node) if _commutes(node) else ())]
    return found
