"""Compiling with Arm's Vela, and reading its estimates."""

import bisect
import csv
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from skipless.errors import InputError, first_line
from skipless.settings import Section
from skipless.targets.builds import Compiled


class VelaSettings(Section):
    """Names from Vela's own `Arm/vela.ini`."""

    accelerator: str
    system_config: str
    memory_mode: str = "Shared_Sram"

    @property
    def sram_is_cache(self) -> bool:
        """If so, feature maps are in DRAM, and the SRAM figure is what Vela was allowed and not what it needs."""
        return self.memory_mode.startswith("Dedicated_Sram")

    @property
    def macs_a_cycle(self) -> int:
        return int(self.accelerator.rpartition("-")[2])

    @property
    def cache_kib(self) -> float | None:
        """Of modes such as `Dedicated_Sram_256KB`."""
        size = re.search(r"(\d+)KB$", self.memory_mode)
        return float(size[1]) if size else None


class _VelaFailed(Exception):
    pass


def compile_with_vela(tflite: bytes, settings: VelaSettings, budget_kib: float | None) -> Compiled:
    try:
        return _compiled(tflite, settings, budget_kib)
    except _VelaFailed as failure:
        if re.search(r"OptionError|^vela: error", str(failure)):
            raise InputError(f"Vela failed: {first_line(failure)}. Check the target's vela settings.") from None
        raise InputError(
            f"Vela cannot compile {_first_failing(tflite, settings)} for {settings.accelerator}: "
            f"{first_line(failure)}. Replace that layer, or use another target."
        ) from None


def _first_failing(tflite: bytes, settings: VelaSettings) -> str:
    """Vela does not say which operator it stopped at, so ever shorter parts of the network are tried."""
    from skipless.deploy.flatbuffer import prefixes  # Needs the extra `npu`.

    def fails(part: tuple[str, Callable[[], bytes]]) -> bool:
        try:
            _compiled(part[1](), settings, None)
        except _VelaFailed:
            return True
        return False

    parts = prefixes(tflite)
    position = bisect.bisect_left(parts, True, key=fails)
    return parts[position][0] if position < len(parts) else "this network"


def _compiled(tflite: bytes, settings: VelaSettings, budget_kib: float | None) -> Compiled:
    """Vela exits 0 over its budget and with operators on the CPU, so both are read from what it writes."""
    goal = ["--optimise=Size"] if budget_kib is None else [f"--arena-cache-size={int(budget_kib * 1024)}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(tflite)
        command = [
            *(sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir=.", "--show-cpu-operations", *goal),
            *("--config=Arm/vela.ini", f"--accelerator-config={settings.accelerator}"),
            *(f"--system-config={settings.system_config}", f"--memory-mode={settings.memory_mode}"),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        summaries = list(Path(folder).glob("*_summary_*.csv"))
        if done.returncode or not summaries:
            raise _VelaFailed(((done.stderr.strip() or done.stdout.strip()).splitlines() or ["it gave no reason"])[-1])
        (row,) = csv.DictReader(summaries[0].read_text(encoding="utf-8").splitlines())
        content = Path(folder, "model_vela.tflite").read_bytes()

    weights = re.sub(r"\W", "_", row["weights_storage_area"].lower())

    def outside(figure: str) -> float:
        return sum(float(row[f"{area}_{figure}"]) for area in ("dram", "on_chip_flash", "off_chip_flash"))

    return Compiled(
        budget_kib=budget_kib,
        sram_kib=float(row["sram_memory_used"]),
        flash_kib=outside("memory_used"),
        external_traffic_kib=outside("total_bytes") / 1024,
        cycles=int(float(row["cycles_total"])),
        milliseconds=1000 * float(row["inference_time"]),
        cpu_operators=_cpu_operators(done.stdout),
        weight_bytes_a_cycle=2**30 * float(row[f"{weights}_bandwidth"]) / float(row["core_clock"]),
        content=content,
    )


def _cpu_operators(output: str) -> list[str]:
    count = re.search(r"^CPU operators = (\d+)", output, re.MULTILINE)
    if count is None:
        raise InputError(
            "Vela did not say what it left on the CPU. Run pip install 'skipless[npu]' for the supported version."
        )
    named = re.findall(r"^\s+CPU: (\S+ = \S+)", output, re.MULTILINE)
    return named + ["unnamed"] * (int(count[1]) - len(named))
