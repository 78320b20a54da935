"""Training as two pure functions, `init` and `step`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcca._core.arrays import converting, without_torch
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, brief
from jaxcca._core.meshes import on_any_mesh
from jaxcca._core.model import require_inputs
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, trained_encoder, with_layouts
from jaxcca.encoders.encoder import GIVEN, STATE, Encoder, state_of, weights_of
from jaxcca.encoders.layout import flatten, is_tree
from jaxcca.encoders.pretrained import PRETRAINED
from jaxcca.encoders.sparse_rows import is_packed, pack
from jaxcca.linalg import as_float
from jaxcca.train.optimizer import Optimizer, averaged, propose


class State(NamedTuple):
    """All that the next step depends on.

    Attributes:
        params: The networks' parameters, and under "network_state" any collections such as batch statistics.
        stats: What the model's loss carries from step to step.
        opt_state: The optimiser's.
        key: Each step's key is this with the step's number folded in.
        step: How many steps have been taken.
    """

    params: Params
    stats: Stats
    opt_state: optax.OptState
    key: Array
    step: Array


class Info(NamedTuple):
    """A step's diagnostics, on its batch and before its update.

    Attributes:
        loss: Traced code cannot raise, so a failure shows as a loss that is not finite.
        metrics: "correlations" has one for each component, from the model's method of that name. "gradient_norm" is
            over all the parameters. Under your own jit they cost nothing unless you use them.
    """

    loss: Array
    metrics: dict[str, Array]


def init(model: DeepModel, optimizer: Optimizer, key: Array, batch: Batch, *, params: Params = None) -> State:
    """The state before the first step. It works under jit and vmap.

    Args:
        model: A deep model.
        optimizer: Any optax optimiser.
        key: For the first parameters, and for whatever is random in the steps.
        batch: It gives the first running statistics and any linear start, so pass all the rows that you can.
        params: Start from these, such as `fitted.params`. A network that they lack starts afresh.

    Returns:
        The state to pass to `step`.
    """
    model, batch = as_matrices(model, _convertible(batch))
    require_usable(model, batch)  # before jit hides the settings' values
    return _jitted_init(model, optimizer, key, batch, params)


def first_state(model: DeepModel, optimizer: Optimizer, key: Array, batch: Batch, start: Params = None) -> State:
    (init_key, step_key), batch = jax.random.split(key), _as_floats(batch)
    params = model.init_params(init_key, batch)
    params = params if start is None else _adopt(params, start)
    stats = model.init_stats(params, _first_rows(batch))
    state = State(params, stats, optimizer.init(weights_of(params)), step_key, jnp.zeros((), jnp.int32))
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)  # a scan refuses weak types


def _convertible(arguments: Any) -> Any:
    """With PyTorch's tensors and SciPy's matrices in forms that JAX takes."""

    def convert(x: Any) -> Any:
        return pack(without_torch(x)) if isinstance(x, Batch) else x

    return jax.tree.map(convert, arguments, is_leaf=lambda x: isinstance(x, Batch | State | DeepModel))


@functools.partial(jax.jit, static_argnames="optimizer")
def _jitted_init(model: DeepModel, optimizer: Optimizer, key: Array, batch: Batch, start: Params) -> State:
    return _on_mesh(first_state, model, optimizer, key, batch, start)


@functools.partial(converting, _convertible)
@functools.partial(jax.jit, static_argnames="optimizer")
def step(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Info]:
    """One gradient step. Model, state and batch are pytrees, and vmap can map over any of them.

    Args:
        model: The model that `init` got. Its float settings may change between steps.
        optimizer: The optimiser that `init` got. It is told the loss, for a line search or a plateau schedule.
        state: From `init`, or from the step before.
        batch: This step's rows, which may be sharded over a mesh. A sparse view is a SciPy matrix, or under your own
            jit `encoders.SparseRows`.

    Returns:
        The next state, and the step's `loss` and `metrics`. Traced code cannot raise, so a failure is a loss that is
        not finite.
    """
    model, batch = as_matrices(model, batch)
    require_usable(model, batch)
    return _on_mesh(_measured_step, model, optimizer, state, batch)


def _measured_step(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Info]:
    following, loss, gradients = take_step(model, optimizer, state, batch)
    # With the same key, the compiler shares this forward pass with that of the loss.
    correlations = model.correlations(state.params, state.stats, _as_floats(batch), _key_of(state))
    return following, Info(loss, {"correlations": correlations, "gradient_norm": optax.tree.norm(gradients)})


def _key_of(state: State) -> Array:
    return jax.random.fold_in(state.key, state.step)


def take_step(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Array, Params]:
    """Return the next state, the loss and its gradient."""
    key, batch = _key_of(state), _as_floats(batch)

    def objective(weights: Params) -> tuple[Array, Stats]:
        result = model.loss(_with_state(weights, state.params), state.stats, batch, key)
        return result if isinstance(result, tuple) else (result, state.stats)

    weights = weights_of(state.params)
    (loss, stats), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
    updates, opt_state = propose(optimizer, gradients, state.opt_state, weights, loss, lambda w: objective(w)[0])
    moved = optax.apply_updates(weights, updates)
    weights, opt_state = _hold_frozen(gradients, (weights, state.opt_state), (moved, opt_state))
    params = _with_state(weights, _next_network_state(model, state.params, batch, key))
    return State(params, stats, opt_state, state.key, state.step + 1), loss, gradients


def _hold_frozen(gradients: Params, before: Any, after: Any) -> Any:
    """Undo a step for each `Pretrained` module that got no gradient at all, as a frozen one never does.

    Decay or noise would move its weights. The optimiser's state is held too, since it may keep their average.
    """
    learns: dict[str, Array] = {}
    for path, gradient in by_path(gradients).items():
        names = path.split("/")
        for depth, name in enumerate(names, 1):
            if name == PRETRAINED:
                module = "/".join(names[:depth])
                learns[module] = gradient.any() | learns.get(module, False)
    if not learns:
        return after
    old = by_path(before)

    def held(keys: Any, leaf: Array) -> Array:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        for module, is_learning in learns.items():
            if f"/{module}/" in path:
                leaf = jnp.where(is_learning, leaf, old[path])
        return leaf

    return jax.tree.map_with_path(held, after)


def _on_mesh(function: Callable[..., Any], model: DeepModel, optimizer: Optimizer, *arguments: Any) -> Any:
    """The state is whole on every device, even a part of it that is as long as the batch."""
    return on_any_mesh(functools.partial(function, model, optimizer), by_row=False)(*arguments)


def as_matrices(model: DeepModel, batch: Batch, is_like: bool = False) -> tuple[DeepModel, Batch]:
    """With each pytree as a matrix, and the model told how. With `is_like`, they must be as the model has them."""
    if not isinstance(model, DeepModel) or not isinstance(batch, Batch) or not any(map(is_tree, batch.views)):
        return model, batch
    views, layouts = zip(*(flatten(x, f"view {i}") for i, x in enumerate(batch.views)), strict=True)
    if is_like and layouts != model.layouts:
        raise InputError("the validation rows are laid out otherwise than the training rows; pad them alike")
    return with_layouts(model, layouts), batch._replace(views=views)


def _next_network_state(model: DeepModel, params: Params, batch: Batch, key: Array) -> Params:
    """Such as batch statistics. The compiler shares the forward pass with that of the loss."""
    if not state_of(params):
        return {}
    encoders = [trained_encoder(model, params, view) for view in range(len(batch.views))]
    if network := model.traits.given_network:
        encoders.append(Encoder(network, GIVEN))
    changed = {
        encoder.name: encoder.next_state(params, rows, jax.random.fold_in(key, number))
        for number, (encoder, rows) in enumerate(zip(encoders, (*batch.views, batch.given), strict=False))
        if encoder.name in params[STATE]
    }
    return {STATE: params[STATE] | changed}


def final_params(state: State) -> Params:
    """Those of a fitted model: the optimiser's running average, if it keeps one."""
    return _with_state(averaged(weights_of(state.params), state.opt_state), state.params)


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves, under names such as "view0/network/Dense_0/kernel"."""
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def _first_rows(batch: Batch) -> Batch:
    """Evenly spaced rows, enough for the first statistics, which the steps soon forget."""
    if any(map(is_packed, batch.views)):  # they were packed for this
        return batch
    enough = max(4096, 16 * batch.given.shape[1] if batch.given is not None and batch.given.ndim == 2 else 0)
    enough = 512 if any(x.ndim > 2 for x in jax.tree.leaves(batch)) else enough  # images have large activations
    return jax.tree.map(lambda x: x[:: max(1, len(x) // enough)], batch)


def _as_floats(batch: Batch) -> Batch:
    floats = jax.tree.map(lambda x: x if is_packed(x) else as_float(x), batch._replace(groups=None), is_leaf=is_packed)
    return floats._replace(groups=batch.groups)


def _with_state(weights: Params, params: Params) -> Params:
    return weights | state if (state := state_of(params)) else weights


def _adopt(fresh: Params, start: Params) -> Params:
    """Each network of `start` in place of the fresh one of that name."""
    ours, theirs = by_path(fresh), by_path(start)

    def network(path: str) -> str:
        return path.removeprefix(f"{STATE}/").split("/")[0]

    shared = set(map(network, ours)) & set(map(network, theirs))
    wanted, offered = (
        {path: jnp.shape(x) for path, x in leaves.items() if network(path) in shared} for leaves in (ours, theirs)
    )
    if not shared or wanted != offered:
        differing = min((path for path, _ in wanted.items() ^ offered.items()), default="all its names")
        raise InputError(
            f"the start's networks are not this model's: they differ in {differing}; "
            "use the same n_components, hidden, encoders and linear_start"
        )
    leaves = [jnp.asarray(theirs.get(path, x), x.dtype) for path, x in ours.items()]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def require_usable(model: DeepModel, batch: Batch) -> None:
    if not isinstance(model, DeepModel):
        raise InputError(f"{brief(model)} is not a deep model; pass one such as DCCANOI(2), or use fit")
    if not isinstance(batch, Batch):
        raise InputError(f"batch is a {type(batch).__name__}; wrap the rows, as in jaxcca.Batch((x, y), given=z)")
    with contextlib.suppress(jax.errors.ConcretizationTypeError):  # a user's check of a traced setting
        model.validate()
    require_inputs(model, len(batch.views), batch.given is not None)
    if is_packed(batch.given) or (model.linear_start and any(map(is_packed, batch.views))):
        raise InputError("a sparse view gets an embedding table; leave out linear_start, and make Z dense")
    shapes = [np.shape(x) for x in jax.tree.leaves(batch._replace(groups=None), is_packed)]
    if any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(f"a batch has shapes {shapes}; give rows × columns arrays with the same number of rows")
