"""What a chip and its tool chain take, and whether a file fits."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import onnx
from pydantic import AfterValidator, Field, field_validator, model_validator

from skipless.deploy.graphs import Graph, Node, attributes, title
from skipless.deploy.runtime import require_npu_extra
from skipless.deploy.structure import read_structure
from skipless.errors import name_list
from skipless.paths import target_file
from skipless.settings import Section, SettingsFile
from skipless.targets.rockchip import RknnSettings, toolkit_python
from skipless.targets.vela import VelaSettings

FORMAT_VERSION = 1
_OPERATORS = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
_NO_WORK = {"Constant", "QuantizeLinear", "DequantizeLinear"}


def _operator(name: str) -> str:
    if name.lower() not in _OPERATORS:
        near = "".join(
            f" Did you mean {_OPERATORS[each]}?" for each in difflib.get_close_matches(name.lower(), _OPERATORS, 1)
        )
        raise ValueError(f"ONNX has no operator {name}.{near} Use ONNX's names, such as Conv and Relu")
    return _OPERATORS[name.lower()]


Operator = Annotated[str, AfterValidator(_operator)]


class Target(Section):
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    name: str = ""
    opset: Annotated[int, Field(ge=11)] = 20  # The ceiling.
    operators: list[Operator] | None = None
    # For an operator's attributes, under ONNX's names: the largest value, or a list of those that are allowed.
    limits: dict[Operator, dict[str, int | list[int | str]]] = {}
    symmetric_int8: bool = False
    channel_step: Annotated[int, Field(ge=1)] = 1
    width_step: Annotated[int, Field(ge=1)] | None = None  # For a student's widths; by default `channel_step`.
    sram_kib: Annotated[float, Field(gt=0, le=2**21)] | None = None
    rewrites: list[Literal["split-pool"]] = []
    vela: VelaSettings | None = None
    rknn: RknnSettings | None = None

    @property
    def has_compiler(self) -> bool:
        return bool(self.vela or self.rknn)

    @field_validator("limits")
    @classmethod
    def _known_attributes(cls, limits: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for operator, own in limits.items():
            schema = onnx.defs.get_schema(operator)
            known = [*schema.attributes, *(each.name for each in schema.inputs[1:]), "channels", "kernel_shape"]
            if unknown := own.keys() - known:
                raise ValueError(
                    f"{operator} has no {name_list(sorted(unknown))}. Choose among "
                    f"{name_list(dict.fromkeys(known), 20)}"
                )
        return limits

    @model_validator(mode="after")
    def _one_tool_chain(self) -> Self:
        if self.vela and self.rknn:
            raise ValueError("A chip has one compiler. Remove vela or rknn")
        if self.symmetric_int8 and self.has_compiler:
            raise ValueError("The compiler is given the usual INT8 file. Remove symmetric_int8")
        return self

    def within(self, sram_kib: float | None) -> Self:
        """This chip with no more SRAM than that, if it has a compiler that can be held to it."""
        if sram_kib is None or not self.has_compiler:
            return self
        return self.model_copy(update={"sram_kib": min(sram_kib, self.sram_kib or sram_kib)})


def open_target(name: str | Path) -> Target:
    target = SettingsFile(path := target_file(name), "target", FORMAT_VERSION).read(Target)
    if target.vela is not None:
        require_npu_extra()
    if target.rknn is not None:
        toolkit_python()
    return target.model_copy(update={"name": target.name or path.stem})


def fit_of(content: bytes, simplified: bytes, target: Target) -> dict[str, Any]:
    """The nodes that the target cannot run, and those that it pads. Memory is counted in `simplified`."""
    graph, allowed = Graph(content), {*(target.operators or _OPERATORS.values()), *_NO_WORK}
    misfits = [f"{title(node)} is no operator of the target" for node in graph.nodes if node.op_type not in allowed]
    misfits += [
        line for node in graph.nodes for line in _beyond_limits(graph, node, target.limits.get(node.op_type, {}))
    ]
    if (opset := graph.opset) > target.opset:
        misfits.insert(0, f"opset {opset} is above the target's {target.opset}")
    if target.sram_kib is not None and not target.has_compiler:  # A compiler knows better.
        misfits += [
            f"{layer.name} ({layer.op}) needs {layer.live / 1024:,.1f} KiB of the {target.sram_kib:g} KiB of SRAM"
            for layer in read_structure(simplified).layers
            if layer.live > 1024 * target.sram_kib
        ]
    widths = [(node, (graph.shapes.get(node.input[1]) or [0])[0]) for node in graph.nodes if node.op_type == "Conv"]
    padded = [f"{title(node)} has {width} channels" for node, width in widths if width % target.channel_step]
    return {"misfits": misfits, "padded": padded}


def _beyond_limits(graph: Graph, node: Node, limits: dict[str, int | list[int | str]]) -> Iterator[str]:
    if not limits:
        return
    names = (each.name for each in onnx.defs.get_schema(node.op_type, graph.opset).inputs)
    settings: dict[str, Any] = {
        name: graph.value(given)
        for name, given in zip(names, node.input, strict=False)
        if name in limits and given in graph.constants
    }
    # A convolution's kernel is its weights', and a global pool's is its input.
    settings["kernel_shape"] = graph.shapes.get(node.input["Conv" in node.op_type], ())[2:]
    settings |= {"channels": graph.shapes.get(node.input[0], ())[1:2], **attributes(node)}
    for name, limit in limits.items():
        given = settings.get(name, ())
        values = [given.decode()] if isinstance(given, bytes) else np.ravel(given).tolist()
        if any(
            value not in limit if isinstance(limit, list) else isinstance(value, str) or value > limit
            for value in values
        ):
            allowed = f"one of {name_list(limit, 10)}" if isinstance(limit, list) else f"up to {limit}"
            yield f"{title(node)} has {name} {name_list(values, 8)}, and the target takes {allowed}"
