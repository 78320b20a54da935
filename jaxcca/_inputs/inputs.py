"""The inputs of one call to `fit`, read and checked together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import MIN_PAIRED, PerInput, Rows
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._inputs import categories, cells, missing
from jaxcca._inputs.pooled import Pooled, require_alike
from jaxcca._inputs.schema import Schema, is_strings, learn, paired, warn_of_stray_columns
from jaxcca._inputs.schemas import Schemas
from jaxcca._inputs.text import FOR_TABLES, TextFeatures
from jaxcca._inputs.titles import Titled
from jaxcca._runtime import devices


class Inputs(NamedTuple):
    """The rows as matrices, and how they were read."""

    schemas: Schemas
    rows: Rows
    allows_missing: bool = False
    on_disk: bool = False
    kept: np.ndarray | None = None  # the user's row numbers, if some rows were dropped for their gaps

    @classmethod
    def read(
        cls,
        model: Model,
        views: Any,
        given: Any,
        text: TextFeatures | None = None,
        weights: Any = None,
        known: Sequence[Schema] = (),
        groups: Any = None,
        gaps: cells.Missing = "error",
    ) -> "Inputs":
        """The first inputs are read by the `known` schemas, and the rest for the first time."""
        if not isinstance(views, tuple | list):
            raise InputError(f"views is a {type(views).__name__}; pass them together, as in fit(model, (x, y))")
        require_choice("missing", gaps, ("error", "drop", "mean"))
        titles, traits = views.titles if isinstance(views, Titled) else (), model.traits
        if traits.given_as == "view" and given is not None:
            views, given = (*views, given), None
        require_inputs(model, len(views), given is not None)
        named = {f"view {i}": view for i, view in enumerate(views)} | ({} if given is None else {"Z": given})
        parts, present = paired(named), None
        weights = None if weights is None else read_weights(weights, parts[0])
        groups = None if groups is None else read_groups(groups, parts[0])
        if (kept := cells.complete_rows(parts) if gaps == "drop" else None) is not None:
            parts, (weights, groups) = (
                [cells.take(x, kept) for x in parts],
                jax.tree.map(lambda x: x[kept], (weights, groups)),
            )
        if traits.allows_missing:
            parts[: len(views)], present = missing.separate(parts[: len(views)])
        # Beside sentences, short strings are more likely words than labels.
        lists = traits.reads_labels and not text and not all(map(is_strings, parts[: len(views)]))
        pivot = model.pairs(len(views))[0][0] if len(views) > 2 else None

        def read(i: int, name: str) -> tuple[Schema, Any]:
            if i < len(known):
                return known[i], known[i].read(parts[i])
            default = FOR_TABLES if traits.embeds_sparse and name != "Z" else TextFeatures()
            features = None if traits.reads_tokens and i != pivot else text or default
            schema, matrix = learn(parts[i], name, features, gaps == "mean", lists)
            return schema._replace(title=titles[i] if i < len(titles) else None), matrix

        schemas, matrices = zip(*map(read, range(len(parts)), named), strict=True)
        rows = Rows(*PerInput.split(missing.restore(matrices, present), len(views)), present, weights, groups)
        if weights is not None and not weights.all():
            rows = rows.take(np.flatnonzero(weights))
        if rows.size < 2:
            raise InputError(
                "there is 1 row, and a correlation needs at least 2; rows are samples, so check for a transpose"
            )
        warn_of_stray_columns(schemas[: len(views)], rows.views)
        if given is not None and len(known) < len(parts) and not schemas[-1].vocabulary:
            curved = [schemas[-1].position(column, "splines") for column in settings(model).get("splines") or ()]
            categories.warn_of_codes(rows.given, schemas[-1].numbers(but=curved))
        if rows.present is not None:
            missing.require_linked(rows.present, model.pairs(len(views)), MIN_PAIRED)
        return cls(Schemas.split(schemas, len(views)), rows, traits.allows_missing, kept=kept)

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
        if rows.groups is not None:
            raise InputError("several processes cannot share groups; leave them out, or use one process")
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
        return self._replace(rows=Rows(*PerInput.split(matrices, n_views), present), on_disk=False)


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
