"""jit, with the compiler options that suit this work on the platform.

JAX takes options for an outermost call only, so the public pure functions cannot carry them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcca._core import platforms
from jaxcca._core.platforms import Use


def compiled(function: Callable[..., Any], *static: str, use: Use = "often", donate: str | None = None) -> Any:
    """`static` names arguments. Compiling is most of the cost of a function that runs "once"."""
    return _jitted(function, static, donate, tuple(platforms.current().options.get(use, {}).items()))


@functools.cache
def _jitted(function: Callable[..., Any], static: tuple[str, ...], donate: str | None, options: tuple) -> Any:
    known = {name: value for name, value in options if name in _known()}
    return jax.jit(function, static_argnames=static, donate_argnames=donate, compiler_options=known)


@functools.cache
def _known() -> set[str]:
    """Our options, less any that this version of XLA does not have."""
    uses = [*platforms.CPU.options.values(), *platforms.GPU.options.values()]
    options: Any = {name: value for use in uses for name, value in use.items()}
    while options:
        try:
            jax.jit(jnp.negative).lower(0.0).compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            del options[next((name for name in options if name in str(error)), next(iter(options)))]
    return set(options)
