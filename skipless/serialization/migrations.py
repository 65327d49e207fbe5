"""Every format's version, and the steps that bring what an earlier one stored up to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from skipless.errors import InputError

CALLBACK_VERSION = 4
CHECKPOINT_VERSION = 4
RUN_VERSION = 4
REPORT_VERSION = 2

type Stored = dict[str, Any]


def callback_state(checkpoint: Any) -> Stored | None:
    """What a callback added to this Lightning checkpoint."""
    stored = checkpoint.get("skipless") if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        return None
    if (version := stored["format_version"]) > CALLBACK_VERSION:
        raise InputError("A newer skipless wrote this checkpoint. Upgrade to load it.")
    if version < 4:  # Its optimiser holds the weights of every rebuilt block, frozen or not.
        stored = stored | {"freezes_blocks": False}
    if version == 1:
        stored |= {
            "methods": [("residual-distillation", {})],
            "layout": _first_layout(**stored["layout"]),
            "not_plain": "It is in format 1, which holds no plain copy. Use skipless.load_checkpoint(module, path).",
        }
    return dict(stored)


def _first_layout(init: str, plan: list[Stored]) -> Stored:
    """Format 1 knew only Residual Distillation."""
    return {"init": init, "plan": plan, "from_teacher": init == "teacher", "padded": True, "turn": 0}


def layout(stored: Stored) -> Stored:
    """Before format 4 no method had a loss that it did not name, and `bare` followed from the methods."""
    return {"parts": {}, "guided": False, "bare": None, "only": []} | stored


def block_plan(stored: Stored, convolutions: int) -> Stored:
    """Formats 1 and 2 had one width for a block, and no groups."""
    if "width" not in stored:
        return stored
    return {"paths": stored["paths"], "widths": [stored["width"]] * (convolutions - 1), "groups": [1] * convolutions}


def checkpoint(stored: Stored, path: Path) -> Stored:
    """A run's checkpoint. Before format 4 each kind of run, known by its file's name, had fields of its own."""
    if (version := stored.pop("format_version")) > CHECKPOINT_VERSION:
        raise InputError(f"A newer skipless wrote {path}. Upgrade to resume it.")
    if version == 4:
        return stored
    new: Stored = {name: stored[name] for name in ("layout", "live", "start", "finished") if name in stored}
    new |= {"elapsed": stored.get("spent", {}), "curve": stored.get("curve", [])}
    new["notes"] = {name: stored[name] for name in ("start_seconds", "result", "code") if name in stored}
    if path.stem == "model":
        return new | {
            "live": {name: stored[name] for name in ("weights", "optimiser", "lr", "parts") if name in stored}
        }
    if path.stem == "teacher":
        live = {"weights": stored["live"], "optimiser": stored["optimiser"]} if "live" in stored else {}
        return new | {"live": live, "best": {"weights": stored["best"]}, "finished": "spent" not in stored}
    if not path.stem.startswith("student-"):  # One of a comparison's runs.
        return new | {"curve": [], "scores": new["curve"]}
    new.setdefault("layout", _first_layout("teacher" if stored.get("plan") else "dirac", stored.get("plan", [])))
    best = {"loss" if name == "divergence" else name: value for name, value in stored["best"].items()}
    return new | {"best": best, "scores": stored["candidates"], "start": stored.get("live", {}).pop("start", {})}


def run_settings(stored: Stored, folder: Path, resize: str | None = None) -> Stored:
    """run.json. Before format 4 the options stood among the digests, under their flags, and `resize` was not stored."""
    if (version := stored["format_version"]) > RUN_VERSION:
        raise InputError(f"A newer skipless made {folder}. Upgrade to use it.")
    if version == 4:
        return stored
    identity = stored["identity"]
    options = {name[2:].replace("-", "_"): identity.pop(name) for name in list(identity) if name.startswith("--")}
    if version == 1:
        options["method"] = ["residual-distillation"] if identity["command"] == "distill" else []
    if resize is not None and "preprocessing" in identity:
        identity["preprocessing"].setdefault("resize", resize)
    return {"identity": identity, "options": options, "duration": stored["allowance"]}


def report(stored: Any, folder: Path, measure: Callable[[], Stored]) -> Any:
    """Format 1 had no layers, ratios, titles or name, and in `train` no limits. `measure` makes a new report."""
    if stored["format_version"] > REPORT_VERSION:
        raise InputError(f"A newer skipless made {folder}. Upgrade to export it.")
    if stored["format_version"] == 1:
        new = measure()
        for name in stored.keys() & {"teacher", "result"}:
            stored[name] |= {figure: value for figure, value in new[name].items() if figure != "accuracy"}
        titles = {"teacher": "Teacher", "result": "Result", "same_size": "Same size"}
        stored["titles"] = {name: title for name, title in titles.items() if name in stored}
        stored["name"] = stored.get("teacher", stored["result"])["name"]
        stored |= {"format_version": 2, "basis": new["basis"] | stored["basis"]}
        stored.setdefault("limits", {"budget": None, "max_drop": 1.0})
    return stored
