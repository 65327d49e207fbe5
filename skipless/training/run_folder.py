"""A run's folder: never an earlier run's unless resumed, and held by one process at a time."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from skipless.config import NUMBERED, Config, Duration
from skipless.errors import InputError, first_line
from skipless.files import RUNS, check_writable, fresh_folder, locked, write_json
from skipless.progress import log
from skipless.serialization import migrations
from skipless.training.checkpoint import Checkpoint
from skipless.training.hardware import device_name

SETTINGS_FILE = "run.json"
DEFAULT_DURATION, NO_STEPS = Duration(600, "seconds"), Duration(0, "epochs")


@dataclass(frozen=True)
class Run:
    folder: Path | None  # None: nothing is written.
    duration: Duration

    @property
    def resuming(self) -> str:
        return f"`resume=True, out={str(self.folder)!r}`"

    def checkpoint(self, name: str) -> Checkpoint:
        return Checkpoint.open(self.folder and self.folder / "checkpoints" / f"{name}.pt")

    def new_log(self, name: str) -> Path | None:
        """A folder that no earlier stretch of training has used."""
        if self.folder is None:
            return None
        folders = (self.folder / "logs" / name / f"version_{number}" for number in itertools.count())
        return next(folder for folder in folders if not folder.exists())


def check_out(config: Config) -> None:
    """Refuse a folder that cannot be used, before anything slow happens."""
    out, resume = config.output.out, config.output.resume
    if out is None:
        if resume:
            raise InputError("There is no run to resume. Name its folder with `out`.")
        return
    check_writable(RUNS if out == NUMBERED else out)
    if out == NUMBERED and resume and not _earlier_runs(config):
        raise InputError(f"There is no {RUNS}/{config.model.short_name}-N to resume. Name the run with `out`.")
    resumable = (out / SETTINGS_FILE).exists()
    if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()) and not (resume and resumable):
        way_out = ", or add `resume=True` to go on with that run" if resumable else ""
        raise InputError(f"{out} is already in use, and nothing in it was changed. Give `out` a new folder{way_out}.")


@contextmanager
def opened_run(
    config: Config,
    identity: dict[str, Any],
    options: dict[str, Any],
    leads: bool = True,
    default: Duration = DEFAULT_DURATION,
) -> Iterator[Run]:
    """Make or reopen the folder. A resumed run must share `identity` and `options` with the first."""
    folder, duration = config.output.out, config.train.duration
    if folder is None or not leads:
        log.info("Device: %s.", device_name())
        yield Run(None, duration or default)
        return
    if folder == NUMBERED:
        earlier = _earlier_runs(config)
        last = max(earlier, default=0)
        folder = earlier[last] if config.output.resume else fresh_folder(config.model.short_name, last + 1)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        check_out(config)  # Another run may have finished here meanwhile.
        settings = json.loads(json.dumps({"identity": identity, "options": options}))
        if (folder / SETTINGS_FILE).exists():
            before = _checked_duration(folder, settings)
            duration = duration or before
        for leftover in folder.rglob(".*.partial"):
            leftover.unlink()
        run = Run(folder, duration or default)
        settings = {"format_version": migrations.RUN_VERSION, **settings, "duration": asdict(run.duration)}
        write_json(folder / SETTINGS_FILE, settings)
        log.info("Device: %s.", device_name())
        try:
            yield run
        except KeyboardInterrupt:
            log.warning("Stopped. To go on, run it again with %s", run.resuming)
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                error.add_note(f"The last checkpoint is kept. To go on, run it again with {run.resuming}")
            raise


def stored_identity(folder: Path) -> dict[str, Any]:
    """Nothing if the run was copied without its settings."""
    return _stored_settings(folder)[0] if (folder / SETTINGS_FILE).exists() else {}


def _stored_settings(folder: Path, resize: str | None = None) -> tuple[dict[str, Any], dict[str, Any], Duration]:
    try:
        stored = migrations.run_settings(json.loads((folder / SETTINGS_FILE).read_bytes()), folder, resize)
        return dict(stored["identity"]), dict(stored["options"]), Duration(**stored["duration"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / SETTINGS_FILE} is damaged ({first_line(error)}). Start again with a new `out`."
        ) from error


def _checked_duration(folder: Path, now: dict[str, Any]) -> Duration:
    """The earlier run's, if this one is the same. A digest that it did not store yet is not compared."""
    identity, options, duration = _stored_settings(folder, now["identity"].get("preprocessing", {}).get("resize"))
    differences = [name for name, value in now["identity"].items() if identity.get(name, value) != value]
    differences += [
        f"`{name}` ({options.get(name)}, now {value})"
        for name, value in now["options"].items()
        if options.get(name) != value
    ]
    if differences:
        raise InputError(
            f"The run in {folder} was made with a different {differences[0]}. Resume it as it was begun, or give a new "
            "`out`."
        )
    return duration


def _earlier_runs(config: Config) -> dict[int, Path]:
    numbers = {path.name.removeprefix(f"{config.model.short_name}-"): path for path in RUNS.glob("*-*")}
    return {int(text): path for text, path in numbers.items() if text.isdecimal() and (path / SETTINGS_FILE).exists()}
