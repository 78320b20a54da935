"""What each released format saved, as one archive for each. Never regenerate an archive."""

import functools
import shutil
import tempfile
from pathlib import Path


@functools.cache
def _unpacked(version):
    folder = tempfile.TemporaryDirectory()
    shutil.unpack_archive(Path(__file__).with_name(f"{version}.tar.xz"), folder.name, filter="data")
    return folder


def saved(name):
    """Return the path of a saved folder, such as "v1/models/cca"."""
    version, _, inside = name.partition("/")
    return Path(_unpacked(version).name, inside)
