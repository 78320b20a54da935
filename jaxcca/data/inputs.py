"""The inputs of one call to `fit`, read and checked together."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import RowNumbers
from jaxcca.data import missing
from jaxcca.data.pooled import Pooled, require_alike
from jaxcca.data.schema import Schema, is_pandas, learn, paired
from jaxcca.data.schemas import Schemas
from jaxcca.data.text import TextFeatures

Views = Sequence[Any] | Mapping[str, Any]
Stated = Literal["independent", "series"] | None  # how the rows depend on each other, if the user has said

_LEAST_SUBJECTS = 10  # with fewer, the outer level of an index more likely names conditions


class Inputs(NamedTuple):
    """The rows as matrices, and how they were read."""

    schemas: Schemas
    rows: Rows
    allows_missing: bool = False
    on_disk: bool = False
    kept: np.ndarray | None = None  # the user's row numbers, if some rows were dropped
    units: np.ndarray | None = None  # from 0, and shared by the rows of one subject
    dependence: Stated = None
    blocks: np.ndarray | None = None  # from 0, and shared by the rows of one stratum
    coordinates: np.ndarray | None = None  # rows × axes
    labels: Any = None  # the index of a data frame, by which the summary names a row
    began_earlier: bool = False  # these resume a run of an earlier release, which keeps its networks
    stream: Any = None  # a `Flow` that the rows are a sample of, or a function that gives the stream's next reading

    def take(self, index: RowNumbers) -> "Inputs":
        return self.take_each(index)[0]

    def take_each(self, *indexes: RowNumbers) -> list["Inputs"]:
        each = zip(self.rows.take_each(*indexes), indexes, strict=True)
        return [self.with_design_of(index)._replace(rows=rows) for rows, index in each]

    def with_design_of(self, index: RowNumbers) -> "Inputs":
        """Keep the groups, blocks, coordinates and numbers of these rows alone."""
        return self._replace(
            kept=index if self.kept is None else self.kept[index],
            units=None if self.units is None else renumbered(self.units[index]),
            blocks=None if self.blocks is None else renumbered(self.blocks[index]),
            coordinates=None if self.coordinates is None else self.coordinates[index],
        )

    @property
    def has_table_z(self) -> bool:
        """Whether Z is columns of numbers and labels, and not text or images."""
        schema = self.schemas.given
        return schema is not None and not schema.vocabulary and not schema.shape

    def view_labels(self) -> list[np.ndarray]:
        """Return each row's level, for each view that is one column of labels."""
        each = zip(self.rows.views, self.schemas.views, strict=True)
        return [np.asarray(x).argmax(1) for x, schema in each if schema.is_labels]

    def label_codes(self) -> list[np.ndarray]:
        """Return each row's level, for each of Z's columns of labels."""
        schema = self.schemas.given
        spans = zip(schema.spans, schema.levels, strict=True) if schema and schema.levels else ()
        return [np.asarray(self.rows.given[:, span.start : span.stop]).argmax(1) for span, levels in spans if levels]

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.rows.views, self.schemas.views, strict=True)
        return not any(sparse.issparse(x) or schema.vocabulary for x, schema in pairs)

    def placed(self, always: bool = False) -> "Inputs":
        """With the views and Z where `devices.place` puts them. The masks and weights steer the host, and stay."""
        if self.on_disk:
            return self
        views, given = devices.place((self.rows.views, self.rows.given), always)
        return self._replace(rows=self.rows._replace(views=views, given=given))

    def gathered(self) -> "Inputs":
        """The rows of every process, in the order of the processes. Those on disk stay where they are."""
        rows = self.rows
        if not self.is_dense or sparse.issparse(rows.given):
            raise InputError("several processes can share dense numbers only; embed text first, or use one process")
        if self.units is not None or self.blocks is not None or self.coordinates is not None:
            raise InputError(
                "several processes cannot share groups, blocks, coordinates or a repeated index; use one process"
            )
        require_alike(self.schemas, rows)
        if self.on_disk:
            return self._replace(rows=rows.map(lambda x: Pooled(x, jax.process_index())))
        # Every process must take part in every exchange, whether or not it has gaps or weights of its own.
        present = np.ones((rows.size, len(rows.views)), np.float32) * (1 if rows.present is None else rows.present)
        weights = np.ones((rows.size, 1)) if rows.weights is None else rows.weights[:, None]
        rows = Rows(rows.views, rows.given, present, weights)
        rows = jax.tree.map(lambda x: np.vstack(devices.from_every_process(x)), rows)
        rows = rows._replace(present=None if rows.present.all() else rows.present > 0)
        return self._replace(rows=rows._replace(weights=None if (rows.weights == 1).all() else rows.weights[:, 0]))

    def read_validation(self, validation: Sequence[Any]) -> "Inputs":
        """Other rows, read as these were."""
        n_views = len(self.schemas.views)
        if len(validation) != len(self.schemas.flat):
            form = "(x, y, z)" if self.schemas.given else "(x, y)" if n_views == 2 else "each view"
            raise InputError(f"validation has {len(validation)} parts; pass {form}, or a share of the rows")
        schemas = [schema._replace(name=f"validation {schema.name}") for schema in self.schemas.flat]
        parts, present = paired({s.name: x for s, x in zip(schemas, validation, strict=True)}), None
        if self.allows_missing:
            parts[:n_views], present = missing.separate(parts[:n_views])
        matrices = missing.restore(tuple(map(Schema.read, schemas, parts)), present)
        rows = Rows(*PerInput.split(matrices, n_views), present)
        return Inputs(self.schemas, rows, self.allows_missing, dependence=self.dependence)


def in_order(views: Any) -> tuple[Any, ...]:
    if isinstance(views, Mapping):
        if not all(isinstance(key, str) for key in views):
            raise InputError('the keys of views must be names, as in {"genes": x, "lipids": y}; or pass a tuple')
        return tuple(views.values())
    if not isinstance(views, tuple | list):
        raise InputError(f"views is a {type(views).__name__}; pass them together, as in (x, y)")
    return tuple(views)


def read_weights(values: Any, first_view: Any) -> np.ndarray:
    """Frequencies. Smaller weights, such as shares that sum to 1, are scaled up to a mean of 1."""
    matrix = learn(paired({"view 0": first_view, "sample_weight": values})[1], "sample_weight", TextFeatures())[1]
    if matrix.shape[1] != 1 or sparse.issparse(matrix):
        raise InputError("sample_weight is not one number for each row; give a list or an array of one dimension")
    weights = np.asarray(matrix, np.float64)[:, 0]
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative in row {weights.argmin()}; give weights of 0 or more")
    if not weights.any():
        raise InputError("sample_weight is zero in every row; give at least two rows a positive weight")
    return weights / min(1, weights[weights > 0].mean())


def read_groups(labels: Any, first_view: Any) -> np.ndarray:
    """Numbers from 0, in the order that the groups first appear."""
    import pandas as pd  # slow to import

    found = np.asarray(paired({"view 0": first_view, "groups": labels})[1], object)
    if found.size != len(found):
        raise InputError(f"groups has shape {found.shape}; give one label for each row")
    numbers = pd.factorize(found.ravel())[0].astype(np.int32)
    if numbers.min() < 0:
        raise InputError(f"groups has no label in row {numbers.argmin()}; give a row that stands alone one of its own")
    if not numbers.any():
        raise InputError("groups has one group only, so no row differs from another; give each thing its own label")
    return numbers


def read_levels(values: Any, name: str, first_view: Any) -> np.ndarray:
    """Return rows × columns of labels as numbers from 0. A series or frame is matched to the views by index."""
    import pandas as pd  # slow to import

    values = paired({"view 0": first_view, name: values})[1]
    frame = pd.DataFrame(values) if np.ndim(values) <= 2 else pd.DataFrame()
    if frame.empty or frame.isna().any(axis=None):
        raise InputError(f"{name} is not one label for each row; give a list with no missing values")
    return np.column_stack([pd.factorize(column)[0] for _, column in frame.items()])


def crossed(levels: np.ndarray) -> np.ndarray:
    """Return a number for each row, which rows with the same level in every column share."""
    return renumbered(np.unique(levels, axis=0, return_inverse=True)[1].ravel())


def read_coordinates(values: Any, first_view: Any) -> np.ndarray:
    schema, matrix = learn(paired({"view 0": first_view, "coordinates": values})[1], "coordinates", TextFeatures())
    if schema.levels or schema.vocabulary or sparse.issparse(matrix) or not np.ptp(matrix, axis=0).any():
        raise InputError(
            "coordinates is not a place for each row; give columns of numbers in one unit, such as x and y"
        )
    return np.asarray(matrix, float)


def renumbered(units: np.ndarray) -> np.ndarray:
    """From 0 with no gaps, in the order that they first appear."""
    _, first, numbers = np.unique(units, return_index=True, return_inverse=True)
    return first.argsort().argsort()[numbers]


def index_groups(parts: Sequence[Any]) -> np.ndarray | None:
    """Rows that share a label in the frames' index, or in its outermost level, describe one subject."""
    if (index := next((x.index for x in parts if is_pandas(x)), None)) is None:
        return None
    if index.nlevels > 1 and (outer := index.get_level_values(0)).nunique() >= _LEAST_SUBJECTS:
        index = outer
    if index.is_unique:
        return None
    numbers = index.factorize()[0]
    numbers = np.where(numbers < 0, numbers.max() + np.cumsum(numbers < 0), numbers)  # a row with none stands alone
    return numbers if 0 < numbers.max() < len(numbers) - 1 else None
