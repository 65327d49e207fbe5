"""Writing a quantise-dequantise ONNX graph as INT8, channels-last TFLite, which is what Vela reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skipless.deploy import tflite_operators, tflite_windows
from skipless.deploy.activations import spelt_activations
from skipless.deploy.flatbuffer import Value
from skipless.deploy.graphs import Graph, attributes
from skipless.deploy.interface import Interface
from skipless.deploy.layouts import Order, channels_last, natural
from skipless.deploy.tflite_writer import Writer

OPERATORS = tflite_operators.OPERATORS | tflite_windows.OPERATORS

Normalisation = tuple[Sequence[float], Sequence[float]]  # Means and deviations.


@dataclass(frozen=True)
class TFLiteFile:
    content: bytes
    # For the outputs of the ONNX file's QuantizeLinear nodes: the tensor here that holds the same values, and the
    # coarsest step that they were rounded to on the way.
    counterparts: dict[str, tuple[Value, float]]
    camera: Normalisation | None
    output_orders: list[Order]


def to_tflite(content: bytes, split_pools: bool = False, camera: Normalisation | None = None) -> TFLiteFile:
    """With `split_pools`, a strided max pool is a stride-1 pool and a subsampling. With `camera`, input is bytes."""
    graph = Graph(content)
    writer, name, spelt = Writer(graph, split_pools), graph.inputs[0], spelt_activations(graph)
    interface = Interface.in_metadata({entry.key: entry.value for entry in graph.model.metadata_props})

    def order_of(tensor: str) -> Order:
        """A source that is channels last has said how its input and outputs lie."""
        rank = len(graph.shapes[tensor])
        return channels_last(rank) if rank == 4 and not (interface and interface.channels_last) else natural(rank)

    source = writer.values[name] = writer.new(name, order_of(name))
    if camera is not None:
        source = _camera(writer, source, camera)
    inner = {name for activation in spelt.values() for name in activation.inner}
    for node in (node for node in graph.nodes if node.output[0] in graph.computed - inner):
        op, given = (each.op, each.input) if (each := spelt.get(node.output[0])) else (node.op_type, node.input[0])
        if op not in OPERATORS:
            raise writer.cannot(node, "skipless knows no INT8 form of that operator")
        made = OPERATORS[op](writer, node, writer.values.get(given), attributes(node) | {"op": op})
        writer.values.update(zip(node.output, made if isinstance(made, list) else [made], strict=False))
    orders = list(map(order_of, graph.outputs))
    outputs = {name: writer.laid(writer.values[name], order) for name, order in zip(graph.outputs, orders, strict=True)}
    return TFLiteFile(writer.out.content({graph.inputs[0]: source}, outputs), writer.counterparts, camera, orders)


def has_strided_pool(content: bytes) -> bool:
    return any(
        node.op_type == "MaxPool" and tflite_windows.can_split(attributes(node)) for node in Graph(content).nodes
    )


def _camera(writer: Writer, x: Value, normalisation: Normalisation) -> Value:
    mean, deviation = map(np.array, normalisation)
    pixels = writer.out.value("pixels", x.shape, 1 / 255, 0, "uint8")
    signed = writer.out.operate("QUANTIZE", [pixels.index], writer.out.value("signed", x.shape, 1 / 255, -128))
    writer.affine(signed, 1 / deviation, -mean / deviation, x)
    return pixels
