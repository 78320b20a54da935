"""The deep CCA that a researcher would write in JAX in place of `fit`. It uses nothing of jaxcca."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, BATCH, STEPS, PATIENCE = 128, 256, 100, 5
RIDGE = 1e-2  # the best of the powers of ten from 1e-6, over the first six tasks


def network(rng: np.random.Generator, inputs: int, outputs: int) -> list:
    widths = inputs, WIDTH, WIDTH, outputs
    shapes = itertools.pairwise(widths)
    return [(rng.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32)) for m, n in shapes]


def encode(layers: list, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.gelu(x @ weights + bias)
    return x @ layers[-1][0]


def loss(params: list, x, y):
    f, g = (outputs - outputs.mean(0) for outputs in (encode(params[0], x), encode(params[1], y)))
    ff, gg = (h.T @ h / len(h) + RIDGE * jnp.eye(h.shape[1]) for h in (f, g))
    fg = f.T @ g / len(f)
    return -jnp.sqrt(jnp.trace(jnp.linalg.solve(ff, fg) @ jnp.linalg.solve(gg, fg.T)))


def linear_cca(f: np.ndarray, g: np.ndarray) -> list[np.ndarray]:
    """Return the weights that turn each view's outputs into canonical scores."""
    f, g = (np.asarray(h, float) - np.mean(h, 0) for h in (f, g))
    a, b = (np.linalg.inv(np.linalg.cholesky(h.T @ h + 1e-6 * np.eye(h.shape[1]))).T for h in (f, g))
    u, _, vt = np.linalg.svd(a.T @ f.T @ g @ b)
    return [a @ u, b @ vt.T]


def fit(x: np.ndarray, y: np.ndarray, components: int) -> Callable:
    """Train until five rounds bring no gain on a tenth of the rows. Return the function from two views to scores."""
    optimizer, rng, held = optax.adamw(2e-3, weight_decay=0.1), np.random.default_rng(0), len(x) // 10

    @jax.jit
    def train(params, state, x, y, batches):
        def step(carried, rows):
            updates, state = optimizer.update(jax.grad(loss)(carried[0], x[rows], y[rows]), carried[1], carried[0])
            return (optax.apply_updates(carried[0], updates), state), None

        params, state = jax.lax.scan(step, (params, state), batches)[0]
        return params, state, loss(params, x[:held], y[:held])

    params, data = jax.device_put(([network(rng, view.shape[1], components) for view in (x, y)], (x, y)))
    state, least, waited = jax.jit(optimizer.init)(params), np.inf, 0
    while waited < PATIENCE:
        params, state, value = train(params, state, *data, rng.integers(held, len(x), (STEPS, BATCH)))
        waited += 1
        if value < least:
            best, least, waited = params, value, 0

    outputs = jax.jit(lambda params, *views: list(map(encode, params, views)))
    weights = linear_cca(*outputs(best, *data))
    return lambda *views: [np.asarray(h) @ w for h, w in zip(outputs(best, *views), weights, strict=True)]
