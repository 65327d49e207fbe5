"""Timing ONNX files against each other."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from skipless.deploy.runtime import Session

SESSIONS = 5
T_99 = 4.604  # Student's t for five values.
FEWEST_ROUNDS, MOST_ROUNDS = 3, 100


@dataclass(frozen=True)
class Latency:
    median_ms: float
    quartiles_ms: tuple[float, float]
    ratio: float  # To the first file.
    ratio_interval_99: tuple[float, float]


def measure_latency(files: Sequence[bytes], seconds: float = 2.0) -> list[Latency]:
    """Where a session's memory lies shifts its time by more than its runs vary, so each file is opened five times."""
    runs = [_in_turns(files, first % len(files), seconds / SESSIONS) for first in range(SESSIONS)]
    latencies = []
    for number in range(len(files)):
        low, middle, high = statistics.quantiles([ms for run in runs for ms in run[number]], n=4)
        ratios = [statistics.median(a / b for a, b in zip(run[number], run[0], strict=True)) for run in runs]
        latencies.append(Latency(middle, (low, high), *mean_ratio(ratios)))
    return latencies


def mean_ratio(ratios: Sequence[float]) -> tuple[float, tuple[float, float]]:
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = statistics.mean(logs), T_99 * statistics.stdev(logs) / math.sqrt(SESSIONS)
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))


def _in_turns(files: Sequence[bytes], first: int, seconds: float) -> list[list[float]]:
    """Turns let a busy moment slow the files alike, and no file is always the first to be opened or run."""
    order = [*range(first, len(files)), *range(first)]
    sessions = {number: Session(files[number]) for number in order}
    times: list[list[float]] = [[] for _ in files]
    deadline = time.perf_counter() + seconds
    while len(times[0]) <= FEWEST_ROUNDS or (time.perf_counter() < deadline and len(times[0]) <= MOST_ROUNDS):
        for number, session in sessions.items():
            start = time.perf_counter()
            session.run_on_noise()
            times[number].append(1000 * (time.perf_counter() - start))
    return [own[1:] for own in times]
