"""Remove the skip connections from a trained network, and deliver it verified for an edge chip."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skipless.api import convert, distill, export, inspect, optimize, report, train
from skipless.catalogue import CATALOGUE
from skipless.errors import InputError, LimitMissed
from skipless.reports.result import Result

# Resolved on first use, so that `skipless --help` does not wait for torch.
_LAZY = {
    **{path.rpartition(".")[2]: "lightning.callbacks" for path in CATALOGUE.values()},
    "export_onnx": "deploy.export",
    "find_skips": "graph.skips",
    "load": "serialization.store",
    "load_checkpoint": "lightning.swap",
    "save": "serialization.store",
}
__all__ = [
    "InputError",
    "LimitMissed",
    "Result",
    "convert",
    "distill",
    "export",
    "inspect",
    "optimize",
    "report",
    "train",
]

if TYPE_CHECKING:
    from skipless.deploy.export import export_onnx as export_onnx
    from skipless.graph.skips import find_skips as find_skips
    from skipless.lightning.callbacks import *  # noqa: F403
    from skipless.lightning.swap import load_checkpoint as load_checkpoint
    from skipless.serialization.store import load as load
    from skipless.serialization.store import save as save
else:
    __all__ += list(_LAZY)

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'skipless' has no attribute {name!r}")
        return getattr(import_module(f"skipless.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
