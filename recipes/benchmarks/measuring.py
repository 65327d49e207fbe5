"""Running one command in a process of its own, for its time and memory."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
Case = Callable[[Path], Figures]  # It takes the folder for its files.
Cases = Iterator[tuple[str, Case]]
FINISHED = (0, 3)


@dataclass
class Bench:
    out: Path
    cifar10: Path
    teachers: Path
    imagenette: Path
    imagenet_mini: Path
    coco128: Path
    models: Path
    resnet50: Path | None
    results: dict[str, Figures] = field(default_factory=dict)

    def cifar_teacher(self, depth: int) -> list[Any]:
        return [f"cifar_resnet{depth}", "--weights", self.teachers / f"cifar10-resnet{depth}.th"]

    def imagenet_teacher(self) -> list[Any]:
        return ["resnet50.tv_in1k", *(["--weights", self.resnet50] if self.resnet50 else [])]

    def scored(self, case: Case) -> Case:
        """For a run that had no images: its accuracy on imagenet-mini, measured afterwards."""
        return lambda folder: (figures := case(folder)) and script("score_run.py", folder, self.imagenet_mini) | figures

    def linked(self, name: str, count: int, validation: Path, *training: Path) -> Path:
        """A data set of links to these folders' pictures, which repeat until there are `count`."""
        if not (root := self.out / "data" / name).exists():
            classes = [sorted(each.iterdir()) for folder in training for each in sorted(folder.iterdir())]
            pictures = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*classes)))
            for number, picture in zip(range(count), itertools.cycle(pictures)):
                (folder := root / "train" / picture.parent.name).mkdir(parents=True, exist_ok=True)
                (folder / f"{number}{picture.suffix}").symlink_to(picture)
            (root / "val").symlink_to(validation)
        return root


def measured(*words: Any, stop_after: float | None = None) -> tuple[Figures, str]:
    """The figures of `python WORDS`, and its output."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True)
    timer = threading.Timer(stop_after or threading.TIMEOUT_MAX, process.terminate)
    timer.daemon = True
    timer.start()
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    timer.cancel()
    if (status := os.waitstatus_to_exitcode(status)) not in FINISHED and not (stop_after and status == 130):
        sys.exit(f"Exit status {status} from {process.args}")
    return {"seconds": time.perf_counter() - began, "peak_gb": usage.ru_maxrss * 1024 / 1e9}, output


def script(name: str, *words: Any) -> Figures:
    """Of a file beside this one, which prints figures of its own."""
    figures, output = measured(Path(__file__).with_name(name), *words)
    return figures | json.loads(output.splitlines()[-1])


def command(*words: Any) -> Case:
    def case(folder: Path) -> Figures:
        shutil.rmtree(folder, ignore_errors=True)  # What a stopped benchmark left.
        return reported(*words, "--out", folder)

    return case


def reported(*words: Any) -> Figures:
    """Of a skipless command, with the main figures of its report."""
    figures, output = measured("-m", "skipless", *words, "--json")
    report = json.loads(output)
    if "comparison" in report:
        figures |= report["comparison"]
        for cost in ("macs", "parameters", "peak_activation_bytes"):
            figures[f"{cost}_ratio"] = report["result"][cost] / report["teacher"][cost]
    if "optimization" in report:
        figures |= {role: report["optimization"][role] for role in ("original", "rival", "delivered")}
        figures |= report["npu"].get("tflite", report.get("int8", {})).get("comparison", {}) | {
            "status": report["status"],
            "phases": report["seconds"],
        }
        figures |= {name: report[name] for name in ("fidelity", "metric") if name in report}
    if words[0] in ("convert", "distill", "train"):
        training, phases = report["training"], report["seconds"]
        phases["starting and writing"] = figures["seconds"] - sum(phases.values())
        phases |= {"warm start": training.get("start_seconds", 0), "steps": training["seconds"]}
        phases["fitting"] -= phases["warm start"] + phases["steps"]
        figures |= {"phases": phases, "steps": training["steps"], "epochs": training["epochs"]}
        if training["seconds"]:
            figures["waiting_share"] = training["waiting_seconds"] / training["seconds"]
            figures["images_a_second"] = training["epochs"] * report["data"]["fitted_on"] / training["seconds"]
    return figures
