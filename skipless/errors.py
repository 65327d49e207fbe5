"""The errors that a user can act on."""

import difflib
import textwrap
from collections.abc import Iterable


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
