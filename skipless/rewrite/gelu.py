"""GELU in the place of SiLU. A chip runs `x·sigmoid(x)` as a fork and a join, and GELU as one table look-up."""

import numpy as np
import torch
from torch import Tensor, fx, nn

from skipless.graph.operators import ADD, CONCATENATE, POOL, is_a
from skipless.graph.trace import computed, layer, readers, section, sources, trace
from skipless.nn.folding import folded_copy

UNEVEN = 24
GAIN = 1.702  # silu(x) ≈ GAIN · gelu(x / GAIN)
# These commute with a positive factor on all their inputs.
_COMMUTING = POOL | CONCATENATE | {"getitem", "chunk", "split", "upsample", "interpolate", "mean", "flatten", "dropout"}


@torch.no_grad()
def with_gelu(model: nn.Module, inputs: Tensor) -> fx.GraphModule | None:
    """A copy with each SiLU replaced whose two factors the layers around it can take in; None if there is none.

    One whose channels are uneven on these inputs stays, as the quantiser can rescale those only around a sigmoid.
    """
    graph, replaced = trace(folded_copy(model), inputs[:1]), 0
    waiting = [node for node in computed(graph) if is_a(node, {"silu"})]
    maps = section(graph, [next(computed(graph))], waiting)(inputs.clone()) if waiting else []
    uneven = {
        node
        for node, y in zip(waiting, maps, strict=True)
        if is_uneven(y.abs().movedim(1, 0).flatten(1).amax(1).cpu().numpy())
    }
    while waiting:
        tensors = _sharing_a_factor(waiting[0])
        waiting = [node for node in waiting if node not in tensors]
        silus = [node for node in tensors if not _commutes(node)]
        after = {reader for node in tensors for reader in readers(node) if not _commutes(reader)}
        if not all(is_a(node, {"silu"}) and _has_own_scale(sources(node)[0]) for node in silus):
            continue
        if uneven & tensors or not all(isinstance(layer(reader), nn.Conv2d | nn.Linear) for reader in after):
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


def is_uneven(ranges: np.ndarray) -> bool:
    """Whether a quarter of the channels, which have these ranges, would get only a few steps of INT8."""
    return bool(ranges.max() > UNEVEN * np.quantile(ranges, 0.25))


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
