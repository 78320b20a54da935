"""Memory on very tall and very wide data, and time at ten times the rows.

python -m benchmarks scale
"""

import functools
import sys

import numpy as np

import jaxcca
from benchmarks.common import measure, print_table, seconds


def stream(rows: int) -> jaxcca.Stream:
    """Chunks are shifted windows on one pool, since drawing new numbers would take longer than the fit."""
    pool = np.random.default_rng(0).standard_normal((11_000, 1000), np.float32)
    return jaxcca.Stream(np.hsplit(pool[i : i + 10_000], 2) for i in range(rows // 10_000))


CASES = {
    "streamed, 3,000,000 × (500 + 500)": lambda: seconds(jaxcca.fit, jaxcca.CCA(10), stream(3_000_000)),
    "streamed, 300,000 × (500 + 500)": lambda: seconds(jaxcca.fit, jaxcca.CCA(10), stream(300_000)),
    "200 × (100,000 + 100,000)": lambda: seconds(
        jaxcca.fit, jaxcca.CCA(10, ridge=1.0), list(np.random.default_rng(0).normal(size=(2, 200, 100_000)))
    ),
}


def growth() -> list[list[str]]:
    x, y = np.random.default_rng(0).standard_normal((2, 200_000, 64), np.float32)
    captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(300), jaxcca.caption.Settings(n_components=32))
    scenes, rows = jaxcca.scenes.synthetic(1280, seed=1).scenes, []
    jobs = {
        "deep fit, 20,000 rows": lambda n: jaxcca.fit(jaxcca.DCCANOI(8), (x[: 20_000 * n], y[: 20_000 * n]), epochs=3),
        "decoder, 128 scenes": lambda n: captioner.decode(scenes[: 128 * n]),
    }
    for name, job in jobs.items():
        small, large = (min(seconds(functools.partial(job, n)) for _ in range(2)) for n in (1, 10))
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"])
    return rows


def main() -> None:
    if len(sys.argv) > 1:
        print(CASES[sys.argv[1]]())
        return
    results = {name: measure([name], [sys.executable, "-m", __spec__.name]) for name in CASES}
    print_table(
        ["linear fit", "seconds", "peak, GB"],
        [[n, f"{float(s):.1f}", f"{gb:.1f}"] for n, (_, gb, s) in results.items()],
    )
    print_table(["job, once compiled", "seconds", "at ten times the rows", "ratio"], growth(), "growth")


if __name__ == "__main__":
    main()
