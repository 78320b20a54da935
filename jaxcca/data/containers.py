"""Binary files that hold a table. Nothing in them is unpickled or evaluated."""

import io
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, optional
from jaxcca._formulas.affine import dense
from jaxcca.data.lines import read_bytes


def read_frame(path: str, suffix: str, name: str | None) -> pd.DataFrame:
    file = io.BytesIO(read_bytes(path))
    reader = optional("pyarrow.parquet", "tables") if suffix == ".parquet" else optional("scipy.io", "tables")
    try:
        if suffix == ".parquet":
            return reader.read_table(file).to_pandas()
        loaded = reader.loadmat(file) if suffix == ".mat" else np.load(file, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else {k: loaded[k] for k in loaded if k[:2] != "__"}
    except Exception as error:  # each reader has its own types for damage
        raise InputError(f"{path} is not a {suffix} file of numbers ({error}); save it again") from error
    array = dense(arrays[_choose(path, list(arrays), name)])
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{path} holds {array.dtype} values of shape {array.shape}; save rows × columns of numbers")
    return pd.DataFrame(array.ravel() if suffix == ".mat" and len(array) == 1 else array)


def read_sheet(path: str, name: str | None) -> list[tuple[Any, ...]]:
    """The cells' stored values, so a formula gives its last result."""
    library, file = optional("openpyxl", "tables"), io.BytesIO(read_bytes(path))
    try:
        book = library.load_workbook(file, data_only=True)
    except Exception as error:
        raise InputError(f"{path} is not an .xlsx file ({error}); save it again") from error
    sheets = {sheet.title: list(sheet.values) for sheet in book.worksheets}
    return sheets[_choose(path, [title for title, rows in sheets.items() if any(map(any, rows))], name)]


def _choose(path: str, names: list[str], name: str | None) -> str:
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    raise InputError(f"{path} holds {', '.join(names) or 'nothing'}; name one, as in {path}:{(names or ['NAME'])[0]}")
