"""From table files to the rows of a fit: choosing columns, joining on an id, and missing values."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, require_choice, warn
from jaxcca.data.tables import Table

Missing = Literal["error", "drop", "mean"]


class Choice(NamedTuple):
    """A table and the columns to take, by default all. Those with `words` or named as `categorical` are labels.

    Any `means` fill gaps, in place of the table's own.
    """

    table: Table
    columns: Sequence[str] | None = None
    words: bool = False
    categorical: Sequence[str] = ()
    means: Mapping[str, float] | None = None


def expand(table: Table, selection: str) -> list[str]:
    """Names or numbers from 1, with commas between. FIRST:LAST is a range, and a leading ! leaves some out."""
    names = list(table.frame.columns)

    def position(item: str) -> int:
        if item not in names and item.isdecimal() and 1 <= int(item) <= len(names):
            return int(item) - 1
        _require_column(table, item)
        return names.index(item)

    chosen = []
    for item in [selection] if selection in names else map(str.strip, selection.removeprefix("!").split(",")):
        ends = [item] if item in names else item.split(":", 1)
        chosen += names[position(ends[0]) : position(ends[-1]) + 1]
    return [name for name in names if name not in chosen] if selection.startswith("!") else list(dict.fromkeys(chosen))


def assemble(choices: Sequence[Choice], key: str | None = None, missing: Missing = "error") -> list[Any]:
    """A data frame for each choice, with their rows matched; or an array, for a file with no names at all."""
    require_choice("missing", missing, ("error", "drop", "mean"))
    frames = [_columns(choice, key, missing) for choice in choices]
    if key is not None:
        common = functools.reduce(lambda a, b: a.intersection(b, sort=False), (frame.index for frame in frames))
        if lost := max(len(frame) for frame in frames) - len(common):
            first = next(frame.index.difference(common)[0] for frame in frames if len(frame) > len(common))
            if missing != "drop" or common.empty:
                raise InputError(f"{key} {first!r} is not in every file; correct it, or use --missing drop")
            warn(f"{lost} row(s) were dropped because their {key} is not in every file, first {first!r}")
        frames = [frame.loc[common] for frame in frames]
    if len({len(frame) for frame in frames}) > 1:
        counts = ", ".join(f"{c.table.path} has {len(frame)}" for c, frame in zip(choices, frames, strict=True))
        raise InputError(f"the row counts differ: {counts}; match the rows, or join them with --id")
    labelled = [frame.index for frame in frames if not isinstance(frame.index, pd.RangeIndex)]
    if len(labelled) == len(frames) and labelled[0].is_unique and all(set(i) == set(labelled[0]) for i in labelled):
        frames = [frame.loc[labelled[0]] for frame in frames]
    elif any(not index.equals(labelled[0]) for index in labelled):
        raise InputError("the files' row labels differ and cannot be aligned; give each the same unique labels")
    frames = [frame.set_axis(labelled[0]) if labelled else frame for frame in frames]

    gaps = np.any([frame.isna().any(axis=1).to_numpy() for frame in frames], axis=0)
    if gaps.any():
        fate = "dropped" if missing == "drop" else "filled with their column's mean"
        warn(f"{gaps.sum()} of {len(gaps)} rows have missing values, and were {fate}")
        frames = [
            f[~gaps] if missing == "drop" else f.fillna(c.means or f.mean(numeric_only=True))
            for f, c in zip(frames, choices, strict=True)
        ]
    return [
        f if c.table.named or c.words or c.categorical or gaps.any() else f.to_numpy()
        for f, c in zip(frames, choices, strict=True)
    ]


def _require_column(table: Table, name: str) -> None:
    if name not in table.frame.columns:
        raise InputError(f"{table.path} has no column {name!r}; it has {', '.join(table.frame.columns[:20])}")


def _columns(choice: Choice, key: str | None, missing: Missing) -> pd.DataFrame:
    table, frame = choice.table, choice.table.frame
    if key is not None and key not in frame.columns:  # one file's "id" is often another's "ID"
        key = next((name for name in frame.columns if name.casefold() == key.casefold()), key)
    names = [name for name in choice.columns or frame.columns if name != key]
    for name in (*names, *([key] if key else [])):
        _require_column(table, name)
    if not names or not frame.columns.is_unique:
        raise InputError(f"{table.path} has no columns to use, or repeats a name; give each column its own")
    columns = {}
    for name in names:
        is_label = name in choice.categorical or (choice.words and table.is_words(name))
        column = table.labels(name) if is_label else table.numbers(name)
        columns[name] = column.astype("category") if name in choice.categorical else column
    table.require_no_total(list(columns.values()))
    for name, column in columns.items():
        gaps = column.isna()
        has_mean = column.dtype.kind == "f" and (choice.means is not None or not gaps.all())
        if gaps.any() and (missing == "error" or (missing == "mean" and not has_mean)):
            fix = "or use --missing drop or mean" if has_mean else "as it has no mean, or use --missing drop"
            raise table.complaint(name, gaps.argmax(), f"is missing; fill it in, {fix}")
    index = frame.index if key is None else pd.Index(table.labels(key), name=key)
    if key is not None and (bad := index.duplicated() | index.isna()).any():
        raise table.complaint(key, bad.argmax(), "is missing or repeated; give each row its own id")
    return pd.DataFrame({name: column.array for name, column in columns.items()}, index)
