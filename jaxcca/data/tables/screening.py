"""Screening the matrices for columns and rows that would mislead a fit.

- A column that stands in two views gives a correlation of 1, and is an error.
- The dead columns of an embedding are left out. A network's weight decay can leave a few columns 1e-9 to 1e-33 times
  the size of the rest, and standardising would give them weights that turn any rounding into the whole score. A table's
  column in tiny units looks much the same, but it is not one of hundreds that say alike things.
- Rows that stand twice, or that a model has seen before, flatter a held-out score. They are found by their digests:
  hashes of their values.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Complex, Float, Int
from scipy import sparse, special

from jaxcca._core.arrays import namespace, to_host
from jaxcca._core.batch import Batch
from jaxcca._core.devices import peek
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix, Pair, RowNumbers, Vector
from jaxcca.data.tables.schema import Schema
from jaxcca.stats.covariances import column_correlations, nonzero, standardizer
from jaxcca.stats.whitening import residuals

SKETCH = 256  # rows whose digests a fitted model keeps
DIGESTED = 2048  # columns of a dense view that go into a digest, which bounds its cost

_MARKED_ROWS = 128  # on which all columns are compared at first
_MOST_SUSPECTS = 100  # pairs of columns that are then compared on every row
_VARIED = 10  # with fewer rows off its commonest value, a column may equal another by chance
_EXACT = 1 - 1e-9  # a correlation that is 1 but for rounding

LEAST_WIDTH = 128  # of an embedding. Among fewer columns, one in tiny units is more likely than a dead one
_FAINT = 1e-4  # of the typical column's spread. No live column of an embedding is so small
_ALIKE = 10  # the ratio within which nine in ten of an embedding's columns lie, in spread and in what they tell
_LEAST_STANDARD_ERRORS = 5  # of a correlation that shows a faint column to be alive
_SCREENED_ROWS = 64  # a column that varies much in so few rows is alive, and most do
_JUDGED_ROWS = 2000  # enough to see whether a faint column correlates with another input

_DIGESTED_AT_ONCE = 4096  # rows, which bounds the memory
_GLIMPSED_ROWS = 16  # times the root of the count. If one row in twenty is a copy, that many hold 13 pairs on average
_GLIMPSED_COLUMNS = 4  # enough to tell rows of measurements apart
_CHANCE = 0.01  # that rows which are equal by chance are taken for copies

_MOST_COMPARED = 10_000  # new rows that are looked for in a sketch
# Rows count as seen before only if the matches exceed those of chance by this many, and by this many standard errors.
_LEAST_MATCHES = 3
_STANDARD_ERRORS = 4


def spaced(size: int, count: int) -> RowNumbers:
    """Return at most `count` evenly spaced numbers from 0 to `size` - 1."""
    return np.linspace(0, size - 1, min(size, count)).astype(int)


def require_no_shared_column(schemas: Sequence[Schema], rows: Batch) -> None:
    """Stop if two views have a column in common, in any units.

    A whole view that repeats another, with no names for its columns, is taken as meant.
    """
    if rows.present is not None:
        rows = rows.take(np.flatnonzero(rows.present.all(1)))
    if rows.size < _VARIED:
        return
    samples = {}
    for view, (schema, x) in enumerate(zip(schemas, rows.views, strict=True)):
        if not (sparse.issparse(x) or schema.shape or schema.vocabulary):
            samples[view] = peek(x, spaced(rows.size, _MARKED_ROWS))
    marks = {view: _column_marks(sample) for view, sample in samples.items()}
    for i, j in itertools.combinations(samples, 2):
        if rows.given is None:
            _require_no_shared_labels(schemas, rows, (i, j))
        _, in_first, in_second = np.intersect1d(marks[i], marks[j], return_indices=True)
        suspects = samples[i][:, in_first]
        is_varied = (suspects != np.median(suspects, axis=0)).sum(0) >= _VARIED
        if not is_varied.any():
            continue
        is_whole_view = set(marks[i]) == set(marks[j])
        if schemas[i].columns or not is_whole_view:
            _require_different(schemas, rows, (i, j), in_first[is_varied], in_second[is_varied])


def _column_marks(sample: Float[np.ndarray, "rows columns"]) -> Complex[np.ndarray, " columns"]:
    """Return a number for each column that no shift or scaling changes: two random projections, rounded."""
    shifted = sample - sample[0].astype(float)
    shifted /= nonzero(abs(shifted).max(0))
    directions = np.random.default_rng(0).normal(size=(2, len(sample)))
    # Not by BLAS, whose threads would go on spinning and slow the fit.
    projections = abs(np.einsum("ij,jk", directions, shifted)).round(4)
    return projections[0] + 1j * projections[1]


def _require_different(
    schemas: Sequence[Schema], rows: Batch, pair: Pair, in_first: np.ndarray, in_second: np.ndarray
) -> None:
    """Compare some columns of one view with as many of another on every row, and stop at two that are the same."""
    i, j = pair
    x = peek(rows.views[i], slice(None), in_first[:_MOST_SUSPECTS])
    y = peek(rows.views[j], slice(None), in_second[:_MOST_SUSPECTS])
    if rows.given is not None and not sparse.issparse(rows.given):  # a column that Z determines does no harm
        z = to_host(rows.given)
        x = residuals(x - x.mean(0), z)
        y = residuals(y - y.mean(0), z)
    is_copy = abs(column_correlations(x, y)) > _EXACT
    if is_copy.any():
        first_name = schemas[i].names[in_first[is_copy.argmax()]]
        second_name = schemas[j].names[in_second[is_copy.argmax()]]
        raise _shared_column_error(first_name, schemas[i], second_name, schemas[j])


def _require_no_shared_labels(schemas: Sequence[Schema], rows: Batch, pair: Pair) -> None:
    """Stop if two views have columns of labels that divide the rows alike. Each indicator is too rare to show that."""
    i, j = pair
    columns = itertools.product(_partitions(schemas[i], rows.views[i]), _partitions(schemas[j], rows.views[j]))
    for (first_name, first), (second_name, second) in columns:
        if np.array_equal(first, second):
            raise _shared_column_error(first_name, schemas[i], second_name, schemas[j])


def _partitions(schema: Schema, x: Matrix) -> Iterator[tuple[str, RowNumbers]]:
    """Yield the name of each column of more than two levels, and for each row the first row that has its label."""
    if not schema.columns or not schema.levels:
        return
    for name, span in zip(schema.columns, schema.spans, strict=True):
        if len(span) > 2:
            codes = peek(x, slice(None), slice(span.start, span.stop)).argmax(1)
            _, first_rows, levels = np.unique(codes, return_index=True, return_inverse=True)
            yield name, first_rows[levels]


def _shared_column_error(first_name: str, first: Schema, second_name: str, second: Schema) -> InputError:
    return InputError(
        f"{first_name!r} of {first.name} and {second_name!r} of {second.name} are one column, which would give a "
        "correlation of 1; leave it out of one view, or if it is an id use set_index (--id)"
    )


def with_dead_columns(schemas: list[Schema], rows: Batch) -> list[Schema]:
    """Return the schemas of the views and any Z, with the dead columns added to those that are `empty`.

    A column is dead if it is faint, and does not stand out by what it tells of the other inputs.
    """
    if not any(map(_may_be_embedding, schemas)):
        return schemas
    if rows.present is not None:
        complete = np.flatnonzero(rows.present.all(1))
        if len(complete) > 1:
            rows = rows.take(complete)
    suspects = list(map(_faint_columns, schemas, rows.matrices))
    if not any(map(len, suspects)):
        return schemas

    picked = spaced(rows.size, _JUDGED_ROWS)
    samples = {}
    for number, x in enumerate(rows.matrices):
        if not sparse.issparse(x) and not schemas[number].shape:
            samples[number] = np.asarray(peek(x, picked), float)
    judged = list(schemas)
    for number, dead in enumerate(suspects):
        if not len(dead):
            continue
        others = [np.delete(x, suspects[other], axis=1) for other, x in samples.items() if other != number]
        if others:
            is_telling = stands_out(samples[number], np.hstack(others))
            dead = dead[~is_telling[dead]]
        if len(dead):
            empty = {*dead.tolist(), *(schemas[number].empty or ())}
            judged[number] = schemas[number]._replace(empty=sorted(empty))
    return judged


def _faint_columns(schema: Schema, x: Matrix) -> Int[np.ndarray, " faint"]:
    """Return the columns of an embedding that vary, but minutely beside the rest."""
    if sparse.issparse(x) or not _may_be_embedding(schema):
        return np.zeros(0, int)
    spreads = ranges(np.asarray(peek(x, spaced(len(x), _SCREENED_ROWS)), float))
    columns = np.flatnonzero(faint(spreads))
    if len(columns):  # they may vary more in the other rows
        spreads[columns] = ranges(np.asarray(peek(x, slice(None), columns), float))
    is_faint = faint(spreads) & (spreads > 0)
    return columns[is_faint[columns]]


def _may_be_embedding(schema: Schema) -> bool:
    """Say whether an input is many columns of numbers, which have no names or are merely numbered."""
    if schema.vocabulary or schema.levels or schema.shape or schema.layout or schema.width < LEAST_WIDTH:
        return False
    stems = {re.sub(r"\d", "", name) for name in schema.columns or ()}
    return len(stems) <= 1


def ranges(x: Dense) -> Vector:
    """Return each column's greatest value less its least."""
    return x.max(0) - x.min(0)


def faint(spreads: Vector) -> Vector:
    """Say of each column whether it is minute, in a wide view of which nine columns in ten have about one size."""
    xp = namespace(spreads)
    width = len(spreads)
    if width < LEAST_WIDTH:
        return xp.zeros(width, bool)
    tail = width // 20
    low, typical, high = xp.sort(spreads)[np.array([tail, width // 2, -1 - tail])]
    return (high < _ALIKE * low) & (spreads < _FAINT * typical)


def stands_out(x: Dense, others: Dense) -> Vector:
    """Say of each column of x whether it tells far more about some column of the `others` than most of x's do."""
    xp = namespace(x, others)
    correlations = standardizer(x)(x).T @ standardizer(others)(others) / len(x)
    squares = xp.square(correlations)
    usual = xp.sort(squares, axis=0)[-1 - len(squares) // 10]  # nine in ten are no higher
    by_chance = _LEAST_STANDARD_ERRORS**2 / len(x)
    return (squares > xp.maximum(_ALIKE * usual, by_chance)).any(1)


def without_faint(x: Dense) -> Dense:
    """Zero the faint columns of a view by itself. With no other view to judge by, only float32 tells an embedding."""
    if x.dtype != np.float32 or x.shape[1] < LEAST_WIDTH:
        return x
    with np.errstate(invalid="ignore"):
        return x * ~faint(ranges(x))


def row_digests(views: Sequence[Matrix], picked: RowNumbers, columns: int = DIGESTED) -> Float[np.ndarray, " picked"]:
    """Return a digest of each picked row of the first two views. Saved models hold these, so they must not change.

    It is a random combination of the bits of the row's values in float32. Zeros add nothing, so a sparse row has the
    digest of its dense form.
    """
    total = np.zeros(len(picked), np.uint64)
    for seed, x in enumerate(views[:2]):
        with np.errstate(over="ignore"):
            if sparse.issparse(x):
                part = x[picked].astype(np.float32)
                bits = sparse.csr_array((part.data.view(np.uint32), part.indices, part.indptr), part.shape)
            else:
                bits = peek(x, picked, slice(columns)).astype(np.float32).view(np.uint32)
        multipliers = np.random.default_rng(seed).integers(2**63, size=bits.shape[1], dtype=np.uint64)
        total += bits.astype(np.uint64) @ multipliers
    return (total >> 16).astype(float)  # float64 holds the 48 bits that are left exactly


def fingerprint(rows: Batch) -> np.ndarray:
    """Return digests of some rows of every input, by which to see that one has been changed in place."""
    picked = spaced(rows.size, SKETCH)
    return np.array([row_digests([x], picked) for x in rows.matrices])


def patterns(x: Matrix) -> Int[np.ndarray, " rows"]:
    """Return a number for each row, from 0, which equal rows share."""
    chunks = np.array_split(np.arange(x.shape[0]), x.shape[0] // _DIGESTED_AT_ONCE + 1)
    digests = np.concatenate([row_digests([x], chunk) for chunk in chunks])
    return np.unique(digests, return_inverse=True)[1]


def joint_patterns(first: np.ndarray, second: np.ndarray) -> Int[np.ndarray, " rows"]:
    """Return a number for each row, from 0, which rows share if they share both of two `patterns`."""
    return np.unique(first * len(first) + second, return_inverse=True)[1]


def originals(views: Sequence[Matrix]) -> Int[np.ndarray, " rows"] | None:
    """Return a number for each row of two views, which its copies share; or None if rows are equal only by chance.

    Rows that are equal in one view by chance mostly differ in the other, and copies never do. A sign test over the
    repeated rows of the more varied view tells which these are. It looks only at which rows are equal.
    """
    if not _sample_has_equal_rows(views):
        return None
    varied, other = sorted(map(patterns, views), key=np.max, reverse=True)
    both = joint_patterns(varied, other)
    sizes = np.bincount(varied)
    is_copy = (sizes[varied] > 1) & (np.bincount(both)[both] == sizes[varied])
    n_copied = len(np.unique(varied[is_copy]))
    n_repeated = int((sizes > 1).sum())
    # The chance that two rows agree in the other view, but at least the sign test's half.
    shares = np.bincount(other) / len(other)
    chance = np.clip(np.square(shares).sum(), 0.5, 1)
    if not n_copied or special.bdtrc(n_copied - 1, n_repeated, chance) > _CHANCE:
        return None
    return np.where(is_copy, both, len(both) + np.arange(len(both)))


def _sample_has_equal_rows(views: Sequence[Matrix]) -> bool:
    """Say whether any two rows of a small sample agree in a few columns. Most data sets need no more than this."""
    size = views[0].shape[0]
    count = min(size, int(_GLIMPSED_ROWS * size**0.5))
    picked = np.random.default_rng(0).choice(size, count, replace=False)
    sample = [
        x[picked] if sparse.issparse(x) else peek(x, picked, spaced(x.shape[1], _GLIMPSED_COLUMNS)) for x in views
    ]
    return len(np.unique(row_digests(sample, np.arange(count)))) < count


def sketch(rows: Batch) -> np.ndarray:
    """Return the number of rows, then the distinct digests of `SKETCH` of them, then zeros up to a fixed length."""
    digests = np.unique(row_digests(rows.views, spaced(rows.size, SKETCH)))
    return np.pad(np.r_[rows.size, digests], (0, SKETCH - len(digests)))


def share_seen(earlier: np.ndarray, views: Sequence[Matrix]) -> float:
    """Estimate the share of these rows that were among those of an `earlier` sketch.

    A common row would match by chance, so only those that occur once here count. Good and Turing's estimate says how
    many of those a new sample would match.
    """
    earlier_size = float(earlier[0])
    earlier_digests = np.trim_zeros(np.asarray(earlier[1:]), "b")
    picked = spaced(views[0].shape[0], _MOST_COMPARED)
    copies = originals([x[picked] for x in views])
    if copies is not None:
        _, first_of_each = np.unique(copies, return_index=True)
        picked = picked[first_of_each]
    digests, counts = np.unique(row_digests(views, picked), return_counts=True)
    n_matches = np.isin(digests[counts == 1], earlier_digests).sum()

    n_pairs = (counts == 2).sum()
    if copies is None and len(earlier_digests) < min(earlier_size, SKETCH):  # the sketch had equal rows too
        n_pairs += 1
    by_chance = 2 * n_pairs * len(earlier_digests) / len(picked)
    if n_matches < _LEAST_MATCHES + by_chance + _STANDARD_ERRORS * by_chance**0.5:
        return 0.0
    return (n_matches - by_chance) / len(picked) * earlier_size / len(earlier_digests)
