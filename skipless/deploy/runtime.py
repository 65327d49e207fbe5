"""Running ONNX files with ONNX Runtime."""

import functools
import importlib.util
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

from skipless.deploy.interface import Interface
from skipless.errors import InputError


class Session:
    """One thread a call: its timings are steady, and several images run side by side."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0]
        self.interface = Interface.in_metadata(self.session.get_modelmeta().custom_metadata_map)

    def run(self, x: np.ndarray) -> list[np.ndarray]:
        return list(self.session.run(None, {self.input.name: self.as_given(x)}))

    predict = run

    def as_given(self, x: np.ndarray) -> np.ndarray:
        """An NCHW input in the layout of the model file that this one was made from, if there was one."""
        return x if self.interface is None else self.interface.as_given(torch.tensor(x)).contiguous().numpy()

    def noise_to_run(self) -> list[np.ndarray]:
        """The noise for each input, as `run` takes it."""
        if self.interface is None:
            return list(self.noise.values())
        return [self.interface.planar(torch.from_numpy(self.noise[self.input.name])).numpy()]

    @functools.cached_property
    def noise(self) -> dict[str, np.ndarray]:
        """A fixed value for each input: normal if it is floating-point, else zeros."""
        feeds = {}
        for each in self.session.get_inputs():
            dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(each.type[len("tensor(") : -1].upper()))
            feeds[each.name] = (np.random.default_rng(0).standard_normal(each.shape) * (dtype.kind == "f")).astype(
                dtype
            )
        return feeds

    def run_on_noise(self) -> None:
        self.session.run(None, self.noise)

    def logits(self, batch: Tensor) -> Tensor:
        """A row for each image of a batch, with all its outputs, from a file that takes one at a time."""
        outputs = self.each(batch.contiguous().numpy()[:, None])
        return torch.from_numpy(np.stack([np.concatenate(each, None) for each in outputs]))

    def each(self, inputs: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self.run, inputs))


def cosine(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """Between two runtimes' outputs."""
    a, b = (np.concatenate(each, None, dtype=np.float64) for each in (first, second))
    return float((a @ b + 1e-30) / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))


def require_npu_extra() -> None:
    if not all(map(importlib.util.find_spec, ("ethosu", "ai_edge_litert"))):
        raise InputError(
            "An Ethos-U target needs Arm's Vela compiler and a TFLite interpreter. Run pip install 'skipless[npu]'."
        )
