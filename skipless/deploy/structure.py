"""What an ONNX file is made of: its forks and joins, and its cost."""

import math
from collections import Counter
from dataclasses import dataclass

import onnx

from skipless.deploy.lowering import shapes_in
from skipless.graph.cost import Cost, Step, total_cost

_WEIGHTED = {"Conv", "Gemm", "MatMul"}
_SHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {
    *("Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Mish", "Mul", "Pow", "PRelu", "Relu", "Sigmoid", "Softplus", "Sub", "Tanh"),
}


@dataclass(frozen=True)
class Structure:
    joins: list[str]  # Nodes that read two computed tensors.
    forks: list[str]  # Computed tensors with two readers.
    skips: int  # The joins that add.
    cost: Cost

    @property
    def plain(self) -> bool:
        return not self.joins and not self.forks


def read_structure(content: bytes) -> Structure:
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    shapes = shapes_in(model)
    # Where each computed tensor comes from through elementwise operators alone: `x · sigmoid(x)` is one activation.
    origins = {value.name: value.name for value in model.graph.input}
    steps = {name: Step(name, (), math.prod(shapes[name][1:])) for name in origins}
    nodes = {}
    for node in model.graph.node:
        inputs = list(dict.fromkeys(name for name in node.input if name in origins))
        if not inputs:
            continue
        roots = {origins[name] for name in inputs}
        within = node.op_type in _ELEMENTWISE and len(roots) == 1
        if within and len(inputs) > 1 and node.op_type in ("Mul", "Div"):
            inputs = _absorb(inputs, steps)
        for output in node.output:
            origins[output] = next(iter(roots)) if within else output
            nodes[output] = node
            steps[output] = _step(node, output, inputs, shapes, origins)
    readers = Counter(name for step in steps.values() for name in step.inputs)
    joins = [nodes[name] for name, step in steps.items() if len(step.inputs) > 1]
    return Structure(
        joins=[node.name for node in joins],
        forks=[str(name) for name, count in readers.items() if count > 1],
        skips=sum(node.op_type in ("Add", "Sum") for node in joins),
        cost=total_cost(list(steps.values())),
    )


def _absorb(inputs: list[str], steps: dict[str, Step]) -> list[str]:
    """Drop the steps that spell an activation, back to the tensor that it is applied to."""
    order = list(steps)
    open_ends = set(inputs)
    while len(open_ends) > 1:
        latest = max(open_ends, key=order.index)
        open_ends = (open_ends - {latest}) | set(map(str, steps.pop(latest).inputs))
    return list(open_ends)


def _step(
    node: onnx.NodeProto, output: str, inputs: list[str], shapes: dict[str, tuple[int, ...]], computed: dict[str, str]
) -> Step:
    size = math.prod(shapes[output][1:])
    if node.op_type not in _WEIGHTED:
        return Step(output, inputs, size, node.op_type in _ELEMENTWISE | _SHAPING)
    channels = shapes[output][1 if node.op_type == "Conv" else -1]
    weights = math.prod(shapes[node.input[1]])
    stored = sum(math.prod(shapes[name]) for name in node.input if name and name not in computed)
    return Step(output, inputs, size, False, size * weights // channels, stored)
