"""`DeepModel`, the base class of every model that is trained by gradient steps.

A model holds settings only. It says which network encodes each view and what loss joins them. `jaxcca.encoders` runs
the networks, and `jaxcca.train` takes the steps.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxcca import linear
from jaxcca._core.batch import MAX_COLUMNS, Batch, Layout
from jaxcca._core.errors import InputError, Share, require_choice, require_count
from jaxcca._core.model import Model, Traits, static
from jaxcca._core.types import AnyArray, Pair, Params, Stats
from jaxcca.encoders.encoder import (
    MLP,
    EmbeddingBag,
    Encoder,
    LinearPlus,
    Width,
    flat,
    has_table,
    layer_widths,
    merged,
)
from jaxcca.encoders.nnx import as_linen
from jaxcca.encoders.pretrained import require_module
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.stats import correlation

Outputs = Float[Array, "rows components"]  # of one view's encoder
Covariance = Float[Array, "components components"]

# The DPCCA supplement gives every DCCA variant these networks.
PAPER_NETWORKS = {"hidden": ("input",) * 3, "activation": "tanh", "linear_start": False}

_NARROW_COLUMNS = 8  # a view of up to this many keeps the usual random start
_MOST_LAYERS = 100  # a longer `hidden` is a mistake
_LEAST_BATCH_SIZE = 4  # a loss may take a covariance of each half of a batch
_MOST_REBUILT_COLUMNS = 2048  # of a sparse view, so that no step costs as much as its vocabulary
# More rows than these would move a linear start less than a few steps do, and it takes twice its rows in memory.
_START_ROWS = 2**17
_START_ROWS_PER_COLUMN = 100


class Task(NamedTuple):
    """The facts about a fit on which a model's defaults may depend."""

    sparse_columns: int = 0  # of the widest sparse view
    dense_columns: int = 0  # of the narrowest dense view
    vocabularies: tuple[int, ...] = ()  # each view's number of words, or 0 if it is not word numbers
    is_tabular: bool = True  # the aim is to correlate dense views, not to retrieve, and Z is a confound
    is_flat: bool = True  # no view has a shape, as images do
    start: "DeepModel | None" = None  # whose parameters the run begins with


class DeepModel(Model):
    """An encoder for each view, and a loss. A subclass defines `loss`, and perhaps `init_stats` or `network`.

    Further settings are dataclass fields. Floats are leaves, which `vmap` can sweep; the rest are static.
    Set `needs_given = True` for a model that takes Z, and `many_views = True` for more than two views.

    Args:
        n_components: The width of each encoder's output.
        hidden: The widths of each MLP. By default two layers, of 64 to 512 as `n_components` grows. A width of
            "input" is that of the network's input.
        activation: "gelu", "relu", "tanh" or "sigmoid".
        encoders: Your own Flax modules in place of the MLPs, one for each view. The view of such a module may be a
            pytree, such as a dict of token ids and a mask.
        tied: One encoder serves every view, as for two augmentations of an image. The views must have the same
            columns. They share a vocabulary and a scaling too, and `encoders` holds one module.
        linear_start: Make each encoder a linear map that starts at the linear CCA solution, plus the network as a
            correction. That wins where the relation is nearly linear, and is a trap where it is not. By default text
            and sparse views get it. Other networks train alone, and are set to the linear solution if that scores
            better on the held-out rows; False keeps them as they were trained.
        standardize: Whether `fit` standardises dense inputs. By default it does for MLPs, and your own modules get
            their input unchanged.
        tables: Whether the first layer of a sparse view is an embedding table, with a row of `n_components` for each
            column. It is the whole encoder, unless you give `hidden` or `encoders`. By default `Contrastive`, `DCCANOI`
            and `DPCCA` have tables, and so does any model if a view has over 20,000 columns. Otherwise the view is
            first reduced to dense rows, by a fixed map.
        sparse_dropout: The share of a sparse row's non-zeros that `fit` hides from a table in each step.
        dtype: `jnp.bfloat16` trains the built-in networks in that type. Parameters, embedding tables, statistics and
            the fitted model stay float32.
        splines: For a partial model, as in `PCCA`. The curves that `fit` adds enter the last linear stage.
        terms: For a partial model, as in `PCCA`. The networks get these terms in place of Z.
        layouts: `fit`, `init` and `step` fill this in: how each view that is a pytree is laid out as one matrix.

    >>> import jaxcca
    >>> class Mine(jaxcca.DeepModel):
    ...     def loss(self, params, stats, batch, key):
    ...         return jaxcca.losses.eckart_young(*self.outputs(params, batch, key)), stats
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(Mine(n_components=4, hidden=(32,)), (left, right), epochs=2).ranks
    (4, 4)
    """

    hidden: tuple[Width, ...] | None = static(default=None)
    activation: Literal["gelu", "relu", "tanh", "sigmoid"] = static(default="gelu")
    encoders: tuple[nn.Module, ...] | None = static(default=None)
    linear_start: bool | None = static(default=None)
    standardize: bool | None = static(default=None, kw_only=True)
    tables: bool | None = static(default=None, kw_only=True)
    sparse_dropout: Share = static(default=0.3, kw_only=True)
    dtype: DTypeLike | None = static(default=None, kw_only=True)
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)
    tied: bool = static(default=False, kw_only=True)
    layouts: tuple[Layout | None, ...] | None = static(default=None, kw_only=True, repr=False)

    # The objective.

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return what a step minimises. This must be a pure function.

        Args:
            params: The networks' parameters, for `outputs` or `encode`.
            stats: What the last step returned, such as running covariances.
            batch: The step's rows.
            key: For `outputs`, and anything else that is random.

        Returns:
            The loss, and the stats for the next step.
        """
        raise InputError(f"{type(self).__name__} has no loss; define loss(self, params, stats, batch, key)")

    def init_stats(self, params: Params, batch: Batch) -> Stats:
        """Return the stats that the first step gets.

        Args:
            params: The first parameters.
            batch: Up to a few thousand training rows.

        Returns:
            Any pytree; by default an empty one.
        """
        return ()

    def correlations(self, params: Params, stats: Stats, batch: Batch, key: Array) -> Float[Array, " components"]:
        """Measure how well the views agree on a batch, for the `metrics` of `step`.

        Args:
            params: As in `loss`.
            stats: As in `loss`.
            batch: As in `loss`.
            key: As in `loss`.

        Returns:
            The correlation of each output with the same output of the other view, or its mean over pairs of views. The
            built-in partial models give it after their running regression on Z. `DCCA` and `DCCAE`, whose outputs do
            not match one to one, first whiten them and turn them to match.
        """
        outputs = self.outputs(params, batch, key)
        by_pair = [
            correlation(outputs[i], outputs[j], weights=both_present(batch, (i, j)))
            for i, j in self.pairs(len(outputs))
        ]
        return jnp.stack(by_pair).mean(0)

    # The encoders.

    def network(self, view: int) -> nn.Module:
        """Return the network of a view's encoder.

        Args:
            view: Its number, from 0.

        Returns:
            A Linen module from rows to `n_components` outputs.
        """
        if self.encoders:
            return self.encoders[0 if self.tied else view]
        return default_mlp(self, self.n_components)

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Outputs:
        """Encode one view.

        Args:
            params: The networks' parameters.
            x: The view's rows.
            view: Its number, from 0.
            key: With one, the network is in training mode. Without, a row's output depends on no other row.

        Returns:
            Rows × `n_components`.
        """
        return trained_encoder(self, params, view).apply(params, x, key)

    def outputs(self, params: Params, batch: Batch, key: Array | None = None) -> tuple[Outputs, ...]:
        """Encode every view.

        Args:
            params: The networks' parameters.
            batch: The rows.
            key: With one, the networks are in training mode.

        Returns:
            Rows × `n_components` for each view.
        """
        keys = [None if key is None else jax.random.fold_in(key, view) for view in range(len(batch.views))]
        return tuple(self.encode(params, x, view, keys[view]) for view, x in enumerate(batch.views))

    def condition(self, params: Params, given: Array) -> Float[Array, "rows features"]:
        """Return the features of Z whose linear effect is removed from the final scores."""
        return flat(given)

    # The first parameters.

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Draw the first parameters of the encoders. A model that has more networks adds theirs."""
        if self.tied and not self.encoders:  # a module of the user's may take rows of any shape
            _require_alike(batch.views)
        params: Params = {}
        for view, x in enumerate(batch.views):
            encoder = encoder_of(self, view, embeds=isinstance(x, SparseRows))
            if view == 0 or not self.tied:
                params = merged(params, self._init_encoder(encoder, jax.random.fold_in(key, view), x))
            outputs = jax.eval_shape(encoder.apply, params, x)
            if not isinstance(outputs, jax.ShapeDtypeStruct) or outputs.shape != (len(x), self.n_components):
                shape = jax.tree.map(lambda output: output.shape[1:], outputs)
                raise InputError(
                    f"the encoder of view {view} gives outputs of shape {shape}; "
                    f"end it with a layer of width n_components={self.n_components}"
                )
        if self.linear_start:
            rows = jax.tree.map(flat, start_rows(batch)._replace(groups=None))
            # Components beyond the width of the views are left to the network.
            count = min(self.n_components, *(x.shape[1] for x in rows.views))
            for view, weights in enumerate(self._linear_weights(rows, count)):
                params[f"view{view}"]["linear"] = jnp.pad(weights, ((0, 0), (0, self.n_components - count)))
        return params

    def _init_encoder(self, encoder: Encoder, key: Array, x: Array) -> Params:
        """Draw one encoder's parameters. An MLP of a wide view starts small, and so learns what is linear first.

        Random weights on directions that few rows support would stay as noise. The papers' networks, which do not have
        GELU, keep the usual start.
        """
        params = encoder.init(key, x)
        network = encoder.network
        if type(encoder) is Encoder and isinstance(network, MLP) and network.hidden and network.activation == "gelu":
            first_layer = params[encoder.name]["network"]["Dense_0"]
            columns = len(first_layer["kernel"])
            if columns > _NARROW_COLUMNS:
                first_layer["kernel"] *= math.sqrt(_NARROW_COLUMNS / columns)
        return params

    def _linear_weights(self, batch: Batch, count: int) -> tuple[Float[AnyArray, "columns count"], ...]:
        """Return each view's weights for a linear start: those of CCA, partial CCA or generalised CCA."""
        views = batch.views
        ridge = max(x.shape[1] for x in views) / len(views[0])  # it grows with the risk of overfitting
        if len(views) > 2 or batch.present is not None:
            return linear.gcca(views, count, ridge, present=batch.present, pairs=tuple(self.pairs(len(views))))
        if batch.given is None:
            return linear.cca(views[0], views[1], count, ridge)[1:3]
        return linear.pcca(views[0], views[1], batch.given, count, ridge)[1:3]

    # Further networks, such as those of a model that rebuilds its views.

    def decoder(self, x: Array) -> MLP:
        """Return the network that rebuilds rows like these. It has the hidden layers of the encoder, in reverse."""
        columns = x[0].size
        hidden = layer_widths(default_hidden(self), columns)
        return MLP(hidden[::-1], columns, self.activation, self.dtype)

    def add_decoders(self, params: Params, keys: Sequence[Array] | Array, batch: Batch, inputs: int) -> Params:
        """Return the parameters with those of "decoder0", "decoder1" and so on, which take this many `inputs`."""
        for view, x in enumerate(map(decoder_target, batch.views)):
            decoder = Encoder(self.decoder(x), f"decoder{view}")
            params = merged(params, decoder.init(keys[view], jnp.zeros((1, inputs), x.dtype)))
        return params

    def run(self, params: Params, name: str, network: nn.Module, x: Array, key: Array | None = None) -> Array:
        """Return the output of the network whose parameters have this name."""
        return Encoder(network, name).apply(params, x, key)

    # The settings.

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.encoders, tuple):
            # A module that is listed twice stays one module, as tied views require.
            bridged = {id(encoder): as_linen(encoder) for encoder in self.encoders}
            object.__setattr__(self, "encoders", tuple(bridged[id(encoder)] for encoder in self.encoders))
        if self.dtype is not None:
            with contextlib.suppress(TypeError):  # `validate` refuses what is not a type
                name = jnp.dtype(self.dtype).name  # a name can be saved
                object.__setattr__(self, "dtype", None if name == "float32" else name)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(embeds_sparse=bool(self.tables))

    def settle(self, task: Task) -> Self:
        """Fill in the defaults that depend on the data. If `linear_start` stays open, a run settles it as it begins."""
        model = self
        if task.start:  # its parameters fix the encoders
            model = model._with_defaults(linear_start=task.start.linear_start)
            if task.start.traits.closed_form:
                model = model._with_defaults(hidden=task.start.hidden)
            return model.replace(tables=task.start.tables)
        if model.tied and model.linear_start is None:  # linear CCA has a map for each view
            model = model.replace(tables=model.tables is not False, linear_start=False)
        if not task.sparse_columns:
            return model.replace(tables=None)
        is_left_open = model.tables is None and model.linear_start is None
        if model.traits.embeds_sparse or (is_left_open and task.sparse_columns > MAX_COLUMNS):
            return model.replace(tables=True, linear_start=False)
        return model

    def _with_defaults(self, **defaults: object) -> Self:
        """Return the model with these values for those of its settings that are None."""
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.hidden, tuple | None):
            raise InputError(f"hidden={self.hidden!r} is not valid; give each layer's width, as in (64, 64)")
        if self.hidden:
            require_count("the number of layers in hidden", len(self.hidden), 0, _MOST_LAYERS)
            for width in self.hidden:
                if width != "input":
                    require_count("a width in hidden", width)
        if self.tables and self.linear_start:
            raise InputError("a table starts at random, and not from linear CCA; leave out tables or linear_start")
        if not isinstance(self.encoders, tuple | None):
            raise InputError("encoders is not valid; give a tuple of Flax modules, one for each view")
        if self.tied and self.linear_start:
            raise InputError("linear CCA has a map for each view; leave out tied or linear_start")
        if self.encoders:
            for encoder in self.encoders:
                require_module("encoders", encoder)
            if self.tied and any(encoder != self.encoders[0] for encoder in self.encoders):
                raise InputError("tied views have one encoder; give encoders=(module,)")
        has_pytree = self.layouts is not None and any(self.layouts)
        if has_pytree and (not self.encoders or self.linear_start or self.standardize):
            raise InputError(
                "a view that is a pytree goes unchanged to an encoder of your own; give encoders=, and leave out "
                "linear_start and standardize. To name the views, pass one dict in place of the tuple"
            )
        if self.dtype:
            require_choice("dtype", self.dtype, ("float32", "bfloat16"))
            if self.encoders:
                raise InputError("dtype is for the built-in networks; leave it out, and set it in your own modules")

    def pairs(self, n_views: int) -> list[Pair]:
        pairs = super().pairs(n_views)
        counts = (1, n_views) if self.tied else (n_views,)
        if self.encoders is not None and len(self.encoders) not in counts:
            raise InputError(f"there are {len(self.encoders)} encoders and {n_views} views; give one for each")
        return pairs

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        """Refuse a batch that is too small for the loss. `stats` may hold shapes only."""
        if batch_size < _LEAST_BATCH_SIZE:
            raise InputError(
                f"batch_size={batch_size} is too small for {type(self).__name__}; use at least {_LEAST_BATCH_SIZE}"
            )


# A model's encoders.


def default_hidden(model: DeepModel) -> tuple[Width, ...]:
    """Return `hidden`, or else two layers of 8 units a component, from 64 to 512 but never under 2 a component."""
    if model.hidden is not None:
        return model.hidden
    widest = max(512, 2 * model.n_components)
    width = min(max(64, 8 * model.n_components), widest)
    return width, width


def default_mlp(model: DeepModel, outputs: int) -> MLP:
    """Return an MLP that has the model's layers, and this many outputs."""
    return MLP(default_hidden(model), outputs, model.activation, model.dtype)


def encoder_name(model: DeepModel, view: int) -> str:
    """Return the key of a view's encoder among the parameters."""
    return "view0" if model.tied else f"view{view}"


def encoder_of(model: DeepModel, view: int, embeds: bool) -> Encoder:
    """Return a view's encoder. If it `embeds`, its first layer is an embedding table."""
    network = model.network(0 if model.tied else view)
    name = encoder_name(model, view)
    if embeds:
        if isinstance(network, MLP) and not model.hidden:  # an embedding table needs no default layers
            network = network.clone(hidden=())
        return EmbeddingBag(network, name, width=model.n_components)
    if model.linear_start:
        return LinearPlus(network, name)
    return Encoder(network, name, layout=model.layouts[view] if model.layouts else None)


def trained_encoder(model: DeepModel, params: Params, view: int) -> Encoder:
    """Return the encoder of a view that these parameters belong to."""
    return encoder_of(model, view, embeds=has_table(params, encoder_name(model, view)))


def with_layouts(model: DeepModel, layouts: Sequence[Layout | None]) -> DeepModel:
    """Tell the model the layout of each view that is a pytree, and check that its settings allow one."""
    if not any(layouts):
        return model
    model = model.replace(layouts=tuple(layouts))
    DeepModel.validate(model)  # a subclass's checks may read settings that are traced
    return model


# A batch's rows.


def both_present(batch: Batch, pair: Pair) -> Float[Array, " rows"] | None:
    """Return 1 for each row that has both views and 0 for the others, or None if no row lacks a view."""
    if batch.present is None:
        return None
    return batch.present[:, pair[0]] * batch.present[:, pair[1]]


def start_rows(batch: Batch) -> Batch:
    """Return a sample of the rows that is large enough for a linear start."""
    size = len(batch.views[0])
    columns = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(batch))
    enough = max(_START_ROWS, _START_ROWS_PER_COLUMN * columns)
    if size <= enough:
        return batch
    picked = np.sort(np.random.default_rng(0).choice(size, enough, replace=False))
    return jax.tree.map(lambda x: x[picked], batch)


def decoder_target(x: Array | SparseRows) -> Array:
    """Return the dense rows that a decoder of this view aims for. The columns of a wide sparse view are hashed."""
    if isinstance(x, SparseRows):
        return x.folded(min(x.width, _MOST_REBUILT_COLUMNS))
    return x


def _require_alike(views: Sequence[Array | SparseRows]) -> None:
    """Refuse views that one built-in encoder could not serve."""
    shapes = [x.shape[1:] for x in views]
    kinds = {isinstance(x, SparseRows) for x in views}
    if len(set(shapes)) > 1 or len(kinds) > 1:
        raise InputError(f"tied views need rows of one kind and shape, and have {shapes}; leave out tied")
