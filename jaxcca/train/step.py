"""Training as two pure functions, `init` and `step`. The loop of `fit` is built on the same parts."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from jaxcca._core.arrays import converting, on_any_mesh, without_torch
from jaxcca._core.batch import Batch, flatten, is_tree
from jaxcca._core.errors import InputError, brief
from jaxcca._core.model import require_inputs
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, trained_encoder, with_layouts
from jaxcca.encoders.encoder import GIVEN, STATE, Encoder, has_state, weights_of, with_state
from jaxcca.encoders.pretrained import PRETRAINED
from jaxcca.encoders.sparse_rows import SparseRows, pack
from jaxcca.linalg import as_float
from jaxcca.train.optimizer import Optimizer, averaged, propose

# The rows that give the first stats. The steps soon forget them, so these are enough.
_FIRST_ROWS = 4096
_FIRST_ROWS_PER_Z_COLUMN = 16
_FIRST_IMAGES = 512  # images have large activations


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
    """Return the state before the first step. It works under jit and vmap.

    Args:
        model: A deep model.
        optimizer: Any optax optimiser.
        key: For the first parameters, and for whatever is random in the steps.
        batch: It gives the first running statistics and any linear start, so pass all the rows that you can.
        params: Start from these, such as `fitted.params`. A network that they lack starts afresh.

    Returns:
        The state to pass to `step`.
    """
    model, batch = as_matrices(model, _for_jit(batch))
    require_usable(model, batch)  # before jit hides the settings' values
    return _jitted_init(model, optimizer, key, batch, params)


def _for_jit(arguments: PyTree) -> PyTree:
    """Convert PyTorch's tensors and SciPy's matrices, in any batch among the arguments, to forms that JAX takes."""

    def convert(x: object) -> object:
        return pack(without_torch(x)) if isinstance(x, Batch) else x

    return jax.tree.map(convert, arguments, is_leaf=lambda x: isinstance(x, Batch | State | DeepModel))


@functools.partial(converting, _for_jit)
@functools.partial(jax.jit, static_argnames="optimizer")
def step(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Info]:
    """Take one gradient step. Model, state and batch are pytrees, and vmap can map over any of them.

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
    # The state is whole on every device, even a part of it that is as long as the batch.
    return on_any_mesh(functools.partial(_step_with_metrics, model, optimizer), by_row=False)(state, batch)


# The first state.


@functools.partial(jax.jit, static_argnames="optimizer")
def _jitted_init(model: DeepModel, optimizer: Optimizer, key: Array, batch: Batch, start: Params) -> State:
    return on_any_mesh(functools.partial(first_state, model, optimizer), by_row=False)(key, batch, start)


def first_state(model: DeepModel, optimizer: Optimizer, key: Array, batch: Batch, start: Params = None) -> State:
    """Do the work of `init`, without its checks."""
    init_key, steps_key = jax.random.split(key)
    batch = _as_floats(batch)
    params = model.init_params(init_key, batch)
    if start is not None:
        params = _adopt(params, start)
    stats = model.init_stats(params, _first_rows(batch))
    state = State(params, stats, optimizer.init(weights_of(params)), steps_key, jnp.zeros((), jnp.int32))
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)  # a scan refuses weak types


def _first_rows(batch: Batch) -> Batch:
    """Return evenly spaced rows, enough for the first stats."""
    if any(map(_is_sparse, batch.views)):  # only so many were packed
        return batch
    enough = _FIRST_ROWS
    if any(x.ndim > 2 for x in jax.tree.leaves(batch)):
        enough = _FIRST_IMAGES
    elif batch.given is not None:
        enough = max(enough, _FIRST_ROWS_PER_Z_COLUMN * batch.given.shape[1])
    return jax.tree.map(lambda x: x[:: max(1, len(x) // enough)], batch)


def _adopt(fresh: Params, start: Params) -> Params:
    """Return the fresh parameters, with each network that `start` has too taken from there."""

    def network_of(path: str) -> str:
        return path.removeprefix(f"{STATE}/").split("/")[0]

    fresh_leaves = by_path(fresh)
    start_leaves = by_path(start)
    shared = set(map(network_of, fresh_leaves)) & set(map(network_of, start_leaves))

    def shared_shapes(leaves: dict[str, Array]) -> set[tuple[str, tuple[int, ...]]]:
        return {(path, jnp.shape(x)) for path, x in leaves.items() if network_of(path) in shared}

    differences = shared_shapes(fresh_leaves) ^ shared_shapes(start_leaves)
    if differences or not shared:
        first = min((path for path, _ in differences), default="all its names")
        raise InputError(
            f"the start's networks are not this model's: they differ in {first}; "
            "use the same n_components, hidden, encoders and linear_start"
        )
    leaves = [jnp.asarray(start_leaves.get(path, x), x.dtype) for path, x in fresh_leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


# A step.


def take_step(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Array, Params]:
    """Return the next state, the loss and its gradient."""
    key = step_key(state)
    batch = _as_floats(batch)

    def objective(weights: Params) -> tuple[Array, Stats]:
        result = model.loss(with_state(weights, state.params), state.stats, batch, key)
        return result if isinstance(result, tuple) else (result, state.stats)  # a loss may leave out its stats

    weights = weights_of(state.params)
    (loss, stats), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
    updates, opt_state = propose(optimizer, gradients, state.opt_state, weights, loss, lambda w: objective(w)[0])
    moved = optax.apply_updates(weights, updates)
    params, opt_state = _hold_frozen(gradients, before=(weights, state.opt_state), after=(moved, opt_state))
    if has_state(state.params):
        params = params | {STATE: _next_network_state(model, state.params, batch, key)}
    return State(params, stats, opt_state, state.key, state.step + 1), loss, gradients


def _step_with_metrics(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Info]:
    """Take one step, and also measure the batch's correlations and the gradient's norm."""
    next_state, loss, gradients = take_step(model, optimizer, state, batch)
    # With the same key, the compiler shares this forward pass with that of the loss.
    correlations = model.correlations(state.params, state.stats, _as_floats(batch), step_key(state))
    return next_state, Info(loss, {"correlations": correlations, "gradient_norm": optax.tree.norm(gradients)})


def step_key(state: State) -> Array:
    """Return the key of the step that follows this state."""
    return jax.random.fold_in(state.key, state.step)


def _hold_frozen(gradients: Params, before: PyTree, after: PyTree) -> PyTree:
    """Undo a step for each `Pretrained` module that got no gradient at all, as a frozen one never does.

    Decay or noise would move its weights. The optimiser's state is held too, since it may keep their average.
    """
    has_gradient: dict[str, Array] = {}  # by the path of each such module. One may be inside another
    for path, gradient in by_path(gradients).items():
        names = path.split("/")
        for depth, name in enumerate(names, 1):
            if name == PRETRAINED:
                module = "/".join(names[:depth])
                has_gradient[module] = gradient.any() | has_gradient.get(module, False)
    if not has_gradient:
        return after
    old_leaves = by_path(before)

    def hold(keys: KeyPath, leaf: Array) -> Array:
        path = _path_name(keys)
        for module, is_learning in has_gradient.items():
            if f"/{module}/" in path:
                leaf = jnp.where(is_learning, leaf, old_leaves[path])
        return leaf

    return jax.tree.map_with_path(hold, after)


def _next_network_state(model: DeepModel, params: Params, batch: Batch, key: Array) -> Params:
    """Return every network's next state, such as batch statistics. The compiler shares the forward pass of the loss."""
    encoders = [(trained_encoder(model, params, view), x) for view, x in enumerate(batch.views)]
    given_network = model.traits.given_network
    if given_network:
        encoders.append((Encoder(given_network, GIVEN), batch.given))
    states = dict(params[STATE])
    for number, (encoder, rows) in enumerate(encoders):
        if encoder.name in states:
            states[encoder.name] = encoder.next_state(params, rows, jax.random.fold_in(key, number))
    return states


def final_params(state: State) -> Params:
    """Return the parameters of a fitted model: the optimiser's running average, if it keeps one."""
    return with_state(averaged(weights_of(state.params), state.opt_state), state.params)


def by_path(tree: PyTree) -> dict[str, Array]:
    """Return a tree's leaves, under names such as "view0/network/Dense_0/kernel"."""
    return {_path_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def _path_name(keys: KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


# The batch that a user passes.


def as_matrices(model: DeepModel, batch: Batch) -> tuple[DeepModel, Batch]:
    """Turn each view that is a pytree into a matrix, and tell the model its layout."""
    if not isinstance(model, DeepModel) or not isinstance(batch, Batch):  # `require_usable` refuses these
        return model, batch
    if not any(map(is_tree, batch.views)):
        return model, batch
    views, layouts = zip(*(flatten(x, f"view {view}") for view, x in enumerate(batch.views)), strict=True)
    return with_layouts(model, layouts), batch._replace(views=views)


def require_usable(model: DeepModel, batch: Batch) -> None:
    """Raise `InputError` unless the model can take a step on this batch. The rows may be traced."""
    if not isinstance(model, DeepModel):
        raise InputError(f"{brief(model)} is not a deep model; pass one such as DCCANOI(2), or use fit")
    if not isinstance(batch, Batch):
        raise InputError(f"batch is a {type(batch).__name__}; wrap the rows, as in jaxcca.Batch((x, y), given=z)")
    with contextlib.suppress(jax.errors.ConcretizationTypeError):  # a user's check of a traced setting
        model.validate()
    require_inputs(model, len(batch.views), batch.given is not None)
    if _is_sparse(batch.given) or (model.linear_start and any(map(_is_sparse, batch.views))):
        raise InputError("a sparse view gets an embedding table; leave out linear_start, and make Z dense")
    shapes = [np.shape(x) for x in jax.tree.leaves(batch._replace(groups=None), is_leaf=_is_sparse)]
    if any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(f"a batch has shapes {shapes}; give rows × columns arrays with the same number of rows")


def _as_floats(batch: Batch) -> Batch:
    """Return a batch with its dense arrays as floats, apart from the numbers of its groups."""

    def convert(x: Array | SparseRows) -> Array | SparseRows:
        return x if isinstance(x, SparseRows) else as_float(x)

    floats = jax.tree.map(convert, batch._replace(groups=None), is_leaf=_is_sparse)
    return floats._replace(groups=batch.groups)


def _is_sparse(x: object) -> bool:
    return isinstance(x, SparseRows)
