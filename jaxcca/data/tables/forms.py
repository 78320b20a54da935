"""The forms that one input may have, and its conversion to a matrix of floats.

A user may pass a NumPy or JAX array, a sparse matrix, a data frame, a series, an AnnData or a list. An argument named
`x` or `z` here is any of those. pandas and anndata are slow to import, so neither is until an input needs it.
"""

import math
import sys
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import as_array, astype
from jaxcca._core.blocks import as_csr
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix, RowNumbers

Frame = Any  # a pandas DataFrame
Series = Any  # a pandas Series
Index = Any  # a pandas Index

# Sets of NumPy's codes for the kind of a dtype.
TEXT_KINDS = ("O", "U", "T")  # objects, and the two kinds of string
_UNREAL_KINDS = ("c", "m", "M")  # complex numbers, durations and dates

_LONGEST_TEXT = 10**6  # characters in a row; more is a whole file that was not split into lines


class Labelled(sparse.csr_array):
    """A sparse matrix that has an `index` and `columns`, as a data frame does. What is computed from it has none."""

    index: Index = None
    columns: Index = None

    @classmethod
    def of(cls, matrix: Matrix, index: Index, columns: Index) -> "Labelled":
        """Return the matrix with these labels for its rows and columns."""
        labelled = cls(matrix)
        labelled.index = index
        labelled.columns = columns
        return labelled

    def take(self, rows: RowNumbers) -> "Labelled":
        """Return these rows, with their labels."""
        return Labelled.of(self[rows], self.index[rows], self.columns)


def is_pandas(x: object) -> bool:
    """Say whether x is a data frame or a series."""
    pandas = sys.modules.get("pandas")  # loaded already if x came from it
    return pandas is not None and isinstance(x, pandas.DataFrame | pandas.Series)


def is_anndata(x: object) -> bool:
    """Say whether x is an AnnData, in memory or backed by a file."""
    anndata = sys.modules.get("anndata")  # loaded already if x came from it
    return anndata is not None and isinstance(x, anndata.AnnData)


def is_annotated(x: object) -> bool:
    """Say whether x is an AnnData, or the sparse matrix of one with its labels."""
    return is_anndata(x) or (isinstance(x, Labelled) and x.index is not None)


def is_strings(x: Any) -> bool:
    """Say whether x is a list, or an array of one axis, with a string in it."""
    is_flat = isinstance(x, list | tuple) or (ndim(x) == 1 and getattr(x.dtype, "kind", "") in TEXT_KINDS)
    return is_flat and any(isinstance(item, str) for item in x)


def may_hold_labels(x: Any) -> bool:
    """Say whether x could hold strings or categories. A sparse matrix or an array of numbers cannot."""
    dtype = getattr(x, "dtype", None)
    return not sparse.issparse(x) and getattr(dtype, "kind", "O") in TEXT_KINDS


def converts_to_float(item: Any) -> bool:
    """Say whether Python's `float` accepts a cell."""
    try:
        float(item)
    except (TypeError, ValueError):
        return False
    return True


def ndim(x: Any) -> int | None:
    """Return the number of axes, or None if x has no such thing. A list is judged by its first row."""
    if not isinstance(x, list | tuple):
        return getattr(x, "ndim", None)
    return 1 + np.ndim(x[0]) if x else 1


def column_names(x: Any) -> list[str] | None:
    """Return the names of the columns as text, or None if they have none."""
    columns = getattr(x, "columns", None)
    if columns is None:
        return None
    if hasattr(columns, "tolist"):  # far quicker than iterating over a wide frame's index
        columns = columns.tolist()
    return list(map(str, columns))


def without_anndata(x: Any) -> Any:
    """Return an AnnData's matrix in memory: as a data frame, or as `Labelled` if it is sparse. Else return x."""
    if not is_anndata(x):
        return x
    import pandas as pd  # slow to import

    matrix = x.X
    if matrix is None:
        raise InputError('the AnnData has no matrix X; set it, as in adata.X = adata.layers["counts"]')
    if x.isbacked:
        matrix = matrix[:]
    if sparse.issparse(matrix):
        return Labelled.of(matrix, x.obs_names, x.var_names)
    return pd.DataFrame(np.asarray(matrix), x.obs_names, x.var_names, copy=False)


def as_sentences(x: Any, name: str) -> list[str] | None:
    """Return the input as a list of strings, or None if it is not text. `name` is for errors."""
    if not is_strings(x):
        return None
    for row, item in enumerate(x):
        if not isinstance(item, str):
            raise InputError(f"{name} mixes text with {item!r}, in row {row}; give only sentences or only numbers")
        if len(item) > _LONGEST_TEXT:
            raise InputError(f"{name} has over {_LONGEST_TEXT:,} characters in row {row}; split it into passages")
    if all(map(converts_to_float, x)):
        raise InputError(f"{name} holds numbers written as text; convert them, as with .astype(float)")
    return list(x)


def as_floats(x: Any, name: str) -> tuple[Matrix, tuple[int, ...] | None]:
    """Return the input as a float32 or float64 matrix, dense or CSR. `name` is for errors.

    A row that has several axes, such as an image, is flattened. The second result is its shape, and otherwise None.
    """
    array = x if sparse.issparse(x) or isinstance(x, jax.Array) else _as_numpy(x, name)
    width = math.prod(array.shape[1:])
    if not width:
        raise InputError(f"{name} has shape {array.shape}; reshape it to rows × columns, one sample a row")
    if array.dtype.kind in _UNREAL_KINDS:
        raise InputError(f"{name} holds {array.dtype} values; convert them to real numbers")
    row_shape = tuple(array.shape[1:]) if array.ndim > 2 else None
    matrix = array if array.ndim == 2 else array.reshape(array.shape[0], width)
    if matrix.dtype not in (np.float32, np.float64):
        are_pixels = row_shape is not None and matrix.dtype.itemsize <= 2  # they are many, and exact in float32
        matrix = astype(matrix, np.float32 if are_pixels else np.float64)
    if sparse.issparse(matrix):
        matrix = as_csr(matrix)
    return matrix, row_shape


def _as_numpy(x: Any, name: str) -> np.ndarray:
    """Return a NumPy array whose cells all convert to floats, with NaN for those that are missing or masked."""
    columns = column_names(x)
    if is_pandas(x):
        dtypes = zip(columns, x.dtypes, strict=True) if columns is not None else [(x.name, x.dtype)]
        for column, dtype in dtypes:
            if dtype.kind in _UNREAL_KINDS:
                raise InputError(f"{name}, column {column!r}, holds {dtype} values; convert them to numbers")
        x = x.to_numpy(na_value=np.nan) if x.isna().any(axis=None) else x.to_numpy()
    try:
        array = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else as_array(x)
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length; give each the same columns") from error
    if array.dtype.kind in (*TEXT_KINDS, "S"):
        _require_numbers(array, name, columns)
    return array


def _require_numbers(array: np.ndarray, name: str, columns: list[str] | None) -> None:
    """Name the first cell of an array of objects or strings that is neither a number nor None."""
    for position, item in np.ndenumerate(array):
        if item is not None and not converts_to_float(item):
            column = position[-1] if array.ndim > 1 else 0
            raise InputError(
                f"{name} holds {item!r} in row {position[0]}, column {columns[column] if columns else column!r}; "
                "for ids use set_index; or else drop that column, or code it as numbers, as with pandas.get_dummies"
            )
