"""Names for arrays, by what they hold.

Where a shape matters, write it out with jaxtyping, as in `Float[AnyArray, "columns components"]`. A shape of one axis
begins with a space, so that the linter does not take it for a name.
"""

import os
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

AnyArray = np.ndarray | jax.Array

Dense = Float[AnyArray, "rows columns"]
Matrix = Any  # rows × columns: `Dense`, or a SciPy CSR array
Vector = Float[AnyArray, " entries"]  # a number for each row, column or component
Scalar = float | jax.Array  # it may be traced
RowNumbers = Int[np.ndarray, " chosen"]
Pair = tuple[int, int]  # of views

Params = PyTree  # the networks' weights
Stats = PyTree  # what a loss carries from step to step

StrPath = str | os.PathLike[str]
