"""The errors that a user can act on.

A message names an option as Python does, in backticks: `budget` or `budget=1`. The command line respells those.
"""

import difflib
import textwrap
from collections.abc import Callable, Iterable
from contextvars import ContextVar

# For the sentences that a report keeps.
option_spelling: ContextVar[Callable[[str], str]] = ContextVar("option_spelling", default=str)


class InputError(ValueError):
    """The input is wrong. The message names the cause and the way out."""


class LimitMissed(UserWarning):
    """There is a result, but it misses a limit: what exit status 3 is on the command line."""


def first_line(error: BaseException | str) -> str:
    """The first line of another library's error, shortened between words to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 300, placeholder=" …").rstrip(". ") if lines else type(error).__name__


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The question with a space after it, or nothing if no known name is near."""
    return "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(name, list(known), 1))


def name_list(names: Iterable[object], most: int = 4) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def check_options(owner: str, given: Iterable[str], known: list[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        near = did_you_mean(unknown[0], known)
        raise InputError(f"{owner} has no option {name_list(unknown)}. {near}It takes {name_list(known, 40)}.")
