"""Views under the user's own names."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcca._core.errors import InputError

Views = Sequence[Any] | Mapping[str, Any]


class Titled(tuple):
    titles: tuple[str, ...]


def in_order(views: Any) -> Any:
    """A dict of views as a tuple that remembers the keys. Anything else is unchanged."""
    if not isinstance(views, Mapping):
        return views
    if not all(isinstance(key, str) for key in views):
        raise InputError('the keys of views must be names, as in {"genes": x, "lipids": y}; or pass a tuple')
    titled = Titled(views.values())
    titled.titles = tuple(views)
    return titled
