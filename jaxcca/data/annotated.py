"""AnnData objects as views: their matrix X, with the names of its cells and columns."""

import sys
from typing import Any

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError


class Labelled(sparse.csr_array):
    """A sparse matrix that has an `index` and `columns`, as a data frame does. What is computed from it has none."""

    index: Any = None
    columns: Any = None

    @classmethod
    def of(cls, matrix: Any, index: Any, columns: Any) -> "Labelled":
        labelled = cls(matrix)
        labelled.index, labelled.columns = index, columns
        return labelled

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled.of(self[rows], self.index[rows], self.columns)


def is_anndata(x: Any) -> bool:
    anndata = sys.modules.get("anndata")  # loaded already if x came from it
    return anndata is not None and isinstance(x, anndata.AnnData)


def is_annotated(x: Any) -> bool:
    return is_anndata(x) or (isinstance(x, Labelled) and x.index is not None)


def positions(x: Any) -> Any:
    """Return a series of the row numbers by their ids, which can be matched to other inputs in place of the rows."""
    import pandas as pd  # slow to import

    return pd.Series(np.arange(x.shape[0]), x.obs_names if is_anndata(x) else x.index)


def in_memory(x: Any) -> Any:
    """Return an AnnData's matrix as a data frame, or as `Labelled` if it is sparse."""
    import pandas as pd  # slow to import

    if not is_anndata(x):
        return x
    if (matrix := x.X) is None:
        raise InputError('the AnnData has no matrix X; set it, as in adata.X = adata.layers["counts"]')
    matrix = matrix[:] if x.isbacked else matrix
    if sparse.issparse(matrix):
        return Labelled.of(matrix, x.obs_names, x.var_names)
    return pd.DataFrame(np.asarray(matrix), x.obs_names, x.var_names, copy=False)


def take(x: Any, rows: np.ndarray) -> Any:
    x = in_memory(x)
    return x if np.array_equal(rows, np.arange(x.shape[0])) else x.take(rows)
