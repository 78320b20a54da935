"""Checks that turn what users pass (arrays, sparse matrices, data frames, sentences) into matrices."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import all_finite, as_array, astype, is_torch, is_traced
from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Matrix
from jaxcca.data import annotated, categories, cells, ids, order, text
from jaxcca.data.files import suspects
from jaxcca.data.preparation import Kind, Preparation
from jaxcca.encoders.layout import Layout, flatten, is_tree, outline
from jaxcca.stats.affine import as_csr

_LONGEST_TEXT = 10**6


class Schema(NamedTuple):
    """What an input looked like in `fit`, so that later rows are read the same way."""

    name: str
    width: int
    columns: list[str] | None = None
    vocabulary: tuple[text.Block, ...] | None = None
    levels: list[list[str] | None] | None = None  # of each column that holds labels
    shape: tuple[int, ...] | None = None  # of a row that has several axes, such as an image; matrices hold it flat
    title: str | None = None  # the user's name for the view
    empty: list[int] | None = None  # the matrix's columns that had no values, or were an embedding's dead ones
    means: list[float] | None = None  # of the matrix's columns, if they fill gaps
    layout: Layout | None = None  # of a view that is a pytree
    preparation: Preparation | None = None
    ids: list[str] | None = None  # the headings of the columns that named the rows
    encoder: str | None = None  # the name of the network that made these features of photographs

    def __hash__(self) -> int:  # jit hashes the schemas of a Fitted
        return hash((self.name, self.width))

    @property
    def is_tokens(self) -> bool:
        return self.vocabulary is not None and self.vocabulary[0].analyzer == "tokens"

    @property
    def is_labels(self) -> bool:
        """One column of them."""
        return len(self.levels or ()) == 1

    @property
    def spans(self) -> list[range]:
        """The columns of the matrix for each of the user's. Labels take one for each level."""
        edges = np.cumsum([0, *(len(own or "1") for own in self.levels or [None] * self.width)]).tolist()
        return list(map(range, edges, edges[1:]))

    @property
    def names(self) -> list[str]:
        """Of the matrix's columns."""
        levels = self.levels or [None] * self.width
        if len(levels) == 1 and levels[0]:
            return levels[0]
        each = zip(self.columns or [f"column {j + 1}" for j in range(len(levels))], levels, strict=True)
        return [label for name, own in each for label in [f"{name}={level}" for level in own or ()] or [name]]

    def numbers(self) -> dict[int, str]:
        """The name of each column of the matrix that holds the user's numbers."""
        levels = self.levels or [None] * self.width
        each = zip(self.spans, self.columns or map(str, range(len(levels))), levels, strict=True)
        return {span.start: name for span, name, own in each if not own}

    def position(self, column: str | int, setting: str) -> int:
        """In the matrix, of a column of numbers that a setting names."""
        names, numbers = self.columns or [], {} if self.vocabulary else self.numbers()
        index = names.index(column) if column in names else column
        if index not in range(len(self.spans)) or self.spans[int(index)].start not in numbers:
            raise InputError(
                f"{setting} names {column!r}, which is not a column of numbers in {self.name}; "
                f"use some of {list(numbers.values())[:10]}, or positions from 0"
            )
        return self.spans[int(index)].start

    def describe(self) -> str:
        """The first few columns, and how many levels those with labels have."""
        if self.vocabulary or not (self.columns or self.levels):
            return "text" if self.vocabulary else f"{self.width:,} column(s)"
        levels = self.levels or [None] * self.width
        names = self.columns or [f"column {j + 1}" for j in range(len(levels))]
        names = [f"{name} ({len(own)} levels)" if own else name for name, own in zip(names, levels, strict=True)]
        return ", ".join(names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8)

    def require_flat(self) -> None:
        if self.layout:
            raise InputError(f"{self.name} is a pytree, which needs a deep model with your own encoder; pass an array")
        if self.shape:
            raise InputError(
                f"a row of {self.name} has shape {self.shape}; reshape it to rows × columns, one sample a row"
            )

    def unflatten(self, x: Any) -> Any:
        return x.reshape(x.shape[0], *self.shape) if self.shape else x

    def new_levels(self, x: Any) -> dict[str, np.ndarray]:
        return categories.new_levels(self._by_name(x), self.levels) if self.levels else {}

    def read(self, x: Any, allows_new: bool = False) -> Matrix:
        if self.layout:
            return self._read_tree(x)
        x = annotated.in_memory(x)
        if is_pandas(x):
            suspects.require_measurements(self._by_name(x), self.name, is_whole=False)
        if self.levels is not None:
            if is_traced(x):
                raise InputError(
                    f"{self.name} was fitted on labels, which cannot be traced; keep it out of the arguments of jit, "
                    "or fit on indicator columns"
                )
            indicators = categories.encode(self._by_name(x), self.levels, self.name, allows_new)
            return self.whole(_flat_numbers(indicators, self.name)[0])
        found = sentences(x, self.name)
        if self.vocabulary is not None:
            if found is None:
                raise InputError(f"{self.name} was fitted on text; pass a list of sentences")
            return (text.token_rows if self.is_tokens else text.features)(found, self.vocabulary, self.name)
        if found is not None:
            raise InputError(f"{self.name} was fitted on numbers, but got text; pass {self.width} numeric columns")
        matrix, shape = _flat_numbers(self._by_name(x), self.name)
        if shape != self.shape:
            raise InputError(
                f"a row of {self.name} has shape {shape or matrix.shape[1:]}, but had {self.shape or (self.width,)} "
                "in fit; reshape it, and check view="
            )
        if matrix.shape[1] != self.width:
            raise InputError(
                f"{self.name} has {matrix.shape[1]} columns, but had {self.width} in fit; "
                "pass the same columns, and check view="
            )
        return self.prepared(self.whole(matrix))

    def with_preparation(self, kind: Kind | None, matrix: Matrix) -> "Schema":
        """Learn that from the training rows."""
        if kind and (self.vocabulary or self.levels or self.shape):
            raise InputError(f'prepare="{kind}" is for rows × columns of numbers; give None for {self.name}')
        return self._replace(preparation=Preparation.of(kind, matrix, self.name)) if kind else self

    def prepared(self, matrix: Matrix) -> Matrix:
        return self.preparation(matrix, self.name) if self.preparation else matrix

    def padded_like(self, x: Any) -> "Schema":
        """For a pytree whose parts may have other lengths than they had in `fit`."""
        matrix, layout = flatten(x, self.name) if self.layout else (x, None)
        if not self.layout or not layout or layout == self.layout or outline(layout) != outline(self.layout):
            return self
        return self._replace(width=matrix.shape[1], shape=matrix.shape[1:], layout=layout)

    def _read_tree(self, x: Any) -> Matrix:
        assert self.layout
        matrix, layout = flatten(x, self.name)
        if not layout or outline(layout) != outline(self.layout):
            raise InputError(f"{self.name} was fitted on a pytree of {outline(self.layout)}; pass the same parts")
        if layout != self.layout:
            raise InputError(f"the parts of {self.name} have other lengths than the training rows'; pad them alike")
        return self.whole(matrix)

    def whole(self, matrix: Matrix) -> Matrix:
        """With no gaps."""
        if (self.empty or self.means) and not sparse.issparse(matrix):
            is_empty = np.isin(np.arange(self.width), self.empty or ())
            matrix = cells.filled(matrix, is_empty, self.means and np.array(self.means))
        if not is_traced(matrix):
            _require_finite(matrix, self)
        return matrix

    def as_rows(self, x: Any) -> tuple[Any, bool]:
        """Wrap a lone sentence or row as a batch of one, and say whether it was lone."""
        if isinstance(x, str):
            return [x], True
        if self.layout:
            return x, False
        if self.shape and _ndim(x) == len(self.shape) and np.shape(x) == self.shape:
            return (x[None] if hasattr(x, "shape") else [x]), True
        if self.levels is not None and _ndim(x) == 1 and len(self.levels) > 1:
            return (x.to_frame().T if is_pandas(x) else [x]), True
        if self.vocabulary or self.levels or _ndim(x) != 1 or self.width == 1 or np.shape(x)[0] != self.width:
            return x, False
        if is_pandas(x):
            return x.to_frame().T.infer_objects(), True
        return (x.reshape(1, -1) if hasattr(x, "reshape") else [x]), True

    def _by_name(self, x: Any) -> Any:
        names = _column_names(x)
        if names is None or self.columns is None or names == self.columns:
            return x
        places = {name: place for place, name in enumerate(names)}
        if missing := [name for name in self.columns if name not in places]:
            raise InputError(f"{self.name} lacks the columns {missing[:5]} that it had in fit; check view=")
        if len(places) < len(names) or len(set(self.columns)) < len(self.columns):
            raise InputError(f"{self.name} repeats a column name; put the columns as they were in fit")
        wanted = [places[name] for name in self.columns]
        return x[:, wanted] if sparse.issparse(x) else x.iloc[:, wanted]


def learn(
    x: Any,
    name: str,
    settings: text.TextFeatures | None,
    fill: bool = False,
    lists: bool = False,
    finds_words: bool = True,
    keeps_rare: bool = False,
) -> tuple[Schema, Matrix]:
    """Read an input for the first time. With no `settings`, sentences become rows of word numbers.

    A name such as "chunk 0 of Z" says that more rows are to come. Gaps are errors, unless they are to `fill`.
    With `lists`, short strings are labels.
    """
    is_given, columns = name.endswith("Z"), _column_names(x)
    if is_tree(x):
        if is_given:
            raise InputError(f"{name} is a {type(x).__name__}; only a view can be a pytree, so pass an array")
        matrix, layout = flatten(x, name)
        schema = Schema(name, matrix.shape[1], shape=matrix.shape[1:], layout=layout)
        return schema, schema.whole(matrix)
    if is_pandas(x):
        suspects.require_measurements(x, name)
    levels = categories.learn(x, name, name != "Z", lists) if is_given else categories.of_view(x, name, lists)
    if not levels and (found := sentences(x, name)) is not None:
        vocabulary, matrix = (
            text.learn(found, settings, name, finds_words, keeps_rare)
            if settings
            else text.learn_tokens(found, name, finds_words, keeps_rare)
        )
        return Schema(name, matrix.shape[1], vocabulary=vocabulary), matrix
    matrix, shape = _flat_numbers(categories.encode(x, levels, name) if levels else x, name)
    schema = Schema(name, matrix.shape[1], columns, levels=levels, shape=shape)
    empty, means = (None, None) if is_traced(matrix) else cells.learn(matrix, fill and not is_given)
    if is_given and empty:
        raise InputError(
            f"{schema.names[empty[0]]!r} of Z has no values, so its effect cannot be removed; fill it in, or leave it "
            "out (--columns-z)"
        )
    if empty:
        first = repr(schema.names[empty[0]]) if columns else f"column {empty[0]}"
        warn(f"{len(empty)} column(s) of {name} have no values, and are left out, first {first}")
    if means and (count := np.isnan(np.delete(np.asarray(matrix), empty or [], 1)).any(1).sum()):
        warn(f"{count} of {len(matrix)} rows of {name} have missing values, and were filled with their column's mean")
    schema = schema._replace(empty=empty, means=means)
    return schema, schema.whole(matrix)


def paired(inputs: Mapping[str, Any]) -> list[Any]:
    """The inputs with their rows matched: data frames by ids that they share or by index, the rest by position.

    AnnData is matched as a frame is, and comes back in memory.
    """
    each = zip(inputs.values(), matched_rows(inputs), strict=True)
    return [annotated.take(x, rows.to_numpy()) if annotated.is_annotated(x) else rows for x, rows in each]


def matched_rows(inputs: Mapping[str, Any]) -> list[Any]:
    """As `paired`, but AnnData is not read. A series of its row numbers takes its place."""
    inputs = {name: annotated.positions(x) if annotated.is_annotated(x) else x for name, x in inputs.items()}
    inputs = {name: as_array(x) if is_torch(x) else x for name, x in inputs.items()}
    counts = {name: _count_rows(x, name) for name, x in inputs.items()}
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the row counts differ: {listing}; row i of each must be the same sample")
    tables = {name: x for name, x in inputs.items() if is_pandas(x)}
    if not tables:
        return list(inputs.values())
    tables |= ids.without_shared_ids({name: x for name, x in tables.items() if x.ndim == 2})
    first, *others = (x.index for x in tables.values())
    if not all(map(first.equals, others)):
        if len(tables) < len(inputs):
            raise InputError(
                f"the row indexes of {' and '.join(tables)} differ, and the other inputs have none; give every input "
                "the same unique labels, or pass .to_numpy() to pair rows by position"
            )
        index, places = ids.aligned([first, *others], hint="pass .to_numpy() to ignore the indexes, or ")
        tables = {name: x.iloc[rows].set_axis(index) for (name, x), rows in zip(tables.items(), places, strict=True)}
    order.require_same_order({name: x for name, x in tables.items() if x.ndim == 2})
    return list((dict(inputs) | tables).values())


def is_strings(x: Any) -> bool:
    flat = isinstance(x, list | tuple) or (_ndim(x) == 1 and getattr(x.dtype, "kind", "") in tuple("OUT"))
    return flat and any(isinstance(item, str) for item in x)


def sentences(x: Any, name: str) -> list[str] | None:
    """The input as a list of strings, or None if it is not text."""
    if not is_strings(x):
        return None
    for row, item in enumerate(x):
        if not isinstance(item, str):
            raise InputError(f"{name} mixes text with {item!r}, in row {row}; give only sentences or only numbers")
        if len(item) > _LONGEST_TEXT:
            raise InputError(f"{name} has over {_LONGEST_TEXT:,} characters in row {row}; split it into passages")
    if all(categories.is_number(item) for item in x):
        raise InputError(f"{name} holds numbers written as text; convert them, as with .astype(float)")
    return list(x)


def is_pandas(x: Any) -> bool:
    pandas = sys.modules.get("pandas")  # slow to import, and loaded already if x came from it
    return pandas is not None and isinstance(x, pandas.DataFrame | pandas.Series)


def _column_names(x: Any) -> list[str] | None:
    columns = getattr(x, "columns", None)
    return None if columns is None else list(map(str, columns.tolist() if hasattr(columns, "tolist") else columns))


def _ndim(x: Any) -> int | None:
    if isinstance(x, list | tuple):
        return 1 + np.ndim(x[0]) if x else 1
    return getattr(x, "ndim", None)


def _count_rows(x: Any, name: str) -> int:
    x = flatten(x, name)[0]
    shape = (len(x),) if isinstance(x, list | tuple) else getattr(x, "shape", ())
    if not shape:
        raise InputError(f"{name} is a {type(x).__name__}; pass an array, a data frame or a list of sentences")
    if not shape[0]:
        raise InputError(f"{name} has no rows; pass at least one")
    return shape[0]


def _flat_numbers(x: Any, name: str) -> tuple[Matrix, tuple[int, ...] | None]:
    """A float32 or float64 matrix, dense or CSR; and the shape of a row, if it has several axes."""
    columns = _column_names(x)
    array = x if sparse.issparse(x) or isinstance(x, jax.Array) else _dense(x, name, columns)
    if not (width := math.prod(array.shape[1:])):
        raise InputError(f"{name} has shape {array.shape}; reshape it to rows × columns, one sample a row")
    if array.dtype.kind in "cmM":
        raise InputError(f"{name} holds {array.dtype} values; convert them to real numbers")
    matrix = array if array.ndim == 2 else array.reshape(array.shape[0], width)
    if matrix.dtype not in (np.float32, np.float64):  # pixels are many, and exact in float32
        matrix = astype(matrix, np.float32 if array.ndim > 2 and matrix.dtype.itemsize <= 2 else np.float64)
    if sparse.issparse(matrix):
        matrix = as_csr(matrix)
    return matrix, tuple(array.shape[1:]) if array.ndim > 2 else None


def _dense(x: Any, name: str, columns: list[str] | None) -> np.ndarray:
    if is_pandas(x):
        for column, dtype in zip(columns or [x.name], x.dtypes if x.ndim == 2 else [x.dtype], strict=True):
            if dtype.kind in "cmM":
                raise InputError(f"{name}, column {column!r}, holds {dtype} values; convert them to numbers")
        x = x.to_numpy(na_value=np.nan) if x.isna().any(axis=None) else x.to_numpy()
    try:
        array = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else as_array(x)
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length; give each the same columns") from error
    if array.dtype.kind in "OUST":
        for position, item in np.ndenumerate(array):
            if item is not None and not categories.is_number(item):
                column = position[-1] if array.ndim > 1 else 0
                raise InputError(
                    f"{name} holds {item!r} in row {position[0]}, column {columns[column] if columns else column!r}; "
                    "for ids use set_index; or else drop that column, or code it as numbers, as with pandas.get_dummies"
                )
    return array


def _require_finite(matrix: Matrix, schema: Schema) -> None:
    if all_finite(matrix.data if sparse.issparse(matrix) else matrix):
        return
    matrix = jax.device_get(matrix)
    first = np.argmin(np.isfinite(matrix.data if sparse.issparse(matrix) else matrix))
    if sparse.issparse(matrix):
        row, column = np.searchsorted(matrix.indptr, first, side="right") - 1, matrix.indices[first]
    else:
        row, column = np.unravel_index(first, matrix.shape)
    is_gap, name = np.isnan(matrix[row, column]), f" ({schema.names[column]!r})" if schema.columns else ""
    ways = (
        '"drop", since a mean in its place would leave its effect in' if schema.name[-1] == "Z" else '"mean" or "drop"'
    )
    raise InputError(
        f"{schema.name} holds {'NaN' if is_gap else 'infinity'} in row {row}, column {column}{name}, counting from 0; "
        "fill it in, or drop that row everywhere" + f", as fit does with missing={ways}" * bool(is_gap)
    )
