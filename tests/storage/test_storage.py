import json
import signal
import subprocess
import sys
from pathlib import Path

import optax
import pytest
from numpy.testing import assert_array_equal

from jaxcca import CCA, DPCCA, InputError, fit, load, save
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()
ROOT = Path(__file__).parents[2]
MODEL = DPCCA(2, hidden=(8,))
OPTIONS = {"epochs": 5, "batch_size": 64, "validation": 0.2}

# Kills itself, with no chance to clean up, at one moment of a save once two epochs are on disk.
VICTIM = """
import os, pathlib, shutil, signal, sys
import orbax.checkpoint as ocp
from tests.storage.test_storage import *

owner, name = {
    "writing": (ocp.PyTreeCheckpointHandler, "finalize"),
    "before the switch": (pathlib.Path, "replace"),
    "after the switch": (shutil, "rmtree"),
}[sys.argv[2]]
original = getattr(owner, name)

def fatal(*arguments, **options):
    manifest = Path(sys.argv[1], "checkpoint.json")
    if manifest.exists() and len(json.loads(manifest.read_text())["contents"]["history"]["loss"]) >= 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **options)

setattr(owner, name, fatal)
fit(MODEL, (X, Y), Z, checkpoint=sys.argv[1], **OPTIONS)
"""


@pytest.mark.parametrize("moment", ["writing", "before the switch", "after the switch"])
def test_a_killed_run_resumes_to_the_same_result(moment, tmp_path, capsys):
    victim = subprocess.run([sys.executable, "-c", VICTIM, tmp_path, moment], cwd=ROOT, capture_output=True)
    assert victim.returncode == -signal.SIGKILL, victim.stderr.decode()
    resumed = fit(MODEL, (X, Y), Z, checkpoint=tmp_path, progress=True, **OPTIONS)
    assert capsys.readouterr().err.startswith("epoch 2 ")
    whole = fit(MODEL, (X, Y), Z, **OPTIONS)
    assert resumed.history == whole.history
    assert_array_equal(resumed.transform(X), whole.transform(X))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    fit(MODEL, (X, Y), Z, epochs=2, checkpoint=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"given": Z[::-1]}, "differs in data"),
        ({"model": MODEL.replace(rho=0.5)}, "differs in rho"),
        ({"seed": 1}, "differs in seed"),
        ({"learning_rate": 0.1}, "learning_rate"),
        ({"optimizer": optax.sgd(1e-3)}, "differs in optimizer"),
        ({"epochs": 1}, "has run 2 epochs"),
    ],
)
def test_another_run_cannot_take_over_a_checkpoint(checkpoint, change, message):
    with pytest.raises(InputError, match=message):
        fit(**{"model": MODEL, "views": (X, Y), "given": Z, "epochs": 3, "checkpoint": checkpoint} | change)


@pytest.mark.parametrize(
    "target", ["orbax.checkpoint.Checkpointer.save", "json.dumps", "os.fsync", "pathlib.Path.replace"]
)
def test_a_failed_save_leaves_the_earlier_model(target, tmp_path, monkeypatch):
    earlier = fit(CCA(2), (X, Y))
    save(tmp_path, earlier)

    def fail(*arguments, **options):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(target, fail)
        with pytest.raises(OSError, match="No space"):
            save(tmp_path, fit(CCA(3), (X, Y)))
    assert_array_equal(load(tmp_path).transform(X), earlier.transform(X))


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model-notes").mkdir()
    for count in (2, 3):
        save(".", fit(CCA(count), (X, Y)))
    assert len(load(".").correlations) == 3
    assert len(list(tmp_path.iterdir())) == 3


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    with pytest.raises(InputError, match="is not jaxcca's"):
        save(tmp_path, fit(CCA(2), (X, Y)))
    with pytest.raises(InputError, match="not a writable folder"):
        save(tmp_path / "model.json", fit(CCA(2), (X, Y)))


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
    save(tmp_path, fit(CCA(2), (X, Y)))
    harm(tmp_path)
    with pytest.raises(InputError, match=message):
        load(tmp_path)
