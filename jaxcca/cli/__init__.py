"""The command line. Each command imports JAX only once it runs, so that --help is instant."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings

import platformdirs
import typer

from jaxcca._core.errors import DivergenceError, InputError, JaxccaWarning, printable
from jaxcca.cli import bench, caption, demo, fit, models, retrieve, transform
from jaxcca.cli.findings import Call
from jaxcca.cli.options import Command

app = typer.Typer(
    help="Canonical correlation analysis in JAX: linear, deep and partial.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich takes twice as long as all the rest of --help
)
_USING_A_MODEL = transform.transform, transform.predict, retrieve.retrieve
for command in (demo.demo, models.models, fit.fit, *_USING_A_MODEL, bench.bench):
    app.command(cls=Command)(command)
app.add_typer(caption.app, name="caption")


def main(arguments: list[str] | None = None) -> None:
    """Exit with 2 for bad input, and with 1 if training or the system fails."""
    if arguments is None:
        sys.unraisablehook = lambda _: None  # after a failed save, Orbax's other writes report to a closed event loop
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a letter of the user's text
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    _keep_compiled_code()
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for each error that it raises
    with warnings.catch_warnings():
        warnings.simplefilter("default", JaxccaWarning)
        call = Call(arguments or sys.argv[1:])
        warnings.showwarning = call.warn
        try:
            app(arguments, prog_name="jaxcca", obj=call)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search("(?i)out of memory|RESOURCE_EXHAUSTED", str(error)):
                raise
            sys.exit(_fail("there is too little memory; use fewer rows, columns or components", 1))
        except (InputError, DivergenceError, OSError) as error:
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
            sys.exit(_fail(message, 2 if isinstance(error, InputError) else 1))


def _fail(message: str, status: int) -> int:
    print(printable(f"error: {message}"), file=sys.stderr)
    return status


def _keep_compiled_code() -> None:
    """Between runs, in JAX's persistent cache. JAX reads these when it is imported, and the user's own come first."""
    if "jax" in sys.modules:  # the caller is a program, and has its own settings
        return
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):
            (folder := platformdirs.user_cache_path("jaxcca")).mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
