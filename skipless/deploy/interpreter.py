"""Running a TFLite file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import Tensor

from skipless.deploy.layouts import Order, inverse, natural

type Kernels = Literal["default", "kept", "reference"]
_RESOLVERS = {
    "default": OpResolverType.AUTO,  # XNNPACK's.
    "kept": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,  # TFLite's own, with every tensor kept.
    "reference": OpResolverType.BUILTIN_REF,
}


class LiteSession:
    def __init__(self, content: bytes, kernels: Kernels = "default", output_orders: Sequence[Order] = ()) -> None:
        self.content, self.kernels, self.output_orders = content, kernels, output_orders
        self.interpreter = self._opened()
        self.input: dict[str, Any] = self.interpreter.get_input_details()[0]
        self.outputs: list[dict[str, Any]] = self.interpreter.get_output_details()
        self.output = self.outputs[0]
        self._interpreters = [self.interpreter]

    def _opened(self) -> Interpreter:
        interpreter = Interpreter(
            model_content=self.content,
            num_threads=1,
            experimental_op_resolver_type=_RESOLVERS[self.kernels],
            experimental_preserve_all_tensors=self.kernels == "kept",
        )
        interpreter.allocate_tensors()
        return interpreter

    def encoded(self, x: np.ndarray) -> np.ndarray:
        """The file's input for a normalised one with its channels first."""
        (scale, zero_point), dtype, shape = (self.input[key] for key in ("quantization", "dtype", "shape"))
        if scale:
            x = np.clip((x / scale).round() + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
        as_it_is = len(shape) != 4 and np.array_equal(shape, x.shape[:2] + x.shape[3:])
        return (x if as_it_is else np.moveaxis(x, 1, -1)).reshape(shape).astype(dtype)

    def run(self, x: np.ndarray) -> np.ndarray:
        """The first output, as the file gives it."""
        return self.run_all(x)[0]

    def run_all(self, x: np.ndarray, interpreter: Interpreter | None = None) -> list[np.ndarray]:
        interpreter = interpreter or self.interpreter
        interpreter.set_tensor(self.input["index"], x)
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(output["index"])) for output in self.outputs]

    def decoded(self, y: np.ndarray, number: int = 0) -> np.ndarray:
        scale, zero_point = self.outputs[number]["quantization"]
        return (y.astype(np.float32) - zero_point) * np.float32(scale) if scale else y

    def predict(self, x: np.ndarray, interpreter: Interpreter | None = None) -> list[np.ndarray]:
        """All the outputs, as the ONNX file gives them, for the input that it takes."""
        outputs = [self.decoded(y, number) for number, y in enumerate(self.run_all(self.encoded(x), interpreter))]
        orders = self.output_orders or [natural(y.ndim) for y in outputs]
        return [y.transpose(inverse(order)) for y, order in zip(outputs, orders, strict=True)]

    def logits(self, batch: Tensor) -> Tensor:
        """A row for each normalised image of a batch, with all its outputs. Each thread has an interpreter."""
        parts = batch.chunk(torch.get_num_threads())
        self._interpreters += [self._opened() for _ in parts[len(self._interpreters) :]]

        def rows(part: Tensor, interpreter: Interpreter) -> list[np.ndarray]:
            return [np.concatenate(self.predict(x, interpreter), None) for x in part.numpy()[:, None]]

        with ThreadPoolExecutor(len(parts)) as pool:
            return torch.from_numpy(np.concatenate(list(pool.map(rows, parts, self._interpreters))))
