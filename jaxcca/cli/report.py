"""The folder of `jaxcca fit --report`. A report replaces only what an earlier one wrote."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from jaxcca._core.errors import InputError, optional

_RECORD = ".jaxcca-report"  # the digest and name of each file that a report wrote, a line each
_FILES = re.compile(
    r"report\.html|(held_out|correlations|pairs|variance|tests|leak|cross_validation|folds|permutation_test|intervals"
    r"|(selected|loadings|weights|scores|loading_intervals|stability|importance)_\d+)\.csv"
)


def require_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse now, rather than after a long fit."""
    from jaxcca.data.writing import require_local

    optional("matplotlib", "plot")
    require_local(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder} for --report: {error.strerror}; choose another") from error
    _earlier_report(folder, inputs)


def write(folder: Path, texts: dict[str, str], inputs: Iterable[Path]) -> None:
    from jaxcca.data.writing import replacing, write_text

    files = {name: text.encode("utf-8", "backslashreplace") for name, text in texts.items()}
    assert all(map(_FILES.fullmatch, files))

    earlier = _earlier_report(folder, inputs)
    # Both reports are on record first, so that a stopped run leaves no file that seems to be the user's.
    write_text(folder / _RECORD, "".join([*earlier.values(), *map(_entry, files, files.values())]))
    for name, contents in files.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(contents)
    for name in earlier.keys() - files.keys():  # they would pass for this report's
        (folder / name).unlink()


def _earlier_report(folder: Path, inputs: Iterable[Path]) -> dict[str, str]:
    """The record of each file that has a report's name. Any that is not as a report left it belongs to the user."""
    record = (folder / _RECORD).read_text("utf-8", "replace") if (folder / _RECORD).is_file() else ""
    entries, inputs = {}, [path for path in inputs if path.exists()]
    for file in sorted(path for path in folder.iterdir() if _FILES.fullmatch(path.name.lower())):
        if file.exists() and any(map(file.samefile, inputs)):
            raise InputError(f"{file} is one of the inputs; choose another folder for --report")
        if not file.is_file() or (entry := _entry(file.name, file.read_bytes())) not in record:
            raise InputError(
                f"--report may replace {file}, which is not as an earlier report left it; "
                "move it, or choose another folder"
            )
        entries[file.name] = entry
    return entries


def _entry(name: str, contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}\n"
