"""Columns that stand in two views, and rows that a model has seen before."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca._formulas.moments import correlation, nonzero
from jaxcca._formulas.whitening import residuals
from jaxcca._inputs.schema import Schema
from jaxcca._runtime.arrays import to_host
from jaxcca._runtime.devices import peek

SKETCH = 256  # rows whose digests a fitted model keeps
_COPIED = 0.05  # a smaller share of repeated rows does little harm
_VARIED = 10  # with fewer rows off its commonest value, a column may equal another by chance


def spaced(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, count)).astype(int)


def require_no_shared_column(schemas: Sequence[Schema], rows: Rows) -> None:
    """In any units. A whole view that repeats another, with no names, is taken as meant."""
    tables = [
        i for i, x in enumerate(rows.views) if not (sparse.issparse(x) or schemas[i].shape or schemas[i].vocabulary)
    ]
    if rows.present is not None:
        rows = rows.take(np.flatnonzero(rows.present.all(1)))
    if rows.size < _VARIED:
        return
    samples = {i: peek(rows.views[i], spaced(rows.size, 128)) for i in tables}
    marks = {i: _marks(sample) for i, sample in samples.items()}
    for i, j in itertools.combinations(tables, 2):
        for (a, ours), (b, theirs) in itertools.product(
            _label_codes(schemas[i], rows.views[i]), _label_codes(schemas[j], rows.views[j])
        ):
            if np.array_equal(ours, theirs) and rows.given is None:
                raise _one_column(a, schemas[i], b, schemas[j])
        _, first, second = np.intersect1d(marks[i], marks[j], return_indices=True)
        is_varied = (samples[i][:, first] != np.median(samples[i][:, first], axis=0)).sum(0) >= _VARIED
        first, second = first[is_varied], second[is_varied]
        is_whole = len(first) and np.isin(marks[i], marks[j]).all() and np.isin(marks[j], marks[i]).all()
        if not len(first) or (is_whole and not schemas[i].columns):
            continue
        whole = [peek(rows.views[view], slice(None), columns[:100]) for view, columns in ((i, first), (j, second))]
        if rows.given is not None and not sparse.issparse(rows.given):  # one that Z determines does no harm
            whole = [residuals(x - x.mean(0), to_host(rows.given)) for x in whole]
        if (is_copy := abs(correlation(*whole)) > 1 - 1e-9).any():
            a, b = (schemas[view].names[columns[is_copy.argmax()]] for view, columns in ((i, first), (j, second)))
            raise _one_column(a, schemas[i], b, schemas[j])


def _one_column(a: str, ours: Schema, b: str, theirs: Schema) -> InputError:
    return InputError(
        f"{a!r} of {ours.name} and {b!r} of {theirs.name} are one column, which would give a correlation of 1; "
        "leave it out of one view, or if it is an id use set_index (--id)"
    )


def _label_codes(schema: Schema, x: Matrix) -> Iterator[tuple[str, np.ndarray]]:
    """For each column of many labels, the first row that has each row's. Each indicator alone is too rare to tell."""
    for name, span in zip(schema.columns or (), schema.spans if schema.levels else (), strict=False):
        if len(span) > 2:
            codes = peek(x, slice(None), slice(span.start, span.stop)).argmax(1)
            _, first, numbers = np.unique(codes, return_index=True, return_inverse=True)
            yield name, first[numbers]


def _marks(sample: np.ndarray) -> np.ndarray:
    """A number for each column, which no shift or scaling changes."""
    shifted = sample - sample[0].astype(float)
    shifted /= nonzero(abs(shifted).max(0))
    # Not by BLAS, whose threads would go on spinning and slow the fit.
    sums = np.einsum("ij,jk", np.random.default_rng(0).normal(size=(2, len(sample))), shifted)
    return abs(sums[0]).round(4) + 1j * abs(sums[1]).round(4)


def row_digests(views: Sequence[Matrix], picked: np.ndarray) -> np.ndarray:
    """Of the first two views, in float32. Each is a whole number that float64 holds. Zeros add nothing to it."""
    total = np.zeros(len(picked), np.uint64)
    for seed, x in enumerate(views[:2]):
        with np.errstate(over="ignore"):
            part = (x[picked] if sparse.issparse(x) else peek(x, picked, slice(2048))).astype(np.float32)
        if sparse.issparse(part):
            bits = sparse.csr_array((part.data.view(np.uint32), part.indices, part.indptr), part.shape)
        else:
            bits = part.view(np.uint32)
        total += bits.astype(np.uint64) @ np.random.default_rng(seed).integers(
            2**63, size=bits.shape[1], dtype=np.uint64
        )
    return (total >> 16).astype(float)


def has_copies(*parts: Rows) -> bool:
    """Whether one row in twenty repeats another. Unlike `originals`, this counts rows that are equal by chance."""
    digests = np.concatenate([row_digests(rows.views, spaced(rows.size, 5000)) for rows in parts])
    return len(np.unique(digests)) < (1 - _COPIED) * len(digests)


def originals(views: Sequence[Matrix]) -> np.ndarray | None:
    """A number for each row, which its copies share, if one row in twenty is a copy.

    Whole numbers may be equal by chance. So may rounded ones, but then more often in each view than in both.
    """
    size = views[0].shape[0]
    if not any((peek(x, spaced(size, 32)) % 1).any() for x in views):
        return None
    # If one row in twenty is a copy, a sample of this size holds 13 pairs on average.
    picked = np.random.default_rng(0).choice(size, min(size, int(16 * size**0.5)), replace=False)
    glimpse = [peek(x, picked, spaced(x.shape[1], 4)) for x in views]
    if len(np.unique(row_digests(glimpse, np.arange(len(picked))))) == len(picked):
        return None
    chunks = np.array_split(np.arange(size), size // 4096 + 1)
    digests = (np.concatenate([row_digests([x], rows) for rows in chunks]) for x in views)
    each = [np.unique(own, return_inverse=True)[1] for own in digests]
    numbers = np.unique(each[0] * size + each[-1], return_inverse=True)[1]
    copies, *alone = (size - 1 - codes.max() for codes in (numbers, *each))
    return numbers if copies > max(_COPIED * size, 0.9 * min(alone)) else None


def sketch(rows: Rows) -> np.ndarray:
    """The number of rows, and then some of their digests. There are none if rows repeat, as new ones then may."""
    digests = np.unique(row_digests(rows.views, picked := spaced(rows.size, SKETCH)))
    is_discrete = all(not sparse.issparse(x) and not (peek(x, picked[:8]) % 1).any() for x in rows.views[:2])
    digests = digests[:0] if is_discrete and len(digests) < len(picked) else digests
    return np.pad(np.r_[rows.size, digests], (0, SKETCH - len(digests)))


def share_seen(earlier: np.ndarray, views: Sequence[Matrix]) -> float:
    """Roughly, how many of these rows were among those of the sketch."""
    size, digests = float(earlier[0]), np.asarray(earlier[1:])
    new = row_digests(views, spaced(views[0].shape[0], 10_000))
    matches = np.isin(new, digests).sum()
    return matches / len(new) * size / np.count_nonzero(digests) if matches >= 3 else 0.0
