"""All the inputs of one call, taken together: the views, Z, and what the user said of how the rows were sampled.

`paired` matches their rows. `Schemas` holds how each one is read. `Inputs` is the outcome of reading them, which
`jaxcca.fitting.reading` builds and every later stage of a fit takes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxcca._core.arrays import as_array, is_torch
from jaxcca._core.batch import Batch, PerInput, flatten
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.types import RowNumbers
from jaxcca.data.tables.forms import Index, Series, is_anndata, is_annotated, is_pandas, without_anndata
from jaxcca.data.tables.ids import aligned, without_shared_ids
from jaxcca.data.tables.missing import with_absent_rows, without_absent_rows
from jaxcca.data.tables.order import require_same_order
from jaxcca.data.tables.schema import Schema, learn_schema
from jaxcca.data.text.vocabulary import DEFAULT_FEATURES

Views = Sequence[Any] | Mapping[str, Any]
Stated = Literal["independent", "series"] | None  # how the rows depend on each other, if the user has said
Codes = Int[np.ndarray, " rows"]  # a number from 0 for each row, which the rows of one level or group share

_LEAST_SUBJECTS = 10  # with fewer, the outer level of an index more likely names conditions


class Schemas(PerInput[Schema]):
    """The schemas of all a model's inputs."""

    def number(self, view: Any, argument: str = "view") -> int:
        """Return the number of a view that is given by its number or its name. `argument` is for errors."""
        titles = [schema.title for schema in self.views]
        require_choice(argument, view, [*range(len(titles)), *filter(None, titles)])
        return titles.index(view) if isinstance(view, str) else int(view)

    def target(self, to: Any, known: Sequence[int], labels_first: bool = False) -> int:
        """Return the number of the view `to` predict from the `known` ones.

        By default it is the only one left; or with `labels_first`, the only one left that is a column of labels.
        """
        others = [view for view in range(len(self.views)) if view not in known]
        labels = [view for view in others if self.views[view].is_labels]
        defaults = labels if labels_first and labels else others
        if to is None and len(defaults) == 1:
            return defaults[0]
        number = self.number(to, "to")
        require_choice("to", number, others)
        return number

    def columns_of(self, to: int, view: int) -> range:
        """Return where view `to` lies among the columns that `view` predicts: all the other views, side by side."""
        start = sum(schema.width for other, schema in enumerate(self.views[:to]) if other != view)
        return range(start, start + self.views[to].width)

    def matched(self, views: Any, wanted: Iterable[Any] | None = None, **others: Any) -> dict[Any, Any]:
        """Return the `wanted` views by number, and any other inputs by name, with their rows matched."""
        _require_together(views)
        items = views.items() if isinstance(views, Mapping) else enumerate(views)
        passed = {self.number(key): x for key, x in items}
        numbers = list(passed) if wanted is None else list(map(self.number, wanted))
        for number in numbers:
            if number not in passed:
                raise InputError(f"views lacks view {number}; pass its rows too")
        inputs: dict[Any, Any] = {number: passed[number] for number in numbers}
        inputs |= {name: x for name, x in others.items() if x is not None}
        named = {f"view {key}" if key in passed else key: x for key, x in inputs.items()}
        return dict(zip(inputs, paired(named), strict=True))

    def as_rows(self, x: Any, view: int, given: Any) -> tuple[Any, Any, bool]:
        """Return a view and any Z with their rows matched, and whether x was a lone row."""
        schema = self.views[view]
        x, is_lone = schema.as_rows(as_array(x) if is_torch(x) else x)
        if given is None or self.given is None:
            return paired({schema.name: x})[0], None, is_lone
        if np.isscalar(given):
            given = [given]
        elif getattr(given, "ndim", None) == 0:
            given = given[None]
        z, _ = self.given.as_rows(given)
        x, z = paired({schema.name: x, "Z": z})
        return x, z, is_lone

    def read(self, parts: Sequence[Any], prefix: str, allows_missing: bool = False) -> Batch:
        """Read later rows of every input: the views, and then any Z. Errors put the `prefix` before an input's name."""
        n_views = len(self.views)
        schemas = [schema._replace(name=f"{prefix} {schema.name}") for schema in self.flat]
        parts = paired({schema.name: x for schema, x in zip(schemas, parts, strict=True)})
        present = None
        if allows_missing:
            parts[:n_views], present = without_absent_rows(parts[:n_views])
        matrices = list(map(Schema.read, schemas, parts))
        if present is not None:
            matrices = with_absent_rows(matrices, present)
        return Batch(*PerInput.split(matrices, n_views), present)

    def require_flat(self) -> None:
        """Stop unless every input is plain rows × columns, as a linear model needs."""
        for schema in self.flat:
            schema.require_flat()


class Inputs(NamedTuple):
    """The rows as matrices, how they were read, and how they were sampled.

    Attributes:
        schemas: How each input was read.
        rows: The matrices.
        allows_missing: Whether the model lets a row lack a view.
        on_disk: Whether the rows are too many for memory, and must be read in parts.
        kept: The user's number for each row, if some rows were dropped.
        units: Each row's subject, or other unit of sampling.
        dependence: What the user stated of it.
        blocks: Each row's stratum.
        coordinates: Each row's place.
        labels: The index of the user's data frame, by which the summary names a row.
        began_earlier: Whether these resume a run of an earlier release, which keeps its networks.
        stream: A `Flow` that the rows are a sample of, or a function that gives a stream's next reading.
    """

    schemas: Schemas
    rows: Batch
    allows_missing: bool = False
    on_disk: bool = False
    kept: RowNumbers | None = None
    units: Codes | None = None
    dependence: Stated = None
    blocks: Codes | None = None
    coordinates: Float[np.ndarray, "rows axes"] | None = None
    labels: Index = None
    began_earlier: bool = False
    stream: Any = None

    @property
    def has_table_z(self) -> bool:
        """Whether Z is columns of numbers and labels, and not text or images."""
        schema = self.schemas.given
        return schema is not None and not schema.vocabulary and not schema.shape

    @property
    def is_dense(self) -> bool:
        """Whether no view is sparse or text."""
        is_text = any(schema.vocabulary for schema in self.schemas.views)
        return not is_text and not any(map(sparse.issparse, self.rows.views))

    def take(self, index: RowNumbers) -> "Inputs":
        """Return these rows alone."""
        return self.take_each(index)[0]

    def take_each(self, *indexes: RowNumbers) -> list["Inputs"]:
        """Return each of several sets of rows. All that is on a device is picked by one program."""
        batches = self.rows.take_each(*indexes)
        return [self.with_design_of(index)._replace(rows=rows) for rows, index in zip(batches, indexes, strict=True)]

    def with_design_of(self, index: RowNumbers) -> "Inputs":
        """Keep the units, blocks, coordinates and numbers of these rows alone. The matrices are left as they are."""
        return self._replace(
            kept=index if self.kept is None else self.kept[index],
            units=None if self.units is None else renumbered(self.units[index]),
            blocks=None if self.blocks is None else renumbered(self.blocks[index]),
            coordinates=None if self.coordinates is None else self.coordinates[index],
        )

    def view_labels(self) -> list[Codes]:
        """Return each row's level, for each view that is one column of labels."""
        views = zip(self.rows.views, self.schemas.views, strict=True)
        return [np.asarray(x).argmax(1) for x, schema in views if schema.is_labels]

    def label_codes(self) -> list[Codes]:
        """Return each row's level, for each of Z's columns of labels."""
        schema = self.schemas.given
        if schema is None or schema.levels is None:
            return []
        spans = [span for span, levels in zip(schema.spans, schema.levels, strict=True) if levels]
        return [np.asarray(self.rows.given[:, span.start : span.stop]).argmax(1) for span in spans]

    def read_validation(self, validation: Sequence[Any]) -> "Inputs":
        """Read the rows that the user held out, in the way that these were read."""
        if len(validation) != len(self.schemas.flat):
            form = "(x, y)" if len(self.schemas.views) == 2 else "each view"
            if self.schemas.given:
                form = "(x, y, z)"
            raise InputError(f"validation has {len(validation)} parts; pass {form}, or a share of the rows")
        rows = self.schemas.read(validation, "validation", self.allows_missing)
        return Inputs(self.schemas, rows, self.allows_missing, dependence=self.dependence)


def in_order(views: Any) -> tuple[Any, ...]:
    """Return the views as a tuple, whether the user passed a tuple, a list or a dict."""
    _require_together(views)
    if not isinstance(views, Mapping):
        return tuple(views)
    if not all(isinstance(key, str) for key in views):
        raise InputError('the keys of views must be names, as in {"genes": x, "lipids": y}; or pass a tuple')
    return tuple(views.values())


def _require_together(views: Any) -> None:
    if not isinstance(views, Mapping | tuple | list):
        raise InputError(f"views is a {type(views).__name__}; pass them together, as in (x, y)")


def input_names(n_views: int, has_given: bool) -> list[str]:
    """Return what schemas and errors call each view, and then any Z."""
    names = [f"view {number}" for number in range(n_views)]
    return [*names, "Z"] if has_given else names


def count_rows(x: Any, name: str = "a view") -> int:
    """Return the number of rows of an input in any form, and stop if it has none."""
    x, _ = flatten(x, name)
    shape = (len(x),) if isinstance(x, list | tuple) else getattr(x, "shape", ())
    if not shape:
        raise InputError(f"{name} is a {type(x).__name__}; pass an array, a data frame or a list of sentences")
    if not shape[0]:
        raise InputError(f"{name} has no rows; pass at least one")
    return shape[0]


def paired(inputs: Mapping[str, Any]) -> list[Any]:
    """Return the inputs with their rows matched. The keys are their names, for errors.

    Data frames are matched by a column of ids that they share, or by index, and other inputs by position. AnnData is
    matched as a frame is, and comes back in memory.
    """
    parts = matched_rows(inputs)
    for place, x in enumerate(inputs.values()):
        if is_annotated(x):
            rows = parts[place].to_numpy()
            matrix = without_anndata(x)
            is_in_order = np.array_equal(rows, np.arange(len(rows)))
            parts[place] = matrix if is_in_order else matrix.take(rows)
    return parts


def matched_rows(inputs: Mapping[str, Any]) -> list[Any]:
    """Do as `paired` does, but read no AnnData. A series of its row numbers takes its place."""
    inputs = dict(inputs)
    for name, x in inputs.items():
        if is_annotated(x):
            inputs[name] = _row_numbers_by_id(x)
        elif is_torch(x):
            inputs[name] = as_array(x)
    counts = {name: count_rows(x, name) for name, x in inputs.items()}
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the row counts differ: {listing}; row i of each must be the same sample")
    indexed = {name: x for name, x in inputs.items() if is_pandas(x)}
    if indexed:
        inputs |= _matched_by_index(indexed, are_all=len(indexed) == len(inputs))
    return list(inputs.values())


def _row_numbers_by_id(x: Any) -> Series:
    import pandas as pd  # slow to import

    return pd.Series(np.arange(x.shape[0]), x.obs_names if is_anndata(x) else x.index)


def _matched_by_index(tables: dict[str, Any], are_all: bool) -> dict[str, Any]:
    """Put frames and series in the order of the first. They may be reordered only if they `are_all` the inputs."""
    tables = tables | without_shared_ids({name: x for name, x in tables.items() if x.ndim == 2})
    indexes = [x.index for x in tables.values()]
    if not all(map(indexes[0].equals, indexes[1:])):
        if not are_all:
            raise InputError(
                f"the row indexes of {' and '.join(tables)} differ, and the other inputs have none; give every input "
                "the same unique labels, or pass .to_numpy() to pair rows by position"
            )
        index, places = aligned(indexes, hint="pass .to_numpy() to ignore the indexes, or ")
        tables = {name: x.iloc[rows].set_axis(index) for (name, x), rows in zip(tables.items(), places, strict=True)}
    require_same_order({name: x for name, x in tables.items() if x.ndim == 2})
    return tables


def _beside(first_view: Any, values: Any, name: str) -> Any:
    """Return something that the user gave for each row, with its rows matched to those of the first view."""
    return paired({"view 0": first_view, name: values})[1]


def read_weights(values: Any, first_view: Any) -> Float[np.ndarray, " rows"]:
    """Return `sample_weight` as frequencies. Smaller weights, such as shares that sum to 1, get a mean of 1."""
    values = _beside(first_view, values, "sample_weight")
    _, matrix = learn_schema(values, "sample_weight", DEFAULT_FEATURES)
    if matrix.shape[1] != 1 or sparse.issparse(matrix):
        raise InputError("sample_weight is not one number for each row; give a list or an array of one dimension")
    weights = np.asarray(matrix, np.float64)[:, 0]
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative in row {weights.argmin()}; give weights of 0 or more")
    if not weights.any():
        raise InputError("sample_weight is zero in every row; give at least two rows a positive weight")
    return weights / min(1, weights[weights > 0].mean())


def read_groups(values: Any, first_view: Any) -> Codes:
    """Return `groups` as numbers from 0, in the order that they first appear."""
    import pandas as pd  # slow to import

    labels = np.asarray(_beside(first_view, values, "groups"), object)
    if labels.size != len(labels):
        raise InputError(f"groups has shape {labels.shape}; give one label for each row")
    codes, _ = pd.factorize(labels.ravel())
    if codes.min() < 0:
        raise InputError(f"groups has no label in row {codes.argmin()}; give a row that stands alone one of its own")
    if not codes.any():
        raise InputError("groups has one group only, so no row differs from another; give each thing its own label")
    return codes


def read_levels(values: Any, name: str, first_view: Any) -> Int[np.ndarray, "rows columns"]:
    """Return one or more columns of labels as numbers from 0."""
    import pandas as pd  # slow to import

    values = _beside(first_view, values, name)
    frame = pd.DataFrame(values) if np.ndim(values) <= 2 else pd.DataFrame()
    if frame.empty or frame.isna().any(axis=None):
        raise InputError(f"{name} is not one label for each row; give a list with no missing values")
    return np.column_stack([pd.factorize(column)[0] for _, column in frame.items()])


def read_coordinates(values: Any, first_view: Any) -> Float[np.ndarray, "rows axes"]:
    """Return `coordinates` as numbers, which must vary."""
    values = _beside(first_view, values, "coordinates")
    schema, matrix = learn_schema(values, "coordinates", DEFAULT_FEATURES)
    if schema.levels or schema.vocabulary or sparse.issparse(matrix) or not np.ptp(matrix, axis=0).any():
        raise InputError(
            "coordinates is not a place for each row; give columns of numbers in one unit, such as x and y"
        )
    return np.asarray(matrix, float)


def index_groups(index: Index) -> Codes | None:
    """Return the subjects that a frame's index names, by labels that repeat in it or in its outermost level.

    The result is None if no two rows share a label, or if all do.
    """
    if index.nlevels > 1 and index.get_level_values(0).nunique() >= _LEAST_SUBJECTS:
        index = index.get_level_values(0)
    if index.is_unique:
        return None
    codes, _ = index.factorize()
    has_no_label = codes < 0  # such a row stands alone
    codes = np.where(has_no_label, codes.max() + np.cumsum(has_no_label), codes)
    n_groups = codes.max() + 1
    return renumbered(codes) if 1 < n_groups < len(codes) else None


def crossed(levels: Int[np.ndarray, "rows columns"]) -> Codes:
    """Return a number for each row, which rows with the same level in every column share."""
    _, codes = np.unique(levels, axis=0, return_inverse=True)
    return renumbered(codes.ravel())


def renumbered(codes: np.ndarray) -> Codes:
    """Number the distinct values from 0 with no gaps, in the order that they first appear."""
    _, first_rows, sorted_codes = np.unique(codes, return_index=True, return_inverse=True)
    ranks = first_rows.argsort().argsort()
    return ranks[sorted_codes]
