"""The HDF5 layout of the DPCCA authors' program."""

from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, optional, require_choice
from jaxcca._core.memory import require_memory
from jaxcca._core.types import StrPath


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
            group = file[split]
            if not hasattr(group, "keys") or not len(group) or not all(key.isdecimal() for key in group):
                raise InputError(f"{path}: {split} is not a group of numbered rows; name them 000000, 000001 and so on")
            rows: dict[str, list[np.ndarray]] = {name: [] for name in _names(group[min(group, key=int)], path)}
            for key in sorted(group, key=int):
                for name, found in rows.items():
                    if not hasattr(group[key], "keys") or name not in group[key]:
                        raise InputError(f"{path}: {split}/{key} has no {name}; give each row {', '.join(rows)}")
                    require_memory(len(group) * 16 * getattr(group[key][name], "size", 0), f"{path}", "split it")
                    found.append(np.atleast_1d(np.squeeze(group[key][name][()])))
                    if found[-1].ndim != 1 or found[-1].shape != found[0].shape:
                        raise InputError(
                            f"{path}: {split}/{key}/{name} has shape {found[-1].shape}; give each row one vector, "
                            "all of one length"
                        )
    except OSError as error:
        raise InputError(f"cannot read {path} as HDF5; check the path, or copy the file again") from error
    x, y, z = map(np.array, rows.values())
    return x, y, z


def _names(row: Any, path: StrPath) -> list[str]:
    others = sorted(set(row if hasattr(row, "keys") else ()) - {"eng_feats", "vis_feats"})
    for likely in (["ger_feats"], [name for name in others if name.endswith("_feats")]):
        others = [name for name in others if name in likely] or others
    if len(others) > 1:
        raise InputError(f"{path}: the second view could be any of {', '.join(others)}; keep one of them")
    return ["eng_feats", *(others or ["ger_feats"]), "vis_feats"]
