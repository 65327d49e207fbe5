"""Replacing stretches of a traced network by layers, so that the rest keeps its classes and names."""

from collections.abc import Callable, Collection

from torch import Tensor, fx, nn

from skipless.graph.trace import computed, owners, sources, trace
from skipless.nn.modes import forward_hooks
from skipless.nn.nonlinearities import DynamicOp

Replacement = tuple[fx.Node, fx.Node, nn.Module]  # From after one node up to another, this layer takes over.


def rewritten(
    model: nn.Module,
    graph: fx.GraphModule,
    paths: Collection[str],
    find: Callable[[fx.GraphModule], list[Replacement]],
    name: str,
    example: Tensor,
) -> nn.Module:
    """`model` with the modules at `paths` traced alone and changed as `find` says; failing that, its whole `graph`."""
    inputs = inputs_of_outermost(model, paths, example)
    if inputs is None:
        return _replaced(graph, find(graph), name)
    for path, x in inputs.items():
        inner = trace(model.get_submodule(path), x, leaves=(DynamicOp,))
        first = next(node for node in computed(graph) if path in owners(node))
        next(computed(inner)).meta["fed_by"] = sources(first)[0]
        for node in inner.graph.nodes:
            node.meta["within"] = path
        model.set_submodule(path, _replaced(inner, find(inner), name))
    return model


def inputs_of_outermost(model: nn.Module, paths: Collection[str], example: Tensor) -> dict[str, Tensor] | None:
    """The input of each of these modules that lies in no other.

    None if one is the model itself, runs twice, or is handed anything but one tensor, as in `add(x, y)`.
    """
    if "" in paths:
        return None
    outermost = [path for path in sorted(paths) if not any(path.startswith(f"{other}.") for other in paths)]
    calls: list[tuple[nn.Module, tuple[Tensor, ...]]] = []
    with forward_hooks(map(model.get_submodule, outermost), lambda module, args, _: calls.append((module, args))):
        model(example.clone())
    if len(calls) != len(outermost) or any(len(args) != 1 or not isinstance(args[0], Tensor) for _, args in calls):
        return None
    return {path: dict(calls)[model.get_submodule(path)][0] for path in outermost}


def _replaced(graph: fx.GraphModule, replacements: list[Replacement], name: str) -> fx.GraphModule:
    for number, (start, end, module) in reversed(list(enumerate(replacements))):
        graph.add_submodule(f"{name}{number}", module)
        with graph.graph.inserting_after(end):
            end.replace_all_uses_with(graph.graph.call_module(f"{name}{number}", (start,)))
    for node in reversed(graph.graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.graph.erase_node(node)
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph
