"""Binary files that hold a table. Nothing in them is unpickled or evaluated."""

import io
import math
import zipfile
from typing import Any

import numpy as np
import pandas as pd
import scipy  # its io loads on first use
from scipy import sparse

from jaxcca._core.errors import InputError, optional
from jaxcca._inputs.annotated import Labelled
from jaxcca._runtime.memory import require_memory, require_unpacked
from jaxcca.data.lines import read_bytes

SUFFIXES = (".npy", ".npz", ".mat", ".mtx", ".parquet", ".xlsx", ".h5ad")


def read(path: str, suffix: str, name: str | None) -> Any:
    """A data frame, or an array. A sheet is its cells' stored values, so a formula gives its last result."""
    if suffix == ".h5ad":
        return _annotated(path, name)
    raw = read_bytes(path)
    try:
        require_unpacked(_size(io.BytesIO(raw), suffix), len(raw), path)
        found = _contents(io.BytesIO(raw), suffix, path, name)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each reader has its own types for damage
        raise InputError(f"{path} is not a {suffix} file of numbers ({error}); save it again") from error
    first = next(iter(found), "A")
    if name not in found and (name or len(found) != 1):
        raise InputError(f"{path} holds {', '.join(found) or 'nothing'}; name one, as in {path}:{first}")
    if isinstance(x := found[name or first], pd.DataFrame):
        return x
    if x.dtype.kind not in "fiub" or x.ndim not in (1, 2) or 0 in x.shape:
        raise InputError(f"{path} holds {x.dtype} values of shape {x.shape}; save rows × columns of numbers")
    if suffix == ".mat" and sparse.issparse(x):  # MATLAB's sparse is often only a way to store indicators
        return x.toarray() if math.prod(x.shape) <= 2**24 else x
    return x.ravel() if suffix == ".mat" and len(x) == 1 else x


def _annotated(path: str, layer: str | None) -> Any:
    """Read the matrix X, or a layer, with the names of its rows and columns."""
    anndata = optional("anndata", "h5ad")
    try:
        with optional("h5py", "h5ad").File(path, "r") as file:
            layers = list(file.get("layers", ()))
            if layer is not None and layer not in layers:
                raise InputError(f"{path} has the layers {layers}; name one of those, or none for X")
            stored = file["X" if layer is None else f"layers/{layer}"]
            require_memory(
                24 * (stored["data"] if hasattr(stored, "keys") else stored).size, path, "use it from Python"
            )
            matrix, cells, columns = map(anndata.io.read_elem, (stored, file["obs"], file["var"]))
            getattr(matrix, "check_format", bool)(True)  # SciPy would follow a damaged index out of bounds
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {path} as AnnData with a matrix X ({error}); check it, or save it again"
        ) from error
    if sparse.issparse(matrix):
        return Labelled.of(matrix, cells.index, columns.index)
    return pd.DataFrame(matrix, cells.index, columns.index)


def _size(file: Any, suffix: str) -> int:
    if suffix == ".mat":
        return sum((sum if kind == "sparse" else math.prod)(shape) for _, shape, kind in scipy.io.whosmat(file))
    if suffix == ".mtx":
        return 8 * sum(scipy.io.mminfo(file)[:3])
    if suffix == ".parquet":
        return (own := optional("pyarrow.parquet", "tables").read_metadata(file)).num_rows * own.num_columns
    return 0 if suffix == ".npy" else sum(member.file_size for member in zipfile.ZipFile(file).infolist())


def _contents(file: Any, suffix: str, path: str, name: str | None) -> dict[str, Any]:
    if suffix == ".xlsx":
        _require_results(file, path, name)
        sheets = pd.read_excel(file, None, header=None, dtype=object, keep_default_na=False, na_values=[""])
        return {title: sheet.dropna(axis=1, how="all") for title, sheet in sheets.items() if not sheet.empty}
    if suffix == ".mtx":
        return {"": scipy.io.mmread(file)}
    if suffix == ".parquet":  # Arrow forgets that a column of numbers was a category
        kinds = (optional("pyarrow.parquet", "tables").read_schema(file).pandas_metadata or {}).get("columns", [])
        frame, labels = pd.read_parquet(file), {own["name"] for own in kinds if own["pandas_type"] == "categorical"}
        return {"": frame.astype(dict.fromkeys(labels & set(frame.select_dtypes("number")), "category"))}
    found = scipy.io.loadmat(file) if suffix == ".mat" else np.load(file, allow_pickle=False)
    if isinstance(found, np.ndarray):
        return {"": found}
    if {"format", "shape", "data"} <= set(found):
        matrix = sparse.load_npz(io.BytesIO(file.getvalue()))
        getattr(matrix, "check_format", bool)(True)  # SciPy would follow a damaged index out of bounds
        return {"": matrix}
    return {key: found[key] for key in found if not key.startswith("__")}


def _require_results(file: Any, path: str, name: str | None) -> None:
    """A library that writes formulas stores no results, or zeros. pandas also fills all up to the furthest cell."""
    load, archive = optional("openpyxl", "tables").load_workbook, zipfile.ZipFile(file)
    has_formulas = any(b"<f" in archive.read(member) for member in archive.namelist() if "worksheets/" in member)
    for sheet, stored in zip(load(file, True).worksheets, load(file, True, data_only=True).worksheets, strict=True):
        size = 64 * (sheet.max_row or 0) * (sheet.max_column or 0)
        require_memory(size, f"sheet {sheet.title!r} of {path}", "delete its far cells")
        rows = zip(sheet.rows, stored.rows, strict=True) if has_formulas and name in (None, sheet.title) else ()
        pairs = (pair for row in rows for pair in zip(*row, strict=True))
        results = {a.coordinate: b.value for a, b in pairs if (a.data_type, b.data_type) == ("f", "n")}
        are_zeros = len(results) > 4 and not any(results.values())
        for cell in [cell for cell, result in results.items() if result is None or are_zeros][:1]:
            raise InputError(f"{path}, cell {cell}: the formula has no result; open and save the file in a spreadsheet")
