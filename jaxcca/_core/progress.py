"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def bar(enabled: bool | None, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that shows how many of the `total` steps are done, with a line of text.

    If `enabled` is None, progress is shown only in a terminal or a notebook.
    """
    console = Console(stderr=True)

    def write_line(_: int, text: str) -> None:
        if enabled:
            console.out(text, highlight=False)

    is_watched = console.is_terminal or console.is_jupyter
    if enabled is False or not is_watched:
        yield write_line
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as display:
        task = display.add_task("compiling", total=total)  # which is what happens before the first step is done
        yield lambda done, text: display.update(task, completed=done, description=text)


@contextlib.contextmanager
def counter(enabled: bool | None, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows a count, as in "3 of 10 folds"."""
    with bar(enabled, total) as show:
        yield lambda done: show(done, f"{done} of {total} {unit}")
