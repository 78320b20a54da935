"""Labels that group the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._inputs.schema import paired


def labels(values: Any, name: str, views: Sequence[Any], rows: int) -> np.ndarray:
    """A group number for each row; all 0 if there are no `values`. A series is matched to the views by index."""
    if values is None:
        return np.zeros(rows, int)
    values = paired({"view 0": views[0], name: values})[1]
    if np.ndim(values) != 1 or (codes := pd.factorize(pd.Series(values))[0]).min() < 0:
        raise InputError(f"{name} is not one label for each row; give a list with no missing values")
    return codes
