"""The calls that `migrations.earlier_run` replaces."""

from typing import Any

from jaxcca.storage import migrations


def with_split_as_begun(recipe: Any, path: Any) -> Any:
    earlier = path and migrations.earlier_run(path)
    return earlier.recipe(recipe) if earlier else recipe
