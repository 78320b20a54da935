"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def bar(enabled: bool | None, total: int) -> Iterator[Callable[[int, str], None]]:
    """With `enabled` None, report only where someone is watching."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    if not (live and enabled is not False):
        yield lambda _, text: console.out(text, highlight=False) if enabled else None
        return
    with Progress(
        BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"), console=console, transient=True
    ) as display:
        task = display.add_task("compiling", total=total)
        yield lambda done, text: display.update(task, completed=done, description=text)


@contextlib.contextmanager
def counter(enabled: bool | None, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    with bar(enabled, total) as show:
        yield lambda done: show(done, f"{done} of {total} {unit}")
