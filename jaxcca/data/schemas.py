"""The schemas of all a model's inputs, and reading later rows by them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcca._core.arrays import as_array, is_torch
from jaxcca._core.batch import PerInput
from jaxcca._core.errors import InputError, require_choice
from jaxcca.data.schema import Schema, paired


class Schemas(PerInput[Schema]):
    def number(self, view: Any, argument: str = "view") -> int:
        """Of a view that is given by its number or its name."""
        titles = [schema.title for schema in self.views]
        require_choice(argument, view, [*range(len(titles)), *filter(None, titles)])
        return titles.index(view) if isinstance(view, str) else int(view)

    def target(self, to: Any, known: Sequence[int], labels_first: bool = False) -> int:
        """The view to predict from the `known` ones. By default the only one left, or the only column of labels."""
        others = [view for view in range(len(self.views)) if view not in known]
        labels = [view for view in others if labels_first and self.views[view].is_labels]
        if to is None and len(labels or others) == 1:
            return (labels or others)[0]
        require_choice("to", to := self.number(to, "to"), others)
        return to

    def columns_of(self, to: int, view: int) -> range:
        """Among those of the other views side by side, which is what a view's head predicts."""
        start = sum(schema.width for other, schema in enumerate(self.views[:to]) if other != view)
        return range(start, start + self.views[to].width)

    def matched(self, views: Any, wanted: Iterable[Any] | None = None, **others: Any) -> dict[Any, Any]:
        """Some views by number, and any other inputs by name, with their rows matched."""
        if not isinstance(views, Mapping | tuple | list):
            raise InputError(f"views is a {type(views).__name__}; pass them together, as in (x, y)")
        have = {self.number(key): x for key, x in (views.items() if isinstance(views, Mapping) else enumerate(views))}
        numbers = list(have) if wanted is None else list(map(self.number, wanted))
        if lacking := [i for i in numbers if i not in have]:
            raise InputError(f"views lacks view {lacking[0]}; pass its rows too")
        inputs = {i: have[i] for i in numbers} | {name: x for name, x in others.items() if x is not None}
        rows = paired({f"view {key}" if key in have else str(key): x for key, x in inputs.items()})
        return dict(zip(inputs, rows, strict=True))

    def as_rows(self, x: Any, view: int, given: Any) -> tuple[Any, Any, bool]:
        """A view and any Z with their rows matched, and whether x was a lone row."""
        schema = self.views[view]
        x, is_lone = schema.as_rows(as_array(x) if is_torch(x) else x)
        if given is None or self.given is None:
            return paired({schema.name: x})[0], None, is_lone
        given = [given] if np.isscalar(given) else given[None] if getattr(given, "ndim", 1) == 0 else given
        x, z = paired({schema.name: x, "Z": self.given.as_rows(given)[0]})
        return x, z, is_lone

    def require_flat(self) -> None:
        for schema in self.flat:
            schema.require_flat()
