"""The classical tests of canonical correlations, with their F approximations. A summary shows them as its `tests`."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxcca._core.types import Vector

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_SQUARE = 1 - 1e-15  # keeps the statistics finite at a correlation of 1
_TINY = 1e-300  # likewise, for Pillai's F


def classical_tests(rho: Vector, p: int, q: int, dof: int) -> "pd.DataFrame":
    """Return the tests of Wilks, Pillai, Hotelling and Lawley, and Roy, with a row for each test and dimension.

    The row of dimension k tests that correlation k and all later ones are zero. Roy's test has only the first.

    Args:
        rho: Every canonical correlation.
        p: The rank of one view.
        q: The rank of the other.
        dof: The number of rows, less 1, less the rank of Z.
    """
    import pandas as pd  # slow to import
    from scipy import special

    squares = np.minimum(np.square(rho), _LARGEST_SQUARE)
    earlier = np.arange(len(rho))  # the number of correlations that each test leaves out
    smaller = min(p, q)
    larger = max(p, q)
    df1 = (p - earlier) * (q - earlier)

    def from_each_on(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[::-1])[::-1]

    def table(statistic: np.ndarray, ratio: np.ndarray, df1: ArrayLike, df2: ArrayLike) -> pd.DataFrame:
        f = ratio * df2 / df1
        columns = {"correlation": rho[: len(f)], "statistic": statistic, "F": f, "df1": df1, "df2": df2}
        return pd.DataFrame(columns | {"p": special.fdtrc(df1, df2, f)}, range(1, len(f) + 1))

    # Rao's approximation, in which a root of Wilks's Λ is a ratio of sums of squares.
    log_lambda = from_each_on(np.log1p(-squares))
    denominator = (p - earlier) ** 2 + (q - earlier) ** 2 - 5
    root = np.sqrt(np.where(denominator > 0, (df1**2 - 4) / np.maximum(denominator, 1), 1))
    df2: np.ndarray = (dof - (p + q + 1) / 2) * root - df1 / 2 + 1
    tables = {"Wilks": table(np.exp(log_lambda), np.expm1(-log_lambda / root), df1, df2)}

    trace = from_each_on(squares)
    df2 = smaller * (dof + smaller - p - q + 2 * earlier)
    tables["Pillai"] = table(trace, trace / np.maximum(smaller - trace, _TINY), df1, df2)

    trace = from_each_on(squares / (1 - squares))
    df2 = smaller * (dof - 1 - p - q + 2 * earlier) + 2
    tables["Hotelling-Lawley"] = table(trace, trace / smaller, df1, df2)

    largest = squares[:1]
    tables["Roy"] = table(largest, largest / (1 - largest), larger, dof - larger)
    return pd.concat(tables, names=["test", "dimension"])
