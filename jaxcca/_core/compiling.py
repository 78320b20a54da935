"""jit, with the compiler options that suit this work on the platform.

JAX takes options for an outermost call only, so the public pure functions cannot carry them.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcca._core import platforms
from jaxcca._core.platforms import Use


def compiled(function: Callable[..., Any], *static: str, use: Use = "often", donate: str | None = None) -> Any:
    """Return the function under jit, with the compiler's options for this `use`.

    `static` and `donate` name arguments. Compiling is most of the cost of a function that runs "once".
    """
    options = platforms.current().options.get(use, {})
    return _jitted(function, static, donate, tuple(options.items()))


@functools.cache
def _jitted(function: Callable[..., Any], static: tuple[str, ...], donate: str | None, options: tuple) -> Any:
    known = {name: value for name, value in options if name in _known_options()}
    return jax.jit(function, static_argnames=static, donate_argnames=donate, compiler_options=known)


@functools.cache
def _known_options() -> set[str]:
    """Return the names of our options that the user has not set in `XLA_FLAGS`, and that this version of XLA has.

    XLA has no list of its options, so this compiles a trivial program with them.
    """
    users_flags = os.environ.get("XLA_FLAGS", "")
    uses = [*platforms.CPU.options.values(), *platforms.GPU.options.values()]
    options: Any = {name: value for use in uses for name, value in use.items() if f"--{name}=" not in users_flags}
    while options:
        try:
            jax.jit(jnp.negative).lower(0.0).compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            named = [name for name in options if name in str(error)]
            suspects = named if named else list(options)
            del options[suspects[0]]
    return set(options)
