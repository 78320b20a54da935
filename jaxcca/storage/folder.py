"""A JSON manifest and Orbax arrays in a folder, replaced atomically. All use of Orbax is in this file.

The arrays go to a new subfolder and are read back. Renaming the manifest that points to them is then the single step
that switches versions. Whenever a write stops, the folder holds the old contents or the new.
"""

import contextlib
import errno
import hashlib
import json
import math
import os
import re
import shutil
import types
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core import memory
from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.writing import flush, flush_tree, require_harmless, require_local
from jaxcca.stats.affine import row_chunks
from jaxcca.storage import places

FORMAT_VERSION = 4

Arrays = dict[str, Any]


class Stored(NamedTuple):
    version: int
    contents: dict[str, Any]
    arrays: Arrays


def exists(folder: StrPath, kind: str) -> bool:
    with places.reaching(folder):
        return _manifest(folder, kind).exists()


def peek(folder: StrPath, kind: str) -> dict[str, Any]:
    """The manifest, without the arrays. It is empty if there is none, or it is damaged, and then `read` says why."""
    with places.reaching(folder):
        try:
            return dict(json.loads(_manifest(folder, kind).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}


def require_writable(folder: StrPath, kind: str) -> None:
    """Fail now, rather than after training, and rather than replace somebody else's file."""
    if isinstance(manifest := _manifest(folder, kind), Path):
        require_harmless("folder", [manifest.parent], [])  # a save of the outer folder would delete this one
        nearest = next(path for path in manifest.parents if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot save to {folder}: {nearest} is not a writable folder; choose another path")
    if exists(folder, kind) and b'"jaxcca-' not in manifest.read_bytes()[:100]:
        raise InputError(f"{manifest} exists and is not jaxcca's; remove it, or choose another folder")


def write(folder: StrPath, kind: str, contents: dict[str, Any], arrays: Arrays, mapped: bool = False) -> None:
    """`mapped` arrays go to .npy files, which open at once however large they are, and so have no checksum."""
    if mapped:
        require_local(folder)
    require_writable(folder, kind)
    manifest, arrays = _manifest(folder, kind), {name: np.asarray(arrays[name]) for name in sorted(arrays)}
    target, text = manifest.parent / f"{kind}-{uuid.uuid4().hex}", json.dumps(contents, allow_nan=False)
    document: dict[str, Any] = {
        "format": f"jaxcca-{kind}",
        "version": FORMAT_VERSION,
        "folder": target.name,
        "layout": "npy" if mapped or jax.process_index() else "orbax",  # Orbax writes NumPy arrays on process 0 only
        "arrays": {name: [x.dtype.name, x.shape] for name, x in arrays.items()},
        "sha256": None if mapped else digest(arrays.values()),
        "contents": contents,
        "contents_sha256": hashlib.sha256(text.encode()).hexdigest(),
    }
    with places.locked(manifest.parent) as is_alone:
        earlier, is_whole = peek(folder, kind).get("folder"), False
        try:
            _write_arrays(target, document["layout"], arrays)
            _read_arrays(target, document)
            is_whole = True
            _switch(manifest, target, json.dumps(document))
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            raise OSError(f"cannot save to {folder}: {_cause(error)}; any {kind} that was there is intact") from error
        finally:
            if current := peek(folder, kind).get("folder"):
                # With no lock, any other subfolder may be one that is being written.
                _remove(manifest.parent, kind, None if is_alone else [earlier, target.name], keep=current)
            elif not is_whole:  # a manifest that cannot be read may point to any whole version
                _remove(manifest.parent, kind, [target.name])


def _cause(error: BaseException) -> str:
    """In the system's words. Orbax wraps the error in its own, and TensorStore buries it in its message."""
    text, inner = str(error), error.__cause__ or error.__context__
    known = [words for words in map(os.strerror, errno.errorcode) if words in text]
    return max(known, key=len) if known else _cause(inner) if inner else repr(error)[:200]


def _switch(manifest: Any, target: Any, text: str) -> None:
    if not isinstance(manifest, Path):  # a store shows an object only once it is whole
        manifest.write_bytes(text.encode())
        return
    draft = target / manifest.name
    draft.write_text(text, encoding="utf-8")
    flush_tree(target)
    draft.replace(manifest)


def _remove(folder: Any, kind: str, versions: list[Any] | None, keep: str = "") -> None:
    """The subfolders of these versions, or of all for None."""
    with contextlib.suppress(OSError):
        if keep and isinstance(folder, Path):
            flush(folder)  # or a power cut could bring back a manifest whose arrays are gone
        for path in folder.iterdir():
            match = re.fullmatch(rf"({kind}-[0-9a-f]{{32}})(\.orbax.*)?", path.name)
            if match and path.name != keep and (versions is None or match[1] in versions):
                shutil.rmtree(path, ignore_errors=True) if isinstance(path, Path) else path.rmtree()


def read(folder: StrPath, kind: str) -> Stored:
    if not exists(folder, kind):
        raise InputError(f"{folder} has no {kind}.json; give a folder that jaxcca saved a {kind} to")
    while True:
        begun = peek(folder, kind).get("folder")
        try:
            return _read(folder, _manifest(folder, kind))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore report damage with many types, some of them bare
            if peek(folder, kind).get("folder") == begun:  # otherwise a new save has replaced the arrays
                raise _damaged(folder, kind, error) from error


def _read(folder: StrPath, manifest: Any) -> Stored:
    document = json.loads(manifest.read_bytes())
    if document["version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {document['version']}, and this jaxcca reads up to "
            f"{FORMAT_VERSION}; upgrade jaxcca"
        )
    checksum = hashlib.sha256(json.dumps(document["contents"]).encode()).hexdigest()
    if document.get("contents_sha256", checksum) != checksum:
        raise ValueError("the manifest does not match its checksum")
    arrays = _read_arrays(manifest.with_name(document["folder"]), document)
    return Stored(document["version"], document["contents"], arrays)


def _write_arrays(target: Any, layout: str, arrays: Arrays) -> None:
    # Orbax refuses empty arrays, and gives meaning to some characters in a name.
    stored = {str(position): x for position, x in enumerate(arrays.values()) if x.size}
    with places.local(target, plain=layout == "orbax", writing=True) as path:
        (_write_npy if layout == "npy" else _write_orbax)(path, stored)


def _read_arrays(target: Any, document: dict[str, Any]) -> Arrays:
    shapes, mapped = sorted(document["arrays"].items()), document["sha256"] is None
    layout = "npy" if mapped else document.get("layout", "orbax")
    size = 0 if mapped else sum(math.prod(shape) * np.dtype(dtype).itemsize for _, (dtype, shape) in shapes)
    memory.require_memory(size, f"the arrays in {target}", "use a larger machine, or a copy if this one is damaged")
    arrays = {name: np.broadcast_to(np.zeros((), dtype), shape) for name, (dtype, shape) in shapes}
    names = {str(position): name for position, name in enumerate(arrays) if arrays[name].size}
    template = {key: arrays[name] for key, name in names.items()}
    with places.local(target, plain=layout == "orbax", writing=False) as path:
        restored = _read_npy(path, template, mapped) if layout == "npy" else _read_orbax(path, template)
    arrays.update({name: np.asarray(restored[key]) for key, name in names.items()})
    if not mapped and digest(arrays.values()) != document["sha256"]:
        raise ValueError("the arrays do not match their checksum")
    return arrays


def _write_npy(target: Path, arrays: Arrays) -> None:
    target.mkdir()
    for key, array in arrays.items():
        with (target / f"{key}.npy").open("wb") as file:
            # Given a real file, NumPy writes through C's buffer, and ignores an error in its last bytes.
            np.save(types.SimpleNamespace(write=file.write), array.view(_npy_type(array.dtype)), allow_pickle=False)


def _read_npy(target: Path, template: Arrays, mapped: bool) -> Arrays:
    arrays = {key: np.load(target / f"{key}.npy", mmap_mode="r" if mapped else None) for key in template}
    if any((arrays[key].shape, arrays[key].dtype) != (x.shape, _npy_type(x.dtype)) for key, x in template.items()):
        raise ValueError("an array does not match the manifest")
    return {key: arrays[key].view(x.dtype) for key, x in template.items()}


def _npy_type(dtype: np.dtype) -> np.dtype:
    """A .npy file cannot name a type that NumPy lacks, such as bfloat16, so it holds the bits as whole numbers."""
    is_extension = dtype.isbuiltin == 2
    return np.dtype(f"u{dtype.itemsize}") if is_extension else dtype


def _write_orbax(target: Path, arrays: Arrays) -> None:
    import orbax.checkpoint as ocp  # slow to import

    memory.release()  # Orbax works on threads of its own
    # The save is over before the arrays can change, so they need no copy. Weights hardly compress.
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=handlers, **_alone())
    with ocp.Checkpointer(handler, **_alone()) as checkpointer:
        checkpointer.save(target, arrays)


def _read_orbax(target: Path, template: Arrays) -> Arrays:
    import orbax.checkpoint as ocp

    with ocp.Checkpointer(ocp.StandardCheckpointHandler(**_alone()), **_alone()) as checkpointer:
        return checkpointer.restore(target, template)


def _alone() -> dict[str, Any]:
    """The arrays are whole on this host, so Orbax must not wait for the other processes."""
    from orbax.checkpoint.options import MultiprocessingOptions

    me = jax.process_index()
    options = MultiprocessingOptions(me, active_processes={me}, barrier_sync_key_prefix=f"jaxcca{me}")
    return {"multiprocessing_options": options} if jax.process_count() > 1 else {}


@contextlib.contextmanager
def interpreting(folder: StrPath, kind: str) -> Iterator[None]:
    """Round code that takes what was read to be whole."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _damaged(folder, kind, error) from error


def _damaged(folder: StrPath, kind: str, error: Exception) -> InputError:
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:160]
    return InputError(
        f"the {kind} in {folder} is damaged ({cause}); restore the whole folder from a copy, or make it again"
    )


def digest(arrays: Iterable[np.ndarray]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        # Rows on disk, or in other processes, come a few at a time.
        for part in (array[rows] for rows in row_chunks(array)) if array.ndim == 2 else [array]:
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _manifest(folder: StrPath, kind: str) -> Any:
    return places.locate(folder) / f"{kind}.json"
