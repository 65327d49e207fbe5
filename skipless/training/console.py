"""What a job says while it runs. It goes to standard error, which leaves standard output to the summary."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LOG_EVERY_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
say = console.print


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Yields `show(share_done, note)`. A log file gets a line now and then in place of the bar."""
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left {task.fields[note]}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, logged = bar.add_task(title, total=1, note=""), time.monotonic()

        def show(done: float, note: str = "") -> None:
            nonlocal logged
            bar.update(task, completed=done, note=note)
            if not console.is_terminal and time.monotonic() > logged + LOG_EVERY_SECONDS:
                logged = time.monotonic()
                left = bar.tasks[0].time_remaining
                say(f"{title}: {done:.0%}{'' if left is None else f', {left:.0f} s left'} {note}".rstrip())

        yield show
