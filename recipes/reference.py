"""Prints docs/reference.md, from the signatures, the docstrings and the options' one declaration."""

import dataclasses
import inspect
import re
from annotationlib import Format
from collections.abc import Iterator

import skipless
from skipless import api
from skipless.cli.options import as_flags
from skipless.config import OPTIONS
from skipless.methods.combining import METHODS

FUNCTIONS = [
    "optimize",
    "distill",
    "train",
    "export",
    "inspect",
    "convert",
    "report",
    "find_skips",
    "export_onnx",
    "save",
    "load",
    "load_checkpoint",
]
COMMANDS = ("optimize", "convert", "distill", "train", "export", "inspect")


def signature(function: object, without: tuple[str, ...] = ()) -> str:
    own = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in own if each.name not in without]))


def lines() -> Iterator[str]:
    yield "# Reference\n\n`python recipes/reference.py > docs/reference.md` writes this page.\n\n## Functions\n"
    for name in FUNCTIONS:
        yield f"### {name}\n\n```text\nskipless.{name}{signature(getattr(skipless, name))}\n```\n"
        yield f"{inspect.getdoc(getattr(skipless, name))}\n"
    yield "## Classes\n"
    for kind in (skipless.Result, skipless.InputError, skipless.LimitMissed):
        yield f"### {kind.__name__}\n\n{inspect.getdoc(kind)}\n"
    yield "## Options\n"
    yield "`convert` here is the command, not the function above. Without `out`, Python writes no files.\n"
    yield "| Keyword | Flag | Meaning | Default | In |\n|---|---|---|---|---|"
    for name, (_, field) in OPTIONS.items():
        takers = [each for each in COMMANDS if name in getattr(api, f"{each.title()}Options").__annotations__]
        cells = (
            f"`{name}`",
            f"`{as_flags(f'`{name}`')}`",
            field.metadata["help"],
            field.metadata["shown"] or field.default,
        )
        yield f"| {' | '.join(map(str, cells))} | {'all' if len(takers) == len(COMMANDS) else ', '.join(takers)} |"
    shared = tuple(field.name for field in dataclasses.fields(skipless.Cut))
    yield "\n## Callbacks\n\nEach also takes [the shared arguments](python.md#the-callbacks).\n"
    yield "| Callback | Does | Its own options |\n|---|---|---|"
    for kind in METHODS.values():
        callback = getattr(skipless, kind.__name__)
        own = signature(callback, shared)[1:-1].replace("*, ", "")
        own = re.sub(r"(\.\d{3})\d{9,}", r"\1…", own)
        yield f"| `{kind.__name__}` | {callback.__doc__} | {f'`{own}`' if own else ''} |"


if __name__ == "__main__":
    print(*lines(), sep="\n")
