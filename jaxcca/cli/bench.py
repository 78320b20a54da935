"""`jaxcca bench`, which prints what the modules in `throughput` measure."""

import dataclasses
import json
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxcca import __version__
from jaxcca._core.errors import InputError, warn
from jaxcca.cli.options import AsJson, convert_each, one_or_all, stated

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
    as_json: AsJson = False,
) -> None:
    """Measure this machine's default device, or compile for a card that it lacks.

    With no model, size or type, it takes four models' steps, the sparse step, a linear fit, retrieval and the decoder.
    """
    from jaxcca.cli.throughput.jobs import USUAL_MODELS, Sizes

    chosen = stated(batch=batch, width=width, components=components, dtype=dtype, depth=depth)
    if columns is not None:
        message = f"--columns {columns} is not valid; give one width, or several as in 784,300,10"
        chosen["columns"] = one_or_all(convert_each(columns.split(","), int, message))
    sizes = Sizes(**(_SMALL | chosen if small else chosen))
    if cards > 1 and not compile_for:
        raise InputError("--cards goes with --compile-for; only one device is timed")
    names = model if model else USUAL_MODELS
    all_jobs = not chosen and not model and cards == 1
    if compile_for:
        report, text = _compile_jobs(compile_for.lower(), cards, names, sizes, all_jobs and not small)
    else:
        report, text = _time_jobs(names, sizes, all_jobs, small)
    if not as_json:
        print(text)
        return
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    versions["jaxcca"] = __version__  # a clone that is not installed has no metadata
    print(json.dumps(report | {"jax": versions["jax"], "versions": versions, "sizes": dataclasses.asdict(sizes)}))


def _time_jobs(names: Sequence[str], sizes: "Sizes", all_jobs: bool, small: bool) -> tuple[dict[str, Any], str]:
    """Time the jobs on the default device, and return the results for JSON and as text."""
    import jax

    from jaxcca.cli.throughput import timing

    device = jax.devices()[0]
    rate = timing.product_rate(sizes.dtype, small)
    results = timing.time_models(names, sizes, rate)
    if all_jobs:
        results += timing.time_other_jobs(rate, small)
    is_busy = any(result.share > 1 for result in results if result.share)
    if is_busy:
        warn("a share of the rate is over 100%, so the machine was busy while the rate was taken; run this again")

    rows = [["job", "a second          ", "compile, s", "share of rate", "× bare", "peak, GB"]]
    for job, unit, speed, compile_time, share, peak, ratio in results:
        figures = map(_cell, (compile_time, share, ratio, peak), (".1f", ".0%", ".2f", ".1f"))
        rows.append([job, f"{speed:,.1f} {unit:<9}", *figures])
    title = f"{device.device_kind}, jax {jax.__version__}; best {sizes.dtype} product rate {rate / 1e9:,.0f} GFLOP/s"
    report = {"device": device.device_kind, "platform": device.platform, "gflops": rate / 1e9, "busy": is_busy}
    report["jobs"] = [result._asdict() for result in results]
    return report, _as_text(title, sizes, rows)


def _compile_jobs(
    card: str, count: int, names: Sequence[str], sizes: "Sizes", all_jobs: bool
) -> tuple[dict[str, Any], str]:
    """Compile the jobs for some cards, and return the results for JSON and as text."""
    import jax

    from jaxcca.cli.throughput import cards, programs

    jax.config.update("jax_platforms", "cpu")  # or the plugin would insist on a card
    mesh = cards.mesh_of(card, count)
    jax.config.update("jax_enable_compilation_cache", False)  # a program from the cache leaves nothing to read
    results = [programs.step(model, sizes, mesh) for model in names]
    if all_jobs:
        results += programs.other_jobs(mesh)

    name = cards.CARDS[card].name
    card_gb = cards.CARDS[card].memory / 1e9
    rows = [["job", "launches", "kernels", "waits", "collectives", "memory, GB"]]
    for job, *counts, memory_gb in results:
        rows.append([job, *map(str, counts), f"{memory_gb:.2f}"])
        if memory_gb > card_gb:
            warn(
                f"the {job} does not fit in the card's {card_gb:.0f} GB; "
                "use a smaller --batch or --width, or more --cards"
            )
    title = f"{name}, jax {jax.__version__}; compiled and not run, so there is no time"
    report = {"device": name, "cards": count, "card_gb": card_gb, "jobs": [result._asdict() for result in results]}
    return report, _as_text(title, sizes, rows)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _as_text(title: str, sizes: "Sizes", rows: list[list[str]]) -> str:
    """Return the title, the sizes, and the rows in aligned columns."""
    lines = [title, ", ".join(f"{name} {value}" for name, value in dataclasses.asdict(sizes).items()), ""]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for job, *figures in rows:
        lines.append("   ".join([job.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
    return "\n".join(lines)
