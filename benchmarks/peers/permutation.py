"""1,000 permutations on 1,000 × (50 + 50), beside cca-zoo's test. Needs the extra `peers`.

python -m benchmarks permutation
"""

import numpy as np
from cca_zoo.linear import CCA
from cca_zoo.model_selection import permutation_test_significance

import jaxcca
from benchmarks.common import print_table, seconds
from jaxcca.inference import permutation_test


def main() -> None:
    views = list(np.random.default_rng(0).normal(size=(2, 1000, 50)))
    ours = permutation_test, jaxcca.CCA(5), views
    times = {"jaxcca, first call": seconds(*ours), "jaxcca, compiled": seconds(*ours)}
    for name, jobs in (("cca-zoo", None), ("cca-zoo, all cores", -1)):
        times[name] = seconds(permutation_test_significance, CCA(5), views, 1000, 0, jobs)
    best = min(times["cca-zoo"], times["cca-zoo, all cores"])
    print_table(
        ["test", "seconds", "× the faster cca-zoo"], [[n, f"{t:.2f}", f"{best / t:.1f}"] for n, t in times.items()]
    )


if __name__ == "__main__":
    main()
