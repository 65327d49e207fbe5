"""A file's own layers without its skips: useless as a model, but it costs what a plain one of those layers would."""

from itertools import permutations

from skipless.deploy.graphs import Graph

_RESAMPLING = {
    "AveragePool",
    "BatchNormalization",
    "DequantizeLinear",
    "Identity",
    "MaxPool",
    "Pad",
    "QuantizeLinear",
    "Slice",
}


def without_skips(content: bytes) -> bytes:
    graph = Graph(content)
    ancestors: dict[str, frozenset[str]] = {name: frozenset({name}) for name in graph.inputs}
    for node in graph.nodes:
        sources = [name for name in node.input if name in graph.computed]
        if node.op_type in ("Add", "Sum") and len(sources) == len(node.input) == 2:
            for shortcut, branch in permutations(sorted(sources, key=lambda name: len(ancestors[name]))):
                whole = graph.shapes[branch] == graph.shapes[node.output[0]]
                if whole and _is_shortcut(graph, shortcut, ancestors[branch]):
                    node.op_type, node.input[:] = "Identity", [branch]
                    break
        earlier = frozenset().union(*(ancestors[name] for name in sources))
        ancestors |= {name: earlier | {name} for name in node.output if sources}
    return _without_identities(Graph(graph.content()))


def _is_shortcut(graph: Graph, name: str, branch: frozenset[str]) -> bool:
    convolutions = 0
    while name not in branch:
        maker = graph.makers.get(name)
        convolutions += maker is not None and maker.op_type == "Conv"
        if maker is None or maker.op_type not in {*_RESAMPLING, "Conv"} or convolutions > 1:
            return False
        name = maker.input[0]
    return True


def _without_identities(graph: Graph) -> bytes:
    for node in graph.nodes:
        for reader in graph.readers[node.output[0]] if node.op_type == "Identity" else []:
            reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
    return graph.content()
