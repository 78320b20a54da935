"""Running XLA's GPU compiler on the description of a card. What it makes can be read, but not run."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcca._core import platforms
from jaxcca._core.errors import InputError, require_choice


class Card(NamedTuple):
    """What the compiler must know of a GPU. Sizes are in bytes."""

    name: str
    memory: int
    cores: int
    capability: int
    gigahertz: float
    bandwidth: int
    l2_cache: int
    shared_memory: int  # of a core

    def description(self) -> str:
        """Return XLA's target configuration. Without the versions, cuBLAS calls would stay out of the graphs."""
        return f"""
            platform_name: "CUDA" device_description_str: "{self.name}"
            runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.capability} }} clock_rate_ghz: {self.gigahertz}
                driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
                device_memory_size: {self.memory} memory_bandwidth: {self.bandwidth} l2_cache_size: {self.l2_cache}
                core_count: {self.cores} fpus_per_core: 128 threads_per_warp: 32
                threads_per_core_limit: 2048 threads_per_block_limit: 1024
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                shared_memory_per_core: {self.shared_memory} shared_memory_per_block: 49152
                shared_memory_per_block_optin: {self.shared_memory - 1024}
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""


CARDS = {"h100": Card("NVIDIA H100 80GB HBM3", 84_929_347_584, 132, 9, 1.98, 3_352_320_000_000, 50 * 2**20, 233_472)}

_WITHOUT_A_CARD = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}  # both would ask the card
_REPLICATED = PartitionSpec()


class Facts(NamedTuple):
    """The counts for one turn of a program's main loop, or for a whole program. An inner loop counts once.

    Attributes:
        launches: By the host. A CUDA graph is one.
        kernels: That those launches run.
        waits: Branches and loop conditions that the host must read from the card.
        collectives: Exchanges between cards.
        memory_gb: Of the whole program on each card, with its inputs.
    """

    job: str
    launches: int
    kernels: int
    waits: int
    collectives: int
    memory_gb: float


class Thunk(NamedTuple):
    """One thing that the host does, such as a launch or a loop of other thunks. The word is XLA's."""

    kind: str
    parts: list["Thunk"]

    def within(self, graphs: bool = True) -> list["Thunk"]:
        """Return every part at any depth. Without `graphs`, what is inside a CUDA graph is left out."""
        parts = list(self.parts)
        for part in self.parts:
            if graphs or part.kind != "CommandBuffer":
                parts += part.within(graphs)
        return parts


def mesh_of(card: str, count: int = 1) -> Mesh:
    """Return a mesh of cards that this machine need not have."""
    require_choice("--compile-for", card, CARDS)
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=CARDS[card].description(), topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise InputError(
            "this needs XLA's GPU compiler, which takes 0.7 GB and no card; install it with "
            f"pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc"
        ) from error
    return Mesh(np.array(topology.devices), ("rows",))


def inspect(
    job: str,
    mesh: Mesh,
    function: Callable[..., Any],
    *arguments: Any,
    loops: int = 1,
    donated: int | None = None,
    layout: PartitionSpec = _REPLICATED,
) -> Facts:
    """Compile a function of arrays or their shapes, with a copy of each on every card unless they have a `layout`.

    What is counted is one turn of the largest loop that lies this many `loops` deep, or with 0 the whole program.
    """
    sharding = NamedSharding(mesh, layout)
    shapes = jax.eval_shape(lambda *arrays: arrays, *arguments)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    with platforms.assumed(platforms.GPU), tempfile.TemporaryDirectory() as folder:
        options = {**platforms.GPU.options["steps"], **_WITHOUT_A_CARD, "xla_dump_to": folder}
        program = jax.jit(function, donate_argnums=donated).lower(*shapes).compile(options)
        listing = max(Path(folder).glob("*thunk_sequence*.txt")).read_text()  # the last is after all passes
    turn = _read_thunks(listing)
    for _ in range(loops):
        turn = max((thunk for thunk in turn.within() if thunk.kind == "While"), key=lambda loop: len(loop.within()))

    by_host = [thunk.kind for thunk in turn.within(graphs=False)]
    waits = by_host.count("Conditional")
    if loops < 2:  # an outer loop's wait is not the step's
        waits += len(re.findall(r" while\((?!.*known_trip_count)", str(program.as_text())))
    memory = program.memory_analysis()
    assert memory
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Facts(
        job,
        launches=sum(not re.match("While|Conditional|Sequential|.*Done|Async", kind) for kind in by_host),
        kernels=sum(not thunk.parts for thunk in turn.within()),
        waits=waits,
        collectives=sum(bool(re.match("(All|Collective|Reduce)(?!.*Done)", thunk.kind)) for thunk in turn.within()),
        memory_gb=(size - memory.alias_size_in_bytes) / 1e9,
    )


def _read_thunks(listing: str) -> Thunk:
    """Parse the compiler's listing, in which a line is a part of the last one with less indentation."""
    # A loop of known length never runs its condition.
    listing = re.sub(r"condition:\n.*?body:\n", "", listing, flags=re.DOTALL)
    program = Thunk("Sequential", [])
    enclosing = [(-1, program)]  # each with its indentation
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", listing, re.MULTILINE):
        enclosing = [(depth, outer) for depth, outer in enclosing if depth < len(indent)]
        _, parent = enclosing[-1]
        thunk = Thunk(kind, [])
        parent.parts.append(thunk)
        enclosing.append((len(indent), thunk))
    return program
