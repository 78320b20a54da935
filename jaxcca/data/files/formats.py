"""Reading the binary formats that hold a table. A library reads each, and nothing is unpickled or evaluated."""

import collections
import io
import itertools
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
from jaxcca._core.types import Matrix
from jaxcca.data.files.lines import Opener
from jaxcca.data.tables.forms import Labelled

Parts = dict[Any, pd.DataFrame | Matrix]  # the sheets, arrays or objects of a file, by name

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
_SHEET_CELL_BYTES = 64  # pandas holds each cell as a Python object
_ANNDATA_ENTRY_BYTES = 24  # a value, its index and a copy
_FEW_FORMULAS = 4  # this many may all truly give zero
_SAS_RECORD = 80  # bytes, in a transport file
_PYREADSTAT_NAMES = {".xpt": "xport", ".zsav": "sav"}  # where its reader is not named after the suffix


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
        """Open the file as a zip archive, if what it holds is not too large."""
        archive = zipfile.ZipFile(self.file)
        self.require_room(sum(member.file_size for member in archive.infolist()))
        return archive


def suffix(path: str) -> str:
    """Return the suffix in lower case, before any .gz."""
    return Path(path.lower().removesuffix(".gz")).suffix


def recognise(path: str, source: Opener) -> str | None:
    """Name the format by its usual suffix, from the first bytes or else from the path. Text gives None."""
    with source() as file:
        start = file.read(max(map(len, _SIGNATURES)))
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature) and suffix(path) != ".npz":  # which is a zip archive, as a workbook is
            return kind
    # Many programs give text the suffix .xls, so that a spreadsheet opens it.
    return suffix(path) if suffix(path) in READERS.keys() - {".xls"} else None


def read(source: Opener, path: str, kind: str, part: str | None) -> pd.DataFrame | Matrix:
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
    if part is None and len(parts) == 1:
        part = first
    if part not in parts:
        raise InputError(f"{path} holds {', '.join(parts) or 'no table'}; name one, as in {path}:{first}")
    x = parts[part]
    if not isinstance(x, pd.DataFrame) and (x.dtype.kind not in "fiub" or x.ndim not in (1, 2)):
        raise InputError(f"{path} holds {x.dtype} values of shape {x.shape}; save rows × columns of numbers")
    if 0 in x.shape:
        raise InputError(f"{path} has no rows of numbers; check the path")
    return x


def _read_numpy(stored: Stored) -> Parts:
    """Read NumPy's array or archive of arrays, or the archive in which SciPy saves a sparse matrix."""
    if stored.kind == ".npy":
        return {"": np.load(stored.file, allow_pickle=False)}
    if "format.npy" in stored.archive().namelist():
        return {"": _check_indices(sparse.load_npz(stored.file))}
    return dict(np.load(stored.file, allow_pickle=False))


def _check_indices(matrix: Matrix) -> Matrix:
    """Return the matrix once any sparse indices are checked. SciPy would follow a damaged one out of bounds."""
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix


def _read_matlab(stored: Stored) -> Parts:
    """Read MATLAB's variables. A row vector becomes a column."""
    contents = scipy.io.whosmat(stored.file)
    stored.require_room(sum(sum(shape) if kind == "sparse" else math.prod(shape) for _, shape, kind in contents))
    arrays = scipy.io.loadmat(stored.file)
    parts = {}
    for name, shape, kind in contents:
        x = arrays[name]
        if kind == "sparse" and math.prod(shape) <= _MOST_DENSE_CELLS:
            x = x.toarray()
        parts[name] = x.T if shape[0] == 1 else x
    return parts


def _read_matrix_market(stored: Stored) -> Parts:
    """Read a matrix from a copy of the bytes. SciPy's reader ends the process if a file is closed under it."""
    raw = stored.file.read()
    rows, columns, entries, *_ = scipy.io.mminfo(io.BytesIO(raw))
    stored.require_room(8 * (rows + columns + entries))
    return {"": scipy.io.mmread(io.BytesIO(raw))}


def _read_parquet(stored: Stored) -> Parts:
    """Read a data frame, with the index and the categories that pandas saved."""
    file = optional("pyarrow.parquet", "tables").ParquetFile(stored.file)
    stored.require_room(file.metadata.num_rows * file.metadata.num_columns)
    frame = pd.read_parquet(stored.file)
    metadata = file.schema_arrow.pandas_metadata
    if metadata:  # Arrow forgets that a column of numbers was a category
        labels = {column["name"] for column in metadata["columns"] if column["pandas_type"] == "categorical"}
        frame = frame.astype({name: "category" for name in frame.select_dtypes("number") if name in labels})
    return {"": frame}


def _read_anndata(stored: Stored) -> Parts:
    """Read the matrix X, or a layer, with the names of its rows and columns."""
    read_element = optional("anndata", "h5ad").io.read_elem
    with optional("h5py", "h5ad").File(stored.file) as file:
        layers = list(file.get("layers", ()))
        if stored.part not in (None, *layers):
            raise InputError(f"{stored.path} has the layers {layers}; name one of those, or none for X")
        x = file[f"layers/{stored.part}" if stored.part else "X"]
        entries = x["data"] if hasattr(x, "keys") else x
        require_memory(_ANNDATA_ENTRY_BYTES * entries.size, stored.path, "use it from Python")
        matrix, cells, columns = map(read_element, (x, file["obs"], file["var"]))
    with_names = Labelled.of if sparse.issparse(matrix) else pd.DataFrame
    return {stored.part: with_names(_check_indices(matrix), cells.index, columns.index)}


def _read_workbook(stored: Stored) -> Parts:
    """Read the cells of each sheet as they stand. A formula gives its stored result."""
    if stored.kind == ".xls":
        optional("xlrd", "tables")
    else:
        _check_sheets(stored)
    sheets = pd.read_excel(stored.file, None, header=None, dtype=object, keep_default_na=False, na_values=[""])
    return {title: sheet.dropna(axis=1, how="all") for title, sheet in sheets.items() if not sheet.empty}


def _check_sheets(stored: Stored) -> None:
    """Refuse a sheet that would not fit in memory, or whose formulas were never computed."""
    load = optional("openpyxl", "tables").load_workbook
    archive = stored.archive()
    has_formulas = any(b"<f" in archive.read(member) for member in archive.namelist() if "worksheets/" in member)
    as_typed = load(stored.file, read_only=True).worksheets
    as_computed = load(stored.file, read_only=True, data_only=True).worksheets
    for sheet, computed in zip(as_typed, as_computed, strict=True):
        if sheet.max_row and sheet.max_column:  # pandas fills in all up to the furthest cell
            size = _SHEET_CELL_BYTES * sheet.max_row * sheet.max_column
            require_memory(size, f"sheet {sheet.title!r} of {stored.path}", "delete its far cells")
        if has_formulas and stored.part in (None, sheet.title):
            _require_results(sheet, computed, stored.path)


def _require_results(sheet: Any, computed: Any, path: str) -> None:
    """Refuse formulas with no results in a sheet of openpyxl. A library that writes them stores none, or zeros."""
    flatten = itertools.chain.from_iterable
    results = {
        cell.coordinate: result.value
        for cell, result in zip(flatten(sheet.rows), flatten(computed.rows), strict=True)
        if cell.data_type == "f" and result.data_type == "n"
    }
    are_zeros = len(results) > _FEW_FORMULAS and not any(results.values())
    for cell, result in results.items():
        if result is None or are_zeros:
            raise InputError(f"{path}, cell {cell}: the formula has no result; open and save the file in a spreadsheet")


def _read_statistical(stored: Stored) -> Parts:
    """Read a file of Stata, SAS or SPSS. The values that it declares to be missing become gaps."""
    if stored.kind == ".xpt" and stored.file.seek(0, io.SEEK_END) % _SAS_RECORD:  # it states no count of rows
        raise ValueError("it ends in the middle of a record")
    stored.file.seek(0)
    name = _PYREADSTAT_NAMES.get(stored.kind, stored.kind[1:])
    read_file = getattr(optional("pyreadstat", "tables"), f"read_{name}")
    _, metadata = read_file(stored.file, metadataonly=True)
    stored.require_room(metadata.number_rows * metadata.number_columns if metadata.number_rows else 0)
    frame, metadata = read_file(stored.file)
    value_labels = metadata.variable_value_labels
    uses = collections.Counter(map(str, value_labels.values()))
    for column, labels in value_labels.items():
        # Labels that several columns share are the points of a rating scale, whose numbers are meant.
        if uses[str(labels)] == 1 and frame[column].dropna().isin(labels).all():
            frame[column] = frame[column].map(labels).astype("category")
    return {"": frame}


def _read_r(stored: Stored) -> Parts:
    """Read the data frames and matrices of a saved workspace or list, or a single one."""
    rdata = optional("rdata", "tables")
    saved = rdata.parser.parse_data(stored.file.read(), extension=stored.kind)
    # A workspace is a linked list. rdata may fail to convert its functions, so each is replaced by its name.
    entry = saved.object
    while entry.info.type.name == "LIST":
        first, rest = entry.value
        if first.info.type.name == "CLO":
            entry.value = entry.tag, rest
        entry = rest
    objects = rdata.conversion.convert(saved)
    if not isinstance(objects, dict):
        objects = {"": objects}

    parts = {}
    for name, x in objects.items():
        if hasattr(x, "to_pandas") and x.ndim <= 2:  # a matrix with dimnames
            x = pd.DataFrame(x.to_pandas()).rename_axis(None)
        if isinstance(x, pd.DataFrame):
            has_row_names = not x.index.equals(pd.RangeIndex(1, len(x) + 1))
            parts[name] = x if has_row_names else x.reset_index(drop=True)
        elif isinstance(x, pd.Categorical):
            parts[name] = pd.DataFrame(x)
        elif isinstance(x, np.ndarray) and x.dtype.kind in "fib":
            parts[name] = x
    return parts


READERS = {
    **dict.fromkeys([".npy", ".npz"], _read_numpy),
    **dict.fromkeys([".xlsx", ".xls"], _read_workbook),
    **dict.fromkeys([".dta", ".sav", ".zsav", ".por", ".xpt", ".sas7bdat"], _read_statistical),
    **dict.fromkeys([".rds", ".rdata", ".rda"], _read_r),
    ".mat": _read_matlab,
    ".mtx": _read_matrix_market,
    ".parquet": _read_parquet,
    ".h5ad": _read_anndata,
}
