"""Reading the HDF5 layout of the DPCCA authors' program, which has a group of three vectors for each row."""

from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, optional, require_choice
from jaxcca._core.memory import require_memory
from jaxcca._core.types import StrPath

_BYTES_PER_NUMBER = 16  # each is held twice, in float64: in its row's vector, and in the matrix


def read_hdf5(path: StrPath, split: str = "train") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read the DPCCA authors' layout. It needs the extra `hdf5`.

    Args:
        path: A file with a group '%06d' for each row, which holds eng_feats, vis_feats and a second view of any name.
        split: "train", "val" or "test".

    Returns:
        X, Y and Z.
    """
    try:
        with optional("h5py", "hdf5").File(path, "r") as file:
            require_choice("split", split, list(file))
            x, y, z = _read_split(file[split], path, split)
    except OSError as error:
        raise InputError(f"cannot read {path} as HDF5; check the path, or copy the file again") from error
    return x, y, z


def _members(node: Any) -> list[str]:
    """Return the names in an HDF5 group. A data set has none."""
    return list(node) if hasattr(node, "keys") else []


def _read_split(group: Any, path: StrPath, split: str) -> list[np.ndarray]:
    """Return the three matrices of an HDF5 group of numbered rows."""
    keys = _members(group)
    if not keys or not all(key.isdecimal() for key in keys):
        raise InputError(f"{path}: {split} is not a group of numbered rows; name them 000000, 000001 and so on")
    keys.sort(key=int)
    names = ["eng_feats", _second_view(group[keys[0]], path), "vis_feats"]
    views: list[list[np.ndarray]] = [[], [], []]
    for key in keys:
        row = group[key]
        members = _members(row)
        for name, vectors in zip(names, views, strict=True):
            if name not in members:
                raise InputError(f"{path}: {split}/{key} has no {name}; give each row {', '.join(names)}")
            stored = row[name]
            require_memory(len(keys) * _BYTES_PER_NUMBER * getattr(stored, "size", 0), str(path), "split it")
            vector = np.atleast_1d(np.squeeze(stored[()]))
            vectors.append(vector)
            if vector.ndim != 1 or vector.shape != vectors[0].shape:
                raise InputError(
                    f"{path}: {split}/{key}/{name} has shape {vector.shape}; give each row one vector, "
                    "all of one length"
                )
    return [np.array(vectors) for vectors in views]


def _second_view(row: Any, path: StrPath) -> str:
    """Return the name of the second view in a row's group. The authors' is German."""
    others = sorted(set(_members(row)) - {"eng_feats", "vis_feats"})
    if not others or "ger_feats" in others:
        return "ger_feats"
    features = [name for name in others if name.endswith("_feats")]
    candidates = features if features else others
    if len(candidates) > 1:
        raise InputError(f"{path}: the second view could be any of {', '.join(candidates)}; keep one of them")
    return candidates[0]
