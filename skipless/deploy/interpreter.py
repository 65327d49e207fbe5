"""Running a TFLite file."""

from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import Tensor


class LiteSession:
    def __init__(self, content: bytes, keep_tensors: bool = False) -> None:
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES  # TFLite's own arithmetic, not XNNPACK's.
        self.interpreter = Interpreter(
            model_content=content,
            num_threads=torch.get_num_threads(),
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=keep_tensors,
        )
        self.interpreter.allocate_tensors()
        self.input: dict[str, Any] = self.interpreter.get_input_details()[0]
        self.output: dict[str, Any] = self.interpreter.get_output_details()[0]

    def encoded(self, x: np.ndarray) -> np.ndarray:
        """The INT8 input for a normalised NCHW one."""
        scale, zero_point = self.input["quantization"]
        return np.clip((x / scale).round() + zero_point, -128, 127).astype(np.int8).transpose(0, 2, 3, 1)

    def run(self, x: np.ndarray) -> np.ndarray:
        self.interpreter.set_tensor(self.input["index"], x)
        self.interpreter.invoke()
        return np.asarray(self.interpreter.get_tensor(self.output["index"]))

    def decoded(self, y: np.ndarray) -> np.ndarray:
        scale, zero_point = self.output["quantization"]
        return (y.astype(np.float32) - zero_point) * scale

    def logits(self, batch: Tensor) -> Tensor:
        """The first output for each normalised image of a batch."""
        return torch.from_numpy(
            np.concatenate([self.decoded(self.run(self.encoded(x))) for x in batch.numpy()[:, None]])
        )
