"""Refusing a mistyped path at once, before the seconds that it takes to import torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from skipless.errors import InputError, name_list

BUILT_IN_DATA = ("digits", "cifar10", "cifar100")
BUILT_IN_TARGETS = {path.stem: path for path in sorted(Path(__file__).with_name("targets").glob("*.yaml"))}
PARQUET, NPY, MODEL_SUFFIXES = ".parquet", ".npy", (".onnx", ".tflite")


def check_file(path: Path, wanted: str) -> None:
    if not path.is_file():
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            path.stat()  # Raises if it may not be looked at.
        raise InputError(f"{path} {'is a folder' if path.exists() else 'does not exist'}. Give {wanted}.")


def check_weights(path: Path) -> None:
    check_file(path, "a file of weights")


def check_named(name: object) -> None:
    """Of a model or a function, if it names a file. A run's folder may have any name."""
    if not isinstance(name, str) or Path(name).is_dir():
        return
    if Path(name).suffix.lower() in MODEL_SUFFIXES:
        check_file(Path(name), "an ONNX or TFLite file")
    elif (source := name.rpartition(":")[0]).endswith(".py"):
        check_file(Path(source), "a Python file, as in file.py:function")


def check_data(data: Any) -> None:
    if not isinstance(data, str | os.PathLike) or (name := os.fspath(data)) in BUILT_IN_DATA:
        return
    if not ((root := Path(name).expanduser()).is_dir() or (root.is_file() and root.suffix.lower() in (PARQUET, NPY))):
        raise InputError(
            f"The data folder {name} {'is a file' if root.exists() else 'does not exist'}. Give a folder of images or "
            f"of Parquet files, a .npy file, or one of the built-in sets {name_list(BUILT_IN_DATA)}."
        )


def target_file(name: str | Path) -> Path:
    path = BUILT_IN_TARGETS.get(str(name).lower(), Path(name).expanduser())
    if not path.exists() and path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(
            f"There is no target {name}. Choose among {name_list(BUILT_IN_TARGETS, 10)}, or give a YAML file of your "
            "own."
        )
    check_file(path, "a YAML file")
    return path
