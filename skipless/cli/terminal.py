"""The library's log on standard error, with bars where that is a terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from skipless.cli.options import as_flags
from skipless.progress import log


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        title, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
        columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), note)
        self.bars = Progress(*columns, console=self.console, transient=True, redirect_stdout=False)
        self.tasks: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        if "bar" in fields and self.console.is_terminal:
            self._draw(fields["bar"], "done" in fields, fields.get("done"), fields.get("note", ""))
        elif record.levelno >= logging.INFO and fields.get("done", 0) is not None:
            self.console.print(as_flags(record.getMessage()))

    def _draw(self, title: str, running: bool, done: float | None, note: str) -> None:
        if title not in self.tasks:
            self.tasks[title] = self.bars.add_task(title, total=None if done is None else 1, note=note)
            self.bars.start()
        self.bars.update(self.tasks[title], completed=done, note=note)
        if not running:
            self.bars.remove_task(self.tasks.pop(title))
        if not self.tasks:
            self.bars.stop()


@contextmanager
def showing_progress() -> Iterator[None]:
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)
