"""`jaxcca fit` and `jaxcca models`. The options of the first are in `fit_options`, and its work in `fitting`."""

import inspect
from typing import Any

from jaxcca.cli.fit_options import FitOptions


def fit(**arguments: Any) -> None:
    """Fit a model to paired views, and print its summary."""
    options = FitOptions(**arguments)
    # These import JAX, which --help should not wait for.
    from jaxcca._core import memory

    if options.has_text:
        memory.share_between_threads()  # before JAX starts its threads
    from jaxcca.cli.fitting import run_fit

    run_fit(options)


fit.__signature__ = inspect.signature(FitOptions)  # type: ignore[attr-defined]


def models() -> None:
    """List the models that --model accepts."""
    from jaxcca.fitting.zoo import registry

    for name, entry in registry().items():
        print(f"{name:<15} {entry.description}")
