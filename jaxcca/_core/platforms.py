"""All that differs between a CPU, a GPU and a TPU, and a jit with the compiler's options that suit each."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

Use = Literal["often", "once", "steps", "table steps", "chains"]


class Platform(NamedTuple):
    """The sizes and compiler options that suit a kind of device.

    A CPU wants work that stays in its cache. An accelerator wants few, large launches.
    """

    name: str
    has_float64: bool
    tile: int  # similarities in one product of a search
    chains: tuple[int, ...]  # that the decoder may run at once
    batched_numbers: int  # of memory, for the permutations that are mapped together; refits get 8 times as many
    batched_draws: int  # the most permutations that are mapped together; refits get a quarter
    options: Mapping[Use, Mapping[str, Any]]  # of the compiler

    @property
    def is_accelerator(self) -> bool:
        return self.name != "cpu"


_STEP_OPTIONS = {
    "xla_cpu_copy_insertion_use_region_analysis": True,  # spares a copy of the parameters in every step
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # Eigen's products are faster at the sizes of a step
}
_CPU_OPTIONS: dict[Use, Mapping[str, Any]] = {
    "once": {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    # At level 1, dense steps are as fast and compile sooner. Embedding tables would be a tenth slower.
    "steps": _STEP_OPTIONS | {"xla_backend_optimization_level": 1},
    "table steps": _STEP_OPTIONS,
    "chains": {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"},  # each core has a block of chains already
}
# Tuning Triton's kernels takes seconds a product.
_GPU_OPTIONS: dict[Use, dict[str, Any]] = {use: {"xla_gpu_enable_triton_gemm": False} for use in get_args(Use)}
# A step is many small kernels, and those of the two views can run side by side.
_GPU_OPTIONS["steps"] |= {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

CPU = Platform(
    name="cpu",
    has_float64=True,
    tile=2**20,
    chains=(128,),
    batched_numbers=2**18,
    batched_draws=128,
    options=_CPU_OPTIONS,
)
GPU = Platform(
    name="gpu",
    has_float64=True,
    tile=2**27,
    chains=(64, 512, 4096),
    batched_numbers=2**24,
    batched_draws=1024,
    options=_GPU_OPTIONS,
)
TPU = GPU._replace(name="tpu", has_float64=False, options={})

_assumed: list[Platform] = []


def current() -> Platform:
    """Return the platform of JAX's default device, unless another is `assumed`."""
    if _assumed:
        return _assumed[-1]
    return {"cpu": CPU, "tpu": TPU}.get(jax.default_backend(), GPU)


@contextlib.contextmanager
def assumed(platform: Platform) -> Iterator[None]:
    """Make the choices of another platform, in every thread: to compile for it, or to test them."""
    _assumed.append(platform)
    try:
        yield
    finally:
        _assumed.pop()


def by_platform(*arguments: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """Call one of two functions, in traced code.

    The choice is made when the program is lowered, so an exported program gets that of its target.
    """
    if _assumed and current().is_accelerator:
        return accelerator(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def compiled(function: Callable[..., Any], *static: str, use: Use = "often", donate: str | None = None) -> Any:
    """Return the function under jit, with the compiler's options for this `use`.

    `static` and `donate` name arguments. Compiling is most of the cost of a function that runs "once". JAX takes
    options for an outermost call only, so the public pure functions cannot carry them.
    """
    options = current().options.get(use, {})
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
    uses = [*CPU.options.values(), *GPU.options.values()]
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
