"""JAX arrays stay on their device, and give what NumPy arrays give on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax._src.array import ArrayImpl
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, GCCA, KCCA, NCCA, PCCA, PLS, PPCCA, InputError, SparseCCA, fit
from jaxcca._core import devices, platforms
from jaxcca.fitting import solving
from jaxcca.inference.dependence import Dependence
from tests import reference
from tests.marks import thorough

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = (v.astype(np.float32) for v in reference.views(400))
GAPPY = np.where(np.arange(400)[:, None] % 4, Z + 0.3 * X[:, :3], np.nan)
DEEP = DPCCA(2, hidden=(8,), linear_start=False, adapt=False)


@pytest.fixture
def unchecked(monkeypatch):
    """The checks of Z and of the rows run on the host, and have a test of their own."""
    monkeypatch.setattr(solving, "MIN_ROWS", np.inf)
    for module in ("solving", "streaming"):
        monkeypatch.setattr(f"jaxcca.fitting.{module}.adjusted", lambda fitted, *_: fitted)
    monkeypatch.setattr("jaxcca.inference.assessing.of_training", lambda fitted, *_: fitted)
    monkeypatch.setattr("jaxcca.fitting.reading.require_no_shared_column", lambda *_: None)
    monkeypatch.setattr(Dependence, "of", classmethod(lambda cls, inputs, *_: cls(inputs.rows.size)))


@pytest.fixture
def no_host_factorisation(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("a factorisation ran on the host")

    def forbid():
        for library in (np.linalg, scipy.linalg):
            for name in ("cholesky", "eig", "eigh", "eigvalsh", "inv", "lstsq", "pinv", "qr", "solve", "svd"):
                monkeypatch.setattr(library, name, refuse)

    return forbid


@pytest.fixture
def read_back(monkeypatch):
    """The size of each array that comes to the host. On a CPU that is no transfer, so JAX's own guard sees nothing."""
    sizes, value = [], ArrayImpl._value.fget
    monkeypatch.setattr(ArrayImpl, "_value", property(lambda self: sizes.append(self.size) or value(self)))
    for name in ("asarray", "array", "ascontiguousarray"):  # these share a CPU's buffer, and go round _value
        function = getattr(np, name)

        def counted(x, *arguments, original=function, **options):
            sizes.extend([x.size] if isinstance(x, ArrayImpl) and jax.default_backend() == "cpu" else [])
            return original(x, *arguments, **options)

        monkeypatch.setattr(np, name, counted)
    return sizes


@pytest.fixture
def accelerator(monkeypatch):
    """Place NumPy input as if the default device were one."""
    monkeypatch.setattr(devices, "SMALL_TABLE", 1000)
    with platforms.assumed(platforms.GPU):
        yield


@pytest.mark.parametrize(
    ("model", "views"),
    [
        (PCCA(3), (X, Y)),
        (PCCA(3, 0.5), (np.hstack([np.sin(k * X) for k in range(1, 70)]), Y)),
        (PLS(2), (X, Y)),
        (GCCA(2, 0.1, weights=(1, 2, 1)), (X, Y, GAPPY)),
        (SparseCCA(2, 0.7), (X, Y)),
        (PPCCA(2), (X, Y)),
        (KCCA(2, landmarks=40), (X, Y)),
    ],
    ids=["pcca", "dual", "pls", "gcca", "sparse-cca", "ppcca", "kcca"],
)
def test_a_closed_form_of_jax_arrays_is_solved_on_the_device(
    model, views, no_host_factorisation, unchecked, device_path
):
    z = Z if model.needs_given else None
    with platforms.assumed(platforms.CPU):
        host = fit(model, views, z)
    no_host_factorisation()
    device = fit(model, *jax.device_put((views, z)))
    assert device.ranks == host.ranks
    assert_allclose(device.correlations, host.correlations, atol=1e-5)
    for method, options in (("transform", {}), ("predict", {"to": 1})):
        found = getattr(device, method)(jnp.asarray(views[0]), 0, z, **options)
        assert isinstance(found, jax.Array)
        assert_allclose(found, getattr(host, method)(views[0], 0, z, **options), atol=1e-3)


def test_ncca_takes_jax_arrays(device_path):
    assert_allclose(*(fit(NCCA(2), views).transform(X) for views in ((X, Y), jax.device_put((X, Y)))), atol=1e-3)


@pytest.mark.parametrize("monitor", ["correlation", "retrieval"])
def test_a_deep_fit_reads_back_a_few_scalars_an_epoch(monitor, no_host_factorisation, read_back, unchecked):
    options = {"epochs": 4, "batch_size": 64, "validation": 0.2, "monitor": monitor}
    host, epochs = fit(DEEP, (X, Y), Z, **options), []

    def note(record):
        epochs.append(read_back.copy())
        read_back.clear()

    no_host_factorisation()
    read_back.clear()
    device = fit(DEEP, *jax.device_put(((X, Y), Z)), callback=note, **options)
    assert all(sorted(sizes) == [1] * 5 + [64] * 2 for sizes in epochs[1:])  # counts, and room for 64 epochs' figures
    assert max(epochs[0] + read_back) < len(X)  # at the start and the end, only the fitted maps
    assert_allclose(device.history.score, host.history.score, atol=1e-3)
    assert_allclose(device.predict(X, given=Z), host.predict(X, given=Z), atol=1e-2)


def test_adapting_and_the_check_read_back_only_a_sample(read_back, monkeypatch):
    monkeypatch.setattr("jaxcca.confounds.search.SAMPLE", 60)
    monkeypatch.setattr("jaxcca.linear.invariant._REPEAT_ROWS", 240)
    monkeypatch.setattr(jaxcca.selection, "SAMPLE", 60)
    monkeypatch.setattr("jaxcca.confounds.adjusting._TRIAL_ROWS", 60)
    monkeypatch.setattr("jaxcca.inference.dependence._RUN_LENGTH", 4)
    monkeypatch.setattr("jaxcca.confounds.adjusting._rows_for_a_look", lambda _: 64)
    monkeypatch.setattr("jaxcca.confounds.adjusting._FIRST_LOOK", 32)
    monkeypatch.setattr(devices, "SMALL_TABLE", 100)
    monkeypatch.setattr(devices, "_COPIED_WHOLE", 800)
    x, y, z = (v.astype(np.float32) for v in reference.views(1200, (6, 5, 1)))
    host = fit(DPCCA(2), (x, y), z)
    read_back.clear()
    device = fit(DPCCA(2), *jax.device_put(((x, y), z)))
    assert max(read_back) < 2 * len(x)  # not even the scores of all the rows
    assert_allclose(device.transform(x, given=z), host.transform(x, given=z), atol=1e-3)


def test_transform_reads_back_two_flags(read_back):
    fitted, rows = fit(DEEP, (X, Y), Z, epochs=0), jnp.tile(X, (20, 1))
    fitted.transform(rows, raw=True)
    read_back.clear()
    scores = fitted.transform(rows, raw=True)
    assert read_back == [1, 1]  # that the rows are finite, and that the scores are
    assert_allclose(scores[-400:], fitted.transform(X, raw=True), atol=1e-5)


def test_arrays_stay_on_the_device_that_they_came_on():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    x, y, z = jax.device_put((X[:300], Y[:300], Z[:300]), second := jax.devices()[1])
    fitted = fit(DEEP, (x, y), z, epochs=1, validation=(X[300:], Y[300:], Z[300:]))
    assert {device for leaf in jax.tree.leaves(fitted.params) for device in leaf.devices()} == {second}
    assert fitted.transform(x, raw=True).devices() == {second}
    split = jax.device_put(
        X, jax.NamedSharding(jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2]), jax.P("rows"))
    )
    assert_allclose(
        fit(CCA(2), (split, jax.device_put(Y, second))).correlations, reference.correlations(X, Y)[:2], atol=1e-6
    )


def test_with_an_accelerator_numpy_input_uses_it_and_keeps_float64_detail(
    accelerator, no_host_factorisation, unchecked
):
    x, y, z = reference.views(400)
    x = np.c_[x[:, :5] * [1e-60, 1e60, 1, 1, 1] + [0, 0, 1.7e9, 0, 0], x[:, 4] + 1e-4 * x[:, 5]]
    expected = reference.correlations(reference.views(400)[0], y, z)
    no_host_factorisation()
    fitted = fit(PCCA(5), (x, y), z)
    assert_allclose(fitted.correlations, expected, atol=1e-5)
    scores = fitted.transform(x, given=z)
    assert isinstance(scores, np.ndarray)
    assert_allclose(np.cov(scores.T), np.eye(5), atol=1e-4)
    assert_allclose(fit(PCCA(5), jaxcca.Stream([(x, y, z)])).correlations, expected, atol=1e-5)


@pytest.mark.parametrize("job", ["bootstrap", "cross_validate", "deep", *thorough("sweep")])
def test_with_an_accelerator_the_rest_uses_it_too(job, request, no_host_factorisation, unchecked):
    grid, options = {"rho": [0.3, 0.6]}, {"epochs": 2, "batch_size": 64, "validation": 0.2}

    def deep():
        with jax.enable_x64(True):  # in float32, a change in the last bit of X can move this by 1e-3
            return fit(DEEP, jaxcca.Stream([reference.views(400)]), epochs=2, batch_size=64).predict(X)

    run = {
        "bootstrap": lambda: jaxcca.inference.bootstrap(PCCA(2), (X, Y), Z, draws=5).loadings[0],
        "cross_validate": lambda: jaxcca.inference.cross_validate(PCCA(2), (X, Y), Z, folds=2),
        "deep": deep,
        "sweep": lambda: jaxcca.sweep(DEEP, (X, Y), Z, grid=grid, **options).table["score"],
    }[job]
    expected = run()
    request.getfixturevalue("accelerator")
    no_host_factorisation()
    assert_allclose(run(), expected, atol=2e-3)


def test_on_a_cpu_a_linear_model_of_jax_arrays_compiles_nothing(caplog):
    x, y, z = jax.device_put((X[:121], Y[:121], Z[:121]))
    with platforms.assumed(platforms.CPU), jax.log_compiles():
        scores = fit(PCCA(2), (x, y), z).transform(x, given=z)
    assert isinstance(scores, jax.Array)
    assert "Compiling" not in caplog.text


def test_a_small_table_compiles_nothing_even_with_an_accelerator(caplog):
    with platforms.assumed(platforms.GPU), jax.log_compiles():
        fit(PCCA(2), (X[:123], Y[:123]), Z[:123]).transform(X[:77], raw=True)
    assert "Compiling" not in caplog.text


def test_large_jax_arrays_get_float32_products_only_where_those_suffice(device_path):
    x, y = np.random.default_rng(0).normal(size=(2, 5000, 130)).astype(np.float32)
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    for twin in (x[:, 0], x[:, 5] + 1e-3 * x[:, 0]):
        own = np.c_[twin, x[:, 1:]]
        found = fit(CCA(3), jax.device_put((own, y))).correlations
        assert_allclose(found, reference.correlations(own, y)[:3], atol=1e-5)


def test_mistakes_in_jax_arrays_are_named(device_path):
    with pytest.raises(InputError, match="view 0 holds NaN in row 7, column 2"):
        fit(CCA(2), (jnp.asarray(X).at[7, 2].set(jnp.nan), Y))
    with pytest.raises(InputError, match="n_components <= 2"):
        fit(CCA(3), (jnp.asarray(X[:, [0, 1, 0]]), Y))
    with pytest.raises(InputError, match="rank of the networks' outputs, which is 2"):
        fit(DCCANOI(3, hidden=(2,), linear_start=False), jax.device_put((X, Y)))
    with pytest.raises(InputError, match="cannot be traced"):
        jax.jit(lambda x: fit(CCA(2), (x, Y)))(X)


def test_fit_and_the_pure_function_share_their_formula(monkeypatch):
    shapes = []
    solve = jaxcca.linalg.leading_svd

    def recorded(cross, count):
        shapes.append(cross.shape)
        return solve(cross, count)

    monkeypatch.setattr(jaxcca.linalg, "leading_svd", recorded)
    fit(CCA(1), (X[:, :4], Y[:, :3]))
    jaxcca.linear.cca(X[:91, :2], Y[:91, :3], 1)
    assert shapes == [(4, 3), (3, 4), (2, 3)]  # the host transposes a tall matrix
