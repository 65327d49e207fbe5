"""A callback for each method, for `Trainer(callbacks=[...])`."""

import inspect
import sys
from typing import Any

from skipless.lightning.adapter import MethodCallback
from skipless.methods.base import Method
from skipless.methods.combining import METHODS, check_options


def _callback(kind: type[Method]) -> type[MethodCallback]:
    """Its signature is spelt out, since LightningCLI and editors read the options from it."""
    options = dict(inspect.signature(kind).parameters)
    _, *own = inspect.signature(MethodCallback).parameters.values()
    first = [options.pop(name) for name in ("teacher", "budget", "init") if name in options]
    signature = inspect.Signature(
        [
            inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
            *(each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in first),
            *own,
            *options.values(),
        ]
    )

    def initialise(self: MethodCallback, *args: Any, **named: Any) -> None:
        check_options(kind.name, named, list(signature.parameters)[1:])
        _, *given = signature.bind(self, *args, **named).arguments.items()
        method = dict(given)
        rest = {each.name: method.pop(each.name) for each in own if each.name in method}
        MethodCallback.__init__(self, kind(**method), **rest)

    initialise.__signature__ = signature  # type: ignore[attr-defined]
    about = {"__module__": __name__, "__doc__": sys.modules[kind.__module__].__doc__}
    return type(kind.__name__, (MethodCallback,), {"__init__": initialise, **about})


globals().update({kind.__name__: _callback(kind) for kind in METHODS.values()})
