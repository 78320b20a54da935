"""jit, with the compiler options that suit this work on each backend.

JAX takes options for an outermost call only, so the public pure functions cannot carry them.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

Use = Literal["often", "once", "steps", "chains"]

_ON_CPU: dict[Use, dict[str, Any]] = {
    "often": {},
    "once": {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    "steps": {
        "xla_cpu_copy_insertion_use_region_analysis": True,  # spares a copy of the parameters in every step
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "",  # Eigen's products are faster at the sizes of a step
    },
}
# Each core has a block of chains already. Without the options of "steps", the sum of phrase vectors is not fused.
_ON_CPU["chains"] = _ON_CPU["steps"] | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_ON_GPU = {"xla_gpu_enable_triton_gemm": False}  # tuning its kernels takes seconds a product, and gains a tenth


@functools.cache
def compiled(function: Callable[..., Any], *static: str, use: Use = "often", donate: str | None = None) -> Any:
    """`static` names arguments. Compiling is most of the cost of a function that runs "once"."""
    return jax.jit(function, static_argnames=static, donate_argnames=donate, compiler_options=_options(use))


def _options(use: Use) -> dict[str, Any]:
    options = {"cpu": _ON_CPU[use], "gpu": _ON_GPU}.get(jax.default_backend(), {})
    return {name: value for name, value in options.items() if name in _known()}


@functools.cache
def _known() -> set[str]:
    """This backend's options, less any that this version of XLA does not have."""
    options: Any = _ON_CPU["once"] | _ON_CPU["chains"] if jax.default_backend() == "cpu" else dict(_ON_GPU)
    while options:
        try:
            jax.jit(jnp.negative).lower(0.0).compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            del options[next((name for name in options if name in str(error)), next(iter(options)))]
    return set(options)
