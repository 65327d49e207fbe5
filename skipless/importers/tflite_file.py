"""Opening anyone's TFLite file."""

import math
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from skipless.deploy.flatbuffer import serialised
from skipless.deploy.interface import Interface
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.loading import LARGEST_TENSOR, check_is_file, check_outputs
from skipless.errors import InputError, first_line, name_list
from skipless.importers.tflite_graph import OnnxTranslation

MOST_TENSORS = 20_000
# Whatever a damaged flatbuffer can make its reader raise.
DAMAGE = (struct.error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_TRIAL = """
import sys
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_content=sys.stdin.buffer.read())
interpreter.allocate_tensors()
interpreter.invoke()
"""


class TFLiteSource:
    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        check_is_file(path, "a TFLite file")
        self.path, content = path, path.read_bytes()
        try:
            if not schema.Model.ModelBufferHasIdentifier(content, 0):
                raise ValueError("it does not begin as one")
            self.model = self._unpacked(content)
            self.translation = translation = OnnxTranslation(self.model)
            self._check(translation, outputs)
            (first,), names = translation.graph.inputs, tuple(map(translation.name, translation.graph.outputs))
            self.interface = Interface(translation.name(first), tuple(translation.shape(first)), True, names)
            self.onnx = translation.content()
        except InputError:
            raise
        except DAMAGE as error:
            raise InputError(f"{path} is not a whole TFLite file: {first_line(error)}. Copy it again.") from error

    def _unpacked(self, content: bytes) -> Any:
        packed = schema.Model.GetRootAs(content)
        if packed.SubgraphsLength() != 1:
            raise InputError(f"{self.path} has control flow or several signatures. Export one fixed path.")
        graph = packed.Subgraphs(0)
        if max(graph.TensorsLength(), graph.OperatorsLength(), packed.BuffersLength()) > MOST_TENSORS:
            raise InputError(f"{self.path} is over the limit of {MOST_TENSORS:,} tensors. Give a smaller network.")
        return schema.ModelT.InitFromObj(packed)

    def _check(self, translation: OnnxTranslation, outputs: Sequence[str]) -> None:
        graph = translation.graph
        if len(graph.inputs) != 1:
            inputs = name_list(map(translation.name, graph.inputs))
            raise InputError(f"{self.path} takes {len(graph.inputs)} inputs ({inputs}), and skipless handles one.")
        for index in range(len(graph.tensors)):
            if math.prod(map(abs, translation.shape(index))) > LARGEST_TENSOR:
                raise InputError(
                    f"In {self.path}, {translation.name(index)} is over the limit of {LARGEST_TENSOR:,} values. Give a "
                    "smaller network."
                )
        if outputs:
            made = {translation.name(index): index for index in translation.makers}
            check_outputs(self.path, outputs, made)
            graph.outputs, self.model.signatureDefs = [made[name] for name in outputs], None
            last = max(graph.operators.index(translation.makers[index]) for index in graph.outputs)
            graph.operators = graph.operators[: last + 1]

    def session(self) -> LiteSession:
        """LiteRT aborts on some damaged files, so another process tries it first."""
        content = serialised(self.model)
        trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=content, capture_output=True, check=False)
        if trial.returncode not in (0, 1):  # With 1 it has raised an error, as it will here.
            raise InputError(f"{self.path} makes LiteRT crash, so it is damaged. Copy or export it again.")
        return LiteSession(content)

    def normalisation(self) -> dict[str, Any]:
        """By its metadata, or else such that the bytes of a picture fill the range of an integer input."""
        try:
            (entry,) = (each for each in self.model.metadata if each.name == b"TFLITE_METADATA")
            mean, std = _normalisation_in(bytes(self.model.buffers[entry.buffer].data))
            return {"mean": tuple((mean / 255).tolist()), "std": tuple((std / 255).tolist())}
        except DAMAGE:
            if (grid := self.translation.grid(self.translation.graph.inputs[0])) is None or grid[1].itemsize > 1:
                return {}
        zero = int(grid[1][0]) - np.iinfo(grid[1].dtype).min
        return {"mean": (zero / 255,), "std": (1 / 255 / float(grid[0][0]),)}


def _normalisation_in(metadata: bytes) -> tuple[np.ndarray, np.ndarray]:
    """By the numbers of the fields in TensorFlow Lite's metadata_schema.fbs, whose reader is another package."""
    table = flatbuffers.Table(metadata, int.from_bytes(metadata[:4], "little"))

    def field(number: int) -> int:
        if not (offset := table.Offset(4 + 2 * number)):
            raise LookupError(number)
        return offset

    for number in (3, 2, 4):  # The first subgraph, its first input, and the first step of that input's processing.
        table = flatbuffers.Table(metadata, table.Indirect(table.Vector(field(number))))
    if metadata[table.Pos + field(0)] != 1:
        raise LookupError("it is no normalisation")
    table = flatbuffers.Table(metadata, table.Indirect(table.Pos + field(1)))
    mean, std = (table.GetVectorAsNumpy(flatbuffers.number_types.Float32Flags, field(at)) for at in (0, 1))
    return mean.astype(float), std.astype(float)
