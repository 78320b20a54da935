import gc
import os
import time
from pathlib import Path

import threadpoolctl

if "PYTEST_XDIST_WORKER" in os.environ:  # idle BLAS and XLA threads spin, and would starve the other workers
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    threadpoolctl.threadpool_limits(1, "blas")  # a plugin of pytest may have loaded NumPy's already
    if hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % workers :: workers] or cores)

import jax
import pytest

from jaxcca._core import platforms
from jaxcca.cli import main

# The contract suite shards across two devices, and a CPU must be split before JAX starts.
jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(100_000)  # tracing makes many small objects


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.tiny)


def pytest_collection_finish():
    gc.freeze()  # the modules stay to the end, so no collection of garbage need look through them


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python each collect garbage as they end, which takes seconds after a long run


@pytest.fixture(autouse=True)
def few_compiled_programs():
    """Each keeps memory maps, and a process that passes Linux's usual limit of 65,530 crashes."""
    begun = time.perf_counter()
    yield
    if time.perf_counter() - begun < 0.2:  # it compiled next to nothing, and counting the maps would take longer
        return
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("JAXCCA_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set JAXCCA_DATA to the folder of public data sets; see docs/development.md")
    return Path(folder)


@pytest.fixture
def strict():
    """Fail on silent broadcasting between ranks."""
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def unrounded():
    """On a GPU, the networks' products would round to TF32, and could not match a reference."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture
def device_path():
    """Keep JAX arrays on their device, as an accelerator does. On a CPU, linear models would read them in NumPy."""
    with platforms.assumed(platforms.GPU):
        yield


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run
