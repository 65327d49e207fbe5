"""`skipless inspect`: a model's skips, and what they hold alive."""

import math
from typing import Any

from skipless.data.sources import find_data
from skipless.errors import InputError
from skipless.graph.anatomy import dissect
from skipless.graph.cost import graph_cost
from skipless.graph.skips import skips_in
from skipless.graph.trace import trace
from skipless.methods.exact import exact_network
from skipless.zoo.models import ModelOptions, open_model

FORMAT_VERSION = 1


def inspect_model(options: ModelOptions, data: str | None) -> dict[str, Any]:
    """The structure does not depend on the weights, so none are downloaded."""
    classifier = open_model(options, None if data is None else find_data(data), pretrained=False)
    example = classifier.preprocessing.example()
    graph = trace(classifier.model, example)
    cost = graph_cost(graph)
    skips = [
        {
            "block": skip.block,
            "kind": skip.kind,
            "shape": skip.shape,
            "bytes_float32": skip.bytes,
            "bytes_int8": math.prod(skip.shape),
        }
        for skip in skips_in(graph)
    ]
    facts = {"macs": cost.macs, "parameters": cost.parameters, "peak_activation_bytes": cost.peak_activations}
    try:
        exact = graph_cost(trace(exact_network(dissect(classifier.model, example)), example))
        removal: dict[str, Any] = {"exact_macs": exact.macs, "obstacle": None}
    except InputError as error:
        removal = {"exact_macs": None, "obstacle": str(error)}
    return {
        "format_version": FORMAT_VERSION,
        "model": options.name,
        "input": example.shape[1:],
        "skips": skips,
        **facts,
        **removal,
    }
