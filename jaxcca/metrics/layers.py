"""Reading activations, in the forms in which people hand them over, as matrices of examples × units."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import as_array, is_torch, is_traced, namespace
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Pair
from jaxcca.data.streams.stream import Stream
from jaxcca.stats.covariances import as_tables, center, nonzero

LEAST_EXAMPLES = 10  # With fewer, the halves and the unbiased HSIC have next to nothing to go on.
_CHUNK_ROWS = 4096  # are enough for BLAS's full speed


def centred_pair(x: Any, y: Any) -> list[Array]:
    """Return two layers flattened, centred, and scaled to at most 1 in size, which keeps their products in range."""
    for layer in (x, y):
        is_list_of_matrices = isinstance(layer, list | tuple) and len(layer) > 0 and np.ndim(layer[0]) > 1
        if is_list_of_matrices or isinstance(layer, Mapping):
            raise InputError("this takes one layer of each network; for lists of layers use metrics.similarity")
    flattened = [jnp.asarray(layer).reshape(len(layer), -1) for layer in (x, y)]
    centred = [center(layer) for layer in as_tables(*flattened)]
    return [layer / nonzero(jax.lax.stop_gradient(abs(layer).max())) for layer in centred]


class Layers(NamedTuple):
    """The layers of two networks in one list. A network that is compared with itself stands there once.

    Attributes:
        batches: Each is a list of all the layers, for some examples. A stream's can be read only once.
        widths: The number of units in each layer.
        rows: Which layers are the first network's, and so the rows of the result.
        columns: Which layers are the second network's.
        size: The number of examples, or None for a stream.
    """

    batches: Iterable[list[Dense]]
    widths: list[int]
    rows: range
    columns: range
    size: int | None

    @classmethod
    def read(cls, layers: Any, others: Any, channel_axis: int | None) -> "Layers":
        """Read the arguments of `similarity`. Only the first batch of a stream is read now."""
        networks = [layers] if others is None or others is layers else [layers, others]
        steps = itertools.zip_longest(*map(_batches, networks))  # Each step has a batch of each network.
        matrices = ([_read_batch(batch, channel_axis) for batch in step] for step in steps)
        first = next(matrices, None)
        if first is None:
            raise InputError("there are no batches; if they came from an iterator, it may have been used up")
        widths = [x.shape[1] for network in first for x in network]
        rows = range(len(first[0]))
        columns = range(len(widths) - len(first[-1]), len(widths))
        batches = (_in_one_list(step, widths) for step in itertools.chain([first], matrices))
        if any(isinstance(network, Stream | Iterator) for network in networks):
            return cls(batches, widths, rows, columns, None)
        size = len(first[0][0])
        require_examples(size)
        return cls(list(batches), widths, rows, columns, size)

    @property
    def spans(self) -> list[slice]:
        """Each layer's columns, when all the layers stand side by side."""
        edges = itertools.accumulate(self.widths, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def pairs(self) -> list[Pair]:
        """The pairs of layers whose products are needed, with the earlier layer first."""
        compared = {(min(i, j), max(i, j)) for i in self.rows for j in self.columns}
        with_themselves = {(i, i) for i in range(len(self.widths))}
        return sorted(compared | with_themselves)

    def chunks(self, size: int = _CHUNK_ROWS) -> Iterator[list[Dense]]:
        """Yield all the layers for `size` examples at a time, however the batches were cut. The last may be short."""
        waiting: list[list[Dense]] = []
        room = size
        for batch in self.batches:
            start = 0
            while start < len(batch[0]):
                part = [x[start : start + room] for x in batch]
                start += len(part[0])
                room -= len(part[0])
                if room and self.size is None:  # A loader may fill the same buffer again while this part waits.
                    part = [x.copy() for x in part]
                waiting.append(part)
                if not room:
                    room = size
                    yield _stack_and_clear(waiting)
        if waiting:
            yield _stack_and_clear(waiting)


def require_examples(count: int) -> None:
    if count < LEAST_EXAMPLES:
        raise InputError(f"there are {count} examples, on the first axis of each layer; give at least {LEAST_EXAMPLES}")


def _batches(network: Any) -> Iterator[Any]:
    """Yield a network's batches as the user gave them. Layers in memory are one batch."""
    if isinstance(network, Stream):
        yield from network.chunks() if callable(network.chunks) else network.chunks
    elif isinstance(network, Iterator):
        for batch in network:
            if not isinstance(batch, list | tuple | Mapping):
                raise InputError(
                    "an iterator gives batches, each a list of layers; yield lists, or pass the layers as a list"
                )
            yield batch
    else:
        yield network


def _read_batch(batch: Any, channel_axis: int | None) -> list[Dense]:
    """Return the layers of one network's batch, which is a list, a dict or a single matrix."""
    if batch is None:
        raise InputError("one network has more batches than the other; give both the same examples, cut alike")
    if hasattr(batch, "shape"):
        if len(batch.shape) > 2:
            raise InputError(f"an array of shape {tuple(batch.shape)} may be one layer or many; pass a list of layers")
        batch = [batch]
    layers = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(layers, list | tuple) or not layers or not all(hasattr(x, "shape") for x in layers):
        raise InputError("layers is not a list or dict of arrays; give one for each layer, with a row for each example")
    return [_read_layer(layer, channel_axis) for layer in layers]


def _read_layer(layer: Any, channel_axis: int | None) -> Dense:
    """Return a layer as examples × units. A feature map's units are its channels, averaged over its positions."""
    if is_traced(layer):
        raise InputError("similarity checks values, so it cannot be traced; under jit or grad use metrics.cka")
    if isinstance(layer, Array) and platforms.current().is_accelerator:
        x = devices.put(layer, devices.home(layer))  # A sharded layer comes to one device.
    else:
        x = as_array(layer)
    is_real = x.dtype.kind in "biufV"  # NumPy gives bfloat16 the kind "V".
    if not is_real or not x.ndim or 0 in x.shape[1:]:
        raise InputError(f"a layer holds {x.dtype} of shape {x.shape}; give real numbers, with a row for each example")
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    if x.ndim == 1:
        x = x[:, None]
    if x.ndim == 2:
        return x.astype(dtype, copy=False)

    if channel_axis is None:
        channel_axis = 1 if is_torch(layer) and x.ndim > 3 else -1
    if not 0 < abs(channel_axis) < x.ndim:
        raise InputError(f"channel_axis={channel_axis} is not an axis of a row of shape {x.shape[1:]}; use 1 or -1")
    position_axes = tuple(axis for axis in range(1, x.ndim) if axis != channel_axis % x.ndim)
    return x.mean(position_axes, dtype)


def _in_one_list(networks: list[list[Dense]], widths: list[int]) -> list[Dense]:
    """Return the layers of each network's batch in one list, if they have the same rows and the expected widths."""
    layers = [x for network in networks for x in network]
    counts = sorted({len(x) for x in layers})
    if len(counts) > 1:
        raise InputError(f"the layers have {counts} rows; row i of each must be the same example")
    if [x.shape[1] for x in layers] != widths:
        raise InputError(f"a batch's layers differ from the first's, whose widths are {widths}; give each the same")
    return layers


def _stack_and_clear(parts: list[list[Dense]]) -> list[Dense]:
    """Stack each layer's parts, and empty the list. Parts are released on the way, so that rows are held only once."""
    if len(parts) == 1:
        return parts.pop()
    chunk = []
    while parts[0]:
        pieces = [part.pop(0) for part in parts]
        chunk.append(namespace(pieces).concatenate(pieces))
    parts.clear()
    return chunk
