"""`jaxcca bench`."""

import json
from typing import Annotated

from typer import Option


def bench(
    small: Annotated[bool, Option("--small", help="Tiny sizes, only to check that everything runs.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure this machine's default device. Times training steps, the linear fit, retrieval and the decoder."""
    import jax

    from jaxcca.cli import throughput

    device, rate = jax.devices()[0].device_kind, throughput.product_rate(small)
    results = throughput.measure(rate, small)
    if as_json:
        jobs = [result._asdict() for result in results]
        print(json.dumps({"device": device, "jax": jax.__version__, "gflops": rate / 1e9, "jobs": jobs}))
        return
    print(f"{device}, jax {jax.__version__}; best matrix-product rate {rate / 1e9:,.0f} GFLOP/s\n")
    row = "{:<24}{:>14} {:<10}{:>11}{:>15}{:>8}{:>10}".format
    print(row("job", "a second", "", "compile, s", "share of rate", "× bare", "peak, GB"))
    for job, unit, speed, extra, share, peak, ratio in results:
        optional = (format(x, form) if x else "" for x, form in ((share, ".0%"), (ratio, ".2f"), (peak, ".1f")))
        print(row(job, f"{speed:,.1f}", unit, f"{extra:.1f}", *optional), flush=True)
