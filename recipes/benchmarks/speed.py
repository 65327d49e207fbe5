"""The race against the published recipe, the cost of a step, and the time of `--help`."""

import json
import shutil
import statistics
from pathlib import Path

from measuring import Bench, Cases, Figures, command, measured, script

RACE_TIMES = ("0s", "15s", "30s", "1m", "2m", "4m", "8m")


def cases(bench: Bench) -> Cases:
    distill = ["distill", "--teacher", *bench.cifar_teacher(20), "--data", bench.cifar10, "--budget", 1]

    def race(folder: Path) -> Figures:
        """The shortest run that is as accurate as the baseline."""
        baseline = bench.results["speed/race-baseline"]
        for time in RACE_TIMES:
            ours = command(*distill, "--time", time)(folder)
            if reached := ours["accuracy"] >= baseline["accuracy"]:
                break
        return ours | {"time": time, "reached": reached, "share_of_baseline": ours["seconds"] / baseline["seconds"]}

    def steps(folder: Path) -> Figures:
        shutil.rmtree(folder, ignore_errors=True)
        words = ["--data", bench.cifar10, *bench.cifar_teacher(20)[1:], "--out", folder, "--json"]
        _, output = measured("-m", "skipless", "compare", Path(__file__).with_name("steps.yaml"), *words)
        times = {row["name"]: row["step_ms"] for row in json.loads(output)["rows"]}
        return {"ms": times} | {
            f"to_{unit}": {name: ms / times[unit] for name, ms in times.items()} for unit in ("plain", "residual")
        }

    def help_text(_: Path) -> Figures:
        return {"seconds": statistics.median(measured("-m", "skipless", "--help")[0]["seconds"] for _ in range(9))}

    yield "help", help_text
    yield "steps", steps
    yield "student-step", lambda _: script("student_step.py", bench.cifar_teacher(20)[-1], bench.cifar10)
    yield "adapter", lambda _: script("adapter.py")
    yield "race-baseline", command(*distill, "--init", "dirac", "--time", "60m")
    yield "race-ours", race
