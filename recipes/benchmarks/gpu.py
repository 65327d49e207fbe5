"""The figures for one GPU. Each case is meant to end within nine minutes."""

import shutil
from pathlib import Path

from measuring import Bench, Cases, Figures, command, measured, reported

FIRST_PART_SECONDS = 330


def cases(bench: Bench) -> Cases:
    for depth in (20, 56):
        words = ["--teacher", *bench.cifar_teacher(depth), "--data", bench.cifar10, "--budget", 1, "--time", "30s"]
        yield f"cifar{depth}", command("distill", *words)
    yield "narrow50", command("convert", *bench.imagenet_teacher(), "--data", bench.imagenet_mini, "--budget", 1)

    def plain50(folder: Path) -> list[object]:
        photos = (bench.imagenet_mini / "train", bench.imagenette / "train")
        data = bench.linked("all-photos", 2000, bench.imagenet_mini / "val", *photos)
        words = ["--teacher", *bench.imagenet_teacher(), "--data", data, "--budget", 1, "--time", "8m"]
        return ["distill", *words, "--out", folder.with_name("plain50")]

    def begin(folder: Path) -> Figures:
        shutil.rmtree(folder.with_name("plain50"), ignore_errors=True)
        return measured("-m", "skipless", *plain50(folder), stop_after=FIRST_PART_SECONDS)[0]

    def finish(folder: Path) -> Figures:
        figures = reported(*plain50(folder), "--resume")
        return {name: value for name, value in figures.items() if name != "phases"}  # They span both parts.

    yield "plain50-begin", begin
    yield "plain50-finish", finish
