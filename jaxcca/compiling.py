"""jit, with the compiler options that suit this work on each backend.

JAX takes options for an outermost call only, so the public pure functions cannot carry them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_copy_insertion_use_region_analysis": True,  # spares a copy of the parameters in every step
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "",  # Eigen's products are faster at the sizes of a step
    },
    "gpu": {"xla_gpu_enable_triton_gemm": False},  # tuning its kernels takes seconds a product, and gains a tenth
}
_RUN_ONCE: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    "gpu": _OPTIONS["gpu"],
}


@functools.cache
def compiled(function: Callable[..., Any], *static: str, once: bool = False) -> Any:
    """`static` names arguments. A function that runs only `once` is compiled in haste."""
    return jax.jit(function, static_argnames=static, compiler_options=_known(once))


@functools.cache
def _known(once: bool) -> dict[str, Any]:
    """This backend's options, less any that this version of XLA does not have."""
    options = dict((_RUN_ONCE if once else _OPTIONS).get(jax.default_backend(), {}))
    while options:
        try:
            jax.jit(jnp.negative).lower(0.0).compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            del options[next((name for name in options if name in str(error)), next(iter(options)))]
    return options
