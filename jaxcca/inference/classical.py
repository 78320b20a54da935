"""The classical tests of canonical correlations, with their F approximations."""

from typing import Any

import numpy as np


def classical_tests(rho: np.ndarray, p: int, q: int, dof: int) -> Any:
    """A data frame by test and dimension. Row k tests that correlations k and later are all zero.

    `rho` has every correlation of views of rank p and q. `dof` is the rows, less 1, less the rank of Z.
    """
    import pandas as pd  # slow to import
    from scipy import special

    s, k, squares = min(p, q), np.arange(len(rho)), np.minimum(np.square(rho), 1 - 1e-15)
    df1 = (p - k) * (q - k)

    def tails(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[::-1])[::-1]

    log_wilks, pillai, hotelling = tails(np.log1p(-squares)), tails(squares), tails(squares / (1 - squares))
    spread = (p - k) ** 2 + (q - k) ** 2 - 5
    power = np.sqrt(np.where(spread > 0, (df1**2 - 4) / np.maximum(spread, 1), 1))  # Rao's
    roy, wider = squares[:1], max(p, q)
    # Each test's statistic, F × df1 / df2, df1 and df2.
    tests: dict[str, Any] = {
        "Wilks": (np.exp(log_wilks), np.expm1(-log_wilks / power), df1, (dof - (p + q + 1) / 2) * power - df1 / 2 + 1),
        "Pillai": (pillai, pillai / np.maximum(s - pillai, 1e-300), df1, s * (dof + s - p - q + 2 * k)),
        "Hotelling-Lawley": (hotelling, hotelling / s, df1, s * (dof - 1 - p - q + 2 * k) + 2),
        "Roy": (roy, roy / (1 - roy), wider, dof - wider),
    }
    frames = {}
    for name, (statistic, ratio, a, b) in tests.items():
        columns = {"correlation": rho[: len(ratio)], "statistic": statistic, "F": ratio * b / a, "df1": a, "df2": b}
        frames[name] = pd.DataFrame(columns | {"p": special.fdtrc(a, b, ratio * b / a)}, range(1, len(ratio) + 1))
    return pd.concat(frames, names=["test", "dimension"])
