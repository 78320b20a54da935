"""The dead columns of an embedding.

A network's weight decay can leave a few columns 1e-9 to 1e-33 times the size of the rest. Standardising would give them
weights that turn any rounding into the whole score. A table's column in tiny units looks much the same, but it is not
one of hundreds that say alike things.
"""

from typing import Any

import numpy as np

from jaxcca._core.arrays import namespace
from jaxcca.stats.sums import standardizer

LEAST_WIDTH = 128
_FAINT = 1e-4


def faint(spreads: Any) -> Any:
    """Which columns are minute, in a wide view of which nine columns in ten have about one size."""
    xp, width = namespace(spreads), len(spreads)
    if width < LEAST_WIDTH:
        return xp.zeros(width, bool)
    low, typical, high = xp.sort(spreads)[np.array([width // 20, width // 2, -1 - width // 20])]
    return (high < 10 * low) & (spreads < _FAINT * typical)


def ranges(x: Any) -> Any:
    return x.max(0) - x.min(0)


def without_faint(x: Any) -> Any:
    """With no other view to judge by, only the type tells an embedding from a table."""
    if x.dtype != np.float32 or x.shape[1] < LEAST_WIDTH:
        return x
    with np.errstate(invalid="ignore"):
        return x * ~faint(ranges(x))


def stands_out(x: Any, others: Any) -> Any:
    """Which columns tell ten times as much about some column of the other views as nine in ten of the rest do."""
    xp = namespace(x, others)
    squares = xp.square(standardizer(x)(x).T @ standardizer(others)(others) / len(x))
    usual = xp.sort(squares, axis=0)[-1 - len(squares) // 10]
    return (squares > xp.maximum(10 * usual, 25 / len(x))).any(1)
