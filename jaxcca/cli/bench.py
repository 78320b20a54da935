"""`jaxcca bench`."""

import dataclasses
import json
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxcca import __version__
from jaxcca._core.errors import InputError, warn

if TYPE_CHECKING:
    from jaxcca.cli.throughput.jobs import Sizes

_SMALL: dict[str, Any] = {"batch": 32, "width": 16, "components": 4, "columns": 16}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


def bench(
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="From `jaxcca models`, or your own as module:Class. It may repeat."),
    ] = None,
    batch: Annotated[int | None, Option(help="Rows in a step, or in a closed-form fit.", show_default="256")] = None,
    width: Annotated[int | None, Option(help="Of each hidden layer.", show_default="500")] = None,
    depth: Annotated[int | None, Option(help="The number of hidden layers.", show_default="3")] = None,
    components: Annotated[int | None, Option(help="The networks' outputs.", show_default="128")] = None,
    columns: Annotated[
        str | None, Option(help="Of every input, or of x, y and Z, as in 784,300,10.", show_default="500")
    ] = None,
    dtype: Annotated[str | None, Option(help="Of the networks: float32 or bfloat16.", show_default="float32")] = None,
    compile_for: Annotated[
        str | None, Option(metavar="CARD", help="h100: give that card's launches and memory, without having one.")
    ] = None,
    cards: Annotated[int, Option(min=1, max=8, help="With --compile-for, how many split each batch.")] = 1,
    small: Annotated[bool, Option("--small", help="Tiny sizes, only to check that everything runs.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure this machine's default device, or compile for a card that it lacks.

    With no model, size or type, it takes four models' steps, the sparse step, a linear fit, retrieval and the decoder.
    """
    from jaxcca.cli.throughput.jobs import USUAL_MODELS, Sizes

    passed: dict[str, Any] = {"batch": batch, "width": width, "components": components, "dtype": dtype, "depth": depth}
    passed["columns"] = None if columns is None else _widths(columns)
    chosen: dict[str, Any] = {name: value for name, value in passed.items() if value is not None}
    sizes, names = Sizes(**(_SMALL if small else {}) | chosen), model or USUAL_MODELS
    if cards > 1 and not compile_for:
        raise InputError("--cards goes with --compile-for; only one device is timed")
    everything = not chosen and not model and cards == 1
    if compile_for:
        report = _compiled(compile_for, cards, names, sizes, everything and not small, as_json)
    else:
        report = _timed(names, sizes, everything, small, as_json)
    if as_json:
        versions = {name: metadata.version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
        versions["jaxcca"] = __version__  # a clone that is not installed has no metadata
        print(json.dumps(report | {"jax": versions["jax"], "versions": versions, "sizes": dataclasses.asdict(sizes)}))


def _widths(columns: str) -> int | tuple[int, ...]:
    try:
        widths = tuple(map(int, columns.split(",")))
    except ValueError as error:
        raise InputError(f"--columns {columns} is not valid; give one width, or several as in 784,300,10") from error
    return widths if len(widths) > 1 else widths[0]


def _timed(names: Sequence[str], sizes: "Sizes", everything: bool, small: bool, quiet: bool) -> dict[str, Any]:
    import jax

    from jaxcca.cli.throughput import timing

    device, rate = jax.devices()[0], timing.product_rate(sizes.dtype, small)
    results = [*timing.of_models(names, sizes, rate), *(timing.of_other_jobs(rate, small) if everything else ())]
    if is_busy := any((result.share or 0) > 1 for result in results):
        warn("a share of the rate is over 100%, so the machine was busy while the rate was taken; run this again")
    if not quiet:
        print(f"{device.device_kind}, jax {jax.__version__}; best {sizes.dtype} product rate {rate / 1e9:,.0f} GFLOP/s")
        cells = (
            [job, f"{speed:,.1f} {unit:<9}", *map(_cell, (extra, share, ratio, peak), (".1f", ".0%", ".2f", ".1f"))]
            for job, unit, speed, extra, share, peak, ratio in results
        )
        _print(sizes, ["job", "a second" + " " * 10, "compile, s", "share of rate", "× bare", "peak, GB"], cells)
    report = {"device": device.device_kind, "platform": device.platform, "gflops": rate / 1e9, "busy": is_busy}
    return report | {"jobs": [result._asdict() for result in results]}


def _compiled(card: str, count: int, names: Sequence[str], sizes: "Sizes", everything: bool, quiet: bool) -> dict:
    import jax

    from jaxcca.cli.throughput import cards, programs

    jax.config.update("jax_platforms", "cpu")  # or the plugin would insist on a card
    mesh = cards.mesh_of(card := card.lower(), count)
    jax.config.update("jax_enable_compilation_cache", False)  # a program from the cache leaves nothing to read
    name, memory = cards.CARDS[card].name, cards.CARDS[card].memory / 1e9
    facts = [programs.step(model, sizes, mesh) for model in names]
    facts += programs.other_jobs(mesh) if everything else ()
    for job in (row.job for row in facts if row.memory_gb > memory):
        warn(f"the {job} does not fit in the card's {memory:.0f} GB; use a smaller --batch or --width, or more --cards")
    if not quiet:
        print(f"{name}, jax {jax.__version__}; compiled and not run, so there is no time")
        cells = ([row.job, *map(str, row[1:-1]), f"{row.memory_gb:.2f}"] for row in facts)
        _print(sizes, ["job", "launches", "kernels", "waits", "collectives", "memory, GB"], cells)
    return {"device": name, "cards": count, "card_gb": memory, "jobs": [row._asdict() for row in facts]}


def _cell(value: float | None, form: str) -> str:
    return format(value, form) if value is not None else ""


def _print(sizes: "Sizes", header: list[str], cells: Iterable[list[str]]) -> None:
    print(", ".join(f"{name} {value}" for name, value in dataclasses.asdict(sizes).items()), end="\n\n")
    rows = [header, *cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for job, *rest in rows:
        print(job.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="   ")
