"""What networks cost on an Ethos-U, over a sweep of memory budgets, with and without exact rewrites."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from skipless.deploy.tflite import has_strided_pool, to_tflite
from skipless.targets.builds import Sweep
from skipless.targets.target import Target
from skipless.targets.vela import compile_with_vela

WORTHWHILE = 0.95  # A rewrite must lower the least SRAM to this share.
AS_FAST = 1.001  # No memory is spent on a smaller gain.
LOWER_BUDGETS = (0.95, 0.9, 0.85, 0.8)  # Of one that a build has just missed. Cycles follow no order among them.
BUDGETS_BETWEEN = 3
AMPLE_KIB = 64 * 1024


def npu_facts(target: Target) -> dict[str, Any]:
    return {"compiler": f"Vela {version('ethos-u-vela')}", "sram_is_cache": target.vela and target.vela.sram_is_cache}


def compile_all(files: Mapping[Any, bytes], target: Target) -> tuple[dict[str, Any], Sweep]:
    """The figures of these INT8 files, each as exported and at its best, and the result's best sweep."""
    assert target.vela is not None
    jobs = [(name, split) for name, content in files.items() for split in _forms(content, target)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sweeps = dict(zip(jobs, pool.map(lambda job: _sweep(files[job[0]], job[1], target), jobs), strict=True))
    facts, best = npu_facts(target), {}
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


def best_builds(content: bytes, target: Target, fastest: bool) -> Sweep:
    """The smallest build and the one to deliver: the `fastest` that fits, or else one of about the least size."""
    settings, limit, forms = target.vela, target.sram_kib or AMPLE_KIB, _forms(content, target)
    assert settings is not None
    if settings.sram_is_cache:
        return _sweep(content, False, target)
    files = {split: to_tflite(content, split).content for split in forms}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        builds = pool.map(lambda file: compile_with_vela(file, settings, limit if fastest else None), files.values())
        firsts = dict(zip(forms, builds, strict=True))
    enough = limit if fastest else min(build.sram_kib for build in firsts.values()) / WORTHWHILE
    split = min(forms, key=lambda form: (max(enough, firsts[form].sram_kib), firsts[form].cycles))
    points = [first := firsts[split]]
    points.append(compile_with_vela(files[split], settings, None if fastest else min(limit, first.sram_kib)))
    if fastest and limit < first.sram_kib < limit / WORTHWHILE:  # Placing the tensors can take more than was planned.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            points += pool.map(lambda share: compile_with_vela(files[split], settings, share * limit), LOWER_BUDGETS)
    points.sort(key=lambda point: (point.sram_kib, point.cycles))
    room = max(limit if fastest else min(limit, points[0].sram_kib / WORTHWHILE), points[0].sram_kib)
    return Sweep(
        split, points, min((point for point in points if point.sram_kib <= room), key=lambda point: point.cycles)
    )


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
        return Sweep.of(compile_with_vela(tflite, settings, min(limit, settings.cache_kib or limit)))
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
