"""The base class of every model that is trained by gradient steps."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcca import linear
from jaxcca._core.batch import MAX_COLUMNS, Batch
from jaxcca._core.errors import InputError, Share, require_choice, require_count
from jaxcca._core.model import Model, Traits, static
from jaxcca._core.types import Pair, Params, Stats
from jaxcca.encoders.encoder import EmbeddingBag, Encoder, LinearPlus, has_table, merged
from jaxcca.encoders.layout import Layout
from jaxcca.encoders.modules import MLP, Width, flat, layer_widths
from jaxcca.encoders.nnx import as_linen
from jaxcca.encoders.pretrained import require_module
from jaxcca.encoders.sparse_rows import SparseRows, is_packed
from jaxcca.stats import correlation

# The DPCCA supplement gives every DCCA variant these networks.
PAPER_NETWORKS = {"hidden": ("input",) * 3, "activation": "tanh", "linear_start": False}
_NARROW = 8  # columns
_RATE_BY_WIDTH = 0.512  # a unit's input moves by the rate times the width of the layer before it


class Task(NamedTuple):
    """What a model's defaults may depend on."""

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

    _starts_nearly_linear: ClassVar[bool] = True

    # The objective.

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """What a step minimises. It must be pure.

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
        """The stats of the first step.

        Args:
            params: The first parameters.
            batch: Up to a few thousand training rows.

        Returns:
            Any pytree; by default an empty one.
        """
        return ()

    def correlations(self, params: Params, stats: Stats, batch: Batch, key: Array) -> Array:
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
        each = [
            correlation(outputs[i], outputs[j], weights=both_present(batch, (i, j)))
            for i, j in self.pairs(len(outputs))
        ]
        return jnp.stack(each).mean(0)

    # The encoders.

    def network(self, view: int) -> nn.Module:
        """The network of a view's encoder.

        Args:
            view: Its number, from 0.

        Returns:
            A Linen module from rows to `n_components` outputs.
        """
        return self.encoders[0 if self.tied else view] if self.encoders else default_mlp(self, self.n_components)

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Every network's. A model with more than the encoders adds its own."""
        params: Params = {}
        require_alike(self, batch.views)
        for view, x in enumerate(batch.views):
            encoder = encoder_of(self, view, embeds=is_packed(x))
            if not (view and self.tied):
                params = merged(params, encoder.init(jax.random.fold_in(key, view), x))
                if self._starts_nearly_linear and type(encoder) is Encoder and isinstance(encoder.network, MLP):
                    _start_nearly_linear(encoder.network, params[encoder.name]["network"])
            outputs = jax.eval_shape(encoder.apply, params, x)
            if not isinstance(outputs, jax.ShapeDtypeStruct) or outputs.shape != (len(x), self.n_components):
                raise InputError(
                    f"the encoder of view {view} gives outputs of shape {jax.tree.map(lambda y: y.shape[1:], outputs)}"
                    f"; end it with a layer of width n_components={self.n_components}"
                )
        if self.linear_start:
            # Components beyond the width of the views are left to the network.
            rows = jax.tree.map(flat, start_rows(batch)._replace(groups=None))
            count = min(self.n_components, *(x.shape[1] for x in rows.views))
            for view, weights in enumerate(self._linear_weights(rows, count)):
                params[f"view{view}"]["linear"] = jnp.pad(weights, ((0, 0), (0, self.n_components - count)))
        return params

    def _linear_weights(self, batch: Batch, count: int) -> tuple[Array, ...]:
        views = batch.views
        ridge = max(x.shape[1] for x in views) / len(views[0])  # it grows with the risk of overfitting
        if len(views) > 2 or batch.present is not None:
            return linear.gcca(views, count, ridge, present=batch.present, pairs=tuple(self.pairs(len(views))))
        if batch.given is None:
            return linear.cca(views[0], views[1], count, ridge)[1:3]
        return linear.pcca(views[0], views[1], batch.given, count, ridge)[1:3]

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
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

    def outputs(self, params: Params, batch: Batch, key: Array | None = None) -> tuple[Array, ...]:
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

    def condition(self, params: Params, given: Array) -> Array:
        """The features of Z whose linear effect is removed from the final scores."""
        return flat(given)

    # For a model that rebuilds its views.

    def decoder(self, x: Array) -> MLP:
        """The network that rebuilds such rows: the MLP's layers in reverse."""
        return MLP(layer_widths(default_mlp(self, 0).hidden, x[0].size)[::-1], x[0].size, self.activation, self.dtype)

    def add_decoders(self, params: Params, keys: Sequence[Array] | Array, batch: Batch, inputs: int) -> Params:
        """Add "decoder0" and so on, each of which takes this many `inputs`."""
        for view, x in enumerate(map(to_rebuild, batch.views)):
            decoder = Encoder(self.decoder(x), f"decoder{view}")
            params = merged(params, decoder.init(keys[view], jnp.zeros((1, inputs), x.dtype)))
        return params

    def run(self, params: Params, name: str, network: nn.Module, x: Array, key: Array | None = None) -> Array:
        """The output of the network that has this name among the parameters."""
        return Encoder(network, name).apply(params, x, key)

    # The settings.

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.encoders, tuple):
            bridged = {id(encoder): as_linen(encoder) for encoder in self.encoders}
            object.__setattr__(self, "encoders", tuple(bridged[id(encoder)] for encoder in self.encoders))
        if self.dtype is not None:  # by name, so that it can be saved
            with contextlib.suppress(TypeError):
                name = jnp.dtype(self.dtype).name
                object.__setattr__(self, "dtype", None if name == "float32" else name)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(embeds_sparse=bool(self.tables), tied=self.tied)

    def settle(self, task: Task) -> Self:
        """With the defaults that depend on the data filled in. A run settles `linear_start` as it begins."""
        if start := task.start:  # its parameters fix the encoders
            return self.replace(
                tables=start.tables,
                linear_start=start.linear_start if self.linear_start is None else self.linear_start,
                hidden=start.hidden if self.hidden is None and start.traits.closed_form else self.hidden,
            )
        if self.tied and self.linear_start is None:  # linear CCA has a map for each view
            model = self.replace(tables=self.tables is not False, linear_start=False)
            return DeepModel.settle(model, task)
        if not task.sparse_columns:
            return self.replace(tables=None)
        too_wide = self.tables is None and self.linear_start is None and task.sparse_columns > MAX_COLUMNS
        return self.replace(tables=True, linear_start=False) if self.traits.embeds_sparse or too_wide else self

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.hidden, tuple | None):
            raise InputError(f"hidden={self.hidden!r} is not valid; give each layer's width, as in (64, 64)")
        require_count("the number of layers in hidden", len(self.hidden or ()), 0, 100)
        for width in self.hidden or ():
            require_count("a width in hidden", 1 if width == "input" else width)
        if self.tables and self.linear_start:
            raise InputError("a table starts at random, and not from linear CCA; leave out tables or linear_start")
        if not isinstance(self.encoders, tuple | None):
            raise InputError("encoders is not valid; give a tuple of Flax modules, one for each view")
        for encoder in self.encoders or ():
            require_module("encoders", encoder)
        if self.tied and self.linear_start:
            raise InputError("linear CCA has a map for each view; leave out tied or linear_start")
        if self.tied and any(encoder != self.encoders[0] for encoder in self.encoders or ()):  # type: ignore[index]
            raise InputError("tied views have one encoder; give encoders=(module,)")
        if any(self.layouts or ()) and (not self.encoders or self.linear_start or self.standardize):
            raise InputError(
                "a view that is a pytree goes unchanged to an encoder of your own; give encoders=, and leave out "
                "linear_start and standardize. To name the views, pass one dict in place of the tuple"
            )
        require_choice("dtype", self.dtype or "float32", ("float32", "bfloat16"))
        if self.dtype and self.encoders:
            raise InputError("dtype is for the built-in networks; leave it out, and set it in your own modules")

    def pairs(self, n_views: int) -> list[Pair]:
        pairs = super().pairs(n_views)
        if self.encoders is not None and len(self.encoders) not in (n_views, 1 if self.tied else n_views):
            raise InputError(f"there are {len(self.encoders)} encoders and {n_views} views; give one for each")
        return pairs

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        """Refuse a batch that is too small for the loss. `stats` may hold shapes only."""
        if batch_size < 4:
            raise InputError(f"batch_size={batch_size} is too small for {type(self).__name__}; use at least 4")


def _start_nearly_linear(network: MLP, weights: Params) -> None:
    """Shrink the first layer of a wide view, so that the network learns what is linear first.

    Random weights on directions that few rows support would stay as noise. The papers' networks, which do not have
    GELU, keep the usual start.
    """
    first = weights["Dense_0"]
    if network.hidden and network.activation == "gelu" and len(first["kernel"]) > _NARROW:
        first["kernel"] *= math.sqrt(_NARROW / len(first["kernel"]))


def both_present(batch: Batch, pair: Pair) -> Array | None:
    """1 for each row that has both views, else 0; or None if all have."""
    return None if batch.present is None else batch.present[:, pair[0]] * batch.present[:, pair[1]]


def start_rows(batch: Batch) -> Batch:
    """Enough for a linear start, which takes twice its rows in memory. More would move it less than a few steps do."""
    size, columns = len(batch.views[0]), sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(batch))
    if size <= (enough := max(2**17, 100 * columns)):
        return batch
    picked = np.sort(np.random.default_rng(0).choice(size, enough, replace=False))
    return jax.tree.map(lambda x: x[picked], batch)


def default_mlp(model: DeepModel, outputs: int) -> MLP:
    width = min(max(64, 8 * model.n_components), max(512, 2 * model.n_components))
    return MLP((width, width) if model.hidden is None else model.hidden, outputs, model.activation, model.dtype)


def has_default_networks(model: DeepModel) -> bool:
    return model.hidden is None and not (model.encoders or model.tables or model.linear_start)


def whitened_rate(model: DeepModel) -> float:
    """Return the learning rate for a loss that whitens the outputs. Narrow default MLPs bear a higher one."""
    usual = Traits().learning_rate
    if not has_default_networks(model):
        return usual
    return max(usual, _RATE_BY_WIDTH / int(default_mlp(model, 0).hidden[0]))


def encoder_name(model: DeepModel, view: int) -> str:
    return f"view{0 if model.tied else view}"


def trained_encoder(model: DeepModel, params: Params, view: int) -> Encoder:
    return encoder_of(model, view, has_table(params, encoder_name(model, view)))


def with_layouts(model: DeepModel, layouts: Sequence[Layout | None]) -> DeepModel:
    if not any(layouts):
        return model
    model = model.replace(layouts=tuple(layouts))
    DeepModel.validate(model)
    return model


def require_alike(model: DeepModel, views: Sequence[Any]) -> None:
    """Trees may be padded to other lengths, and a module of the user's may take any shape."""
    shapes = [x.shape[1:] for x in views]
    if model.tied and len({*shapes, *map(is_packed, views)}) > 2 and not model.encoders:
        raise InputError(f"tied views need rows of one kind and shape, and have {shapes}; leave out tied")


def encoder_of(model: DeepModel, view: int, embeds: bool) -> Encoder:
    network, name = model.network(0 if model.tied else view), encoder_name(model, view)
    if not embeds:
        layout = model.layouts and model.layouts[view]
        return LinearPlus(network, name) if model.linear_start else Encoder(network, name, layout=layout or None)
    if isinstance(network, MLP) and not model.hidden:  # a table needs no default layers
        network = network.clone(hidden=())
    return EmbeddingBag(network, name, width=model.n_components)


def to_rebuild(x: Array | SparseRows) -> Array:
    """What a decoder aims for. A wide sparse view is hashed, so that no step costs as much as its columns."""
    return x.folded(min(x.width, 2048)) if isinstance(x, SparseRows) else x
