"""A model's class and settings as JSON. Code, such as a Flax module, appears only as its name."""

import math
from typing import Any

import jax
import numpy as np

from jaxcca._core.model import REGISTERED, Model, settings


def describe(model: Model) -> dict[str, Any]:
    values = {name: _plain(value) for name, value in settings(model).items()}
    is_ours = any(type(model) is entry.cls for entry in REGISTERED.values())
    return {"class": type(model).__name__, "settings": values, "own": not is_ours}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.shape:
        value = value.item()
    if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return {"module": type(value).__name__}


def code_in(description: dict[str, Any]) -> dict[str, Any]:
    """The settings that could not be stored."""
    return {name: value for name, value in description["settings"].items() if _is_code(value)}


def _is_code(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_is_code, value)))
