"""Leaving out an embedding's dead columns when the views are first read."""

import re

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.devices import peek
from jaxcca._core.types import Matrix
from jaxcca.data.copies import spaced
from jaxcca.data.schema import Schema
from jaxcca.stats.dead_columns import LEAST_WIDTH, faint, ranges, stands_out


def with_dead_columns(schemas: tuple[Schema, ...], rows: Rows) -> tuple[Schema, ...]:
    """The schemas of the views and any Z, in which those count as empty."""
    if rows.present is not None and any(map(_may_be_embedding, schemas)):
        complete = np.flatnonzero(rows.present.all(1))
        rows = rows.take(complete) if len(complete) > 1 else rows
    suspects = list(map(_faint_columns, schemas, rows.matrices))
    if not any(map(len, suspects)):
        return schemas
    picked = spaced(rows.size, 2000)
    samples = {
        view: np.asarray(peek(x, picked), float)
        for view, x in enumerate(rows.matrices)
        if not sparse.issparse(x) and not schemas[view].shape
    }

    def updated(view: int, schema: Schema) -> Schema:
        dead = suspects[view]
        if len(dead) and (others := [np.delete(x, suspects[i], 1) for i, x in samples.items() if i != view]):
            dead = dead[~stands_out(samples[view], np.hstack(others))[dead]]
        return schema._replace(empty=sorted({*(schema.empty or ()), *dead.tolist()}) or None)

    return tuple(map(updated, range(len(schemas)), schemas))


def _may_be_embedding(schema: Schema) -> bool:
    """Its columns have no names, or are numbered."""
    is_plain = not (schema.vocabulary or schema.levels or schema.shape or schema.layout)
    return is_plain and schema.width >= LEAST_WIDTH and len({re.sub(r"\d", "", n) for n in schema.columns or ()}) < 2


def _faint_columns(schema: Schema, x: Matrix) -> np.ndarray:
    if sparse.issparse(x) or not _may_be_embedding(schema):
        return np.zeros(0, int)
    spreads = ranges(np.asarray(peek(x, spaced(len(x), 64)), float))
    if len(columns := np.flatnonzero(faint(spreads))):  # they may vary more in the other rows
        spreads[columns] = ranges(np.asarray(peek(x, slice(None), columns), float))
    return columns[(faint(spreads) & (spreads > 0))[columns]]
