"""`jaxcca bench`."""

import json
from typing import Annotated

from typer import Option


def bench(
    small: Annotated[bool, Option("--small", help="Tiny sizes, only to check that everything runs.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure training steps, the linear fit, retrieval and the decoder on this machine's default device."""
    import jax

    from jaxcca import throughput

    device, rate = jax.devices()[0].device_kind, throughput.product_rate(small)
    results = throughput.measure(rate, small)
    if as_json:
        jobs = [result._asdict() for result in results]
        print(json.dumps({"device": device, "jax": jax.__version__, "gflops": rate / 1e9, "jobs": jobs}))
        return
    print(f"{device}, jax {jax.__version__}; best matrix-product rate {rate / 1e9:,.0f} GFLOP/s\n")
    print(f"{'job':<24}{'a second':>12}{'':<11}{'compile, s':>10}{'share of rate':>15}{'peak, GB':>10}")
    for job, unit, speed, extra, share, peak in results:
        ending = f"{f'{share:.0%}' if share else '':>15}{f'{peak:.1f}' if peak else '':>10}"
        print(f"{job:<24}{speed:>12,.1f} {unit:<10}{extra:>10.1f}{ending}", flush=True)
