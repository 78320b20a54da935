"""What XLA's GPU compiler makes of each job for an H100, with no card. It fails if any has become worse.

make gpu-check
make gpu-check RECORD=1     records the figures, which the check then holds to
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax

from benchmarks import results
from benchmarks.common import print_table
from jaxcca import DeepModel
from jaxcca.cli.throughput import cards, programs
from jaxcca.cli.throughput.cards import Facts
from jaxcca.cli.throughput.jobs import Sizes
from jaxcca.fitting.zoo import registry

HEADER = ["job", "launches", "kernels", "waits", "collectives", "memory, GB"]
DEEP = [name for name, entry in registry().items() if issubclass(entry.cls, DeepModel)]
WIDE = Sizes(batch=16_384, width=4096, dtype="bfloat16")
SLACK = 1.25  # for kernels and memory, which move with the compiler's version


def compile_for_h100(name: str | None, sizes: Sizes, count: int) -> list[Facts]:
    mesh = cards.mesh_of("h100", count)
    if name is None:
        return list(programs.other_jobs(mesh) if count == 1 else programs.statistics(mesh))
    facts = programs.step(name, sizes, mesh)
    return [facts._replace(job="wide step, bfloat16") if sizes == WIDE else facts]


def faults(facts: Facts, recorded: list[str] | None) -> list[str]:
    """The promises of the manual, which no recording can lower; and any rise over the record."""
    is_one_step = "step" in facts.job and "cards" not in facts.job
    broken = {
        "is not one CUDA graph": (is_one_step or facts.job == "decoder") and facts.launches != 1,
        "makes the host wait": facts.waits
        > ("an epoch" in facts.job or "a round" in facts.job),  # to ask whether to go on
        "has other than one all-reduce": "cards" in facts.job and "step" not in facts.job and facts.collectives != 1,
        "has over three all-reduces": "cards" in facts.job and not 0 < facts.collectives <= 3,
    }
    if recorded:
        each = zip(HEADER[1:], facts[1:], map(float, recorded[1:]), (1, SLACK, 1, 1, SLACK), strict=True)
        broken |= {f"has risen in {name}, from {then:g}": now > slack * then + 0.01 for name, now, then, slack in each}
    return [f"{facts.job} {fault}" for fault, is_broken in broken.items() if is_broken]


def main() -> None:
    record = {row[0]: row for row in results.read().get("compiler", {"rows": []})["rows"]}
    tasks = [(name, Sizes(), 1) for name in DEEP] + [("dcca-noi", WIDE, 1), (None, Sizes(), 1)]
    tasks += [(name, Sizes(), 4) for name in DEEP if name.startswith("dpcca")] + [(None, Sizes(), 4)]
    problems = []

    def rows():
        with ProcessPoolExecutor(min(4, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
            for facts in (facts for each in pool.map(compile_for_h100, *zip(*tasks, strict=True)) for facts in each):
                problems.extend(faults(facts, record.get(facts.job) if "--check" in sys.argv else None))
                yield [facts.job, *map(str, facts[1:-1]), f"{facts.memory_gb:.2f}"]

    print_table(HEADER, rows(), device=f"the description of an H100, with jax {jax.__version__}")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
