"""The command line.

The files that declare the commands import neither JAX nor pandas at the top, so that --help is instant. Each command
imports what it needs once it runs.
"""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from typing import NoReturn

import platformdirs
import typer

from jaxcca._core.errors import DivergenceError, InputError, JaxccaWarning, printable
from jaxcca.cli import bench, caption, demo, fit, retrieve, transform
from jaxcca.cli.options import Command, Invocation

_BAD_INPUT, _FAILURE = 2, 1  # exit statuses
_CACHE_BYTES = 2**30  # without a limit, the cache would grow with each new shape of data

app = typer.Typer(
    help="Canonical correlation analysis in JAX: linear, deep and partial.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich takes twice as long as all the rest of --help
)
for command in (demo.demo, fit.models, fit.fit, transform.transform, transform.predict, retrieve.retrieve, bench.bench):
    app.command(cls=Command)(command)
app.add_typer(caption.app, name="caption")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Exit with 2 for bad input, and with 1 if training or the system fails."""
    if arguments is None:
        sys.unraisablehook = lambda _: None  # after a failed save, Orbax's other writes report to a closed event loop
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a letter of the user's text
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    _keep_compiled_code()
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for each error that it raises
    invocation = Invocation(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings(action="default", category=JaxccaWarning):
        warnings.showwarning = invocation.warn
        try:
            app(arguments, prog_name="jaxcca", obj=invocation)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search("(?i)out of memory|RESOURCE_EXHAUSTED", str(error)):
                raise
            _exit("there is too little memory; use fewer rows, columns or components", _FAILURE)
        except (InputError, DivergenceError, OSError) as error:
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
            _exit(message, _BAD_INPUT if isinstance(error, InputError) else _FAILURE)


def _exit(message: str, status: int) -> NoReturn:
    print(printable(f"error: {message}"), file=sys.stderr)
    sys.exit(status)


def _keep_compiled_code() -> None:
    """Turn on JAX's persistent cache. JAX reads these variables when it is imported, and the user's own come first."""
    if "jax" in sys.modules:  # the caller is a program, and has its own settings
        return
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):
            folder = platformdirs.user_cache_path("jaxcca")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
