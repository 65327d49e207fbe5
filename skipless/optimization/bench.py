"""Measuring a network as it would be delivered: its INT8 file, by the target's compiler and on held-out inputs."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from skipless.data.images import Images
from skipless.deploy.export import Exported
from skipless.deploy.graphs import Graph
from skipless.deploy.qdq import filter_axis
from skipless.deploy.quantise import best_quantised
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.deploy.substitutes import with_prelu_as_relu
from skipless.memory import release_memory
from skipless.nn.modes import evaluating, tensors_in
from skipless.targets import rockchip
from skipless.targets.builds import Sweep
from skipless.targets.target import Target
from skipless.training.checkpoint import Checkpoint
from skipless.training.hardware import best_device, logits_of, outputs_of, to_device

FEWEST_WEIGHTS = 4096  # A smaller layer keeps its precision.


@dataclass(frozen=True)
class Coarseness:
    """Weights on a coarser grid compress better, and so take less flash and stream from it sooner."""

    levels: int = 127  # The largest whole number.
    pixels: float = math.inf  # Only layers with fewer output pixels get it.

    @property
    def bits_saved(self) -> float:
        return math.log2(127 / self.levels)

    @property
    def everywhere(self) -> bool:
        return self.pixels == math.inf

    def levels_in(self, content: bytes) -> dict[str, int]:
        if self.levels == 127:
            return {}
        graph = Graph(content)
        layers = [node for node in graph.nodes if filter_axis(graph, node) is not None]
        sizes = {node.output[0]: math.prod(graph.shapes[node.input[1]]) for node in layers}
        return {
            name: self.levels
            for name, weights in sizes.items()
            if weights >= FEWEST_WEIGHTS and math.prod(graph.shapes[name][2:]) < self.pixels
        }


@dataclass(frozen=True)
class Measured:
    onnx: Exported
    int8: bytes
    sweep: Sweep | None  # If the target has a compiler.
    sram_kib: float
    cycles: float
    flash_kib: float
    outputs: list[Tensor]  # Of the file that would be delivered, on the held-out inputs.


@dataclass
class Bench:
    teacher: nn.Module
    to_onnx: Callable[[nn.Module], Exported]
    target: Target
    fastest: bool
    calibration: list[np.ndarray]
    held_out: Images
    headroom: float  # By which ranges are wider than on the calibration inputs.

    @cached_property
    def shapes(self) -> list[torch.Size]:
        """Of each output, for one input."""
        with evaluating(to_device(self.teacher)):
            return [y.shape for y in tensors_in(self.teacher(self.held_out.preprocessing.example().to(best_device())))]

    @cached_property
    def teacher_outputs(self) -> list[Tensor]:
        return self.outputs_of(self.teacher)

    def outputs_of(self, network: nn.Module) -> list[Tensor]:
        return self._parts(logits_of(network, self.held_out)[0])

    def runner(self, int8: bytes) -> Session:
        """The runtime of the target's files."""
        if self.target.vela is None:
            return Session(int8)
        from skipless.deploy.interpreter import LiteSession  # Needs the extra `npu`.
        from skipless.deploy.tflite import to_tflite

        tflite = to_tflite(int8)
        return LiteSession(tflite.content, output_orders=tflite.output_orders)  # type: ignore[return-value]

    def quantised(self, onnx: Exported, coarseness: Coarseness, kept: Checkpoint) -> bytes:
        """`kept` holds it for a resumed run."""
        if "int8" not in kept.notes:
            levels = coarseness.levels_in(onnx.content)
            content = onnx.content if self.target.vela is None else with_prelu_as_relu(onnx.content)
            made = best_quantised(content, self.calibration, self.target.symmetric_int8, levels, self.headroom)
            kept.notes["int8"] = torch.frombuffer(bytearray(made.content), dtype=torch.uint8)
            kept.save()
            gc.collect()
        return kept.notes["int8"].numpy().tobytes()

    def int8_outputs(self, int8: bytes) -> list[Tensor]:
        return self._parts(outputs_of([self.runner(int8).logits], self.held_out)[0][0])

    def measure(self, onnx: Exported, coarseness: Coarseness, kept: Checkpoint) -> Measured:
        gc.collect()  # The exporter leaves a copy of the network in cycles.
        release_memory()
        int8 = self.quantised(onnx, coarseness, kept)
        if (sweep := self._compiled(int8)) is None:
            cost = read_structure(int8).cost
            figures = cost.peak_activations / 1024, cost.macs, cost.parameters / 1024
        else:
            figures = sweep.chosen.sram_kib, sweep.chosen.cycles, sweep.chosen.flash_kib
        release_memory()
        return Measured(onnx, int8, sweep, *figures, self.int8_outputs(int8))

    def _compiled(self, int8: bytes) -> Sweep | None:
        if self.target.rknn is not None:
            return rockchip.build(int8, self.target.rknn).sweep
        if self.target.vela is None:
            return None
        from skipless.targets.sweep import best_builds  # Needs the extra `npu`.

        return best_builds(int8, self.target, self.fastest)

    def _parts(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([shape.numel() for shape in self.shapes], 1)
        return [
            part.reshape(len(rows), *shape[shape[:1] == (1,) :]) for part, shape in zip(parts, self.shapes, strict=True)
        ]
