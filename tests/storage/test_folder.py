"""No path, second writer, kill or full disk loses a saved model, and a damaged one is refused."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcca import CCA, DCCANOI, Index, InputError, fit, load, save
from jaxcca.storage import folder
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and limits")]

X, Y, _ = reference.views(60)
MODELS = {count: fit(CCA(count), (X, Y)) for count in (1, 2, 3)}

WRITER = """
import sys
from tests.storage.test_folder import MODELS, save
while True:
    save(sys.argv[1], MODELS[int(sys.argv[2])])
    print(flush=True)
"""


def assert_whole(folder):
    found = load(folder)
    assert_array_equal(found.transform(X), MODELS[len(found.correlations)].transform(X))


@pytest.mark.parametrize("name", ["run[1]", "a*", "50%20#?", "掉 {x}", "a.__lock", "x.orbax-checkpoint-tmp", "a\nb"])
def test_any_legal_path(name, tmp_path):
    for count in (1, 2):
        save(tmp_path / name, MODELS[count])
    assert_array_equal(load(tmp_path / name).transform(X), MODELS[2].transform(X))


def check_two_writers(tmp_path, rounds):
    """Stop and kill two writers of one folder at random points, and check that it always holds a model that loads."""
    import signal

    rng, root = np.random.default_rng(0), Path(__file__).parents[2]
    save(tmp_path, MODELS[1])
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            lines = ([sys.executable, "-c", WRITER, tmp_path, count] for count in "23")
            writers = [stack.enter_context(subprocess.Popen(own, cwd=root, stdout=subprocess.PIPE)) for own in lines]
            for writer in writers:
                stack.callback(writer.kill)
                assert writer.stdout.readline()
            for _ in range(15):  # a stopped process leaves the files as a killed one would
                assert_whole(tmp_path)
                for sign in (signal.SIGSTOP, signal.SIGCONT):
                    time.sleep(rng.uniform(0, 0.05))
                    for writer in writers:
                        writer.send_signal(sign)
                    assert_whole(tmp_path)
            assert [writer.poll() for writer in writers] == [None, None]
        assert_whole(tmp_path)
    save(tmp_path, MODELS[1])
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.thorough
def test_two_writers_leave_a_model_that_loads(tmp_path):
    check_two_writers(tmp_path, rounds=1)


@pytest.mark.parametrize("line", ["fit x.npy y.npy --out model", "transform model x.npy --out scores.csv"])
def test_a_full_disk_gives_one_message_and_leaves_the_old_file(line, tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    save(tmp_path / "model", MODELS[2])
    (tmp_path / "scores.csv").write_text("old")
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (200, 200)); from jaxcca.cli import main; main()"
    settings = {"env": os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}}
    run = subprocess.run([sys.executable, "-c", limited, *line.split()], cwd=tmp_path, capture_output=True, **settings)
    lines = [own for own in run.stderr.decode().splitlines() if ".npy: 60 rows" not in own]
    assert (run.returncode, len(lines)) == (1, 1), lines
    assert "File too large; any" in lines[0]
    assert_whole(tmp_path / "model")
    assert (tmp_path / "scores.csv").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 4


def test_an_index_that_is_cut_short_leaves_the_old_one(tmp_path):
    import resource

    Index.build(MODELS[2], Y).save(tmp_path)
    larger, limits = Index.build(MODELS[2], np.tile(Y, (500, 1))), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (larger.vectors.nbytes - 1024, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*intact"):
            larger.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(Index.load(tmp_path)) == len(Y)


def test_arrays_that_do_not_read_back_leave_the_old_model(tmp_path, monkeypatch):
    save(tmp_path, MODELS[1])
    write = folder._write_orbax
    monkeypatch.setattr(folder, "_write_orbax", lambda path, arrays: write(path, jax.tree.map(np.zeros_like, arrays)))
    with pytest.raises(OSError, match=r"checksum.*intact"):
        save(tmp_path, MODELS[2])
    assert len(load(tmp_path).correlations) == 1
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("failing", range(3))
def test_one_failed_reading_of_the_manifest_loses_nothing(failing, tmp_path, monkeypatch):
    save(tmp_path, MODELS[1])
    read, calls = Path.read_bytes, []

    def flaky(path):
        calls.append(path)
        if len(calls) == failing + 1:
            raise OSError("Stale file handle")
        return read(path)

    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(Path, "read_bytes", flaky)
        save(tmp_path, MODELS[2])
    assert len(calls) > failing
    assert len(load(tmp_path).correlations) == (2 if failing else 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [("tests.csv", "mine"), ("Scores_1.csv", "mine"), ("report.html", "<code>x.csv</code>"), ("loadings_0.csv", None)],
)
def test_a_report_replaces_only_what_a_report_wrote(name, text, command):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'").use("agg")
    np.savetxt("x.csv", X, delimiter=",")
    np.savetxt("y.csv", Y, delimiter=",")
    if text is None:  # the user has added a note to a table of the last report
        command("fit x.csv y.csv --report .")
        text = Path(name).read_text() + "my note"
    Path(name).write_text(text)
    assert name in command("fit x.csv y.csv --report .", status=2).err
    assert Path(name).read_text() == text
    assert Path("x.csv").exists()


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Memory stands in for every store, so that nothing leaves this process."""
    from etils.epath import backend, gpath
    from fsspec.implementations.memory import MemoryFileSystem

    class Store(MemoryFileSystem):
        protocol, store, pseudo_dirs, cachable = "gs", {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def listdir(self, path, detail=False):
            return [path, f"{path}/", *super().listdir(path, detail)]  # as gcsfs lists a folder's placeholder

        def makedirs(self, path, exist_ok=False):
            raise AssertionError("s3fs would create the bucket")

    def filesystem(_, name):
        if name != "gcs":
            raise ImportError(name)
        return Store()

    monkeypatch.setattr(type(backend.fsspec_backend), "_get_filesystem", filesystem)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.chdir(tmp_path)
    return Store.store


def test_a_url_is_stored_there_or_refused(bucket, command):
    for count in (1, 2):
        save(Path("gs://bucket/model"), MODELS[count])
    assert_array_equal(load("gs://bucket/model").transform(X), MODELS[2].transform(X))
    assert len({name.split("/")[3] for name in bucket}) == 2
    resumed = [fit(DCCANOI(1, hidden=()), (X, Y), epochs=own, checkpoint="gs://bucket/run") for own in (1, 2)][1]
    assert resumed.history == fit(DCCANOI(1, hidden=()), (X, Y), epochs=2).history
    for url, message in (("s3://bucket/model", "needs s3fs"), ("ftp://host/model", "give a folder")):
        with pytest.raises(InputError, match=message):
            save(url, MODELS[1])
    np.save("x.npy", X)
    assert "give a local path" in command("transform gs://bucket/model x.npy --out gs://bucket/a.csv", status=2).err
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


@pytest.mark.parametrize(
    "target", ["orbax.checkpoint.Checkpointer.save", "json.dumps", "os.fsync", "pathlib.Path.replace"]
)
def test_a_failed_save_leaves_the_earlier_model(target, tmp_path, monkeypatch):
    earlier = MODELS[2]
    save(tmp_path, earlier)

    def fail(*arguments, **options):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(target, fail)
        with pytest.raises(OSError, match="No space"):
            save(tmp_path, MODELS[3])
    assert_array_equal(load(tmp_path).transform(X), earlier.transform(X))


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model-notes").mkdir()
    for count in (2, 3):
        save(".", MODELS[count])
    assert len(load(".").correlations) == 3
    assert len(list(tmp_path.iterdir())) == 3


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    with pytest.raises(InputError, match="is not jaxcca's"):
        save(tmp_path, MODELS[2])
    with pytest.raises(InputError, match="not a writable folder"):
        save(tmp_path / "model.json", MODELS[2])


def edit(folder, **changes):
    manifest = folder / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: edit(folder, version=99), "version 99.*upgrade"),
        (lambda folder: edit(folder, sha256="0"), "checksum"),
        (lambda folder: edit(folder, contents={}), "damaged"),
        (lambda folder: (folder / "model.json").write_text('{"form'), "damaged"),
        (lambda folder: (folder / "model.json").unlink(), "has no model.json"),
        (lambda folder: [path.write_bytes(b"") for path in folder.rglob("d/*")], "damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(harm, message, tmp_path):
    save(tmp_path, MODELS[2])
    harm(tmp_path)
    with pytest.raises(InputError, match=message):
        load(tmp_path)
