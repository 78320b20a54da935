"""Binary formats that hold a table. A library reads each, and nothing in a file is unpickled or evaluated."""

import collections
import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # its io loads on first use
from scipy import sparse

from jaxcca._core.errors import InputError, optional
from jaxcca._core.memory import require_memory, require_unpacked
from jaxcca.data.annotated import Labelled
from jaxcca.data.files.lines import Opener

Parts = dict[Any, Any]  # the sheets, arrays or objects of a file, by name

_SIGNATURES = {
    b"\x93NUMPY": ".npy",
    b"MATLAB 5": ".mat",
    b"%%MatrixMarket": ".mtx",
    b"PAR1\x15": ".parquet",
    b"\x89HDF": ".h5ad",
    b"PK\3\4": ".xlsx",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"<stata_dta>": ".dta",
    b"$FL2": ".sav",
    b"$FL3": ".sav",
    b"HEADER RECORD*******LIB": ".xpt",
    b"X\n\0": ".rds",
    b"RDX2\n": ".rdata",
    b"RDX3\n": ".rdata",
}
_MOST_DENSE_CELLS = 2**24  # of a sparse matrix from MATLAB, where sparse is often only a way to store indicators


class Stored(NamedTuple):
    """An open file, its format, and the name of the part that the user asked for."""

    file: IO[bytes]
    path: str
    kind: str
    part: str | None

    def require_room(self, size: float) -> None:
        """Refuse a small file that claims to hold a vast table, before a library makes room for it."""
        require_unpacked(size, self.file.seek(0, io.SEEK_END), self.path)
        self.file.seek(0)

    def archive(self) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(self.file)
        self.require_room(sum(member.file_size for member in archive.infolist()))
        return archive


def suffix(path: Any) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def recognised(path: str, source: Opener) -> str | None:
    """Name the format by its usual suffix, from the first bytes or else from the path. Text gives None."""
    with source() as file:
        start = file.read(32)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature) and suffix(path) != ".npz":  # which is a zip archive, as a workbook is
            return kind
    # Many programs give text the suffix .xls, so that a spreadsheet opens it.
    return suffix(path) if suffix(path) in READERS.keys() - {".xls"} else None


def read(source: Opener, path: str, kind: str, part: str | None) -> Any:
    """Return the data frame or the array that the file holds, or that `part` names."""
    try:
        with source() as file, warnings.catch_warnings(action="ignore"):
            parts = READERS[kind](Stored(file, path, kind, part))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own types for damage
        raise InputError(
            f"{path} is binary, and cannot be read as a {kind} file of numbers ({error}); save it again"
        ) from error
    first = next(iter(parts), "A")
    if part not in parts and (part or len(parts) != 1):
        raise InputError(f"{path} holds {', '.join(parts) or 'no table'}; name one, as in {path}:{first}")
    x = parts[part or first]
    if not isinstance(x, pd.DataFrame) and (x.dtype.kind not in "fiub" or x.ndim not in (1, 2)):
        raise InputError(f"{path} holds {x.dtype} values of shape {x.shape}; save rows × columns of numbers")
    if 0 in x.shape:
        raise InputError(f"{path} has no rows of numbers; check the path")
    return x


def _numpy(stored: Stored) -> Parts:
    if stored.kind == ".npy":
        return {"": np.load(stored.file, allow_pickle=False)}
    if "format.npy" in stored.archive().namelist():
        return {"": _checked(sparse.load_npz(stored.file))}
    return dict(np.load(stored.file, allow_pickle=False))


def _checked(matrix: Any) -> Any:
    """Check the indices of a sparse matrix, since SciPy would follow a damaged one out of bounds."""
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix


def _matlab(stored: Stored) -> Parts:
    contents = scipy.io.whosmat(stored.file)
    stored.require_room(sum(sum(shape) if kind == "sparse" else math.prod(shape) for _, shape, kind in contents))
    arrays, parts = scipy.io.loadmat(stored.file), {}
    for name, shape, kind in contents:
        is_small = kind == "sparse" and math.prod(shape) <= _MOST_DENSE_CELLS
        x = arrays[name].toarray() if is_small else arrays[name]
        parts[name] = x.T if shape[0] == 1 else x
    return parts


def _matrix_market(stored: Stored) -> Parts:
    raw = stored.file.read()  # SciPy's reader ends the process if a file is closed under it
    stored.require_room(8 * sum(scipy.io.mminfo(io.BytesIO(raw))[:3]))
    return {"": scipy.io.mmread(io.BytesIO(raw))}


def _parquet(stored: Stored) -> Parts:
    file = optional("pyarrow.parquet", "tables").ParquetFile(stored.file)
    stored.require_room(file.metadata.num_rows * file.metadata.num_columns)
    frame = pd.read_parquet(stored.file)
    # Arrow forgets that a column of numbers was a category.
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
    labels = {column["name"] for column in described if column["pandas_type"] == "categorical"}
    return {"": frame.astype(dict.fromkeys(labels & set(frame.select_dtypes("number")), "category"))}


def _anndata(stored: Stored) -> Parts:
    """Read the matrix X, or a layer, with the names of its rows and columns."""
    read_element = optional("anndata", "h5ad").io.read_elem
    with optional("h5py", "h5ad").File(stored.file) as file:
        layers = list(file.get("layers", ()))
        if stored.part not in (None, *layers):
            raise InputError(f"{stored.path} has the layers {layers}; name one of those, or none for X")
        x = file[f"layers/{stored.part}" if stored.part else "X"]
        require_memory(24 * (x["data"] if hasattr(x, "keys") else x).size, stored.path, "use it from Python")
        matrix, cells, columns = map(read_element, (x, file["obs"], file["var"]))
    with_names = Labelled.of if sparse.issparse(matrix) else pd.DataFrame
    return {stored.part: with_names(_checked(matrix), cells.index, columns.index)}


def _workbook(stored: Stored) -> Parts:
    """Read the cells of each sheet as they stand. A formula gives its stored result."""
    optional("xlrd" if stored.kind == ".xls" else "openpyxl", "tables")
    if stored.kind != ".xls":
        _require_results(stored)
    sheets = pd.read_excel(stored.file, None, header=None, dtype=object, keep_default_na=False, na_values=[""])
    return {title: sheet.dropna(axis=1, how="all") for title, sheet in sheets.items() if not sheet.empty}


def _require_results(stored: Stored) -> None:
    """Refuse formulas that were never computed. A library that writes them stores no results, or zeros."""
    load, archive = optional("openpyxl", "tables").load_workbook, stored.archive()
    has_formulas = any(b"<f" in archive.read(member) for member in archive.namelist() if "worksheets/" in member)
    books = (load(stored.file, read_only=True, data_only=is_computed).worksheets for is_computed in (False, True))
    for sheet, computed in zip(*books, strict=True):
        # pandas fills in all up to the furthest cell.
        size = 64 * (sheet.max_row or 0) * (sheet.max_column or 0)
        require_memory(size, f"sheet {sheet.title!r} of {stored.path}", "delete its far cells")
        if not has_formulas or stored.part not in (None, sheet.title):
            continue
        pairs = (pair for row in zip(sheet.rows, computed.rows, strict=True) for pair in zip(*row, strict=True))
        results = {a.coordinate: b.value for a, b in pairs if (a.data_type, b.data_type) == ("f", "n")}
        are_zeros = len(results) > 4 and not any(results.values())
        for cell, result in results.items():
            if result is None or are_zeros:
                raise InputError(
                    f"{stored.path}, cell {cell}: the formula has no result; open and save the file in a spreadsheet"
                )


def _statistical(stored: Stored) -> Parts:
    """Read a file of Stata, SAS or SPSS. The values that it declares to be missing become gaps."""
    if stored.kind == ".xpt" and stored.file.seek(0, io.SEEK_END) % 80:  # it states no count of rows
        raise ValueError("it ends in the middle of a record")
    stored.file.seek(0)
    name = {".xpt": "xport", ".zsav": "sav"}.get(stored.kind, stored.kind[1:])
    read_file = getattr(optional("pyreadstat", "tables"), f"read_{name}")
    described = read_file(stored.file, metadataonly=True)[1]
    stored.require_room((described.number_rows or 0) * described.number_columns)
    frame, described = read_file(stored.file)
    value_labels = described.variable_value_labels
    uses = collections.Counter(map(str, value_labels.values()))
    for column, labels in value_labels.items():
        # Labels that several columns share are the points of a rating scale, whose numbers are meant.
        if uses[str(labels)] == 1 and frame[column].dropna().isin(labels).all():
            frame[column] = frame[column].map(labels).astype("category")
    return {"": frame}


def _r(stored: Stored) -> Parts:
    """Read the data frames and matrices of a saved workspace or list, or a single one."""
    rdata = optional("rdata", "tables")
    saved = rdata.parser.parse_data(stored.file.read(), extension=stored.kind)
    entry = saved.object
    while entry.info.type.name == "LIST":  # a workspace, whose functions rdata may fail to convert
        first, rest = entry.value
        entry.value, entry = (entry.tag if first.info.type.name == "CLO" else first, rest), rest
    objects = rdata.conversion.convert(saved)
    parts = {}
    for name, x in objects.items() if isinstance(objects, dict) else [("", objects)]:
        if hasattr(x, "to_pandas") and x.ndim < 3:  # a matrix with dimnames
            x = pd.DataFrame(x.to_pandas()).rename_axis(None)
        if isinstance(x, pd.DataFrame) and x.index.equals(pd.RangeIndex(1, len(x) + 1)):  # rows that have no names
            x = x.reset_index(drop=True)
        if isinstance(x, pd.Categorical):
            x = pd.DataFrame(x)
        if isinstance(x, pd.DataFrame) or (isinstance(x, np.ndarray) and x.dtype.kind in "fib"):
            parts[name] = x
    return parts


READERS = {
    **dict.fromkeys([".npy", ".npz"], _numpy),
    **dict.fromkeys([".xlsx", ".xls"], _workbook),
    **dict.fromkeys([".dta", ".sav", ".zsav", ".por", ".xpt", ".sas7bdat"], _statistical),
    **dict.fromkeys([".rds", ".rdata", ".rda"], _r),
    ".mat": _matlab,
    ".mtx": _matrix_market,
    ".parquet": _parquet,
    ".h5ad": _anndata,
}
