"""Wide rows, rows that cannot fit in memory, and work that is split over devices."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import DCCANOI, PCCA, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
OPTIONS = {"epochs": 3, "batch_size": 64}


def test_the_dual_form_equals_the_primal():
    x, y, z = reference.views(30, (80, 60, 2))
    found = fit(PCCA(3, ridge=0.5), (x, y), z)
    pure = jaxcca.linear.pcca(x, y, z, 3, 0.5)
    assert_allclose(found.correlations, pure.correlations, atol=1e-4)
    assert_allclose(found.weights(0), pure.x_weights, atol=1e-4)
    assert found.ranks == (27, 27)


def test_what_cannot_fit_is_refused_at_once():
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6))
    with pytest.raises(InputError, match=r"[\d,]+\.\d GB.*Stream"):
        fit(DCCANOI(2), (huge, huge))
    with pytest.raises(InputError, match=r"GB.*narrower layers"):
        fit(DCCANOI(2, hidden=(10**6, 10**6)), (X, Y))


@pytest.fixture
def mesh():
    return jax.make_mesh((jax.device_count(),), ("anything",))


def test_a_sweep_splits_its_settings(mesh):
    options = {"grid": {"rho": [0.2, 0.5, 0.7]}, "validation": 0.2, **OPTIONS}
    model = DCCANOI(2, hidden=(8,), linear_start=False)
    split, whole = (jaxcca.sweep(model, (X, Y), mesh=own, **options) for own in (mesh, None))
    assert_allclose(split.table["score"], whole.table["score"], atol=1e-4)


def test_decoding_splits_its_inputs(mesh):
    settings = jaxcca.caption.Settings(n_components=16, max_phrase=2, history=0, cooling=0.9)
    captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(100), settings)
    scenes = jaxcca.scenes.synthetic(70, seed=1).scenes
    assert captioner.decode(scenes, mesh=mesh) == captioner.decode(scenes)


def test_the_bench_command(command):
    result = json.loads(command("bench --small --json").out)
    assert {job["unit"] for job in result["jobs"]} == {"steps", "rows", "queries", "proposals"}
    assert all(job["per_second"] > 0 for job in result["jobs"])
