"""One reading of a stream, as arrays on disk that can be read in any order."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca.data import annotated
from jaxcca.data.schema import Schema
from jaxcca.data.schemas import Schemas
from jaxcca.data.stream import Stream


def on_disk(stream: Stream, schemas: Schemas, chunks: Iterator[Rows]) -> list[np.ndarray]:
    """Return each input's rows. Unless they are plain arrays already, they go to files that last as long as these."""
    if stream.arrays is None or not all(map(_is_plain, stream.arrays, schemas.flat)):
        return _in_temporary_files(chunks)
    for _ in chunks:  # checks every value
        pass
    return [x.reshape(len(x), -1) for x in map(np.asarray, stream.arrays)]


def _is_plain(x: np.ndarray, schema: Schema) -> bool:
    if annotated.is_anndata(x) or hasattr(x, "iloc") or schema.empty or schema.preparation:
        return False
    return np.asarray(x[:1]).dtype.kind in "biuf"


def _in_temporary_files(chunks: Iterator[Rows]) -> list[np.ndarray]:
    room = 0.9 * shutil.disk_usage(tempfile.gettempdir()).free
    with contextlib.ExitStack() as stack:
        first, rows = next(chunks).matrices, 0
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in first]
        for chunk in itertools.chain([first], (own.matrices for own in chunks)):
            rows += len(chunk[0])
            for file, x, model in zip(files, chunk, first, strict=True):
                if x.dtype.itemsize > model.dtype.itemsize:
                    raise InputError("a later chunk is float64 and the first was float32; give all chunks one type")
                room -= file.write(np.ascontiguousarray(x, model.dtype).data)
                file.flush()
            if room < 0:
                raise InputError(
                    f"the stream's first {rows:,} rows nearly fill the temporary folder; if it is endless or that "
                    "long, pass steps=, or else set TMPDIR"
                )
        return [np.memmap(file, x.dtype, "r", shape=(rows, x.shape[1])) for file, x in zip(files, first, strict=True)]
