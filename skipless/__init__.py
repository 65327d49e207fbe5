"""Turn a trained residual network into a plain one."""

from importlib import import_module
from typing import Any

from skipless.catalogue import CATALOGUE

# Resolved on first use, so that `skipless --help` does not wait for torch.
_HOMES = {
    "InputError": "errors",
    "LimitMissed": "errors",
    **{path.rpartition(".")[2]: "lightning.callbacks" for path in CATALOGUE.values()},
    "convert": "conversion",
    "export_onnx": "deploy.export",
    "find_skips": "graph.skips",
    "load": "serialization.store",
    "load_checkpoint": "lightning.swap",
    "report": "reports.onnx_report",
    "save": "serialization.store",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'skipless' has no attribute {name!r}")
    return getattr(import_module(f"skipless.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
