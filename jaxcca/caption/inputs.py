"""The paper's φ: it turns scenes, sets of feature names, sentences or numbers into a captioner's rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Matrix
from jaxcca.caption.settings import Settings
from jaxcca.data.inputs import paired
from jaxcca.data.tables.schema import Schema, learn_schema
from jaxcca.data.text.vocabulary import TextFeatures
from jaxcca.scenes import Scene, features

_MOST_NAMES = (
    16_000  # only the commonest features are kept, since whitening them takes memory quadratic in their number
)
_DESCRIPTIONS = {"scenes": "Scene objects", "names": "sets of feature names", "rows": "sentences or numbers"}


class Reader(NamedTuple):
    """How a captioner reads its inputs.

    `kind` is "scenes", "names" or "rows". For the first two, the schema's columns are the feature names.
    """

    kind: str
    schema: Schema

    @classmethod
    def learn(cls, inputs: Any, settings: Settings, min_count: int, text: TextFeatures) -> tuple["Reader", Matrix]:
        """Return a reader for the training inputs, and their rows. A named feature must be in `min_count` of them."""
        kind = kind_of(inputs)
        if kind == "rows":
            (rows,) = paired({"the input": inputs})
            schema, matrix = learn_schema(rows, "the input", text)
            schema.require_flat()
            return cls(kind, schema), jax.device_get(matrix)
        bags = _feature_names(inputs, kind, settings)
        counts = Counter(name for bag in bags for name in sorted(set(bag)))
        names = sorted(name for name, count in counts.most_common(_MOST_NAMES) if count >= min_count)
        if not names:
            raise InputError(f"no feature occurs in {settings.min_count} inputs; give more, or lower min_count")
        return cls(kind, Schema("the input", len(names), names)), _indicators(bags, names)

    def read(self, inputs: Any, settings: Settings) -> Matrix:
        """Return the rows of new inputs, with the columns of the training inputs."""
        if kind_of(inputs) != self.kind:
            raise InputError(f"this captioner was trained on {_DESCRIPTIONS[self.kind]}; pass a list of at least one")
        if self.kind == "rows":
            (rows,) = paired({"the input": inputs})
            return jax.device_get(self.schema.read(rows))
        assert self.schema.columns
        matrix = _indicators(_feature_names(inputs, self.kind, settings), self.schema.columns)
        empty = np.flatnonzero(matrix.sum(1) == 0)
        if len(empty):
            warn(
                f"{len(empty)} input(s) are empty or have no known feature, first at position {empty[0]} of those "
                "given; their captions say nothing about them"
            )
        return matrix


def kind_of(inputs: Any) -> str:
    """Return "scenes" for a list of scenes, "names" for a list of collections of strings, and otherwise "rows"."""
    if isinstance(inputs, Scene | str):
        raise InputError("got a single input; pass a list, even of one")
    if not isinstance(inputs, Sequence) or not inputs:
        return "rows"
    if all(isinstance(item, Scene) for item in inputs):
        return "scenes"
    are_bags = all(isinstance(bag, set | frozenset | list | tuple) for bag in inputs)
    if are_bags and all(isinstance(name, str) for bag in inputs for name in bag):
        return "names"
    return "rows"


def _feature_names(inputs: Sequence[Any], kind: str, settings: Settings) -> Sequence[Collection[str]]:
    """Return the names of the features that each scene, or each set of names, has."""
    if kind == "names":
        return inputs
    unknown = [(position, item) for position, scene in enumerate(inputs) for item in scene.objects if not item.name]
    if unknown:
        position, item = unknown[0]
        warn(
            f"{len(unknown)} unknown object(s) are left out, first type {item.type}, object {item.number} in the "
            f"scene at position {position} of those given"
        )
    return [features(scene, settings.interactions) for scene in inputs]


def _indicators(bags: Sequence[Collection[str]], names: list[str]) -> sparse.csr_array:
    """Return bags × names, with 1 where a bag has a name."""
    column_of = {name: column for column, name in enumerate(names)}
    rows = [sorted({column_of[name] for name in bag if name in column_of}) for bag in bags]
    columns = np.array([column for row in rows for column in row], np.int32)
    row_starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(columns), np.float32), columns, row_starts), (len(rows), len(names)))
