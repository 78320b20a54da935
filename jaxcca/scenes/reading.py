"""The files of Abstract Scenes, as its makers publish them."""

import contextlib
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
_THEME = 10  # scenes in a row share a theme
_CYCLE = 10  # themes are dealt to the splits by their number modulo this
_SPLITS = {"train": range(7), "validation": range(7, 8), "test": range(8, 10)}


class Corpus(NamedTuple):
    """Scenes with captions.

    Attributes:
        scenes: A scene's id is its position.
        captions: A list for each scene.
    """

    scenes: list[Scene]
    captions: list[list[str]]

    def take(self, ids: list[int]) -> "Corpus":
        """Return some of the scenes.

        Args:
            ids: Their positions.

        Returns:
            Those, with their captions.
        """
        return Corpus([self.scenes[i] for i in ids], [self.captions[i] for i in ids])

    def split(self, name: str) -> list[int]:
        """Return the scenes of a split. Ten scenes in a row share a theme, and stay together.

        Args:
            name: "train", "validation" or "test".

        Returns:
            The ids, for `take`.
        """
        require_choice("split", name, _SPLITS)
        return [i for i in range(len(self.scenes)) if i // _THEME % _CYCLE in _SPLITS[name]]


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
    """Return the file of scenes, given either it or the data set's folder."""
    if not Path(path).is_dir():
        return Path(path)
    files = sorted(Path(path).glob("Scenes*.txt*"))
    if len(files) != 1:
        raise InputError(f"{path} has {len(files)} files named Scenes*.txt; give the path of the scene file itself")
    return files[0]


def read_scenes(path: StrPath) -> list[Scene]:
    """Read a file of scenes.

    Its first line is their count. Each scene is then a line `class count`, and a line for each of that many objects.
    """
    reader = _SceneReader(path)
    scenes = []
    for _ in range(reader.count("count")):
        n_objects = reader.count("class count")
        scenes.append(Scene(tuple(reader.clipart() for _ in range(n_objects))))
    if reader.next_line():
        raise reader.error(f"there are more than {len(scenes)} scenes; fix the first line")
    return scenes


class _SceneReader:
    """Reads a file of scenes a line at a time, and keeps the line's number for its errors."""

    def __init__(self, path: StrPath) -> None:
        self._path = path
        self._lines = _numbered_lines(path)
        self._number = 0

    def error(self, message: str) -> InputError:
        return InputError(f"{self._path}, line {self._number}: {message}")

    def next_line(self) -> str:
        """Return the next line that is not blank, or "" at the end of the file."""
        self._number, line = next(self._lines, (self._number, ""))
        return line

    def cells(self, form: str) -> list[str]:
        """Return the cells of the next line, which must be as many as `form` names."""
        line = self.next_line()
        if not line:
            raise InputError(
                f"{self._path} ends at line {self._number}, before `{form}`; it is cut short, or a count is wrong"
            )
        cells = line.split()
        if len(cells) != len(form.split()):
            raise self.error(f"expected `{form}`, found {line[:60]!r}; fix it, or a count above")
        return cells

    def count(self, form: str) -> int:
        """Return the whole number that ends the next line."""
        cell = self.cells(form)[-1]
        if not _WHOLE.fullmatch(cell):
            raise self.error(f"{cell[:40]!r} is not a count; write `{form}` in whole numbers")
        return int(cell)

    def clipart(self) -> Clipart:
        """Return the object that the next line describes."""
        cells = self.cells("png type object x y depth flip")
        _, kind, number, x, y, depth, flip = cells
        with contextlib.suppress(ValueError):
            item = Clipart(int(kind), int(number), float(x), float(y), int(depth), bool(int(flip)))
            if item.depth in range(len(SCALES)) and int(flip) in (0, 1) and math.isfinite(item.x + item.y):
                return item
        raise self.error(
            f"cannot use {' '.join(cells)!r}; after the file name give type, object, x and y as numbers, then depth "
            "as 0, 1 or 2, and flip as 0 or 1"
        )


def read_ids(path: StrPath, count: int) -> list[int]:
    """Read a file with one scene id on each line. Each must be below `count`."""
    ids = []
    for number, line in _numbered_lines(path):
        if not _WHOLE.fullmatch(line) or int(line) >= count:
            raise InputError(f"{path}, line {number}: {line[:40]!r} is not a scene id; give one of 0 to {count - 1}")
        ids.append(int(line))
    if not ids:
        raise InputError(f"{path} has no ids; give one scene id a line")
    return ids


def _read_captions(path: Path, count: int, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the id of the scene and the text of each caption that has any. There are `count` scenes."""
    for number, line in _numbered_lines(path, encoding):
        match = _CAPTION.fullmatch(line)
        if match is None:
            raise InputError(f"{path}, line {number}: found {line[:60]!r}; write `scene<TAB>index<TAB>text`")
        scene, text = match.groups()
        if int(scene) >= count:
            raise InputError(f"{path}, line {number}: there is no scene {scene}; ids run from 0 to {count - 1}")
        if text:
            yield int(scene), text


def _numbered_lines(path: StrPath, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number from 1."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield number, line.strip()
