"""Running ONNX files with ONNX Runtime."""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from torch import Tensor


class Session:
    """One thread a call: its timings are steady, and several images run side by side."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0]

    def run(self, x: np.ndarray) -> list[np.ndarray]:
        return list(self.session.run(None, {self.input.name: x}))

    def logits(self, batch: Tensor) -> Tensor:
        """The first output for each image of a batch, from a file that takes one at a time."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            outputs = pool.map(self.run, batch.contiguous().numpy()[:, None])
            return torch.from_numpy(np.concatenate([output[0] for output in outputs]))


@dataclass(frozen=True)
class Latency:
    median_ms: float
    quartiles_ms: tuple[float, float]


def measure_latency(sessions: Sequence[Session], seconds: float = 2.0) -> list[Latency]:
    """Time the files in turns, so that a busy moment slows them alike."""
    x = np.random.default_rng(0).standard_normal(sessions[0].input.shape, np.float32)
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 12 or (time.perf_counter() < deadline and len(times[0]) < 500):
        for session, own in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(x)
            own.append(1000 * (time.perf_counter() - start))
    quartiles = [statistics.quantiles(own[2:], n=4) for own in times]
    return [Latency(middle, (low, high)) for low, middle, high in quartiles]
