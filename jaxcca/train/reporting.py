"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from jaxcca.train.history import History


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


def describe(history: History) -> str:
    parts = [f"epoch {len(history.loss)}"]
    if history.loss:
        parts.append(f"loss {history.loss[-1]:.4f}")
    if history.score:
        parts.append(f"validation {history.score[-1]:.4f} (best: epoch {history.best_epoch})")
    return "  ".join(parts)


@contextlib.contextmanager
def counter(enabled: bool | None, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    with bar(enabled, total) as show:
        yield lambda done: show(done, f"{done} of {total} {unit}")
