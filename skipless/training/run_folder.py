"""A run's folder: never an earlier run's unless resumed, and held by one process at a time."""

import itertools
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from skipless import ranks
from skipless.errors import InputError, first_line
from skipless.files import RUNS, check_writable, fresh_folder, locked, write_json
from skipless.training.clock import Duration
from skipless.training.cluster import Cluster
from skipless.training.console import say
from skipless.training.hardware import say_device
from skipless.training.identity import SINCE_FORMAT_3
from skipless.training.options import RunOptions

FORMAT_VERSION = 3
SETTINGS_FILE = "run.json"
DEFAULT_DURATION = Duration(600, "seconds")


@dataclass(frozen=True)
class Run:
    folder: Path
    duration: Duration
    cluster: Cluster

    @property
    def resuming(self) -> str:
        return f"--resume --out {shlex.quote(str(self.folder))}"

    def checkpoint(self, name: str) -> Path:
        return self.folder / "checkpoints" / name

    def new_log(self, name: str) -> Path:
        """A folder that no earlier stretch of training has used."""
        folders = (self.folder / "logs" / name / f"version_{number}" for number in itertools.count())
        return next(folder for folder in folders if not folder.exists())

    @contextmanager
    def shared(self) -> Iterator[Run]:
        """Start the other ranks, and give them the first one's run. They end with the block."""
        with self.cluster.launched():
            yield Run(*ranks.first((self.folder, self.duration)), self.cluster)


def check_out(options: RunOptions) -> None:
    """Refuse a folder that cannot be used, before anything slow happens."""
    out = options.out
    if not options.cluster.leads:
        return
    check_writable(out or RUNS)
    if out is None:
        if options.resume and not _earlier_runs(options):
            raise InputError(f"There is no {RUNS}/{options.model.short_name}-N to resume. Name the run with --out.")
        return
    resumable = (out / SETTINGS_FILE).exists()
    if (
        out.exists()
        and any(not path.name.startswith(".") for path in out.iterdir())
        and not (options.resume and resumable)
    ):
        way_out = ", or add --resume to go on with that run" if resumable else ""
        raise InputError(f"{out} is already in use, and nothing in it was changed. Give --out a new folder{way_out}.")


@contextmanager
def opened_run(options: RunOptions, identity: dict[str, Any]) -> Iterator[Run]:
    """Make or reopen the folder. `identity` is what a resumed run must share with the first."""
    if not options.cluster.leads:
        yield Run(Path(), DEFAULT_DURATION, options.cluster)
        return
    folder = options.out or (_earlier_runs(options)[-1] if options.resume else _fresh_folder(options))
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        check_out(options)  # Another run may have finished here meanwhile.
        identity = json.loads(json.dumps(identity))
        duration = options.duration or DEFAULT_DURATION
        if (folder / SETTINGS_FILE).exists():
            earlier = _earlier_allowance(folder, identity)
            duration = options.duration or earlier
        for leftover in folder.rglob(".*.partial"):
            leftover.unlink()
        write_json(
            folder / SETTINGS_FILE,
            {"format_version": FORMAT_VERSION, "identity": identity, "allowance": asdict(duration)},
        )
        run = Run(folder, duration, options.cluster)
        say_device()
        try:
            yield run
        except KeyboardInterrupt:
            say(f"Stopped. To go on, run the same command with {run.resuming}")
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                error.add_note(f"The last checkpoint is kept. To go on, run the same command with {run.resuming}")
            raise


def stored_identity(folder: Path) -> dict[str, Any]:
    """Nothing if the run was copied without its settings."""
    return _stored_settings(folder)[1] if (folder / SETTINGS_FILE).exists() else {}


def _stored_settings(folder: Path) -> tuple[int, dict[str, Any], Duration]:
    try:
        stored = json.loads((folder / SETTINGS_FILE).read_text(encoding="utf-8"))
        return stored["format_version"], stored["identity"], Duration(**stored["allowance"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / SETTINGS_FILE} is damaged ({first_line(error)}). Start again with a new --out."
        ) from error


def _earlier_allowance(folder: Path, identity: dict[str, Any]) -> Duration:
    version, earlier, duration = _stored_settings(folder)
    if version > FORMAT_VERSION:
        raise InputError(f"A newer skipless made {folder}. Upgrade to resume it.")
    if version == 1:
        earlier["--method"] = ["residual-distillation"] if earlier["command"] == "distill" else []
    if version < 3:
        earlier |= {name: identity.get(name) for name in SINCE_FORMAT_3}
    if "resize" in identity.get("preprocessing", {}):  # It follows from the model, and format 3 did not hold it.
        earlier.get("preprocessing", {}).setdefault("resize", identity["preprocessing"]["resize"])
    for name, value in identity.items():
        if earlier.get(name) != value:
            values = f" ({earlier.get(name)}, now {value})" if name.startswith("--") else ""
            raise InputError(
                f"The run in {folder} was made with a different {name}{values}. Resume it with the same command, or "
                "give a new --out."
            )
    return duration


def _earlier_runs(options: RunOptions) -> list[Path]:
    numbers = {path: path.name.removeprefix(f"{options.model.short_name}-") for path in RUNS.glob("*-*")}
    runs = [path for path, number in numbers.items() if number.isdecimal() and (path / SETTINGS_FILE).exists()]
    return sorted(runs, key=lambda path: int(numbers[path]))


def _fresh_folder(options: RunOptions) -> Path:
    earlier = [int(path.name.rpartition("-")[2]) for path in _earlier_runs(options)]
    return fresh_folder(options.model.short_name, max(earlier, default=0) + 1)
