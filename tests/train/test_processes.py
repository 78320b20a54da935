"""Two real processes on loopback give the result of one device, and a run outlives them."""

import contextlib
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
folder, port, me, count = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8 if count == 1 else 1)
if count > 1:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
from tests.train.test_processes import *
from tests.deep.helpers import save_quickly
from jaxcca.train import loop

train = loop._train

def fatal(runs, feed, most):
    if me == 1 and len(runs[0].progress.history.loss) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return train(runs, feed, most)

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
    save_quickly(folder, deep)
np.savez(f"{folder}/results{me}.npz", linear=linear.correlations, streamed=streamed.transform(X, raw=True))
if count > 1:
    with pytest.raises(jaxcca.InputError, match="categories of Z"):
        jaxcca.fit(jaxcca.PCCA(2), (x, y), np.where(z[:, 0] > 0, "ab"[me], "c"), mesh=mesh)
    loop._train = fatal
    jaxcca.fit(MODEL, (x, y), z, mesh=mesh, checkpoint=f"{folder}/killed", **OPTIONS)
"""


def thinned(x):
    return sparse.csr_array(x.clip(0))


@contextlib.contextmanager
def launched(count, folder):
    """Run the worker in so many processes. One alone has eight devices. Of two, the second is killed at the end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    workers = []
    try:
        for me in range(count):
            command = [sys.executable, "-c", WORKER, *map(str, (folder, port, me, count))]
            workers.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], env=direct))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def scores_on_one_device():
    return jaxcca.fit(MODEL, (X, Y), Z, **OPTIONS).transform(X, raw=True)


def assert_as_on_one_device(folder, process):
    assert_allclose(jaxcca.load(folder).transform(X, raw=True), scores_on_one_device(), atol=1e-4)
    results = np.load(folder / f"results{process}.npz")
    assert_allclose(results["linear"], reference.correlations(X, Y, Z)[:2], atol=1e-6)
    wide = jaxcca.fit(jaxcca.PCCA(2, splines=()), (thinned(X), Y), Z, prepare=("counts", None))
    assert_allclose(np.load(folder / f"wide{process}.npy"), wide.transform(thinned(X), 0, Z), atol=1e-3)
    whole = jaxcca.Stream([(X, Y, Z)])
    alone = jaxcca.fit(MODEL, whole, **STREAMED)
    assert_allclose(results["streamed"], alone.transform(X, raw=True), atol=1e-4)
    resumed = jaxcca.fit(MODEL, whole, checkpoint=folder / "streamed", **STREAMED)
    assert_allclose(resumed.transform(X, raw=True), alone.transform(X, raw=True), atol=1e-4)


def test_two_processes_give_the_result_of_one_device_and_one_resumes_after_the_other_is_killed(tmp_path, capsys):
    with launched(2, tmp_path) as (_, victim):
        assert victim.wait(240) == -signal.SIGKILL
    assert_as_on_one_device(tmp_path, process=1)

    killed = tmp_path / "killed"
    done = len(json.loads((killed / "checkpoint.json").read_text())["contents"]["history"]["loss"])
    assert done in (2, 3)  # the third epoch's save may have been under way
    capsys.readouterr()
    resumed = jaxcca.fit(MODEL, (X, Y), Z, checkpoint=killed, progress=True, **OPTIONS)
    assert capsys.readouterr().err.startswith(f"epoch {done} ")
    assert_allclose(resumed.transform(X, raw=True), scores_on_one_device(), atol=1e-4)
