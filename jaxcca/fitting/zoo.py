"""Every model by name."""

import importlib
import pkgutil

from jaxcca import deep, linear
from jaxcca._core.errors import require_choice
from jaxcca._core.model import REGISTERED, Entry


def registry() -> dict[str, Entry]:
    """Return every registered model by name. Each file in the model folders is imported, so none needs listing."""
    for folder in (linear, deep):
        for module in pkgutil.iter_modules(folder.__path__):
            importlib.import_module(f"{folder.__name__}.{module.name}")
    return dict(sorted(REGISTERED.items()))


def lookup(name: str) -> Entry:
    """Return the model that is registered under a name, or raise `InputError` with the names that there are."""
    require_choice("model", name, registry())
    return REGISTERED[name]
