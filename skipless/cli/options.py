"""The library's options as flags: in the commands' signatures, and in the messages that name them."""

import ast
import inspect
import re
import shlex
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from skipless.config import GROUPS, NUMBER, OPTIONS

_KEYWORDS = {*OPTIONS, "data", "baseline", "small", "model"}
_MODEL_FLAGS = {"distill": ["--teacher"], "train": ["--model"]}
_LISTS = ("only", "outputs")  # These take several words.
_QUOTED = r"'(?:\\.|[^'\\])*'|\"(?:\\.|[^\"\\])*\""


def with_options[F: Callable[..., None]](keywords: Iterable[str]) -> Callable[[F], F]:
    """Give a command these options, which its `**options` receives as None unless they are on the command line."""

    def decorate(command: F) -> F:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(name) for name in OPTIONS if name in keywords]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    group, declared = OPTIONS[name]
    hint = get_annotations(GROUPS[group], format=Format.FORWARDREF)[declared.name]
    typed = (each for each in (bool, int, float, Path) if hint in (each, each | None) and name != "time")
    kind: Any = list[str] if name in ("method", *_LISTS) else next(typed, str)
    flag = _flag(name) + f"/--no-{name}" * (declared.default is True)
    shown = as_flags(declared.metadata["shown"]) or (
        kind is not bool and declared.default not in (None, ()) and str(declared.default)
    )
    option = Option(flag, help=as_flags(declared.metadata["help"]), show_default=shown)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def join_values(words: list[str]) -> list[str]:
    """Read `--mean 0.5 0.5 0.5` as `--mean 0.5,0.5,0.5`, and `--only a b` as `--only a --only b`."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] in (["--mean"], ["--std"]) and re.fullmatch(rf"-?{NUMBER},?", word):
            joined[-1] += f",{word}"
        elif len(joined) > 1 and joined[-2] in map(_flag, _LISTS) and not word.startswith("-"):
            joined += [joined[-2], word]
        else:
            joined.append(word)
    return joined


def as_flags(text: str) -> str:
    """Respell what the library put in backticks: `budget`, `budget=1, resume=True`, or `skipless.train(…)`."""
    return re.sub(rf"`((?:[^`'\"]|{_QUOTED})+)`", lambda match: _command_line(match[1]) or match[0], text)


def _command_line(code: str) -> str | None:
    if code in _KEYWORDS:
        return _flag(code)
    try:
        call = ast.parse(code if code.startswith("skipless.") else f"_({code})", mode="eval").body
    except SyntaxError, ValueError:
        return None
    if not isinstance(call, ast.Call) or any(each.arg not in _KEYWORDS for each in call.keywords):
        return None
    if isinstance(call.func, ast.Attribute):
        words = ["skipless", call.func.attr, *_MODEL_FLAGS.get(call.func.attr, ()), *map(_value, call.args)]
    elif call.args:
        return None
    else:
        words = []
    for each in call.keywords:
        values = [_value(each.value, "x" if each.arg == "input_size" else ",")]
        if each.arg in _LISTS and isinstance(each.value, ast.Tuple):
            values = list(map(_value, each.value.elts))
        words += [_flag(str(each.arg)), *([] if ast.unparse(each.value) == "True" else values)]
    return shlex.join(words)


def _value(node: ast.expr, separator: str = ",") -> str:
    if isinstance(node, ast.Tuple | ast.List):
        return separator.join(map(_value, node.elts))
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"
