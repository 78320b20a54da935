"""The inputs of one call to `fit`, read and checked together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca import devices
from jaxcca.affine import Matrix
from jaxcca.data import missing
from jaxcca.data import views as readers
from jaxcca.data.pooled import Pooled, require_alike
from jaxcca.data.text import TextFeatures
from jaxcca.data.views import Schema
from jaxcca.errors import InputError, warn
from jaxcca.front import Front, plain_front
from jaxcca.linear.dense import MIN_PAIRED
from jaxcca.protocol import Batch, Model

_TEXT_GIVEN_WIDTH = 128
_SPARSE_GIVEN_WIDTH = 1000


class Inputs(NamedTuple):
    """One schema and one matrix for each view, then for Z if there is one. `present` is as in `Batch`."""

    schemas: tuple[Schema, ...]
    matrices: tuple[Matrix, ...]
    n_views: int
    present: np.ndarray | None = None
    allows_missing: bool = False
    on_disk: bool = False

    @classmethod
    def read(cls, model: Model, views: Any, given: Any, text: TextFeatures | None = None) -> "Inputs":
        if not isinstance(views, tuple | list):
            raise InputError(f"views is a {type(views).__name__}; pass them together, as in fit(model, (x, y))")
        if model.has_pivot and given is not None:
            views, given = (*views, given), None
        model.require_inputs(len(views), given is not None)
        named = {f"view {i}": view for i, view in enumerate(views)} | ({} if given is None else {"Z": given})
        parts, present = readers.paired(named), None
        if model.allows_missing:
            parts, present = missing.separate(parts)
        settings = [None if i in model.token_views(len(views)) else text or TextFeatures() for i in range(len(parts))]
        schemas, matrices = zip(*map(readers.learn, parts, named, settings), strict=True)
        inputs = cls(schemas, missing.restore(matrices, present), len(views), present, model.allows_missing)
        if inputs.rows < 2:
            raise InputError(
                "there is 1 row, and a correlation needs at least 2; rows are samples, so check for a transpose"
            )
        readers.warn_of_stray_columns(inputs.schemas[: inputs.n_views], inputs.views)
        if present is not None:
            missing.require_linked(present, model.pairs(len(views)), MIN_PAIRED)
        return inputs

    @property
    def rows(self) -> int:
        return self.matrices[0].shape[0]

    @property
    def views(self) -> tuple[Matrix, ...]:
        return self.matrices[: self.n_views]

    @property
    def is_dense(self) -> bool:
        return not any(sparse.issparse(x) or s.vocabulary for x, s in zip(self.views, self.schemas, strict=False))

    def take(self, rows: np.ndarray) -> "Inputs":
        present = None if self.present is None else self.present[rows]
        return self._replace(matrices=tuple(x[rows] for x in self.matrices), present=present, on_disk=False)

    def sample(self, count: int) -> "Inputs":
        """At most `count` rows, the same ones each time."""
        return self.take(np.random.default_rng(0).permutation(self.rows)[:count])

    def gathered(self) -> "Inputs":
        """The rows of every process, in the order of the processes. Those on disk stay where they are."""
        if not self.is_dense or any(map(sparse.issparse, self.matrices)):
            raise InputError("several processes can share dense numbers only; embed text first, or use one process")
        require_alike(self.schemas, self.matrices)
        if self.on_disk:
            return self._replace(matrices=tuple(Pooled(x, jax.process_index()) for x in self.matrices))
        present = np.ones((self.rows, self.n_views), np.float32) * (1 if self.present is None else self.present)
        *matrices, present = (np.vstack(devices.from_every_process(x)) for x in (*self.matrices, present))
        return self._replace(matrices=tuple(matrices), present=None if present.all() else present > 0)

    def read_validation(self, validation: Sequence[Any]) -> "Inputs":
        """Other rows, read as these were."""
        if len(validation) != len(self.schemas):
            form = "(x, y, z)" if len(self.schemas) > self.n_views else "(x, y)" if self.n_views == 2 else "each view"
            raise InputError(f"validation has {len(validation)} parts; pass {form}, or a share of the rows")
        schemas = [schema._replace(name=f"validation {schema.name}") for schema in self.schemas]
        parts, present = readers.paired({s.name: x for s, x in zip(schemas, validation, strict=True)}), None
        if self.allows_missing:
            parts, present = missing.separate(parts)
        return self._replace(
            matrices=missing.restore(tuple(map(Schema.read, schemas, parts)), present), present=present, on_disk=False
        )

    def fit_fronts(self, model: Model) -> tuple[Front | None, ...]:
        """The model's for each view, then Z's."""
        last = (self.given_front(),) if len(self.matrices) > self.n_views else ()
        if self.on_disk:  # dense fronts only read the views, a chunk at a time
            return (*model.fronts(Batch(self.views)), *last)
        return (*model.fronts(self.batch((None,) * self.n_views + last, np.float64)), *last)

    def given_front(self) -> Front:
        """Z standardised. Text is first reduced to its main topics: all its n-grams would explain anything."""
        z = self.matrices[-1]
        if self.schemas[-1].vocabulary is not None:
            return plain_front(z, min(_TEXT_GIVEN_WIDTH, max(self.rows // 20, 16)))
        if sparse.issparse(z) and z.shape[1] > _SPARSE_GIVEN_WIDTH:
            warn(
                f"Z is sparse with {z.shape[1]} columns, and only its {_SPARSE_GIVEN_WIDTH} leading directions "
                "are removed; pass it dense to remove them all"
            )
        return plain_front(z, _SPARSE_GIVEN_WIDTH)

    def batch(self, fronts: Sequence[Front | None], dtype: type = np.float32) -> Batch:
        rows = Batch(self.matrices).through(fronts, dtype).views
        return Batch(rows[: self.n_views], rows[-1] if len(rows) > self.n_views else None, self.present)
