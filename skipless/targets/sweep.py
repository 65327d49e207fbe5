"""What networks cost on an Ethos-U, over a sweep of memory budgets, with and without exact rewrites."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from skipless.deploy.tflite import has_strided_pool, to_tflite
from skipless.targets.target import Target
from skipless.targets.vela import Compiled, compile_with_vela

WORTHWHILE = 0.95  # A rewrite must lower the least SRAM to this share.
AS_FAST = 1.001  # No memory is spent on a smaller gain.
BUDGETS_BETWEEN = 3
AMPLE_KIB = 64 * 1024


@dataclass(frozen=True)
class Sweep:
    split_pools: bool
    points: list[Compiled]  # From the least SRAM upwards.
    chosen: Compiled  # The fastest that fits the target's SRAM; if none does, the smallest.

    def facts(self) -> dict[str, Any]:
        points, rewrites = [point.facts() for point in self.points], ["split-pool"] if self.split_pools else []
        return {"rewrites": rewrites, "least": points[0], "chosen": self.chosen.facts(), "sweep": points}


def compile_all(files: Mapping[Any, bytes], target: Target) -> tuple[dict[str, Any], Sweep]:
    """The figures of these INT8 files, each as exported and at its best, and the result's best sweep."""
    assert target.vela is not None
    jobs = [(name, split) for name, content in files.items() for split in _forms(content, target)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sweeps = dict(zip(jobs, pool.map(lambda job: _sweep(files[job[0]], job[1], target), jobs), strict=True))
    facts: dict[str, Any] = {"compiler": f"Vela {version('ethos-u-vela')}", "sram_is_cache": target.vela.sram_is_cache}
    best = {}
    for name in files:
        usual, split = sweeps[name, False], sweeps.get((name, True))
        best[name] = split if split and _is_better(split, usual, target.sram_kib or AMPLE_KIB) else usual
        facts[name] = {"exported": usual.facts(), "best": best[name].facts(), "rewritten": split and split.facts()}
    return facts, best["result"]


def least_sram(content: bytes, target: Target) -> float:
    """In KiB, of this INT8 file in its best form. A build for the target's SRAM can be smaller than one for size."""
    settings = target.vela
    assert settings is not None
    files = [to_tflite(content, split).content for split in _forms(content, target)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        builds = [
            pool.submit(compile_with_vela, file, settings, kib) for file in files for kib in (None, target.sram_kib)
        ]
    return min(build.result().sram_kib for build in builds)


def _forms(content: bytes, target: Target) -> tuple[bool, ...]:
    """Whether to split pools, for each form that is worth compiling."""
    assert target.vela is not None
    splits = "split-pool" in target.rewrites and not target.vela.sram_is_cache and has_strided_pool(content)
    return (False, True) if splits else (False,)


def _is_better(rewritten: Sweep, usual: Sweep, limit: float) -> bool:
    least, before = rewritten.points[0].sram_kib, usual.points[0].sram_kib
    return least <= WORTHWHILE * before or least <= limit < before


def _sweep(content: bytes, split_pools: bool, target: Target) -> Sweep:
    assert target.vela is not None
    tflite, settings, limit = to_tflite(content, split_pools).content, target.vela, target.sram_kib or AMPLE_KIB
    if settings.sram_is_cache:
        only = compile_with_vela(tflite, settings, min(limit, settings.cache_kib or limit))
        return Sweep(split_pools, [only], only)
    points = [compile_with_vela(tflite, settings, budget) for budget in (None, limit)]
    if points[1].sram_kib > 0.9 * limit:  # Show what more memory would buy.
        points.append(compile_with_vela(tflite, settings, AMPLE_KIB))
    low, high = points[0].sram_kib, points[-1].sram_kib
    if high > 1.1 * low > 0:
        budgets = np.geomspace(low, high, BUDGETS_BETWEEN + 2)[1:-1]
        points += [compile_with_vela(tflite, settings, round(float(budget), 1)) for budget in budgets]
    points.sort(key=lambda point: (point.sram_kib, point.cycles))
    fitting = [point for point in points if point.sram_kib <= limit] or points[:1]
    fewest = min(point.cycles for point in fitting)
    return Sweep(split_pools, points, next(point for point in fitting if point.cycles <= AS_FAST * fewest))
