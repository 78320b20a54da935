"""Columns that stand in two views, rows that stand twice, and rows that a model has seen before."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse, special

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.devices import peek
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca.data.schema import Schema
from jaxcca.stats.sums import correlation, nonzero
from jaxcca.stats.whitening import residuals

SKETCH = 256  # rows whose digests a fitted model keeps
DIGESTED = 2048  # columns of a dense view
_CHANCE = 0.01  # that rows which are equal by chance are taken for copies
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


def row_digests(views: Sequence[Matrix], picked: np.ndarray, columns: int = DIGESTED) -> np.ndarray:
    """Of the first two views, in float32. Each is a whole number that float64 holds. Zeros add nothing to it."""
    total = np.zeros(len(picked), np.uint64)
    for seed, x in enumerate(views[:2]):
        with np.errstate(over="ignore"):
            part = (x[picked] if sparse.issparse(x) else peek(x, picked, slice(columns))).astype(np.float32)
        if sparse.issparse(part):
            bits = sparse.csr_array((part.data.view(np.uint32), part.indices, part.indptr), part.shape)
        else:
            bits = part.view(np.uint32)
        total += bits.astype(np.uint64) @ np.random.default_rng(seed).integers(
            2**63, size=bits.shape[1], dtype=np.uint64
        )
    return (total >> 16).astype(float)


def fingerprint(rows: Rows) -> np.ndarray:
    """Return digests of some rows of every input, by which to see that one has been changed in place."""
    picked = spaced(rows.size, SKETCH)
    return np.array([row_digests([x], picked) for x in rows.matrices])


def patterns(x: Matrix) -> np.ndarray:
    """Return a number for each row, from 0, which equal rows share."""
    chunks = np.array_split(np.arange(x.shape[0]), x.shape[0] // 4096 + 1)
    return np.unique(np.concatenate([row_digests([x], rows) for rows in chunks]), return_inverse=True)[1]


def joint_patterns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * len(first) + second, return_inverse=True)[1]


def originals(views: Sequence[Matrix]) -> np.ndarray | None:
    """Return a number for each row, which its copies share; or None if rows are equal only by chance.

    Rows that are equal in one view by chance mostly differ in the other, and copies never do. A sign test over the
    repeated rows of the more varied view tells which these are. It looks only at which rows are equal.
    """
    # If one row in twenty is a copy, a sample of this size holds 13 pairs on average.
    size = views[0].shape[0]
    picked = np.random.default_rng(0).choice(size, min(size, int(16 * size**0.5)), replace=False)
    glimpse = [x[picked] if sparse.issparse(x) else peek(x, picked, spaced(x.shape[1], 4)) for x in views]
    if len(np.unique(row_digests(glimpse, np.arange(len(picked))))) == len(picked):
        return None
    varied, other = sorted(map(patterns, views), key=lambda numbers: -numbers.max())
    sizes = np.bincount(varied)
    both = joint_patterns(varied, other)
    is_copy = (sizes[varied] > 1) & (np.bincount(both)[both] == sizes[varied])
    copied, repeated = len(np.unique(varied[is_copy])), int((sizes > 1).sum())
    chance = max(np.square(np.bincount(other) / len(other)).sum(), 0.5)
    if not copied or special.bdtrc(copied - 1, repeated, min(chance, 1)) > _CHANCE:
        return None
    return np.where(is_copy, both, len(both) + np.arange(len(both)))


def sketch(rows: Rows) -> np.ndarray:
    """Return the number of rows, and then the distinct digests of some of them."""
    digests = np.unique(row_digests(rows.views, spaced(rows.size, SKETCH)))
    return np.pad(np.r_[rows.size, digests], (0, SKETCH - len(digests)))


def share_seen(earlier: np.ndarray, views: Sequence[Matrix]) -> float:
    """Estimate the share of these rows that were among those of the sketch.

    A common row would match by chance, so only those that occur once here count. Good and Turing's estimate says how
    many of those a new sample would match.
    """
    size, digests = float(earlier[0]), np.trim_zeros(np.asarray(earlier[1:]), "b")
    picked = spaced(views[0].shape[0], 10_000)
    if (copies := originals([x[picked] for x in views])) is not None:
        picked = picked[np.unique(copies, return_index=True)[1]]
    new, counts = np.unique(row_digests(views, picked), return_counts=True)
    matches = np.isin(new[counts == 1], digests).sum()
    pairs = (counts == 2).sum() + (copies is None and len(digests) < min(size, SKETCH))
    chance = 2 * pairs * len(digests) / len(picked)
    if matches < 3 + chance + 4 * chance**0.5:
        return 0.0
    return (matches - chance) / len(picked) * size / len(digests)
