"""Every model by name."""

import importlib
import pkgutil

from jaxcca import deep, linear
from jaxcca._core.errors import require_choice
from jaxcca._core.model import REGISTERED, Entry


def registry() -> dict[str, Entry]:
    """Each file in the model folders is imported, so a new one needs no listing."""
    for folder in (linear, deep):
        for module in pkgutil.iter_modules(folder.__path__):
            importlib.import_module(f"{folder.__name__}.{module.name}")
    return dict(sorted(REGISTERED.items()))


def lookup(name: str) -> Entry:
    require_choice("model", name, registry())
    return REGISTERED[name]
