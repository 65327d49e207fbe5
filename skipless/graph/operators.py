"""What a traced node does, whether it is spelt as a layer, a function or a method."""

from torch import fx

from skipless.graph.trace import full_path, layer, owners, sources

ADD, SUBTRACT, MULTIPLY = {"add", "iadd"}, {"sub", "isub"}, {"mul", "imul"}
CONCATENATE = {"cat", "concat", "concatenate"}
RELU = {"relu"}
CONV = {"conv2d"}
AVERAGE = {"avgpool2d", "adaptiveavgpool2d", "avgpool2dsame"}
POOL = AVERAGE | {"maxpool2d", "adaptivemaxpool2d"}
VIEW = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}
ACTIVATION = RELU | {"relu6", "leakyrelu", "prelu", "elu", "silu", "gelu", "mish", "hardswish", "hardtanh", "sigmoid"}
ACTIVATION |= {"tanh", "clamp", "clampmin", "hardsigmoid"}
ELEMENTWISE = ACTIVATION | ADD | MULTIPLY | {"softplus", "erf", "pow"}
NORMALISING = {"layernorm", "groupnorm", "instancenorm", "instancenorm2d", "rmsnorm", "localresponsenorm"}
ATTENTION = {"scaleddotproductattention", "multiheadattention", "matmul", "bmm", "einsum"}
UPSAMPLING = {
    "interpolate",
    "upsample",
    "upsamplingnearest2d",
    "upsamplingbilinear2d",
    "convtranspose2d",
    "pixelshuffle",
}
SCALING = MULTIPLY | {"truediv", "div", "neg", "clone"}
_PER_CHANNEL = SCALING | ADD | SUBTRACT | {"batchnorm", "batchnorm2d", "syncbatchnorm", "addcmul"}
_PADDING = {"pad", "padsame", "zeropad2d", "constantpad2d", "constantpad3d", "reflectionpad2d", "replicationpad2d"}
_ZEROS = {"zeroslike", "newzeros"}
MOVING = VIEW | _PADDING | _ZEROS | {"getitem", "permute", "transpose", "chunk", "split", "narrow", "channelshuffle"}


def operator_name(node: fx.Node) -> str:
    module = layer(node)
    name = type(module).__name__ if module is not None else getattr(node.target, "__name__", str(node.target))
    return name.replace("_", "").lower()


def label(node: fx.Node) -> str:
    """Where the node is in the user's model, and what it is."""
    if (module := layer(node)) is not None:
        return f"{full_path(node, str(node.target))} ({type(module).__name__})"
    return f"{operator_name(node)} in {full_path(node, next(reversed(owners(node)), '')) or 'the top-level forward'}"


def concatenated(node: fx.Node) -> tuple[fx.Node, ...]:
    return tuple(node.args[0] if node.args else node.kwargs["tensors"])  # type: ignore[arg-type]


def is_a(node: fx.Node, names: set[str]) -> bool:
    return node.op.startswith("call") and operator_name(node) in names


def is_per_channel(node: fx.Node) -> bool:
    """In eval mode the node at most scales and shifts each channel."""
    return node.meta.get("no_op") or (is_a(node, _PER_CHANNEL) and len(sources(node)) == 1)


def is_linear(node: fx.Node) -> bool:
    return is_per_channel(node) or is_a(
        node, CONV | AVERAGE | _PADDING | _ZEROS | CONCATENATE | {"getitem", "split", "chunk"}
    )


def is_spatial(node: fx.Node) -> bool:
    """A convolution layer that reads more than one pixel."""
    return is_a(node, CONV) and getattr(layer(node), "kernel_size", (1, 1)) != (1, 1)


def is_never_negative(node: fx.Node) -> bool:
    while is_a(node, POOL) or node.meta["no_op"]:
        node = sources(node)[0]
    if "fed_by" in node.meta:  # The input of a module that was traced alone.
        return is_never_negative(node.meta["fed_by"])
    return is_a(node, RELU | {"relu6"})
