"""A run resumes from its checkpoint, and no other run does."""

import json
import shutil
from pathlib import Path

import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

from jaxcca import DPCCA, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()
MODEL = DPCCA(2, hidden=(8,))
OPTIONS = {"epochs": 5, "batch_size": 64, "validation": 0.2}
MOMENTS = {
    "writing": (ocp.PyTreeCheckpointHandler, "finalize"),
    "before the switch": (Path, "replace"),
    "after the switch": (shutil, "rmtree"),
}


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A whole run, and what a kill would leave at each moment of a save once two epochs are on disk."""
    root = tmp_path_factory.mktemp("interrupted")
    manifest = root / "whole" / "checkpoint.json"

    def copying_first(moment, function):
        def wrapped(*arguments, **options):
            epochs = len(json.loads(manifest.read_text())["contents"]["history"]["loss"]) if manifest.exists() else 0
            if epochs >= 2 and not (root / moment).exists():
                shutil.copytree(manifest.parent, root / moment)
            return function(*arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for moment, (owner, name) in MOMENTS.items():
            patch.setattr(owner, name, copying_first(moment, getattr(owner, name)))
        fit(MODEL, (X, Y), Z, checkpoint=manifest.parent, **OPTIONS)
    return root


@pytest.fixture(scope="module")
def whole():
    return fit(MODEL, (X, Y), Z, **OPTIONS)


@pytest.mark.parametrize("moment", MOMENTS)
def test_an_interrupted_run_resumes_to_the_same_result(moment, interrupted, whole, capsys):
    folder = interrupted / moment
    assert len(list(folder.iterdir())) == 3  # the manifest, and two versions of the arrays
    resumed = fit(MODEL, (X, Y), Z, checkpoint=folder, progress=True, **OPTIONS)
    assert capsys.readouterr().err.startswith("epoch 2 ")
    assert resumed.history == whole.history
    assert_array_equal(resumed.transform(X), whole.transform(X))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"given": Z[::-1]}, "differs in data"),
        ({"model": MODEL.replace(rho=0.5)}, "differs in rho"),
        ({"seed": 1}, "differs in seed"),
        ({"learning_rate": 0.1}, "learning_rate"),
        ({"optimizer": optax.sgd(1e-3)}, "differs in optimizer"),
        ({"epochs": 1}, "has run 5 epochs"),
        ({"steps": 3}, r"has run \d+ steps"),
    ],
)
def test_another_run_cannot_take_over_a_checkpoint(interrupted, change, message):
    with pytest.raises(InputError, match=message):
        fit(**{"model": MODEL, "views": (X, Y), "given": Z, "checkpoint": interrupted / "whole"} | OPTIONS | change)
