"""Eight simulated devices, and two real processes on loopback, give the result of one device."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = reference.views(400)
MODEL = jaxcca.DPCCA(2, hidden=(8,), variant="a", linear_start=False)
OPTIONS = {"epochs": 5, "batch_size": 64, "validation": 0.2}
STREAMED = {"epochs": 2, "batch_size": 64}

WORKER = """
import os, signal, sys, jax
folder, port, me, count, fate = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8 if count == 1 else 1)
if count > 1:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
from tests.train.test_processes import *
from jaxcca.train import loop

train = loop._train

def fatal(runs, feed, most):
    if fate and me == 1 and len(runs[0].progress.history.loss) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return train(runs, feed, most)

loop._train = fatal
mesh = jax.make_mesh((jax.device_count(),), ("rows",))
x, y, z = (np.split(v, [170] if count > 1 else 1)[me] for v in (X, Y, Z))
deep = jaxcca.fit(MODEL, (x, y), z, mesh=mesh, checkpoint=folder, **OPTIONS)
own = jaxcca.Stream([(x, y, z)])
linear = jaxcca.fit(jaxcca.PCCA(2), own, mesh=mesh)
streamed = jaxcca.fit(MODEL, own, mesh=mesh, checkpoint=f"{folder}/streamed", **STREAMED)
sparse_rows = jaxcca.Stream([(thinned(x), y, z)])
wide = jaxcca.fit(jaxcca.PCCA(2, splines=()), sparse_rows, mesh=mesh, prepare=("counts", None))
np.save(f"{folder}/wide{me}.npy", wide.transform(thinned(X), 0, Z))
if me == count - 1:
    jaxcca.save(folder, deep)
np.savez(f"{folder}/results{me}.npz", linear=linear.correlations, streamed=streamed.transform(X, raw=True))
if count > 1:
    with pytest.raises(jaxcca.InputError, match="categories of Z"):
        jaxcca.fit(jaxcca.PCCA(2), (x, y), np.where(z[:, 0] > 0, "ab"[me], "c"), mesh=mesh)
"""


def thinned(x):
    return sparse.csr_array(x.clip(0))


@pytest.fixture
def expected(unrounded):
    return jaxcca.fit(MODEL, (X, Y), Z, **OPTIONS).transform(X, raw=True)


@pytest.fixture
def launch(tmp_path):
    workers = []

    def start(count, fate=0):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        for me in range(count):
            command = [sys.executable, "-c", WORKER, *map(str, (tmp_path, port, me, count, fate))]
            workers.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], env=direct))
        return workers

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()


@pytest.mark.parametrize("count", [1, 2], ids=["eight devices", "two processes"])
def test_the_result_is_that_of_one_device(count, launch, expected, tmp_path):
    assert [worker.wait(240) for worker in launch(count)] == [0] * count
    assert_allclose(jaxcca.load(tmp_path).transform(X, raw=True), expected, atol=1e-4)
    results, whole = np.load(tmp_path / f"results{count - 1}.npz"), jaxcca.Stream([(X, Y, Z)])
    assert_allclose(results["linear"], reference.correlations(X, Y, Z)[:2], atol=1e-6)
    wide = jaxcca.fit(jaxcca.PCCA(2, splines=()), (thinned(X), Y), Z, prepare=("counts", None))
    assert_allclose(np.load(tmp_path / f"wide{count - 1}.npy"), wide.transform(thinned(X), 0, Z), atol=1e-3)
    alone = jaxcca.fit(MODEL, whole, **STREAMED)
    assert_allclose(results["streamed"], alone.transform(X, raw=True), atol=1e-4)
    resumed = jaxcca.fit(MODEL, whole, checkpoint=tmp_path / "streamed", **STREAMED)
    assert_allclose(resumed.transform(X, raw=True), alone.transform(X, raw=True), atol=1e-4)


def test_after_one_process_is_killed_another_resumes_alone(launch, expected, tmp_path, capsys):
    survivor, victim = launch(2, fate=1)
    assert victim.wait(240) == -signal.SIGKILL
    survivor.kill()
    survivor.wait()
    done = len(json.loads((tmp_path / "checkpoint.json").read_text())["contents"]["history"]["loss"])
    assert done in (2, 3)  # the third epoch's save may have been under way
    resumed = jaxcca.fit(MODEL, (X, Y), Z, checkpoint=tmp_path, progress=True, **OPTIONS)
    assert capsys.readouterr().err.startswith(f"epoch {done} ")
    assert_allclose(resumed.transform(X, raw=True), expected, atol=1e-4)
