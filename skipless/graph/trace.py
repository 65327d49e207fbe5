"""Tracing a network into a torch.fx graph that knows each value's shape."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn

from skipless.errors import InputError, first_line, name_list
from skipless.nn.hooks import hooks_matter
from skipless.nn.modes import evaluating


class CannotTrace(InputError):
    """The forward is beyond torch.fx, though another tracer may follow it."""


class _BranchesOnValues(fx.proxy.TraceError):
    pass


class _Tracer(fx.Tracer):
    """Runs the example beside the trace, so that `if x.shape != y.shape` and in-place statements come out right."""

    def __init__(self, example: Tensor | None, leaves: tuple[type, ...]) -> None:
        super().__init__()
        self.example, self.leaves = example, leaves
        self.values: dict[fx.Node, Any] = {}
        self.running = False
        self.follows_hooks = False  # The root's own. fx follows only those of the modules that the root calls.

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, self.leaves) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.running or type(m) is nn.Identity:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val if self.running else super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # One input; options such as `return_features=False` keep their defaults.
        def forward(module: nn.Module, x: Tensor) -> Any:
            return module._call_impl(x) if self.follows_hooks else root_fn(module, x)

        return super().create_args_for_root(forward, is_module)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *rest, **named)
        if self.example is not None and kind != "output":
            self.running = True
            try:
                self._run(node, self.example)
            finally:
                self.running = False
        return node

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Proxy:
        if (kind, target) == ("call_method", "view"):
            target = "reshape"  # The same, except that it also takes channels-last tensors.
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **named)
        if proxy.node.meta.get("in_place") and isinstance(args[0], fx.Proxy):
            args[0].node = proxy.node  # Later readers of the same variable see the new value.
        return proxy

    def to_bool(self, obj: fx.Proxy) -> bool:
        if obj.node not in self.values or obj.node.meta["reads_values"]:
            raise _BranchesOnValues("its control flow depends on the values in a tensor")
        return bool(self.values[obj.node])

    def _run(self, node: fx.Node, example: Tensor) -> None:
        args: Any = fx.map_arg(node.args, self.values.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, self.values.__getitem__)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else first._version
        value: Any
        if node.op == "placeholder":
            value = example.clone()
        elif node.op == "call_function":
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        elif node.op == "call_method":
            value = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        else:
            value = self.root
            for name in str(node.target).split("."):
                value = getattr(value, name)
            value = value(*args, **kwargs) if node.op == "call_module" else value
        self.values[node] = value
        if (
            node.target in ("expand_as", "type_as", "view_as")
            and len(node.args) == 2
            and node.args[0] is not node.args[1]
        ):
            node.meta["shape_from"] = node.args[1]
        asks_shape = node.target in ("size", "dim", "numel", getattr) and not isinstance(value, Tensor)
        reads = node.op == "placeholder" or bool(sources(node))
        same = first is not None and value is first
        node.meta.update(
            shape=tuple(value.shape) if isinstance(value, Tensor) else None,
            reads_values=reads and not asks_shape,
            value=None if reads and not asks_shape else value,
            in_place=same and value._version != version,
            no_op=same and value._version == version,
        )


def trace(model: nn.Module, example: Tensor | None, leaves: tuple[type, ...] = ()) -> fx.GraphModule:
    """The graph of `model` in eval mode. It shares the model's layers."""
    tracer, attributes = _Tracer(example, leaves), set(vars(model))
    with torch.inference_mode(False), evaluating(model):
        if example is not None:
            check_runs(model, example)
        tracer.follows_hooks = hooks_matter(model, model, example)
        try:
            graph = tracer.trace(model)
            for node in reversed(graph.nodes):
                unread = not node.users and (example is not None or node.target is torch._assert)
                if unread and node.op not in ("placeholder", "output"):
                    graph.erase_node(node)
            return fx.GraphModule(model, graph)
        except Exception as error:
            where = next(reversed(tracer.module_stack.values()), (type(model).__name__,))[0]
            raise (InputError if isinstance(error, _BranchesOnValues) else CannotTrace)(
                f"Cannot trace {where}: {first_line(error)}. Its forward must be a fixed sequence of tensor operations "
                "that torch.fx can follow; move other logic outside the network."
            ) from error
        finally:
            for constant in set(vars(model)) - attributes:  # fx parks tensor constants on the model.
                delattr(model, constant)


def check_arguments(model: nn.Module, example: Tensor) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            "The model is TorchScript, whose layers cannot be changed. Give the module that it was made from."
        )
    inputs = inspect.signature(model.forward).parameters.values()
    needed = [
        each.name
        for each in inputs
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if len(needed) > 1:
        raise InputError(
            f"{type(model).__name__} takes {len(needed)} inputs ({name_list(needed)}), and skipless handles one. "
            "Give the part of it that takes the image alone, or wrap it in a module that supplies the others."
        )
    if not isinstance(example, Tensor) or not example.is_floating_point() or not example.numel():
        kind = (
            f"{example.dtype} of shape {list(example.shape)}" if isinstance(example, Tensor) else type(example).__name__
        )
        raise InputError(
            f"The example is a {kind}. Give one floating-point tensor, such as torch.zeros(1, 3, 224, 224)."
        )


def check_no_hooks(model: nn.Module, nodes: Iterable[fx.Node], example: Tensor | None, way_out: str) -> None:
    """Raise if one of these layers has a hook that matters. A graph holds the layers, but not what their hooks do."""
    for node in nodes:
        if (module := layer(node)) is not None and hooks_matter(model, module, example):
            does = "may change" if example is None else "changes"
            raise InputError(f"{node.target} has a forward hook that {does} the network's outputs. {way_out}")


def check_runs(model: nn.Module, example: Tensor) -> Any:
    """The model's output for the example, or a message if it does not take that input."""
    check_arguments(model, example)
    try:
        with evaluating(model):
            return model(example.clone())
    except Exception as error:
        raise InputError(
            f"{type(model).__name__}{inspect.signature(model.forward)} fails on one input of shape "
            f"{'×'.join(map(str, example.shape))}: {first_line(error)}. Give the size that it takes (`input_size`, or "
            "the example in Python)."
        ) from error


def owners(node: fx.Node) -> list[str]:
    """The modules whose forward was running when the node was made, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def full_path(node: fx.Node, path: str) -> str:
    """A path in the node's graph as one in the user's model, of which only a module may have been traced."""
    return f"{node.meta.get('within', '')}.{path}".strip(".")


def common_owner(nodes: Iterable[fx.Node]) -> str:
    levels = zip(*map(owners, nodes), strict=False)
    return ["", *(paths[0] for paths in takewhile(lambda paths: len(set(paths)) == 1, levels))][-1]


def sources(node: fx.Node) -> list[fx.Node]:
    """The inputs of a node that are computed from the network's input, leaving out weights and shapes."""
    return [
        source
        for source in node.all_input_nodes
        if source.meta["reads_values"] and source is not node.meta.get("shape_from")
    ]


def readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op == "output" or (user.meta["reads_values"] and node in sources(user))]


def computed(graph: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for node in graph.graph.nodes if node.op != "output" and node.meta["reads_values"])


def layer(node: fx.Node) -> nn.Module | None:
    owner = node.graph.owning_module
    return owner.get_submodule(str(node.target)) if owner is not None and node.op == "call_module" else None


def output_of(graph: fx.GraphModule) -> Any:
    return graph.graph.output_node().args[0]


def section(graph: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Any) -> fx.GraphModule:
    """The part of a graph that computes `outputs` from `inputs`, as a module that shares its layers."""
    part = fx.Graph()
    copies = {node: part.placeholder(f"input{number}") for number, node in enumerate(inputs)}
    needed: set[fx.Node] = set()
    fx.map_arg(outputs, needed.add)
    for node in reversed(graph.graph.nodes):
        if node in needed and node not in copies:
            needed.update(node.all_input_nodes)
    for node in graph.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(fx.map_arg(outputs, copies.__getitem__))
    return fx.GraphModule(graph, part)
