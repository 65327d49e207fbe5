"""Compiling with Rockchip's rknn-toolkit2, and reading its estimates. It needs an older Python than skipless does."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from skipless.deploy.runtime import Session, cosine
from skipless.errors import InputError
from skipless.settings import Section
from skipless.targets.builds import Compiled, Sweep

VARIABLE, USUAL_ENVIRONMENT = "SKIPLESS_RKNN", "~/.skipless/rknn"
SET_UP = (
    f"uv venv --python 3.12 {USUAL_ENVIRONMENT} && uv pip install --python {USUAL_ENVIRONMENT} rknn-toolkit2 "
    "'setuptools<80'"
)
_LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +(CPU|NPU) .* \d+/\d+/(\d+) +([\d.]+) +(\S+) *$", re.MULTILINE)
_NO_WORK = {"InputOperator", "OutputOperator", "Reshape"}


class RknnSettings(Section):
    platform: Annotated[str, Field(pattern=r"^\w+$")]
    clock_mhz: Annotated[float, Field(gt=0)] = 1000


class Built(NamedTuple):
    sweep: Sweep
    version: str
    outputs: np.ndarray  # A row for each input, by the toolkit's simulator.


def toolkit_python() -> str:
    environment = Path(os.environ.get(VARIABLE) or USUAL_ENVIRONMENT).expanduser()
    if (python := shutil.which("python", path=environment / "bin")) is None:
        raise InputError(
            f"This target needs rknn-toolkit2, and there is no Python environment at {environment}. Run {SET_UP}, or "
            f"set {VARIABLE} to an environment that has it."
        )
    return python


def build(int8: bytes, settings: RknnSettings, inputs: Sequence[np.ndarray] = ()) -> Built:
    """It keeps the INT8 file's scales. `inputs` are as that file takes them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(int8)
        np.save(Path(folder, "inputs.npy"), inputs)
        command = [toolkit_python(), "-I", str(Path(__file__).with_name("rknn_worker.py")), settings.platform]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            cause = ([line for line in done.stderr.splitlines() if line.strip()] or ["it gave no reason"])[-1]
            raise InputError(
                f"rknn-toolkit2 failed for {settings.platform}: {cause.rstrip('.!')}. Check its environment and the "
                "platform's name, or use `target='rknn'`, which only checks the operators."
            )
        with np.load(Path(folder, "outputs.npz")) as results:
            compiled = _read(done.stdout + done.stderr, settings, Path(folder, "model.rknn").read_bytes())
            return Built(Sweep.of(compiled), str(results["version"]), results["outputs"])


def _read(log: str, settings: RknnSettings, content: bytes) -> Compiled:
    layers, sizes = _LAYER.findall(log), dict(re.findall(r"Total (\w+) Memory Size: ([\d.]+)KB", log))
    if not layers or not {"Internal", "Weight"} <= sizes.keys():
        raise InputError("rknn-toolkit2 gave no estimates that skipless can read. Install its release 2.5.0.")
    cycles = sum(int(cycles) for _, _, cycles, _, _ in layers)
    return Compiled(
        budget_kib=None,
        sram_kib=float(sizes["Internal"]),
        flash_kib=float(sizes["Weight"]),
        external_traffic_kib=sum(float(kib) for *_, kib, _ in layers),
        cycles=cycles,
        milliseconds=cycles / settings.clock_mhz / 1000,
        cpu_operators=[name for kind, where, *_, name in layers if where == "CPU" and kind not in _NO_WORK],
        weight_bytes_a_cycle=None,
        content=content,
    )


def compile_all(
    files: Mapping[Any, bytes], settings: RknnSettings, inputs: Sequence[np.ndarray] = ()
) -> tuple[dict[str, Any], bytes]:
    """The figures of these INT8 files, and the compiled result, which is also simulated on the normalised `inputs`."""
    session = Session(files["result"])
    given = list(map(session.as_given, inputs))
    built = {name: build(content, settings, given if name == "result" else ()) for name, content in files.items()}
    facts: dict[str, Any] = {name: each.sweep.as_only_form() for name, each in built.items()}
    facts |= {"compiler": f"rknn-toolkit2 {built['result'].version}", "sram_is_cache": False, "one_build": True}
    if inputs:
        wanted = [y for outputs in session.each(inputs) for y in outputs]
        facts["simulated"] = {"images": len(inputs), "cosine": cosine([built["result"].outputs], wanted)}
    return facts, built["result"].sweep.chosen.content
