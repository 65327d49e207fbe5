"""Every command and its Python call, on 1,000 and 100,000 images, with 50 steps. Exports take `convert`'s run."""

import functools
import itertools
from pathlib import Path

from calls import STEPS
from measuring import Bench, Cases, Figures, command, reported, script

from skipless.methods.base import DistillationMethod
from skipless.methods.combining import METHODS
from skipless.training.optimizers import default_batch_size

JOBS = [
    *((name, "") for name in ("inspect", "exact", "convert", "export", "int8", "report")),
    *(("distill", name) for name in METHODS),
    *(("train", name) for name, kind in METHODS.items() if not issubclass(kind, DistillationMethod)),
]


def cases(bench: Bench) -> Cases:
    for model, count, (job, method) in itertools.product(("cifar20", "resnet50"), (1000, 100_000), JOBS):
        for way in (cli,) if job == "int8" else (cli, python):  # INT8 has no Python call.
            name = "-".join(filter(None, (job, method)))
            yield f"{model}/{count}/{way.__name__}/{name}", functools.partial(way, bench, model, count, job, method)


def cli(bench: Bench, model: str, count: int, job: str, method: str, folder: Path) -> Figures:
    teacher, data = inputs(bench, model, count)
    images, run = ["--data", data, *["--only-these-classes"] * (model == "resnet50")], folder.with_name("convert")
    held_out = min(2000, count // 10) if job == "distill" else 0
    length = ["--method", method, "--epochs", STEPS / ((count - held_out) // default_batch_size(model == "cifar20"))]
    if job == "inspect":
        return reported("inspect", *teacher, *images)
    words = {
        "exact": ["convert", *teacher],
        "convert": ["convert", *teacher, *images, "--budget", 1],
        "distill": ["distill", "--teacher", *teacher, *images, "--budget", 1, *length],
        "train": ["train", "--model", teacher[0], "--data", data, *length],
        "export": ["export", run],
        "int8": ["export", run, "--int8"],
        "report": ["report", run / "teacher.onnx"],
    }
    return command(*words[job])(folder)


def python(bench: Bench, model: str, count: int, job: str, method: str, folder: Path) -> Figures:
    (name, *weights), data = inputs(bench, model, count)
    return script("calls.py", job, name, weights[-1] if weights else "", data, folder, method)


def inputs(bench: Bench, model: str, count: int) -> tuple[list[object], Path]:
    teacher, root, validation = (
        (bench.cifar_teacher(20), bench.cifar10, "test")
        if model == "cifar20"
        else (bench.imagenet_teacher(), bench.imagenette, "val")
    )
    return teacher, bench.linked(f"{model}-{count}", count, root / validation, root / "train")
