"""Every public function gives on sharded rows, under jit and on an accelerator's path what it gives on one device."""

import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import linalg, linear, losses, metrics, retrieval, stats, transforms
from jaxcca._core import platforms
from tests import reference
from tests.marks import thorough

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = (v.astype(np.float32) for v in reference.views(96, (4, 4, 2)))
MODULES = [linalg, linear, losses, metrics, retrieval, stats, transforms]


def of_covariance(function):
    return lambda x, y, z: function(stats.covariance(x))


def joint(x, z):
    return stats.moments(jnp.hstack([x, z]))


def weights(z):
    return jnp.square(z[:, 0])


# These take `axis_name`. Each has a function of the three inputs.
OF_ROWS = {
    stats.center: lambda x, y, z, **axis: stats.center(x, weights(z), **axis),
    stats.covariance: lambda x, y, z, **axis: stats.covariance(x, y, weights=weights(z), **axis),
    stats.correlation: lambda x, y, z, **axis: stats.correlation(x, y, **axis),
    stats.moments: lambda x, y, z, **axis: stats.moments(x, **axis),
    stats.whitener: lambda x, y, z, **axis: (lambda w: w @ w.T)(stats.whitener(x, **axis)[0]),
    stats.regress: lambda x, y, z, **axis: stats.regress(x, z, **axis),
    stats.residuals: lambda x, y, z, **axis: stats.residuals(x, z, **axis),
    stats.conditional_covariance: lambda x, y, z, **axis: stats.conditional_covariance(x, y, given=z, **axis),
    losses.cca: lambda x, y, z, **axis: losses.cca(x, y, 1e-4, **axis),
    losses.pcca: lambda x, y, z, **axis: losses.pcca(x, y, z, **axis),
    losses.noi: lambda x, y, z, **axis: losses.noi(x, y, **axis),
    losses.eckart_young: lambda x, y, z, **axis: losses.eckart_young(x, y, **axis),
    losses.sdl: lambda x, y, z, **axis: losses.sdl(x, y, **axis),
    losses.correlation: lambda x, y, z, **axis: losses.correlation(x, y, weights(z), **axis),
    losses.reconstruction: lambda x, y, z, **axis: losses.reconstruction(x, y, weights(z), **axis),
    losses.ranking: lambda x, y, z, **axis: losses.ranking(x, y, weights=weights(z), **axis),
    losses.contrastive: lambda x, y, z, **axis: losses.contrastive(x, y, groups=(3 * z[:, 0]).astype(int), **axis),
}
CALLS = OF_ROWS | {
    stats.merge: lambda x, y, z: stats.merge(stats.moments(x), stats.moments(y)),
    stats.running: lambda x, y, z: stats.running(stats.moments(x), stats.moments(y), 0.5),
    stats.condition: lambda x, y, z: stats.condition(joint(x, z), slice(4, None)),
    linalg.add_ridge: of_covariance(functools.partial(linalg.add_ridge, ridge=0.1)),
    linalg.inv_sqrt: of_covariance(linalg.inv_sqrt),
    linalg.inv_sqrt_newton: of_covariance(linalg.inv_sqrt_newton),
    linalg.inv_cholesky: of_covariance(linalg.inv_cholesky),
    linalg.svd: lambda x, y, z: linalg.svd(x)[1],
    linalg.whiten: lambda x, y, z: linalg.whiten(x, stats.covariance(x)),
    linear.cca: lambda x, y, z: linear.cca(x, y, 2),
    linear.pcca: lambda x, y, z: linear.pcca(x, y, z, 2),
    linear.gcca: lambda x, y, z: abs(linear.gcca((x, y, z), 1)[0]),
    linear.iterative_cca: lambda x, y, z: linear.iterative_cca((x, y), 2, 0.1).correlations,
    metrics.cka: lambda x, y, z: metrics.cka(x, y),
    metrics.svcca: lambda x, y, z: metrics.svcca(x, y),
    metrics.pwcca: lambda x, y, z: metrics.pwcca(x, y),
    retrieval.top_k: lambda x, y, z: retrieval.top_k(x, y, 3, method="csls"),
    retrieval.ranks: lambda x, y, z: retrieval.ranks(x, y),
    transforms.standardize: lambda x, y, z: transforms.standardize(x)(x),
    transforms.whiten: lambda x, y, z: abs(transforms.whiten(x)(x)),
    transforms.erase: lambda x, y, z: transforms.erase(x, z)(x),
    transforms.erase_by_moments: lambda x, y, z: transforms.erase_by_moments(joint(x, z), 4)(x),
}
# These check values or return Python numbers, and so cannot be traced.
EAGER = {
    linear.diagonal_cca: lambda x, y, z: linear.diagonal_cca(x, y, 2)[0],
    metrics.similarity: lambda x, y, z: metrics.similarity([x], [y]),
    metrics.retrieval_scores: lambda x, y, z: metrics.retrieval_scores(x, y),
    metrics.recall_at_k: lambda x, y, z: metrics.recall_at_k(retrieval.ranks(x, y)),
    metrics.mean_reciprocal_rank: lambda x, y, z: metrics.mean_reciprocal_rank(retrieval.ranks(x, y)),
    transforms.given_features: lambda x, y, z: transforms.given_features(z, (x, y))(z),
}
OF_TEXT = {metrics.bleu_plus_one}


def named(functions):
    names = [f"{function.__module__.split('.')[1]}.{function.__name__}" for function in functions]
    return pytest.mark.parametrize("function", functions, ids=names)


def mesh_of(kind):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    return jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices()[:2])


def sharded(arrays, mesh):
    return jax.device_put(arrays, NamedSharding(mesh, P("rows")))


def assert_same(found, expected):
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=2e-4, rtol=2e-4)


def test_no_public_function_is_left_out():
    public = {getattr(module, name) for module in MODULES for name in module.__all__}
    assert {item for item in public if not inspect.isclass(item)} == {*CALLS, *EAGER, *OF_TEXT}


def with_gradient(call):
    """Return a function that gives the gradient of a scalar made from the call's result, and that result."""

    def total(x, y, z):
        result = call(x, y, z)
        return sum(jnp.sin(part).sum() for part in jax.tree.leaves(result)), result

    return jax.jit(jax.grad(total, has_aux=True))


@functools.cache
def gradient_and_result(function):
    return with_gradient(OF_ROWS[function])(X, Y, Z)


def on_one_device(function):
    return gradient_and_result(function)[1] if function in OF_ROWS else (CALLS | EAGER)[function](X, Y, Z)


@named([*CALLS, *EAGER])
def test_it_takes_rows_on_an_explicit_axis(function):
    call, rows = (CALLS | EAGER)[function], sharded((X, Y, Z), mesh_of(AxisType.Explicit))
    expected = on_one_device(function)
    # A function that is jitted as a whole runs the same code either way, so one stands for all of those.
    if not hasattr(function, "lower") or function is stats.center:
        assert_same(call(*rows), expected)
    with jax.set_mesh(mesh_of(AxisType.Explicit)), platforms.assumed(platforms.GPU):
        assert_same((jax.jit(call) if function in CALLS else call)(*rows), expected)


@named(OF_ROWS)
def test_it_gives_the_whole_batchs_value_and_gradient_across_a_named_axis(function):
    call, mesh = OF_ROWS[function], mesh_of(AxisType.Auto)
    layout = P("rows") if function in (stats.center, stats.residuals) else P()
    mapped = jax.shard_map(functools.partial(call, axis_name="rows"), mesh=mesh, in_specs=P("rows"), out_specs=layout)
    assert_same(with_gradient(mapped)(*sharded((X, Y, Z), mesh)), gradient_and_result(function))


def test_a_named_axis_of_vmap_keeps_an_offset_out_of_the_covariance():
    x = (np.sort(X, axis=0) + np.float32(1e4)).reshape(8, -1, 4)
    has_weight = np.repeat([0.0, 1, 1, 1, 1, 1, 1, 1], 12).reshape(8, -1)
    each = jax.vmap(lambda x, w: stats.covariance(x, weights=w, axis_name="i"), axis_name="i")(x, has_weight)
    assert_allclose(each[3], np.cov(x[1:].reshape(-1, 4).astype(float).T), rtol=2e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@named([stats.center, stats.covariance, stats.correlation, stats.moments])
def test_sharded_statistics_take_one_all_reduce(function, kind):
    rows = sharded((X, Y, Z), mesh_of(kind))
    program = jax.jit(OF_ROWS[function]).lower(*rows).compile()
    assert re.findall(r" (all-reduce|all-gather|all-to-all|collective-permute)\b.*\(", program.as_text()) == [
        "all-reduce"
    ]
    assert_same(program(*rows), on_one_device(function))


@pytest.mark.parametrize(
    "model", [jaxcca.PCCA(2), *thorough(jaxcca.DPCCA(2, hidden=(8,), adapt=False, splines=()))], ids=["linear", "deep"]
)
def test_fit_works_inside_set_mesh(model, tmp_path):
    mesh, options = mesh_of(AxisType.Explicit), {"epochs": 1} if isinstance(model, jaxcca.DeepModel) else {}
    expected = jaxcca.fit(model, (X, Y), Z, **options).transform(X, given=Z)
    with jax.set_mesh(mesh):
        x, y, z = sharded((X, Y, Z), mesh)
        fitted = jaxcca.fit(model, (x, y), z, **options)
        assert_same(fitted.transform(x, given=z), expected)
        jaxcca.save(tmp_path, fitted)
        assert_same(jax.jit(lambda x, z: jaxcca.load(tmp_path).transform(x, given=z))(x, z), expected)
