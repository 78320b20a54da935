"""Encoders as pure `init` and `apply`. Only this file knows where each keeps its part of a model's parameters."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxcca._core.errors import InputError
from jaxcca._core.types import Params
from jaxcca.encoders.layout import Layout, is_tree, unflatten
from jaxcca.encoders.modules import MLP, State, flat, init_network, run_network
from jaxcca.encoders.nnx import with_variables
from jaxcca.encoders.sparse_rows import SparseRows, is_packed
from jaxcca.linalg import as_float, matmul

STATE = "network_state"  # the key for what no optimiser touches, such as batch statistics
TABLES = "sparse_tables"  # the key for the embedding tables, of which a step moves only some rows
GIVEN = "given"  # the name of the network of Z
EARLIER = "earlier"  # and of those that predict each component from the ones before it

# A network's weight beside a linear map or a table. It is small, so that each step is a small correction to those.
BRANCH_SCALE = 0.1
TABLE_SCALE = 0.1  # of a table's first entries


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A Flax network, with its training flags, state and random streams taken care of.

    Args:
        network: A Linen module from rows to outputs.
        name: Its key among a model's parameters: "view0", "view1" and so on for the views.
        layout: With one, the rows are a pytree's leaves side by side, as a loss sees them. The network gets the tree.

    >>> encoder, rows = Encoder(MLP((8,), 2)), jnp.ones((5, 3))
    >>> encoder.apply(encoder.init(jax.random.key(0), rows), rows).shape
    (5, 2)
    """

    network: nn.Module
    name: str = "view0"
    layout: Layout | None = dataclasses.field(default=None, kw_only=True)

    def init(self, key: Array, rows: Array) -> Params:
        """Draw the first parameters.

        Args:
            key: For the draw.
            rows: Any, for their shape and type.

        Returns:
            This encoder's part of a model's parameters.
        """
        weights, state = init_network(self.network, key, self._as_taken(rows))
        params = {self.name: {"network": weights} if self._is_view else weights}
        return params | {STATE: {self.name: state}} if state else params

    def apply(self, params: Params, rows: Array, key: Array | None = None) -> Array:
        """Encode rows.

        Args:
            params: From `init`, or all of a model's.
            rows: The first axis is the rows.
            key: With one, the network is in training mode. Without, a row's output depends on no other row.

        Returns:
            Rows × outputs.
        """
        return self._run(params, rows, key)[0]

    def next_state(self, params: Params, rows: Array, key: Array) -> State:
        """Train the network's state, such as batch statistics. Under jit this shares its work with `apply`.

        Args:
            params: As in `apply`.
            rows: A batch.
            key: That which `apply` got.

        Returns:
            The next `params["network_state"][name]`.
        """
        return self._run(params, rows, key)[1]

    def module(self, params: Params) -> Any:
        """The network with its trained variables.

        Args:
            params: As in `apply`.

        Returns:
            A bound Linen module; or if the network came from NNX, a new NNX module in evaluation mode.
        """
        if type(self) is not Encoder:
            raise InputError(
                "this encoder is more than its network, since it has a linear start or an embedding table; "
                "use transform, or fit with linear_start=False"
            )
        return with_variables(self.network, *self._variables(params))

    def _run(self, params: Params, rows: Array, key: Array | None) -> tuple[Array, State]:
        rows = rows if is_tree(rows) else as_float(rows)
        outputs, state = run_network(self.network, *self._variables(params), self._as_taken(rows), key)
        return jax.tree.map(as_float if is_tree(rows) else lambda x: x.astype(rows.dtype), outputs), state

    def _variables(self, params: Params) -> tuple[Params, State]:
        weights = params.get(self.name, {})  # saving drops a network that has no weights
        return weights.get("network", {}) if self._is_view else weights, params.get(STATE, {}).get(self.name, {})

    def _as_taken(self, rows: Any) -> Any:
        return unflatten(self.layout, rows) if self.layout and not is_tree(rows) else rows

    @property
    def _is_view(self) -> bool:
        return self.name.startswith("view")


@dataclasses.dataclass(frozen=True)
class LinearPlus(Encoder):
    """A linear map, plus a tenth of the network as a correction. It is the encoder of `linear_start=True`.

    The map is `params[name]["linear"]`. It starts at 0, and a model sets it to the solution of linear CCA.

    Args:
        network: As in `Encoder`.
        name: As in `Encoder`.
        layout: Not used.
    """

    def init(self, key: Array, rows: Array) -> Params:
        params = super().init(key, rows)
        outputs = jax.eval_shape(lambda: Encoder._run(self, params, rows[:1], None)[0])
        params[self.name]["linear"] = jnp.zeros((rows[0].size, outputs.shape[1]), outputs.dtype)
        return params

    def _run(self, params: Params, rows: Array, key: Array | None) -> tuple[Array, State]:
        correction, state = super()._run(params, rows, key)
        return matmul(flat(as_float(rows)), params[self.name]["linear"]) + BRANCH_SCALE * correction, state


@dataclasses.dataclass(frozen=True)
class EmbeddingBag(Encoder):
    """The rows times a table, which has a vector for each column. It is the encoder of `tables=True`.

    Args:
        network: It follows the table. An `MLP` adds a correction to the table's outputs, unless it has no hidden layer.
        name: As in `Encoder`.
        layout: Not used.
        width: Of the table's vectors.
    """

    width: int = dataclasses.field(kw_only=True)

    def init(self, key: Array, rows: Array | SparseRows) -> Params:
        table = jax.random.uniform(key, (rows.shape[1], self.width), rows.dtype, -1, 1)
        return {TABLES: {self.name: TABLE_SCALE * table}} | (super().init(key, table[:1]) if self._has_layers else {})

    def _run(self, params: Params, rows: Any, key: Array | None) -> tuple[Array, State]:
        table = params[TABLES][self.name]
        sums = rows.times(table) if is_packed(rows) else matmul(as_float(rows), table)
        if not self._has_layers:
            return sums, {}
        outputs, state = super()._run(params, sums, key)
        return sums + BRANCH_SCALE * outputs if isinstance(self.network, MLP) else outputs, state

    @property
    def _has_layers(self) -> bool:
        return not isinstance(self.network, MLP) or bool(self.network.hidden)


def merged(params: Params, part: Params) -> Params:
    """A model's parameters, with those of one more encoder."""
    return params | part | {key: params[key] | part[key] for key in (STATE, TABLES) if key in params and key in part}


def has_table(params: Params, name: str) -> bool:
    return isinstance(params, dict) and name in params.get(TABLES, {})


def state_of(params: Params) -> dict[str, State]:
    """The part of the parameters that no optimiser touches, as a dict to merge with the rest."""
    return {STATE: params[STATE]} if isinstance(params, dict) and STATE in params else {}


def weights_of(params: Params) -> Params:
    """The part of the parameters that an optimiser trains."""
    return {key: part for key, part in params.items() if key != STATE} if state_of(params) else params


def roles(params: Params) -> Params:
    """A label for each weight: "table", "given" for a network whose outputs are regressed on, or "network"."""

    def role(path: Any, _: Array) -> str:
        name = jax.tree_util.keystr(path[:1], simple=True)
        return {TABLES: "table", GIVEN: "given", EARLIER: "given"}.get(name, "network")

    return jax.tree.map_with_path(role, params)
