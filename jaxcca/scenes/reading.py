"""The files of Abstract Scenes, as its makers publish them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import read_lines
from jaxcca.scenes.clipart import SCALES, Clipart, Scene

_CAPTION = re.compile(r"\s*(\d{1,12})\s+\d+(?:\s+(.*))?", re.DOTALL)
_WHOLE = re.compile(r"\d{1,12}")
_BLOCKS = {"train": range(7), "validation": range(7, 8), "test": range(8, 10)}


class Corpus(NamedTuple):
    """Scenes with captions.

    Attributes:
        scenes: A scene's id is its position.
        captions: A list for each scene.
    """

    scenes: list[Scene]
    captions: list[list[str]]

    def take(self, ids: list[int]) -> "Corpus":
        """Some of the scenes.

        Args:
            ids: Their positions.

        Returns:
            Those, with their captions.
        """
        return Corpus([self.scenes[i] for i in ids], [self.captions[i] for i in ids])

    def split(self, name: str) -> list[int]:
        """The split by blocks. Ten scenes in a row share a theme, and stay together.

        Args:
            name: "train", "validation" or "test".

        Returns:
            The ids, for `take`.
        """
        require_choice("split", name, _BLOCKS)
        return [i for i in range(len(self.scenes)) if i // 10 % 10 in _BLOCKS[name]]


def load(path: StrPath, encoding: str | None = None) -> Corpus:
    """Read Abstract Scenes.

    Args:
        path: The data set's folder, or its Scenes_*.txt.
        encoding: For captions that are not Unicode, such as "cp1252".

    Returns:
        The scenes, with any captions in SimpleSentences/ beside that file.
    """
    file = scene_file(path)
    scenes = read_scenes(file)
    captions: list[list[str]] = [[] for _ in scenes]
    for source in sorted(file.parent.glob("SimpleSentences/SimpleSentences*.txt*")):
        for scene, caption in _read_captions(source, len(scenes), encoding):
            captions[scene].append(caption)
    return Corpus(scenes, captions)


def scene_file(path: StrPath) -> Path:
    if not Path(path).is_dir():
        return Path(path)
    found = sorted(Path(path).glob("Scenes*.txt*"))
    if len(found) != 1:
        raise InputError(f"{path} has {len(found)} files named Scenes*.txt; give the path of the scene file itself")
    return found[0]


def read_scenes(path: StrPath) -> list[Scene]:
    """The scene count; then for each scene `class n`, and n lines `png type object x y depth flip`."""
    lines = _filled(path)
    last = 0

    def following(form: str) -> tuple[int, list[str]]:
        nonlocal last
        last, line = next(lines, (last, ""))
        if not line:
            raise InputError(f"{path} ends at line {last}, before `{form}`; it is cut short, or a count is wrong")
        if len(cells := line.split()) != len(form.split()):
            raise InputError(f"{path}, line {last}: expected `{form}`, found {line[:60]!r}; fix it, or a count above")
        return last, cells

    def count(form: str) -> int:
        number, cells = following(form)
        if not _WHOLE.fullmatch(cells[-1]):
            raise InputError(
                f"{path}, line {number}: {cells[-1][:40]!r} is not a count; write `{form}` in whole numbers"
            )
        return int(cells[-1])

    scenes = [
        Scene(tuple(_clipart(path, *following("png type object x y depth flip")) for _ in range(count("class count"))))
        for _ in range(count("count"))
    ]
    if extra := next(lines, None):
        raise InputError(f"{path}, line {extra[0]}: there are more than {len(scenes)} scenes; fix the first line")
    return scenes


def read_ids(path: StrPath, count: int) -> list[int]:
    """One id a line, each below `count`."""
    ids = []
    for number, line in _filled(path):
        if not _WHOLE.fullmatch(line) or int(line) >= count:
            raise InputError(f"{path}, line {number}: {line[:40]!r} is not a scene id; give one of 0 to {count - 1}")
        ids.append(int(line))
    if not ids:
        raise InputError(f"{path} has no ids; give one scene id a line")
    return ids


def _filled(path: StrPath, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())


def _clipart(path: StrPath, number: int, cells: list[str]) -> Clipart:
    try:
        kind, index, depth, flip = (int(cells[i]) for i in (1, 2, 5, 6))
        x, y = float(cells[3]), float(cells[4])
        if depth in range(len(SCALES)) and flip in (0, 1) and math.isfinite(x + y):
            return Clipart(kind, index, x, y, depth, bool(flip))
    except ValueError:
        pass
    raise InputError(
        f"{path}, line {number}: cannot use {' '.join(cells)!r}; after the file name give type, object, x and y "
        "as numbers, then depth as 0, 1 or 2, and flip as 0 or 1"
    )


def _read_captions(path: Path, count: int, encoding: str | None) -> Iterator[tuple[int, str]]:
    for number, line in _filled(path, encoding):
        if not (found := _CAPTION.fullmatch(line)):
            raise InputError(f"{path}, line {number}: found {line[:60]!r}; write `scene<TAB>index<TAB>text`")
        if int(found[1]) >= count:
            raise InputError(f"{path}, line {number}: there is no scene {found[1]}; ids run from 0 to {count - 1}")
        if found[2]:
            yield int(found[1]), found[2]
