"""Runs the benchmarks whose names match, and keeps their figures in OUT/results.json. Those already there are kept."""

import argparse
import json
import os
import platform
from fnmatch import fnmatch
from pathlib import Path

import chips
import commands
import gpu
import quality
import scale
import speed
import torch
from measuring import Bench

from skipless.files import write_json

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("patterns", nargs="*", help="Such as 'speed/*'. With none, the names are listed.")
parser.add_argument("--out", type=Path, default="runs/benchmarks")
for folder in ("cifar10", "teachers", "imagenette", "imagenet-mini", "coco128", "models"):
    parser.add_argument(f"--{folder}", type=Path, default=folder)
parser.add_argument("--resnet50", type=Path, help="The weights of resnet50.tv_in1k, to spare the download.")
options = vars(parser.parse_args())
patterns = options.pop("patterns")
bench = Bench(**{name: path and path.resolve() for name, path in options.items()})
cases = {
    f"{part.__name__}/{name}": case
    for part in (chips, quality, speed, commands, scale, gpu)
    for name, case in part.cases(bench)
}
if not patterns:
    print(*cases, sep="\n")
if unknown := [pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in cases)]:
    parser.error(f"No benchmark matches {unknown[0]}. Give no pattern to list them.")

file = bench.out / "results.json"
bench.results = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
hardware = {
    "processor": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
    "cores": os.cpu_count(),
    "threads": torch.get_num_threads(),
    "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    "torch": torch.__version__,
}
for name, case in cases.items():
    if any(fnmatch(name, pattern) for pattern in patterns) and name not in bench.results:
        figures = case(bench.out / name)
        print(json.dumps({"name": name, **figures}), flush=True)
        bench.results[name] = figures | {"hardware": hardware}
        write_json(file, bench.results)
