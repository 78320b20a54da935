"""φ: scenes, named features, sentences or numbers, as the sparse rows that a captioner works on."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Matrix
from jaxcca.caption.settings import Settings
from jaxcca.data.schema import Schema, learn, paired
from jaxcca.data.text import TextFeatures
from jaxcca.scenes import Scene, features

_MOST_NAMES = 16_000


class Reader(NamedTuple):
    """`kind` is "scenes", "names" or "rows". For the first two, the schema's columns are the feature names."""

    kind: str
    schema: Schema

    @classmethod
    def learn(cls, inputs: Any, settings: Settings, least: int, text: TextFeatures) -> tuple["Reader", Matrix]:
        if (kind := kind_of(inputs)) == "rows":
            schema, matrix = learn(paired({"the input": inputs})[0], "the input", text)
            schema.require_flat()
            return cls(kind, schema), jax.device_get(matrix)
        bags = _bags(inputs, kind, settings)
        counts = Counter(name for bag in bags for name in sorted(set(bag))).most_common(_MOST_NAMES)
        names = sorted(name for name, count in counts if count >= least)
        if not names:
            raise InputError(f"no feature occurs in {settings.min_count} inputs; give more, or lower min_count")
        return cls(kind, Schema("the input", len(names), names)), _indicators(bags, names)

    def read(self, inputs: Any, settings: Settings) -> Matrix:
        if kind_of(inputs) != self.kind:
            wanted = {"scenes": "Scene objects", "names": "sets of feature names", "rows": "sentences or numbers"}
            raise InputError(f"this captioner was trained on {wanted[self.kind]}; pass a list of at least one")
        if self.kind == "rows":
            return jax.device_get(self.schema.read(*paired({"the input": inputs})))
        matrix = _indicators(_bags(inputs, self.kind, settings), self.schema.columns or [])
        if len(empty := np.flatnonzero(matrix.sum(1) == 0)):
            warn(
                f"{len(empty)} input(s) are empty or have no known feature, first at position {empty[0]} of those "
                "given; their captions say nothing about them"
            )
        return matrix


def kind_of(inputs: Any) -> str:
    if isinstance(inputs, Scene | str):
        raise InputError("got a single input; pass a list, even of one")
    if not isinstance(inputs, Sequence) or not inputs:
        return "rows"
    if all(isinstance(item, Scene) for item in inputs):
        return "scenes"
    bags = all(isinstance(bag, set | frozenset | list | tuple) for bag in inputs)
    return "names" if bags and all(isinstance(name, str) for bag in inputs for name in bag) else "rows"


def _bags(inputs: Any, kind: str, settings: Settings) -> Sequence[Collection[str]]:
    if kind == "names":
        return inputs
    if unknown := [(i, item) for i, scene in enumerate(inputs) for item in scene.objects if not item.name]:
        position, item = unknown[0]
        warn(
            f"{len(unknown)} unknown object(s) are left out, first type {item.type}, object {item.number} in the "
            f"scene at position {position} of those given"
        )
    return [features(scene, settings.interactions) for scene in inputs]


def _indicators(bags: Sequence[Collection[str]], names: list[str]) -> Matrix:
    column = {name: i for i, name in enumerate(names)}
    rows = [sorted({column[name] for name in bag if name in column}) for bag in bags]
    indices, ends = np.array([i for row in rows for i in row], np.int32), np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(indices), np.float32), indices, ends), (len(rows), len(names)))
