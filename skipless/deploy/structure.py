"""What an ONNX file is made of: its forks and joins, and its cost."""

import math
from collections import Counter
from dataclasses import dataclass

import onnx

from skipless.deploy.graphs import Graph, attributes
from skipless.graph.cost import Cost, Step, liveness, total_cost
from skipless.graph.topology import Kind, find_forks, find_skip_paths

# Where each holds its weights.
_WEIGHTED = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "MatMulInteger": 1}
_WEIGHTED |= {"QLinearConv": 3, "QLinearMatMul": 3}
_RECODING = {"Cast", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear"}  # The same tensor under a new name.
_SHAPING = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_LINEAR = {"Add", "AveragePool", "BatchNormalization", "Div", "Gather", "Mul", "Pad", "Slice", "Split", "Sub"}
_ELEMENTWISE = {
    *("Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Min", "Mish", "Mul", "Pow", "PRelu", "Relu", "Sigmoid", "Softplus", "Sub", "Tanh"),
}


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    live: int  # Values in memory while it runs.
    waiting: int  # Those of them that are only held for a later layer, as a skip's are.
    reads: list[int]  # Earlier layers, by position.


@dataclass(frozen=True)
class Structure:
    joins: list[str]  # Nodes that read two computed tensors.
    forks: list[str]  # Computed tensors with two readers.
    skips: int
    branches: dict[str, int]  # For each sum whose shortcut could be deleted, which of its operands is the branch.
    cost: Cost
    layers: list[Layer]

    @property
    def plain(self) -> bool:
        return not self.joins and not self.forks


def read_structure(content: bytes) -> Structure:
    graph = Graph(content)
    shapes, same = graph.shapes, dict[str, str]()
    # Where each computed tensor comes from through elementwise operators alone: `x · sigmoid(x)` is one activation.
    origins = {name: name for name in graph.inputs}
    steps = {name: Step(name, (), math.prod(shapes[name][1:])) for name in origins}
    nodes = {}
    for node in graph.nodes:
        inputs = list(dict.fromkeys(same.get(name, name) for name in node.input if name in graph.computed))
        if not inputs:
            continue
        if node.op_type in _RECODING:
            same |= dict.fromkeys(node.output, inputs[0])
            continue
        roots = {origins[name] for name in inputs}
        within = node.op_type in _ELEMENTWISE and len(roots) == 1
        if within and len(inputs) > 1 and node.op_type in ("Mul", "Div"):
            inputs = _absorb(inputs, steps)
        for output in filter(None, node.output):
            origins[output] = next(iter(roots)) if within else output
            nodes[output] = node
            steps[output] = _step(node, output, inputs, shapes, graph.computed)
    readers = Counter(name for step in steps.values() for name in step.inputs)
    joins = [nodes[name] for name, step in steps.items() if len(step.inputs) > 1]
    kept, positions = [same.get(name, name) for name in graph.outputs], {name: at for at, name in enumerate(steps)}
    titles, ops = (
        {name: node.name for name, node in nodes.items()},
        {name: node.op_type for name, node in nodes.items()},
    )
    layers = [
        Layer(
            titles.get(name) or name,
            ops.get(name, "Input"),
            live,
            waiting,
            [positions[str(each)] for each in step.inputs],
        )
        for (name, step), (live, waiting) in zip(steps.items(), liveness(list(steps.values()), kept), strict=True)
    ]
    inputs_of = {name: list(map(str, step.inputs)) for name, step in steps.items()}.__getitem__
    kinds = {name: _operator_kind(nodes.get(name), step, shapes) for name, step in steps.items()}
    skips = find_skip_paths(steps, find_forks(steps, inputs_of), inputs_of, kinds.__getitem__)
    branches = {
        skip.join: [same.get(name, name) for name in nodes[skip.join].input].index(skip.branch[-1])
        for skip in skips
        if skip.adds and shapes[skip.branch[-1]] == shapes[skip.join]
    }
    return Structure(
        branches=branches,
        layers=layers,
        joins=[node.name for node in joins],
        forks=[str(name) for name, count in readers.items() if count > 1],
        skips=len(skips),
        cost=total_cost(list(steps.values()), kept),
    )


def _operator_kind(node: onnx.NodeProto | None, step: Step, shapes: dict[str, tuple[int, ...]]) -> Kind:
    op, joins = node.op_type if node else "", len(step.inputs) > 1
    if op == "Concat":
        return "concatenate"
    if op in ("Add", "Sum") and joins:
        return "add"
    if node is not None and op in ("Conv", "QLinearConv"):
        return "spatial" if math.prod(shapes[node.input[_WEIGHTED[op]]][2:]) > 1 else "linear"
    if op == "Resize":
        return "spatial"
    subsamples = node is not None and op == "MaxPool" and set(attributes(node)["kernel_shape"]) == {1}
    return "linear" if (op in _LINEAR and not joins) or subsamples else "other"


def _absorb(inputs: list[str], steps: dict[str, Step]) -> list[str]:
    """Drop the steps that spell an activation, back to the tensor that it is applied to."""
    order = list(steps)
    open_ends = set(inputs)
    while len(open_ends) > 1:
        latest = max(open_ends, key=order.index)
        open_ends = (open_ends - {latest}) | set(map(str, steps.pop(latest).inputs))
    return list(open_ends)


def _step(
    node: onnx.NodeProto, output: str, inputs: list[str], shapes: dict[str, tuple[int, ...]], computed: set[str]
) -> Step:
    size = math.prod(shapes[output][1:])
    if node.op_type not in _WEIGHTED:
        return Step(output, inputs, size, node.op_type in _ELEMENTWISE | _SHAPING)
    x, weight = shapes[node.input[0]], shapes[node.input[_WEIGHTED[node.op_type]]]
    # A transposed convolution applies its kernel once for each input value.
    uses = math.prod(x[1:]) if node.op_type == "ConvTranspose" else size
    stored = sum(math.prod(shapes[name]) for name in node.input if name and name not in computed)
    return Step(
        output, inputs, size, False, uses * (math.prod(weight[1:]) if "Conv" in node.op_type else x[-1]), stored
    )
