"""Activations as people hand them over, read as chunks of rows × units."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import as_array, is_torch, is_traced, namespace
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Pair
from jaxcca.data.stream import Stream

LEAST_EXAMPLES = 10
_CHUNK = 4096


class Layers(NamedTuple):
    """Both networks' layers in one list. A network that is compared with itself stands there once."""

    batches: Iterable[list[Dense]]
    widths: list[int]
    rows: range  # the layers of the result's rows
    columns: range
    size: int | None  # the number of examples, if they came at once

    @classmethod
    def read(cls, layers: Any, others: Any, channel_axis: int | None) -> "Layers":
        networks = [layers] if others is None or others is layers else [layers, others]
        batches = itertools.zip_longest(*map(_batches, networks))
        read = ([_read_batch(batch, channel_axis) for batch in both] for both in batches)
        if (first := next(read, None)) is None:
            raise InputError("there are no batches; if they came from an iterator, it may have been used up")
        widths = [x.shape[1] for network in first for x in network]
        rows, columns = range(len(first[0])), range(len(widths) - len(first[-1]), len(widths))
        checked = (_side_by_side(both, widths) for both in itertools.chain([first], read))
        if any(map(_is_streamed, networks)):
            return cls(checked, widths, rows, columns, None)
        require_examples(len(first[0][0]))
        return cls(list(checked), widths, rows, columns, len(first[0][0]))

    @property
    def spans(self) -> list[slice]:
        """Each layer's columns, when they all stand side by side."""
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(self.widths, initial=0))))

    @property
    def pairs(self) -> list[Pair]:
        """Those whose products are needed, with the earlier layer first."""
        wanted = {(min(pair), max(pair)) for pair in itertools.product(self.rows, self.columns)}
        return sorted(wanted | {(i, i) for i in range(len(self.widths))})

    def chunks(self, size: int = _CHUNK) -> Iterator[list[Dense]]:
        """Of `size` rows each but the last, however the batches were cut."""
        waiting: list[list[Dense]] = []
        count = 0
        for batch in self.batches:
            start = 0
            while start < len(batch[0]):
                part = [x[start : start + size - count] for x in batch]
                start, count = start + len(part[0]), count + len(part[0])
                is_kept = count < size and not self.size  # while a loader may fill the same buffer again
                waiting.append([x.copy() for x in part] if is_kept else part)
                if count == size:
                    count = 0
                    yield _emptied(waiting)
        if waiting:
            yield _emptied(waiting)


def require_examples(count: int) -> None:
    if count < LEAST_EXAMPLES:
        raise InputError(f"there are {count} examples, on the first axis of each layer; give at least {LEAST_EXAMPLES}")


def _is_streamed(network: Any) -> bool:
    return isinstance(network, Stream | Iterator)


def _batches(network: Any) -> Iterable[Any]:
    if isinstance(network, Stream):
        return network.chunks() if callable(network.chunks) else network.chunks
    if isinstance(network, Iterator):
        return (batch if isinstance(batch, list | tuple | Mapping) else _refuse_bare() for batch in network)
    return [network]


def _refuse_bare() -> NoReturn:
    raise InputError("an iterator gives batches, each a list of layers; yield lists, or pass the layers as a list")


def _read_batch(batch: Any, channel_axis: int | None) -> list[Dense]:
    if batch is None:
        raise InputError("one network has more batches than the other; give both the same examples, cut alike")
    if hasattr(batch, "shape"):
        if len(batch.shape) > 2:
            raise InputError(f"an array of shape {tuple(batch.shape)} may be one layer or many; pass a list of layers")
        batch = [batch]
    layers = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(layers, list | tuple) or not layers or not all(hasattr(x, "shape") for x in layers):
        raise InputError("layers is not a list or dict of arrays; give one for each layer, with a row for each example")
    return [_by_unit(x, channel_axis) for x in layers]


def _by_unit(layer: Any, channel_axis: int | None) -> Dense:
    """A map's channels are its units, each averaged over the positions."""
    if is_traced(layer):
        raise InputError("similarity checks values, so it cannot be traced; under jit or grad use metrics.cka")
    stays = isinstance(layer, jax.Array) and platforms.current().is_accelerator
    x = devices.put(layer, devices.home(layer)) if stays else as_array(layer)  # on one device, if it was sharded
    if x.dtype.kind not in "biufV" or not x.ndim or not all(x.shape[1:]):
        raise InputError(f"a layer holds {x.dtype} of shape {x.shape}; give real numbers, with a row for each example")
    dtype = x.dtype if x.dtype == np.float64 else np.float32
    if x.ndim <= 2:
        return (x[:, None] if x.ndim == 1 else x).astype(dtype, copy=False)
    axis = channel_axis if channel_axis is not None else 1 if is_torch(layer) and x.ndim > 3 else -1
    if not 0 < abs(axis) < x.ndim:
        raise InputError(f"channel_axis={axis} is not an axis of a row of shape {x.shape[1:]}; use 1 or -1")
    return x.mean(tuple(other for other in range(1, x.ndim) if other != axis % x.ndim), dtype)


def _side_by_side(networks: list[list[Dense]], widths: list[int]) -> list[Dense]:
    layers = [x for network in networks for x in network]
    if len(counts := sorted({len(x) for x in layers})) > 1:
        raise InputError(f"the layers have {counts} rows; row i of each must be the same example")
    if [x.shape[1] for x in layers] != widths:
        raise InputError(f"a batch's layers differ from the first's, whose widths are {widths}; give each the same")
    return layers


def _emptied(parts: list[list[Dense]]) -> list[Dense]:
    """The parts, stacked. Each layer's pieces are released as it is made, so that the rows are held only once."""
    if len(parts) == 1:
        return parts.pop()
    by_layer = ([part.pop(0) for part in parts] for _ in range(len(parts[0])))
    chunk = [namespace(pieces).concatenate(pieces) for pieces in by_layer]
    parts.clear()
    return chunk
