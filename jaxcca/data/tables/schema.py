"""How one input becomes a matrix. `learn_schema` reads it for the first time, and `Schema.read` ever after.

The user's columns and the matrix's columns differ where there are labels: a column of labels becomes one indicator
column for each level. Text becomes a column for each n-gram, and images and pytrees are flattened.
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import all_finite, formula, is_traced, namespace, on_device
from jaxcca._core.batch import Layout, flatten, is_tree, outline
from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca.data.files.suspects import require_measurements
from jaxcca.data.tables import forms, labels
from jaxcca.data.tables.labels import Levels
from jaxcca.data.tables.preparation import Kind, Preparation
from jaxcca.data.text.vocabulary import Block, TextFeatures, learn_ngrams, learn_tokens, tf_idf_rows, token_rows

_DESCRIBED_COLUMNS = 8  # as many as fit in the title of a summary


class Schema(NamedTuple):
    """What an input looked like in `fit`, so that later rows are read the same way. The fields are saved by name.

    Attributes:
        name: What errors call the input, such as "view 0" or "Z".
        width: The number of the matrix's columns.
        columns: The names of the user's columns, if they had any.
        vocabulary: The words and n-grams of an input that is text.
        levels: For each of the user's columns, its levels, or None if it holds numbers. None if no column has labels.
        shape: The shape of a row that has several axes, such as an image. The matrix holds it flat.
        title: The user's name for the view.
        empty: The matrix's columns that had no values, or were an embedding's dead ones. They are read as 0.
        means: The mean of each of the matrix's columns, if those fill gaps.
        layout: How to rebuild a view that is a pytree.
        preparation: What `prepare=` does to the matrix.
        ids: The headings of the columns that named the rows.
        encoder: The name of the network that made these features of photographs.
    """

    name: str
    width: int
    columns: list[str] | None = None
    vocabulary: tuple[Block, ...] | None = None
    levels: Levels | None = None
    shape: tuple[int, ...] | None = None
    title: str | None = None
    empty: list[int] | None = None
    means: list[float] | None = None
    layout: Layout | None = None
    preparation: Preparation | None = None
    ids: list[str] | None = None
    encoder: str | None = None

    def __hash__(self) -> int:  # jit hashes the schemas of a Fitted
        return hash((self.name, self.width))

    @property
    def is_tokens(self) -> bool:
        """Whether the input is text that is read as rows of word numbers."""
        return self.vocabulary is not None and self.vocabulary[0].analyzer == "tokens"

    @property
    def is_labels(self) -> bool:
        """Whether the input is a single column of labels."""
        return self.levels is not None and len(self.levels) == 1

    @property
    def spans(self) -> list[range]:
        """The matrix's columns for each of the user's."""
        widths = [len(levels) if levels else 1 for levels in self._column_levels]
        edges = list(itertools.accumulate(widths, initial=0))
        return list(map(range, edges, edges[1:]))

    @property
    def names(self) -> list[str]:
        """The names of the matrix's columns. An indicator is "column=level", or the level alone if `is_labels`."""
        names = []
        for name, levels in zip(self._column_names, self._column_levels, strict=True):
            if not levels:
                names.append(name)
            elif self.is_labels:
                names += levels
            else:
                names += [f"{name}={level}" for level in levels]
        return names

    @property
    def _column_levels(self) -> Levels:
        return self.levels or [None] * self.width

    @property
    def _column_names(self) -> list[str]:
        return self.columns or [f"column {j + 1}" for j in range(len(self._column_levels))]

    def numbers(self) -> dict[int, str]:
        """Return the position in the matrix, and the name, of each of the user's columns that holds numbers."""
        names = self.columns or map(str, range(len(self._column_levels)))
        columns = zip(self.spans, names, self._column_levels, strict=True)
        return {span.start: name for span, name, levels in columns if not levels}

    def position(self, column: str | int, setting: str) -> int:
        """Return the position in the matrix of a column of numbers, which a `setting` gives by name or by position."""
        numbers = {} if self.vocabulary else self.numbers()
        spans = self.spans
        index = self.columns.index(column) if self.columns and column in self.columns else column
        if index not in range(len(spans)) or spans[int(index)].start not in numbers:
            raise InputError(
                f"{setting} names {column!r}, which is not a column of numbers in {self.name}; "
                f"use some of {list(numbers.values())[:10]}, or positions from 0"
            )
        return spans[int(index)].start

    def describe(self) -> str:
        """Return a phrase that names the first few columns, and says how many levels those with labels have."""
        if self.vocabulary:
            return "text"
        if not self.columns and not self.levels:
            return f"{self.width:,} column(s)"
        columns = zip(self._column_names, self._column_levels, strict=True)
        names = [f"{name} ({len(levels)} levels)" if levels else name for name, levels in columns]
        phrase = ", ".join(names[:_DESCRIBED_COLUMNS])
        if len(names) > _DESCRIBED_COLUMNS:
            phrase += f" and {len(names) - _DESCRIBED_COLUMNS:,} more"
        return phrase

    def require_flat(self) -> None:
        """Stop unless the input is plain rows × columns, as a linear model needs."""
        if self.layout:
            raise InputError(f"{self.name} is a pytree, which needs a deep model with your own encoder; pass an array")
        if self.shape:
            raise InputError(
                f"a row of {self.name} has shape {self.shape}; reshape it to rows × columns, one sample a row"
            )

    def unflatten(self, x: Any) -> Any:
        """Give each row of a matrix the shape that the user's rows had."""
        return x.reshape(x.shape[0], *self.shape) if self.shape else x

    def new_levels(self, x: Any) -> dict[str, np.ndarray]:
        """Return a phrase for each label of x that `fit` did not see, with a mask of its rows."""
        return labels.new_levels(self._with_fitted_columns(x), self.levels) if self.levels else {}

    def with_preparation(self, kind: Kind | None, matrix: Matrix) -> "Schema":
        """Return the schema with a preparation of this kind, learned from the training rows."""
        if kind is None:
            return self
        if self.vocabulary or self.levels or self.shape:
            raise InputError(f'prepare="{kind}" is for rows × columns of numbers; give None for {self.name}')
        return self._replace(preparation=Preparation.of(kind, matrix, self.name))

    def padded_like(self, x: Any) -> "Schema":
        """Return the schema for x, if it is a pytree whose parts have other lengths than in `fit`; else this schema."""
        if not self.layout:
            return self
        matrix, layout = flatten(x, self.name)
        if not layout or layout == self.layout or outline(layout) != outline(self.layout):
            return self
        return self._replace(width=matrix.shape[1], shape=matrix.shape[1:], layout=layout)

    def as_rows(self, x: Any) -> tuple[Any, bool]:
        """Wrap a lone sentence or row as a batch of one, and say whether it was lone."""
        if not self._is_lone_row(x):
            return x, False
        if forms.is_pandas(x) and x.ndim == 1:
            row = x.to_frame().T
            return (row if self.levels else row.infer_objects()), True
        if hasattr(x, "reshape") and not isinstance(x, str):
            return x.reshape(1, *x.shape), True
        return [x], True

    def _is_lone_row(self, x: Any) -> bool:
        """Say whether x is one row of this input, passed without an axis for the rows."""
        if isinstance(x, str):
            return True
        if self.layout or self.vocabulary:
            return False
        if self.shape and forms.ndim(x) == len(self.shape):
            return np.shape(x) == self.shape
        if forms.ndim(x) != 1:
            return False
        # If the input has a single column, then a vector is that column.
        if self.levels:
            return len(self.levels) > 1
        return self.width > 1 and np.shape(x)[0] == self.width

    def read(self, x: Any, allows_new: bool = False) -> Matrix:
        """Return later rows as a checked matrix. With `allows_new`, a label that `fit` did not see has no indicator."""
        if self.layout:
            return self._read_tree(x, self.layout)
        x = forms.without_anndata(x)
        if forms.is_pandas(x):
            require_measurements(self._with_fitted_columns(x), self.name, is_whole=False)
        if self.levels is not None:
            return self._read_labels(x, self.levels, allows_new)
        sentences = forms.as_sentences(x, self.name)
        if self.vocabulary is not None:
            if sentences is None:
                raise InputError(f"{self.name} was fitted on text; pass a list of sentences")
            read_text = token_rows if self.is_tokens else tf_idf_rows
            return read_text(sentences, self.vocabulary, self.name)
        if sentences is not None:
            raise InputError(f"{self.name} was fitted on numbers, but got text; pass {self.width} numeric columns")
        return self._read_numbers(x)

    def _read_tree(self, x: Any, fitted_layout: Layout) -> Matrix:
        """Return a pytree's leaves side by side. Raise `InputError` unless they are laid out as in the fit."""
        matrix, layout = flatten(x, self.name)
        if not layout or outline(layout) != outline(fitted_layout):
            raise InputError(f"{self.name} was fitted on a pytree of {outline(fitted_layout)}; pass the same parts")
        if layout != fitted_layout:
            raise InputError(f"the parts of {self.name} have other lengths than the training rows'; pad them alike")
        return self.without_gaps(matrix)

    def _read_labels(self, x: Any, levels: Levels, allows_new: bool) -> Matrix:
        """Return the input with its labels as indicators of the fitted `levels`."""
        if is_traced(x):
            raise InputError(
                f"{self.name} was fitted on labels, which cannot be traced; keep it out of the arguments of jit, "
                "or fit on indicator columns"
            )
        indicators = labels.as_indicators(self._with_fitted_columns(x), levels, self.name, allows_new)
        matrix, _ = forms.as_floats(indicators, self.name)
        return self.without_gaps(matrix)

    def _read_numbers(self, x: Any) -> Matrix:
        """Return the input as a prepared matrix. Raise `InputError` unless its rows have the fitted shape."""
        matrix, shape = forms.as_floats(self._with_fitted_columns(x), self.name)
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
        return self.prepared(self.without_gaps(matrix))

    def prepared(self, matrix: Matrix) -> Matrix:
        """Return the matrix after any `preparation`."""
        return self.preparation(matrix, self.name) if self.preparation else matrix

    def without_gaps(self, matrix: Matrix) -> Matrix:
        """Zero the `empty` columns, and fill other gaps with any `means`. Stop if a NaN or an infinity is left."""
        if (self.empty or self.means) and not sparse.issparse(matrix):
            is_empty = np.isin(np.arange(self.width), self.empty or ())
            means = None if self.means is None else np.array(self.means)
            matrix = _filled(matrix, is_empty, means)
        if not is_traced(matrix):
            _require_finite(matrix, self)
        return matrix

    def _with_fitted_columns(self, x: Any) -> Any:
        """Pick the columns that `fit` saw, in their order, if they had names then and have names now."""
        names = forms.column_names(x)
        if names is None or self.columns is None or names == self.columns:
            return x
        places = {name: place for place, name in enumerate(names)}
        lacking = [name for name in self.columns if name not in places]
        if lacking:
            raise InputError(f"{self.name} lacks the columns {lacking[:5]} that it had in fit; check view=")
        if len(places) < len(names) or len(set(self.columns)) < len(self.columns):
            raise InputError(f"{self.name} repeats a column name; put the columns as they were in fit")
        wanted = [places[name] for name in self.columns]
        return x[:, wanted] if sparse.issparse(x) else x.iloc[:, wanted]


def learn_schema(
    x: Any,
    name: str,
    features: TextFeatures | None,
    *,
    fills_gaps: bool = False,
    prefers_labels: bool = False,
    finds_words: bool = True,
    keeps_rare: bool = False,
) -> tuple[Schema, Matrix]:
    """Read an input for the first time, and return its schema and its matrix.

    Args:
        x: The input, in any form but AnnData.
        name: Such as "view 0" or "Z". A name such as "chunk 0 of Z" says that more rows are to come.
        features: How sentences become rows of tf-idf. With None, they become rows of word numbers.
        fills_gaps: Whether a gap in a view gets its column's mean. Otherwise it is an error, as it always is in Z.
        prefers_labels: Whether a list of short strings is labels, and not sentences.
        finds_words: As in `learn_ngrams`.
        keeps_rare: As in `learn_ngrams`.
    """
    is_given = name.endswith("Z")
    if is_tree(x):
        if is_given:
            raise InputError(f"{name} is a {type(x).__name__}; only a view can be a pytree, so pass an array")
        matrix, layout = flatten(x, name)
        schema = Schema(name, matrix.shape[1], shape=matrix.shape[1:], layout=layout)
        return schema, schema.without_gaps(matrix)
    if forms.is_pandas(x):
        require_measurements(x, name)

    if not forms.may_hold_labels(x):
        levels = None
    elif is_given:
        levels = labels.levels_of_given(x, name, partial=name != "Z", names=prefers_labels)
    else:
        levels = labels.levels_of_view(x, name, prefers_labels)

    sentences = None if levels else forms.as_sentences(x, name)
    if sentences is not None:
        if features is None:
            vocabulary, matrix = learn_tokens(sentences, name, finds_words, keeps_rare)
        else:
            vocabulary, matrix = learn_ngrams(sentences, features, name, finds_words, keeps_rare)
        return Schema(name, matrix.shape[1], vocabulary=vocabulary), matrix

    numbers = labels.as_indicators(x, levels, name) if levels else x
    matrix, shape = forms.as_floats(numbers, name)
    schema = Schema(name, matrix.shape[1], forms.column_names(x), levels=levels, shape=shape)
    if not is_traced(matrix) and not sparse.issparse(matrix):
        schema = _with_gaps_of(matrix, schema, fills_gaps and not is_given)
    return schema, schema.without_gaps(matrix)


def _with_gaps_of(matrix: Dense, schema: Schema, fills_gaps: bool) -> Schema:
    """Return the schema with the matrix's `empty` columns, and with its `means` if those are to fill gaps."""
    # An empty column has a gap in the first row. On a device, slicing that row out would take another program.
    if not fills_gaps and all_finite(matrix if on_device(matrix) else matrix[:1]):
        return schema
    matrix = np.asarray(matrix)
    gaps = np.isnan(matrix)
    is_empty = gaps.all(0)
    if is_empty.all():  # `without_gaps` will refuse it
        return schema
    if is_empty.any():
        empty = np.flatnonzero(is_empty).tolist()
        _report_empty_columns(empty, schema)
        schema = schema._replace(empty=empty)
    if not fills_gaps:
        return schema
    n_filled = gaps[:, ~is_empty].any(1).sum()
    if n_filled:
        warn(
            f"{n_filled} of {len(matrix)} rows of {schema.name} have missing values, and were filled with their "
            "column's mean"
        )
    counts = (~gaps).sum(0)
    means = np.nansum(matrix, 0, float) / counts.clip(min=1)
    return schema._replace(means=means.tolist())


def _report_empty_columns(empty: list[int], schema: Schema) -> None:
    """Warn that these columns of a view are left out. In Z they are an error."""
    first = repr(schema.names[empty[0]])
    if schema.name.endswith("Z"):
        raise InputError(
            f"{first} of Z has no values, so its effect cannot be removed; fill it in, or leave it out (--columns-z)"
        )
    if not schema.columns:
        first = f"column {empty[0]}"
    warn(f"{len(empty)} column(s) of {schema.name} have no values, and are left out, first {first}")


@formula()
def _filled(matrix: Dense, is_empty: Vector, means: Vector | None) -> Dense:
    """Put any means in the gaps. An empty column becomes 0: a constant, which no model uses."""
    xp = namespace(matrix)
    filled = matrix if means is None else xp.where(xp.isnan(matrix), means, matrix)
    return xp.where(is_empty, 0, filled).astype(matrix.dtype)


def _require_finite(matrix: Matrix, schema: Schema) -> None:
    """Stop at a NaN or an infinity, and say where the first one is."""
    if all_finite(matrix.data if sparse.issparse(matrix) else matrix):
        return
    matrix = jax.device_get(matrix)
    if sparse.issparse(matrix):
        first = np.argmin(np.isfinite(matrix.data))
        row = np.searchsorted(matrix.indptr, first, side="right") - 1
        column = matrix.indices[first]
    else:
        row, column = np.unravel_index(np.argmin(np.isfinite(matrix)), matrix.shape)
    place = f"row {row}, column {column}"
    if schema.columns:
        place += f" ({schema.names[column]!r})"
    advice = "counting from 0; fill it in, or drop that row everywhere"
    if not np.isnan(matrix[row, column]):
        raise InputError(f"{schema.name} holds infinity in {place}, {advice}")
    ways = '"mean" or "drop"'
    if schema.name.endswith("Z"):
        ways = '"drop", since a mean in its place would leave its effect in'
    raise InputError(f"{schema.name} holds NaN in {place}, {advice}, as fit does with missing={ways}")
