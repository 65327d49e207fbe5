"""Static INT8 quantisation of an ONNX file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from skipless.deploy.activations import spelt_activations
from skipless.deploy.calibration import Calibration, Extremes, calibrate
from skipless.deploy.equalize import SILU_FLOOR, equalized
from skipless.deploy.graphs import Graph, Node
from skipless.deploy.qdq import FIXED_RANGES, QdqWriter, Range, filter_axis, scale_owners
from skipless.deploy.rounding import least_error_range, rounded_with_feedback
from skipless.deploy.runtime import Session
from skipless.deploy.substitutes import with_int8_operators
from skipless.errors import InputError
from skipless.memory import release_memory

OLDEST_OPSET = 13  # The first with a scale for each channel.
MENDS = "equalised channels, ranges by error, weights rounded with feedback, corrected biases"
# Outside these an activation is flat, so its input needs no steps there.
_STEEP: dict[str, Range] = {
    "Sigmoid": (-8, 8),
    "Tanh": (-4, 4),
    "SiLU": (SILU_FLOOR, np.inf),
    "Gelu": (-4, np.inf),
    "HardSwish": (-3, np.inf),
    "Relu": (0, np.inf),
}


@dataclass(frozen=True)
class Quantised:
    content: bytes
    mends: str
    errors: dict[str, float]  # Of each way that was tried: squared, relative to the float outputs' variance.


def best_quantised(
    content: bytes,
    inputs: Sequence[np.ndarray],
    symmetric: bool = False,
    levels: Mapping[str, int] | None = None,
    headroom: float = 1.0,
) -> Quantised:
    """Calibrate on four fifths of the inputs, and keep the way that is closest to the float file on the rest.

    `levels` has the largest whole number for the weights of some layers, by their outputs. With `headroom`, ranges are
    so many times as wide as on these inputs.
    """
    fit, held = inputs[: len(inputs) - len(inputs) // 5], inputs[-max(1, len(inputs) // 5) :]
    graph = Graph(content := with_int8_operators(content))
    calibration = calibrate(
        graph, fit, scale_owners(graph), [node for node in graph.nodes if _has_patches(graph, node)]
    )
    ways = {} if levels else {"none": _rounded_to_nearest(graph, calibration, symmetric, headroom)}
    graph = Graph(equalized(content, calibration))

    def rounding(node: Node, steps: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray | float]:
        moments = calibration.moments.pop(node.output[0], None)
        return (steps.round(), 0.0) if moments is None else rounded_with_feedback(steps, moments, most)

    ranges = _ranges(graph, calibration, headroom, clipping=headroom == 1)
    ways[MENDS] = QdqWriter(graph, ranges, symmetric).content(rounding, levels or {})
    del graph
    release_memory()
    wanted, *outputs = (
        [np.stack(each) for each in zip(*Session(file).each(held), strict=True)] for file in (content, *ways.values())
    )
    errors = {
        way: float(
            np.mean([np.square(y - own).mean() / (own.var() + 1e-20) for y, own in zip(got, wanted, strict=True)])
        )
        for way, got in zip(ways, outputs, strict=True)
    }
    best = min(errors, key=errors.__getitem__)
    return Quantised(ways[best], best, errors)


def quantised_for_timing(content: bytes, symmetric: bool = False) -> bytes:
    """Calibrated on noise, unless it is INT8 already: right in everything but its answers."""
    if any(node.op_type == "QuantizeLinear" for node in Graph(content).nodes):
        return content
    noise = Session(content).noise_to_run()
    if len(noise) != 1 or noise[0].dtype != np.float32:
        raise InputError("Vela needs a network with one float32 input, or one that is INT8 already. Give such a file.")
    return quantised(content, noise, symmetric)


def quantised(content: bytes, inputs: Sequence[np.ndarray], symmetric: bool = False) -> bytes:
    """With each tensor's whole range, and each weight at the nearest step."""
    graph = Graph(with_int8_operators(content))
    return _rounded_to_nearest(graph, calibrate(graph, inputs, scale_owners(graph), []), symmetric, 1.0)


def _rounded_to_nearest(graph: Graph, calibration: Calibration, symmetric: bool, headroom: float) -> bytes:
    ranges = _ranges(graph, calibration, headroom, clipping=False)
    return QdqWriter(graph, ranges, symmetric).content(lambda _, steps, __: (steps.round(), 0.0), {})


def _has_patches(graph: Graph, node: Node) -> bool:
    rank = {"Conv": 4, "Gemm": 2}.get(node.op_type)
    return filter_axis(graph, node) is not None and len(graph.shapes.get(node.input[0], ())) == rank


def _ranges(graph: Graph, calibration: Calibration, headroom: float, clipping: bool) -> dict[str, Range]:
    owners, spelt = scale_owners(graph), {each.input: each.op for each in spelt_activations(graph).values()}
    whole = {owners.get(name) for name in graph.outputs}  # An output's largest values are what it is read for.
    shared = {owner for name, owner in owners.items() if name != owner}
    ranges: dict[str, Range] = {}
    for name in dict.fromkeys(owners.values()):
        maker, extremes = graph.makers.get(name), calibration.extremes[name]
        if maker is not None and maker.op_type in FIXED_RANGES:
            ranges[name] = FIXED_RANGES[maker.op_type]
            continue
        if not (np.isfinite(extremes.lows).all() and np.isfinite(extremes.highs).all()):
            raise InputError(f"{name} is not finite on the calibration inputs. Check the weights, `mean` and `std`.")
        steep = _STEEP.get(_activation(graph, name, spelt)) if name not in shared | whole else None
        least, most = steep or (-np.inf, np.inf)
        if maker is not None and maker.op_type in ("Clip", "HardSigmoid"):
            least, most = _bounds(graph, maker)
        ranges[name] = _range(extremes, least, most, headroom if maker else 1, clipping and name not in whole)
    return {name: ranges[owner] for name, owner in owners.items()}


def _range(extremes: Extremes, least: float, most: float, headroom: float, clipping: bool) -> Range:
    low = min(0.0, max(least, headroom * float(extremes.lows.min())))
    high = max(0.0, min(most, headroom * float(extremes.highs.max())))
    return least_error_range(extremes, low, high) if clipping else (low, high)


def _activation(graph: Graph, name: str, spelt: Mapping[str, str]) -> str:
    """The activation that alone reads this tensor, if one does."""
    readers = graph.readers[name]
    kinds = [node.op_type for node in readers]
    if kinds == ["Sigmoid", "Mul"] and graph.only_reader(readers[0].output[0]) is readers[1]:
        return "SiLU"
    return kinds[0] if len(kinds) == 1 else spelt.get(name, "") if len(kinds) == 2 else ""


def _bounds(graph: Graph, node: Node) -> Range:
    if node.op_type == "HardSigmoid":
        return 0, 1
    given = {at: float(graph.value(name).item()) for at, name in enumerate(node.input) if name in graph.constants}
    return given.get(1, -np.inf), given.get(2, np.inf)
