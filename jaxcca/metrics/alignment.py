"""Centred kernel alignment, from the unbiased estimate of each HSIC (Song et al. 2012)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcca._core import devices
from jaxcca._core.arrays import namespace, precise
from jaxcca._core.types import Dense
from jaxcca.metrics.layers import LEAST_EXAMPLES, Layers, require_examples
from jaxcca.metrics.products import Products, Units, require_finite
from jaxcca.stats.sums import inverse_sqrt, nonzero

Kernel = Callable[[Dense], Callable[[slice], Dense]]  # from a layer, to some rows of its kernel matrix

_EXACT_ROWS, _BLOCK = 10_000, 2048
_TILE = 2**25  # entries of all the layers' kernels that are held at once


@precise
def linear(layers: Layers) -> np.ndarray:
    """From the units' products; or from the examples', where those are fewer."""
    by_unit = sum(layers.widths[i] * layers.widths[j] for i, j in layers.pairs)
    if layers.size and layers.size * sum(layers.widths) < by_unit:
        return _aligned(layers, _by_kernels(next(layers.chunks(layers.size)), _linear_kernel))
    return _aligned(layers, _by_products(layers))


@precise
def rbf(layers: Layers) -> np.ndarray:
    """Exact kernels cost the square of the rows. Blocks of them give an unbiased estimate too (Nguyen et al. 2021)."""
    if not layers.size:
        blocks = layers.chunks(_BLOCK)
    else:
        whole, order = next(layers.chunks(layers.size)), np.random.default_rng(0).permutation(layers.size)
        parts = np.array_split(order, 1 if layers.size <= _EXACT_ROWS else layers.size // _BLOCK)
        blocks = ([x[np.sort(part)] for x in whole] for part in parts)
    total: Any = 0
    count = 0
    for block in blocks:
        count += (size := len(block[0]))
        total += size * _by_kernels(block, _rbf_kernel) if size >= LEAST_EXAMPLES else 0
    require_examples(count)
    return _aligned(layers, total)


def _aligned(layers: Layers, hsic: np.ndarray) -> np.ndarray:
    scale = inverse_sqrt(hsic.diagonal())
    return (scale[:, None] * hsic * scale)[np.ix_(layers.rows, layers.columns)].clip(-1, 1)


def _hsic(n: int, entries: np.ndarray, row_sums: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """For kernels with no diagonal: the products of their `entries` and of their `row_sums`, and each one's total."""
    return (entries - 2 * row_sums / (n - 2) + np.outer(totals, totals) / ((n - 1) * (n - 2))) / (n * (n - 3))


def _by_products(layers: Layers) -> np.ndarray:
    """A kernel's diagonal is the rows' squared lengths, so their moments are gathered too."""
    products, units, count = Products(layers, 4), None, len(layers.widths)
    lengths_total, lengths_squared = np.zeros(count), np.zeros((count, count))
    spans, with_lengths = layers.spans, np.zeros((count, sum(layers.widths)))
    for chunk in layers.chunks():
        if units is None:  # the sums are in one place, however short the last chunk is
            units, xp = Units(chunk), jnp if devices.wanted(chunk) else np
        # The offsets come off first, since a device may round to float32.
        matrix = xp.asarray(units.side_by_side(chunk, spans, np.result_type(*{x.dtype for x in chunk})))
        products.add(matrix)
        lengths = xp.stack([xp.einsum("ij,ij->i", matrix[:, span], matrix[:, span]) for span in spans])
        with_lengths += np.asarray(lengths @ matrix)
        lengths = np.asarray(lengths, float)
        lengths_total += lengths.sum(1)
        lengths_squared += lengths @ lengths.T
        del chunk, matrix  # before the next are made
    require_examples(products.count)

    sums, (entries, row_sums) = list(map(products.total, range(count))), np.zeros((2, count, count))
    for i, j in layers.pairs:
        product = products.of(i, j)
        entries[i, j] = entries[j, i] = np.vdot(product, product) - lengths_squared[i, j]
        diagonals = sums[i] @ with_lengths[j, spans[i]] + sums[j] @ with_lengths[i, spans[j]] - lengths_squared[i, j]
        row_sums[i, j] = row_sums[j, i] = sums[i] @ product @ sums[j] - diagonals
    return _hsic(products.count, entries, row_sums, np.array([total @ total for total in sums]) - lengths_total)


def _by_kernels(block: list[Dense], kernel: Kernel) -> np.ndarray:
    xp, size = jnp if devices.wanted(block) else np, len(block[0])
    block = [xp.asarray(x) for x in map(Units(block), range(len(block)), block)]
    require_finite(x.sum() for x in block)
    kernels, step = list(map(kernel, block)), max(1, _TILE // (len(block) * size))
    entries, row_sums = np.zeros((len(block), len(block))), []
    for start in range(0, size, step):
        rows = slice(start, start + step)
        tile = xp.stack([of_rows(rows) for of_rows in kernels]) * (np.arange(size)[rows, None] != np.arange(size))
        by_row = tile.transpose(1, 0, 2)  # short sums keep float32 accurate
        entries += np.asarray(by_row @ by_row.mT, float).sum(0)
        row_sums.append(np.asarray(tile.sum(2), float))
    sums = np.hstack(row_sums)
    return _hsic(size, entries, sums @ sums.T, sums.sum(1))


def _linear_kernel(x: Dense) -> Callable[[slice], Dense]:
    return lambda rows: x[rows] @ x.T


def _rbf_kernel(x: Dense) -> Callable[[slice], Dense]:
    """Its bandwidth is the median distance among up to 1,000 of the rows. Less a constant, which HSIC ignores."""
    xp, lengths = namespace(x), (x * x).sum(1)
    picked = slice(None, None, -(-len(x) // 1000))
    squares = np.asarray(lengths[picked, None] + lengths[picked] - 2 * x[picked] @ x[picked].T)
    squares = squares[np.triu_indices(len(squares), 1)]
    apart = squares[squares > 1e-5 * squares.mean()]  # many rows may be copies
    variance = nonzero(float(np.median(apart)) if len(apart) else 0.0)
    return lambda rows: xp.expm1((x[rows] @ x.T - (lengths[rows, None] + lengths) / 2) / variance + 0.5)
