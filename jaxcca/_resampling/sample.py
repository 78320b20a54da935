"""A part of the rows and columns on the host, from which to judge how the rows depend on Z and on each other."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.types import Matrix
from jaxcca._formulas.affine import dense
from jaxcca._formulas.moments import inverse_sqrt, standardizer
from jaxcca._inputs.copies import spaced
from jaxcca._inputs.inputs import Inputs
from jaxcca._runtime.devices import peek

_ROWS, _ROWS_WITH_Z = 2048, 20_480
_RUNS, _COLUMNS = 16, 48


class Sample(NamedTuple):
    """Standardised columns of the dense `views`, on runs of `rows`; and an orthonormal `basis` of what comes off."""

    rows: np.ndarray
    views: list[np.ndarray]
    basis: np.ndarray
    whole: list[Matrix]  # those views and any Z, with every row and column

    @staticmethod
    def rows_of(inputs: Inputs) -> np.ndarray:
        z, size = inputs.rows.given, inputs.rows.size
        count = _ROWS
        if z is not None and not sparse.issparse(z):
            count = min(max(2**22 // z.shape[1], 4 * z.shape[1]), _ROWS_WITH_Z)
        if size <= count:
            return np.arange(size)
        return (spaced(size - count // _RUNS + 1, _RUNS)[:, None] + np.arange(count // _RUNS)).ravel()

    @classmethod
    def of(cls, inputs: Inputs, features: Callable[[Matrix], Matrix] | None = None) -> "Sample":
        """The `features` of Z come off. By default those are its columns, unless it is text or an image."""
        z, rows = inputs.rows.given, cls.rows_of(inputs)
        each = zip(inputs.rows.views, inputs.schemas.views, strict=True)
        tables = [x for x, schema in each if not sparse.issparse(x) and not schema.vocabulary]
        views = [_standard(peek(x, rows, spaced(x.shape[1], _COLUMNS))) for x in tables]
        z = z if len(views) > 1 else None  # there is nothing to judge
        sample = cls(rows, views, np.full((len(rows), 1), len(rows) ** -0.5), tables)
        if z is None or sparse.issparse(z) or inputs.schemas.flat[-1].shape:
            return sample
        return sample._replace(whole=[*tables, z]).given(features(peek(z, rows)) if features else peek(z, rows))

    def given(self, columns: Matrix) -> "Sample":
        """With these off too."""
        rest = _standard(dense(columns))
        rest -= self.basis @ (self.basis.T @ rest)
        values, vectors = np.linalg.eigh(rest.T @ rest)
        kept = values > 1e-8 * len(rest)
        return self._replace(basis=np.hstack([self.basis, rest @ (vectors[:, kept] / np.sqrt(values[kept]))]))

    def residuals(self) -> list[np.ndarray]:
        """Of each view, with variance 1. A column that has none is left out, unless all are so."""
        rests = [x - self.basis @ (self.basis.T @ x) for x in self.views]
        scales = [inverse_sqrt(np.square(x).mean(0), 1e-8) for x in rests]
        return [(x * scale)[:, (scale > 0) | (not scale.any())] for x, scale in zip(rests, scales, strict=True)]


def principal(x: np.ndarray, count: int, by: np.ndarray | None = None) -> np.ndarray:
    """The leading components of centred rows, with variance 1. Other rows may be those that the axes are found `by`."""
    by = x if by is None else by
    values, vectors = (part[..., ::-1][..., :count] for part in np.linalg.eigh(by.T @ by / len(by)))
    return x @ (vectors * inverse_sqrt(values, 1e-8))


def _standard(x: np.ndarray) -> np.ndarray:
    return standardizer(x)(x)
