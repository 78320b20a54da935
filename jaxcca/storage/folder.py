"""A saved folder: a JSON manifest, and a subfolder with the arrays. All use of Orbax is in this file.

Every kind of saved object ("model", "checkpoint", "state", "captioner", "index") goes through `write` and `read`. The
arrays go to a new subfolder and are read back. Renaming the manifest that points to them is then the single step that
switches versions. Whenever a write stops, the folder holds the old contents or the new.

The arrays are an Orbax checkpoint, except in two cases that Orbax cannot serve, which use .npy files: an index must be
memory-mapped, and Orbax writes NumPy arrays only in the first of several processes.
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
from jaxcca._core.blocks import row_chunks
from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.writing import flush, flush_tree, require_harmless, require_local
from jaxcca.storage import places
from jaxcca.storage.places import Location

FORMAT_VERSION = 4
_SIGNATURE_BYTES = 100  # a manifest names its format within this many
_LONGEST_CAUSE = 160  # characters of another library's error that a message quotes

Arrays = dict[str, Any]  # NumPy or JAX arrays, by name
Json = dict[str, Any]


class Stored(NamedTuple):
    """What a folder holds: the version of its format, the JSON that its writer passed, and the arrays."""

    version: int
    contents: Json
    arrays: Arrays


def write(folder: StrPath, kind: str, contents: Json, arrays: Arrays, mapped: bool = False) -> None:
    """Replace the object of this kind in a folder, atomically.

    Arrays that are `mapped` will be memory-mapped when they are read. They open at once however large they are, and so
    have no checksum.
    """
    if mapped:
        require_local(folder)
    require_writable(folder, kind)
    manifest_path = _manifest_path(folder, kind)
    parent = manifest_path.parent
    subfolder = parent / f"{kind}-{uuid.uuid4().hex}"
    arrays = {name: np.asarray(arrays[name]) for name in sorted(arrays)}
    layout = "npy" if mapped or jax.process_index() > 0 else "orbax"
    manifest = {
        "format": f"jaxcca-{kind}",
        "version": FORMAT_VERSION,
        "folder": subfolder.name,
        "layout": layout,
        "arrays": {name: [array.dtype.name, array.shape] for name, array in arrays.items()},
        "sha256": None if mapped else digest(arrays.values()),
        "contents": contents,
        "contents_sha256": _json_digest(contents),
    }
    with places.locked(parent) as has_lock:
        previous = peek(folder, kind).get("folder")
        is_whole = False
        try:
            _write_arrays(subfolder, layout, arrays)
            _read_arrays(subfolder, manifest)
            is_whole = True
            _switch(manifest_path, subfolder, json.dumps(manifest))
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            cause = _cause_of(error)
            raise OSError(f"cannot save to {folder}: {cause}; any {kind} that was there is intact") from error
        finally:
            current = peek(folder, kind).get("folder")
            if current:
                # With no lock, any other subfolder may be one that another process is writing.
                _remove_versions(parent, kind, None if has_lock else [previous, subfolder.name], keep=current)
            elif not is_whole:  # a manifest that cannot be read may point to any whole version
                _remove_versions(parent, kind, [subfolder.name])


def require_writable(folder: StrPath, kind: str) -> None:
    """Raise `InputError` if a save would fail, or would replace somebody else's file. Call it before long work."""
    manifest_path = _manifest_path(folder, kind)
    if isinstance(manifest_path, Path):
        require_harmless("folder", [manifest_path.parent], [])  # a save of the outer folder would delete this one
        nearest = next(path for path in manifest_path.parents if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot save to {folder}: {nearest} is not a writable folder; choose another path")
    if exists(folder, kind) and b'"jaxcca-' not in manifest_path.read_bytes()[:_SIGNATURE_BYTES]:
        raise InputError(f"{manifest_path} exists and is not jaxcca's; remove it, or choose another folder")


def _cause_of(error: BaseException) -> str:
    """Return why a write failed, in the system's words. Orbax wraps them, and TensorStore buries them in a message."""
    system_messages = [message for message in map(os.strerror, errno.errorcode) if message in str(error)]
    if system_messages:
        return max(system_messages, key=len)
    inner = error.__cause__ or error.__context__
    return _cause_of(inner) if inner else repr(error)[:_LONGEST_CAUSE]


def _switch(manifest_path: Location, subfolder: Location, text: str) -> None:
    """Put a new manifest in place in one step, once all that it points to is on the disk."""
    if not isinstance(manifest_path, Path):  # a store shows an object only once it is whole
        manifest_path.write_bytes(text.encode())
        return
    draft = subfolder / manifest_path.name
    draft.write_text(text, encoding="utf-8")
    flush_tree(subfolder)
    draft.replace(manifest_path)


def _remove_versions(parent: Location, kind: str, names: list[str | None] | None, keep: str = "") -> None:
    """Remove the subfolders of arrays that have these names, or all of them for None, except for `keep`."""
    with contextlib.suppress(OSError):
        if keep and isinstance(parent, Path):
            flush(parent)  # or a power cut could bring back a manifest whose arrays are gone
        for path in parent.iterdir():
            # A save that was killed may have left a subfolder with Orbax's temporary suffix.
            match = re.fullmatch(rf"({kind}-[0-9a-f]{{32}})(\.orbax.*)?", path.name)
            if not match or path.name == keep or (names is not None and match[1] not in names):
                continue
            if isinstance(path, Path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.rmtree()


# Reading.


def exists(folder: StrPath, kind: str) -> bool:
    """Return whether a folder has a manifest of this kind."""
    with places.explaining_store_errors(folder):
        return _manifest_path(folder, kind).exists()


def peek(folder: StrPath, kind: str) -> Json:
    """Return the manifest, unchecked. It is empty if there is none or it is damaged, and then `read` says why."""
    with places.explaining_store_errors(folder):
        try:
            return dict(json.loads(_manifest_path(folder, kind).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}


def read(folder: StrPath, kind: str) -> Stored:
    """Return what a folder holds, checked against its checksums. `migrations` converts that of an earlier format."""
    if not exists(folder, kind):
        raise InputError(f"{folder} has no {kind}.json; give a folder that jaxcca saved a {kind} to")
    while True:
        subfolder_name = peek(folder, kind).get("folder")
        try:
            manifest_path = _manifest_path(folder, kind)
            manifest = _checked_manifest(manifest_path, folder)
            arrays = _read_arrays(manifest_path.with_name(manifest["folder"]), manifest)
            return Stored(manifest["version"], manifest["contents"], arrays)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore report damage with many types, some of them bare
            was_replaced = peek(folder, kind).get("folder") != subfolder_name
            if not was_replaced:  # otherwise another process has just saved, and its version can be read
                raise _damage_error(folder, kind, error) from error


def _checked_manifest(path: Location, folder: StrPath) -> Json:
    """Return a manifest, provided that this release knows its format and that it matches its checksum."""
    manifest = json.loads(path.read_bytes())
    if manifest["version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {manifest['version']}, and this jaxcca reads up to "
            f"{FORMAT_VERSION}; upgrade jaxcca"
        )
    checksum = _json_digest(manifest["contents"])
    if manifest.get("contents_sha256", checksum) != checksum:  # format 1 has none
        raise ValueError("the manifest does not match its checksum")
    return manifest


@contextlib.contextmanager
def interpreting(folder: StrPath, kind: str) -> Iterator[None]:
    """Report a missing key or a wrong type, in code that builds an object from what was read, as damage."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _damage_error(folder, kind, error) from error


def _damage_error(folder: StrPath, kind: str, error: Exception) -> InputError:
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_CAUSE]
    return InputError(
        f"the {kind} in {folder} is damaged ({cause}); restore the whole folder from a copy, or make it again"
    )


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Return the SHA-256 of the arrays' bytes, in order."""
    checksum = hashlib.sha256()
    for array in arrays:
        parts: Iterable[np.ndarray] = [array]
        if array.ndim == 2:  # rows may be on disk or in other processes, so they come a few at a time
            parts = (array[rows] for rows in row_chunks(array))
        for part in parts:
            checksum.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _json_digest(contents: Json) -> str:
    return hashlib.sha256(json.dumps(contents, allow_nan=False).encode()).hexdigest()


def _manifest_path(folder: StrPath, kind: str) -> Location:
    return places.locate(folder) / f"{kind}.json"


# The arrays' files. Orbax refuses empty arrays and gives meaning to some characters in a name, so each array that is
# not empty is stored under its position among the sorted names.


def _write_arrays(subfolder: Location, layout: str, arrays: Arrays) -> None:
    """Write arrays, which are in the order of their names, to a new subfolder."""
    by_position = {str(position): array for position, array in enumerate(arrays.values()) if array.size}
    with places.on_disk(subfolder, for_orbax=layout == "orbax", writing=True) as path:
        if layout == "orbax":
            _write_orbax(path, by_position)
        else:
            _write_npy(path, by_position)


def _read_arrays(subfolder: Location, manifest: Json) -> Arrays:
    """Return the arrays that a manifest lists, provided that they fit in memory and match their checksum."""
    entries = sorted(manifest["arrays"].items())
    is_mapped = manifest["sha256"] is None
    uses_orbax = not is_mapped and manifest.get("layout") != "npy"
    if not is_mapped:
        size = sum(math.prod(shape) * np.dtype(dtype).itemsize for _, (dtype, shape) in entries)
        advice = "use a larger machine, or a copy if this one is damaged"
        memory.require_memory(size, f"the arrays in {subfolder}", advice)
    blanks = {name: np.broadcast_to(np.zeros((), dtype), shape) for name, (dtype, shape) in entries}
    positions = {name: str(position) for position, name in enumerate(blanks) if blanks[name].size}
    template = {position: blanks[name] for name, position in positions.items()}
    with places.on_disk(subfolder, for_orbax=uses_orbax, writing=False) as path:
        restored = _read_orbax(path, template) if uses_orbax else _read_npy(path, template, is_mapped)
    arrays = blanks | {name: np.asarray(restored[position]) for name, position in positions.items()}
    if not is_mapped and digest(arrays.values()) != manifest["sha256"]:
        raise ValueError("the arrays do not match their checksum")
    return arrays


def _write_orbax(path: Path, arrays: Arrays) -> None:
    """Write arrays as an Orbax checkpoint."""
    import orbax.checkpoint as ocp  # slow to import

    memory.release()  # Orbax works on threads of its own, which cannot reuse what this one has freed
    # The save is over before the arrays can change, so they need no copy. Weights hardly compress.
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax warns without it
    )
    options = _single_process_options()
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=handlers, **options)
    with ocp.Checkpointer(handler, **options) as checkpointer:
        checkpointer.save(path, arrays)


def _read_orbax(path: Path, template: Arrays) -> Arrays:
    """Return the arrays of an Orbax checkpoint, which have the keys, types and shapes of the template's."""
    import orbax.checkpoint as ocp

    options = _single_process_options()
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(**options), **options) as checkpointer:
        return checkpointer.restore(path, template)


def _single_process_options() -> dict[str, Any]:
    """Return the options that stop Orbax from waiting for other processes. The arrays are whole on this one."""
    from orbax.checkpoint.options import MultiprocessingOptions

    if jax.process_count() == 1:
        return {}
    process = jax.process_index()
    options = MultiprocessingOptions(process, active_processes={process}, barrier_sync_key_prefix=f"jaxcca{process}")
    return {"multiprocessing_options": options}


def _write_npy(path: Path, arrays: Arrays) -> None:
    """Write each array to a .npy file in a new folder."""
    path.mkdir()
    for key, array in arrays.items():
        with (path / f"{key}.npy").open("wb") as file:
            # Given a real file, NumPy writes through C's buffer, and ignores an error in its last bytes.
            writer = types.SimpleNamespace(write=file.write)
            np.save(writer, array.view(_npy_type(array.dtype)), allow_pickle=False)


def _read_npy(path: Path, template: Arrays, is_mapped: bool) -> Arrays:
    """Return the arrays of .npy files, provided that they have the types and shapes of the template's."""
    arrays = {}
    for key, blank in template.items():
        array = np.load(path / f"{key}.npy", mmap_mode="r" if is_mapped else None)
        if array.shape != blank.shape or array.dtype != _npy_type(blank.dtype):
            raise ValueError("an array does not match the manifest")
        arrays[key] = array.view(blank.dtype)
    return arrays


def _npy_type(dtype: np.dtype) -> np.dtype:
    """Return the type in a .npy file. It cannot name one that NumPy lacks, such as bfloat16, and holds its bits."""
    is_extension = dtype.isbuiltin == 2
    return np.dtype(f"u{dtype.itemsize}") if is_extension else dtype
