"""One reading of a stream, as arrays on disk. Training by epochs reads those in any order."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.errors import InputError
from jaxcca.data.inputs import Schemas
from jaxcca.data.streams.stream import Stream
from jaxcca.data.tables.forms import is_anndata
from jaxcca.data.tables.schema import Schema

_DISK_SHARE = 0.9  # of the temporary folder's free space. An endless stream must not fill it


def on_disk(stream: Stream, schemas: Schemas, chunks: Iterator[Batch]) -> Batch:
    """Return the rows of the `chunks`, which are one reading of the stream, as arrays on disk.

    Plain arrays that the stream was made from are used where they are. Other rows go to temporary files, which last as
    long as the result.
    """
    if stream.arrays is not None and all(map(_needs_no_conversion, stream.arrays, schemas.flat)):
        for _ in chunks:  # reading them checks every value
            pass
        matrices = [np.asarray(x).reshape(len(x), -1) for x in stream.arrays]
    else:
        matrices = _in_temporary_files(chunks)
    return Batch(*PerInput.split(matrices, len(schemas.views)))


def _needs_no_conversion(x: Any, schema: Schema) -> bool:
    """Say whether x is an array of real numbers that its schema would leave as they are."""
    if is_anndata(x) or hasattr(x, "iloc") or schema.empty or schema.preparation:
        return False
    return np.asarray(x[:1]).dtype.kind in "biuf"


def _in_temporary_files(chunks: Iterator[Batch]) -> list[np.ndarray]:
    """Write each input to a file of its own, and return the files as memory-mapped arrays."""
    bytes_left = _DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free
    first = next(chunks)
    dtypes = [x.dtype for x in first.matrices]
    n_rows = 0
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in dtypes]
        for chunk in itertools.chain([first], chunks):
            n_rows += chunk.size
            for file, x, dtype in zip(files, chunk.matrices, dtypes, strict=True):
                if x.dtype.itemsize > dtype.itemsize:
                    raise InputError("a later chunk is float64 and the first was float32; give all chunks one type")
                bytes_left -= file.write(np.ascontiguousarray(x, dtype).data)
                file.flush()
            if bytes_left < 0:
                raise InputError(
                    f"the stream's first {n_rows:,} rows nearly fill the temporary folder; if it is endless or that "
                    "long, pass steps=, or else set TMPDIR"
                )
        inputs = zip(files, first.matrices, strict=True)
        return [np.memmap(file, x.dtype, "r", shape=(n_rows, x.shape[1])) for file, x in inputs]
