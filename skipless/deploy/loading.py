"""Opening anyone's ONNX file."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxscript.optimizer
from onnx import external_data_helper

from skipless.deploy.editing import editable, serialised
from skipless.deploy.graphs import Graph, title
from skipless.deploy.lowering import lower
from skipless.deploy.quantise import OLDEST_OPSET
from skipless.deploy.runtime import Session
from skipless.errors import InputError, did_you_mean, first_line, name_list
from skipless.paths import check_file

LARGEST_MODEL = 2 * 1000**3  # Protobuf's own limit is just above.
LARGEST_INPUT, LARGEST_TENSOR = 4 * 4096**2, 2**29


@dataclass(frozen=True)
class LoadedOnnx:
    given: bytes  # With its weights inside and a fixed input size.
    simplified: bytes  # Also with constants and BatchNorm folded, as any tool chain would.


def load_onnx(path: Path, size: tuple[int, ...] | None, outputs: Sequence[str] = ()) -> LoadedOnnx:
    """With `outputs`, the network ends at the tensors of those names."""
    model = _loaded(path)
    if outputs:
        _end_at(model.graph, path, outputs)
    if unknown := [title(node) for node in model.graph.node if not _is_standard(node)]:
        raise InputError(
            f"{path} has operators that are not standard ONNX: {name_list(unknown)}. Export it without them."
        )
    if loops := [title(node) for node in model.graph.node if node.op_type in ("If", "Loop", "Scan")]:
        raise InputError(f"{path} has control flow, so it has no one cost: {name_list(loops)}. Export one fixed path.")
    _fix_inputs(model, path, size)
    try:
        # The onnx package stamps its own newest version on a file, which ONNX Runtime may not know yet.
        needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = max(4, min(model.ir_version, needed))  # Before 4, weights had to be inputs too.
        given = model.SerializeToString()
        if Graph(given).opset < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_fold_too)
        optimised = editable(onnxscript.optimizer.optimize(model).SerializeToString())
        lower(optimised, optimised.opset_imports[""])
        graph = Graph(simplified := serialised(optimised))
        if large := [name for name, shape in graph.shapes.items() if math.prod(shape) > LARGEST_TENSOR]:
            raise ValueError(f"{large[0]} is over the limit of {LARGEST_TENSOR:,} values")
        for content in (given, simplified):
            Session(content).run_on_noise()
    except Exception as error:
        at = " at that `input_size`" if size else ""
        raise InputError(f"{path} does not run{at}: {first_line(error)}. Check the file with ONNX Runtime.") from error
    if unsized := [title(node) for node in graph.nodes if not all(graph.shapes.get(node.output[0], (0,)))]:
        raise InputError(
            f"In {path} the size of {name_list(unsized)} depends on the data. Export the network up to there."
        )
    return LoadedOnnx(given, simplified)


def _fold_too(node: Any) -> bool | None:
    """The optimiser leaves these alone by default, and the shapes that follow from them unknown."""
    return True if node.op_type == "ConstantOfShape" else None


def check_is_file(path: Path, kind: str) -> None:
    check_file(path, kind)
    _check_size(path, path.stat().st_size)


def check_outputs(path: Path, outputs: Sequence[str], known: Collection[str]) -> None:
    for name in outputs:
        if name not in known:
            raise InputError(f"{path} computes no tensor called {name}. {did_you_mean(name, known)}Mend `outputs`.")


def is_channels_last(shape: Sequence[int]) -> bool:
    """Whether an input of this shape is an NHWC picture. A free side is 0."""
    return len(shape) == 4 and 1 <= shape[3] <= 4 and not 1 <= shape[1] <= 4


def _end_at(graph: onnx.GraphProto, path: Path, outputs: Sequence[str]) -> None:
    check_outputs(path, outputs, [name for node in graph.node for name in node.output])
    needed = set(outputs)
    for position in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[position].output):
            needed.update(graph.node[position].input)
        else:
            del graph.node[position]
    del graph.output[:]
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs)


def _loaded(path: Path) -> onnx.ModelProto:
    check_is_file(path, "an ONNX file")
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not (model.graph.node and model.opset_import):
            raise ValueError("it holds no graph")
        _check_text(model)
    except Exception as error:
        raise InputError(
            f"{path} is not an ONNX file: {first_line(error)}. Give one, as torch.onnx.export writes."
        ) from error
    outside = filter(external_data_helper.uses_external_data, model.graph.initializer)
    files = {path.parent / external_data_helper.ExternalDataInfo(tensor).location for tensor in outside}
    if missing := sorted(str(file) for file in files if not file.is_file()):
        raise InputError(f"{path} keeps its weights in {name_list(missing)}, which is missing. Put that beside it.")
    _check_size(path, sum(file.stat().st_size for file in files))
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except Exception as error:
        raise InputError(
            f"Cannot read the external weights of {path}: {first_line(error)}. Export it again."
        ) from error
    return model


def _check_text(message: Any) -> None:
    """Protobuf gives a name that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        for each in value if field.is_repeated and field.type in (field.TYPE_MESSAGE, field.TYPE_STRING) else [value]:
            if field.type == field.TYPE_MESSAGE:
                _check_text(each)
            elif field.type == field.TYPE_STRING and isinstance(each, bytes) and field.name != "doc_string":
                raise ValueError(f"its {field.name} {each[:40]!r} is not text")


def _check_size(path: Path, size: int) -> None:
    if size > LARGEST_MODEL:
        raise InputError(f"{path} is over the limit of {LARGEST_MODEL / 1e9:g} GB. Give a smaller network.")


def _is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)


def _fix_inputs(model: onnx.ModelProto, path: Path, size: tuple[int, ...] | None) -> None:
    """A free batch size becomes 1, and a free height and width become `size`, which may begin with the channels."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    for value in inputs:
        dims = value.type.tensor_type.shape.dim
        shown = "×".join(str(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?") for dim in dims)
        if dims and dims[0].dim_value < 1:
            dims[0].dim_value = 1
        channels_last = is_channels_last([dim.dim_value for dim in dims])
        sides = [dims[3], *dims[1:3]] if channels_last else dims[1:] if len(dims) == 4 else dims[2:3]
        for dim, side in zip(reversed(sides), reversed(size or ()), strict=False):
            if dim.dim_value > 0 and dim.dim_value != side:
                raise InputError(f"{path} takes a fixed {shown}. Drop `input_size`, or export it at that size.")
            dim.dim_value = side
        if not dims or any(dim.dim_value < 1 for dim in dims):
            way_out = "Give `input_size`, such as 224" if sides and not size else "Export it with a fixed shape"
            raise InputError(f"The input {value.name} of {path} has a dynamic shape ({shown or 'unknown'}). {way_out}.")
        if math.prod(dim.dim_value for dim in dims) > LARGEST_INPUT:
            raise InputError(
                f"The input of {path} ({shown}) is over the limit of {LARGEST_INPUT:,} values. Give a smaller one."
            )
    # Weights that are also inputs cannot be folded, and stored shapes may be of another size.
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(inputs)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
