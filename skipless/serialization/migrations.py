"""Reading what earlier formats stored of a method."""

from typing import Any

from skipless.errors import InputError

CALLBACK_VERSION = 4


def read_stored(checkpoint: Any) -> dict[str, Any] | None:
    """What a callback added to this Lightning checkpoint, in today's format."""
    stored = checkpoint.get("skipless") if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        return None
    if stored["format_version"] > CALLBACK_VERSION:
        raise InputError("A newer skipless wrote this checkpoint. Upgrade to load it.")
    if stored["format_version"] < 4:  # Its optimiser holds the weights of every rebuilt block, frozen or not.
        stored = stored | {"freezes_blocks": False}
    if stored["format_version"] == 1:
        return stored | {
            "methods": [("residual-distillation", {})],
            "layout": first_layout(**stored["layout"]),
            "not_plain": "It is in format 1, which holds no plain copy. Use skipless.load_checkpoint(module, path).",
        }
    return dict(stored)


def first_layout(init: str, plan: list[dict[str, Any]]) -> dict[str, Any]:
    """The layout of a student in format 1, which knew only Residual Distillation."""
    return {"init": init, "plan": plan, "from_teacher": init == "teacher", "padded": True, "turn": 0}
