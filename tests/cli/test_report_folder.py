"""A report that is stopped at any point leaves the old one or the new one."""

import contextlib
import itertools
import os
import shutil
import sys

import pytest

from jaxcca.cli.report.folder import write_report

pytestmark = pytest.mark.tiny
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, and folders that can be opened")

OLD = {"held_out.csv": "old", "tests.csv": "old", "scores_1.csv": "old", "report.html": "old"}
NEW = {"held_out.csv": "new", "tests.csv": "new", "leak.csv": "new", "report.html": "new"}
MINE = {"notes.txt": "mine"}


def shown(root):
    return {path.name: path.read_text() for path in root.glob("[!.]*") if path.exists()}


@contextlib.contextmanager
def before_each_operation(action):
    """Call `action` ahead of each change to the file system."""
    is_inside = False

    def watched(operation):
        def call(*arguments, **options):
            nonlocal is_inside
            if not is_inside:
                is_inside = True
                try:
                    action()
                finally:
                    is_inside = False
            return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "symlink", "mkdir", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def left_by_kills(root, action):
    """Copies of the folder as a kill would leave it at each point of the action."""
    copies = []

    def copy():
        copies.append(shutil.copytree(root, root.with_name(f"{root.name}-{len(copies)}"), symlinks=True))

    with before_each_operation(copy):
        action()
    return copies


def assert_the_next_run_tidies(root):
    write_report(root, OLD, [])
    assert shown(root) == OLD | MINE
    assert {path.name for path in root.iterdir()} == {*OLD, *MINE, ".jaxcca-report"}
    assert not any(path.is_symlink() for path in root.iterdir())


@pytest.fixture
def reported(tmp_path):
    (root := tmp_path / "report").mkdir()
    (root / "notes.txt").write_text("mine")
    write_report(root, OLD, [])
    return root


@posix
def test_a_kill_at_any_point_leaves_the_old_report_or_the_new(reported):
    copies = left_by_kills(reported, lambda: write_report(reported, NEW, []))
    assert shown(reported) == NEW | MINE
    assert {shown(root)["report.html"] for root in copies} == {"old", "new"}
    for root in copies:
        assert shown(root) in (OLD | MINE, NEW | MINE)
        assert_the_next_run_tidies(root)


@posix
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_at_any_point_leaves_the_old_report_or_the_new(error, reported):
    for failing in itertools.count():
        calls = itertools.count()

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise error

        with contextlib.suppress(error), before_each_operation(fail):
            write_report(reported, NEW, [])
        assert shown(reported) in (OLD | MINE, NEW | MINE)
        assert_the_next_run_tidies(reported)
        if next(calls) <= failing:
            break


def test_without_links_a_kill_may_lose_tables_but_mixes_nothing(reported, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    copies = left_by_kills(reported, lambda: write_report(reported, NEW, []))
    assert shown(reported) == NEW | MINE
    for root in copies:
        assert set(shown(root).values()) == {shown(root)["report.html"], "mine"}
        assert_the_next_run_tidies(root)
