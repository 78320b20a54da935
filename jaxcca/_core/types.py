"""Names for arrays, by what they hold. Unless a name says otherwise, an array is NumPy's or JAX's."""

import os
from typing import Any

import jax
import numpy as np

Dense = np.ndarray | jax.Array  # rows × columns
Matrix = Any  # rows × columns: `Dense`, or a SciPy CSR array
Vector = np.ndarray | jax.Array  # a number for each row, column or component
Scalar = float | jax.Array  # it may be traced
RowNumbers = np.ndarray
Pair = tuple[int, int]  # of views

Params = Any  # a pytree of the networks' weights
Stats = Any  # a pytree that a loss carries from step to step

StrPath = str | os.PathLike[str]
