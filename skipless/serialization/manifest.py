"""A network's architecture as JSON: standard layers, and the operations that connect them.

A manifest may come from anyone, so rebuilding one admits only listed layers and operations and plain names.
"""

import inspect
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from skipless.errors import InputError
from skipless.graph.trace import layer

_FAMILIES = (
    "activation",
    "batchnorm",
    "conv",
    "channelshuffle",
    "dropout",
    "instancenorm",
    "flatten",
    "linear",
    "normalization",
    "padding",
    "pixelshuffle",
    "pooling",
    "upsampling",
)
LAYERS = {
    name: kind
    for name, kind in vars(nn).items()
    if inspect.isclass(kind) and kind.__module__.removeprefix("torch.nn.modules.") in _FAMILIES
}
_TENSOR_OPERATIONS = (
    "add addcmul amax chunk clamp clone div erf exp flatten log_softmax max mean minimum mul narrow neg norm permute "
    "relu relu_ reshape rsqrt sigmoid softmax split sqrt squeeze sub sum tanh transpose unsqueeze"
)
_FUNCTIONAL = (
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d batch_norm conv1d conv2d dropout dropout2d elu gelu group_norm "
    "hardsigmoid hardswish hardtanh interpolate layer_norm leaky_relu linear log_softmax max_pool2d mish normalize pad "
    "relu relu6 silu softmax"
)
METHODS = set(f"{_TENSOR_OPERATIONS} add_ contiguous dim div_ expand expand_as float mul_ size sub_ view".split())
FUNCTIONS = {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, home, names in (
        ("torch", torch, f"{_TENSOR_OPERATIONS} cat concat zeros_like"),
        ("functional", F, _FUNCTIONAL),
        ("operator", operator, "add floordiv getitem mul neg sub truediv"),
    )
    for name in names.split()
}
_PATH = re.compile(r"(?!__)[\w-]+(\.(?!__)[\w-]+)*", re.ASCII)


def describe(graph: fx.GraphModule) -> dict[str, Any]:
    names = {function: name for name, function in FUNCTIONS.items()}
    numbers = {node: number for number, node in enumerate(graph.graph.nodes)}
    layers, nodes = {}, []
    for node in numbers:
        op, target, args = node.op, node.target, node.args
        module = layer(node)
        if target is getattr and args[1] in ("shape", "ndim"):
            op, target, args = "call_method", "size" if args[1] == "shape" else "dim", args[:1]
        elif op == "call_function":
            target = names.get(target, target)
        elif module is not None:
            layers[target] = {"type": type(module).__name__, "settings": _settings(module, str(target))}
        if not _is_allowed(op, target):
            raise InputError(
                f"Cannot save {node.name}: a manifest has no place for {target}. Use standard torch.nn layers."
            )
        nodes.append(
            {"op": op, "target": target, "args": _encode(args, numbers), "kwargs": _encode(node.kwargs, numbers)}
        )
    free = {node.target for node in numbers if node.op == "get_attr"}
    return {
        "layers": layers,
        "nodes": nodes,
        "parameters": [name for name, _ in graph.named_parameters() if name in free],
    }


def rebuild(manifest: dict[str, Any], weights: dict[str, Tensor]) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    parts: dict[str, Any] = {}
    for number, entry in enumerate(manifest["nodes"]):
        op, target = entry["op"], entry["target"]
        args, kwargs = _decode(entry["args"], nodes), _decode(entry["kwargs"], nodes)
        if not _is_allowed(op, target) or not all(key.isidentifier() for key in kwargs):
            raise ValueError(f"the operation {op} {target!r} is not allowed")
        if op == "call_module" and target not in parts:
            spec = manifest["layers"][target]
            settings = {name: value for name, value in _decode(spec["settings"], []).items() if name != "device"}
            with torch.device("meta"):  # Sizes in the manifest allocate nothing; only the weights do.
                parts[target] = LAYERS[spec["type"]](**settings)
        elif op == "get_attr":
            parts[target] = nn.Parameter(weights[target]) if target in manifest["parameters"] else weights[target]
        elif op == "call_function":
            target = FUNCTIONS[target]
        elif op == "placeholder":
            target, args = "x", ()
        nodes.append(graph.create_node(op, target, args, kwargs, name=f"value{number}"))
    model = fx.GraphModule(parts, graph, "Network")
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _is_allowed(op: str, target: Any) -> bool:
    if op in ("call_module", "get_attr"):
        return bool(_PATH.fullmatch(target))
    if op in ("call_function", "call_method"):
        return target in (FUNCTIONS if op == "call_function" else METHODS)
    return op in ("placeholder", "output")


def _settings(module: nn.Module, path: str) -> Any:
    if LAYERS.get(type(module).__name__) is not type(module):
        raise InputError(
            f"Cannot save {path}: a manifest has no place for {type(module).__name__}. Use a standard layer."
        )
    names = [name for name in inspect.signature(type(module)).parameters if name not in ("device", "dtype")]
    settings = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if "bias" in settings:
        has_bias = settings.pop("bias") is not None
        if not has_bias and list(module.parameters()):  # True is the default, and older BatchNorm takes no such option.
            settings["bias"] = False
    return _encode(settings, {})


def _encode(value: Any, numbers: dict[fx.Node, int]) -> Any:
    if isinstance(value, fx.Node):
        return {"node": numbers[value]}
    if isinstance(value, slice):
        return {"slice": _encode([value.start, value.stop, value.step], numbers)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, numbers) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, numbers) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is Ellipsis:
        return {"ellipsis": None}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"Cannot save the argument {value!r}: a manifest holds only numbers, text and lists of them.")


def _decode(value: Any, nodes: list[fx.Node]) -> Any:
    if isinstance(value, list):
        return [_decode(item, nodes) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "node":
            return nodes[content]
        case "dict":
            return {key: _decode(item, nodes) for key, item in content.items()}
        case "tuple":
            return tuple(_decode(content, nodes))
        case "slice":
            return slice(*_decode(content, nodes))
        case "ellipsis":
            return Ellipsis
    raise ValueError(f"unknown value {kind!r}")
