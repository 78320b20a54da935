"""The folder of `jaxcca fit --report`. A report replaces only what an earlier one wrote, and all of it at once.

The folder may hold the user's files, so it cannot be swapped whole. Instead, both reports are put in a draft folder,
and for a moment each file's name is a link through `current`, which points at one of them. One rename of `current` then
switches every file. Wherever a run stops, `_settle` turns the links back into the files that they show.
"""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from jaxcca._core.errors import InputError, optional
from jaxcca.data.files.writing import flush, flush_tree, require_harmless, require_local
from jaxcca.storage.places import locked

_RECORD = ".jaxcca-report"  # the digest and name of each file that a report wrote, a line each
_DRAFT = ".jaxcca-report-draft"
_PAGE = "report.html"
_FILES = re.compile(
    r"report\.html|(held_out|correlations|pairs|variance|tests|leak|cross_validation|folds|permutation_test|intervals"
    r"|(selected|loadings|weights|scores|loading_intervals|stability|importance)_\d+)\.csv"
)


def require_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Make the folder, and check that a report can go in it, so that a long fit is not wasted."""
    optional("matplotlib", "plot")
    require_local(folder)
    require_harmless("--report", [folder], [])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder} for --report: {error.strerror}; choose another") from error
    with locked(folder):
        _settle(folder)
        _earlier_report(folder, inputs)


def write_report(folder: Path, texts: dict[str, str], inputs: Iterable[Path]) -> None:
    """Replace the folder's report with the one that has these files."""
    files = {name: text.encode("utf-8", "backslashreplace") for name, text in texts.items()}
    assert all(map(_FILES.fullmatch, files))

    with locked(folder):
        _settle(folder)
        earlier = _earlier_report(folder, inputs)
        try:
            _write_draft(folder, earlier, files)
            if _make_pointers(folder / _DRAFT):
                _switch_at_once(folder, set(earlier), set(files))
            else:
                _switch_in_turn(folder, set(earlier), set(files))
        except OSError as error:
            raise OSError(f"cannot write the report to {folder}: {error.strerror or error}") from error
        finally:
            _settle(folder)


def _write_draft(folder: Path, earlier: dict[str, str], files: dict[str, bytes]) -> None:
    """Put both reports in the draft, and on record, so that a stopped run leaves no file that seems the user's."""
    draft = folder / _DRAFT
    (draft / "old").mkdir(parents=True)
    (draft / "new").mkdir()
    for name in earlier:
        shutil.copy2(folder / name, draft / "old" / name)
    for name, contents in files.items():
        (draft / "new" / name).write_bytes(contents)
        if name in earlier:
            shutil.copymode(folder / name, draft / "new" / name)
    entries = [*earlier.values(), *map(_record_line, files, files.values())]
    (draft / _RECORD).write_bytes("".join(entries).encode())
    flush_tree(draft)
    (draft / _RECORD).replace(folder / _RECORD)


def _make_pointers(draft: Path) -> bool:
    """Link `current` to the old report and `next` to the new, and say whether the file system allows that."""
    if sys.platform == "win32":  # it cannot rename one link to a folder over another
        return False
    try:
        (draft / "current").symlink_to("old")
        (draft / "next").symlink_to("new")
    except OSError:
        return False
    return True


def _switch_at_once(folder: Path, old: set[str], new: set[str]) -> None:
    """Make each name a link through `current`, and then point that at the new report."""
    draft = folder / _DRAFT
    flush(draft)
    for name in sorted(old | new):
        (draft / "link").symlink_to(Path(_DRAFT, "current", name))
        (draft / "link").replace(folder / name)
    flush(folder)
    (draft / "next").replace(draft / "current")
    flush(draft)


def _switch_in_turn(folder: Path, old: set[str], new: set[str]) -> None:
    """Switch without links. Tables may be missing for a moment, but any that is there belongs to the page."""
    for name in old - {_PAGE}:
        (folder / name).unlink()
    for name in [_PAGE, *(new - {_PAGE})]:
        (folder / _DRAFT / "new" / name).replace(folder / name)


def _settle(folder: Path) -> None:
    """Replace each link into the draft with the file that it shows, if any, and then remove the draft."""
    if not (folder / _DRAFT).exists():
        return
    for path in sorted(folder.iterdir()):
        if not path.is_symlink() or path.readlink() != Path(_DRAFT, "current", path.name):
            continue
        if path.exists():
            (folder / path.readlink()).replace(path)
        else:
            path.unlink()
    flush(folder)
    shutil.rmtree(folder / _DRAFT)


def _earlier_report(folder: Path, inputs: Iterable[Path]) -> dict[str, str]:
    """Return the record's line for each file of the earlier report. Refuse any other, which is the user's."""
    record = (folder / _RECORD).read_text("utf-8", "replace") if (folder / _RECORD).is_file() else ""
    files = sorted(path for path in folder.iterdir() if _FILES.fullmatch(path.name.lower()))
    require_harmless("--report", files, inputs)
    entries = {}
    for file in files:
        if file.is_file():
            entries[file.name] = _record_line(file.name, file.read_bytes())
        if not file.is_file() or entries[file.name] not in record:
            raise InputError(
                f"--report may replace {file}, which is not as an earlier report left it; "
                "move it, or choose another folder"
            )
    return entries


def _record_line(name: str, contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}\n"
