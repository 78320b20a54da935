"""Centred kernel alignment (CKA): of two layers, and of all the pairs of layers of two networks.

CKA is the cosine between two layers' centred kernel matrices. The inner product under it is called HSIC.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core import devices
from jaxcca._core.arrays import namespace, precise, pure
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense
from jaxcca.metrics.layers import LEAST_EXAMPLES, Layers, centred_pair, require_examples
from jaxcca.metrics.products import LayerProducts, LayerScales, require_finite
from jaxcca.stats.covariances import inverse_sqrt

KernelRows = Callable[[slice], Dense]  # gives some rows of one layer's kernel matrix

_EXACT_ROWS = 10_000  # An exact kernel costs the square of the rows, so more are taken in blocks.
_BLOCK_ROWS = 2048
_TILE_ENTRIES = 2**25  # of all the layers' kernels, that are held at once
_BANDWIDTH_ROWS = 1000  # are enough to find a median distance
_COPY_DISTANCE = 1e-5  # of the mean squared distance. Rows that are closer are copies, and many rows may be.


@pure("debiased", offset_free=("x", "y"))
def cka(x: Any, y: Any, debiased: bool = True) -> Array:
    """Return the linear centred kernel alignment of two layers (Kornblith, Norouzi, Lee and Hinton 2019).

    It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There may be more units than examples.
        debiased: Use the unbiased estimate of each HSIC. Without it, wide and unrelated layers come near 1.

    Returns:
        |XᵀY|² / (|XᵀX| |YᵀY|) of the centred activations, in the Frobenius norm, or its debiased form, which may be a
        little below 0. It is 0 if a layer is constant.
    """
    x, y = (layer * inverse_sqrt((layer * layer).sum()) for layer in centred_pair(x, y))
    size = len(x)
    if debiased and size < 4:
        raise InputError(f"the debiased CKA needs at least 4 examples, and got {size}")

    def hsic(a: Array, b: Array) -> Array:
        is_wide = a.shape[1] * b.shape[1] > size**2
        entries = ((a @ a.T) * (b @ b.T)).sum() if is_wide else jnp.square(a.T @ b).sum()
        if not debiased:
            return entries
        # A row of a centred kernel sums to 0, so without its diagonal entry it sums to minus that entry.
        a_diagonal = (a * a).sum(1)
        b_diagonal = (b * b).sum(1)
        diagonals = a_diagonal @ b_diagonal
        return _unbiased_hsic(size, entries - diagonals, diagonals, a_diagonal.sum() * b_diagonal.sum())

    return hsic(x, y) * inverse_sqrt(hsic(x, x)) * inverse_sqrt(hsic(y, y))


def _unbiased_hsic(size: int, entries: Any, row_sums: Any, totals: Any) -> Any:
    """Return the unbiased estimate of HSIC (Song et al. 2012), for two kernel matrices whose diagonals are set to 0.

    Args:
        size: The number of examples.
        entries: The sum of the products of the two kernels' entries.
        row_sums: The sum of the products of their row sums.
        totals: The product of their totals.
    """
    n = float(size)  # A product of two counts could overflow JAX's integers.
    return (entries - 2 * row_sums / (n - 2) + totals / ((n - 1) * (n - 2))) / (n * (n - 3))


@precise
def linear_cka(layers: Layers) -> np.ndarray:
    """Return the linear CKA of each pair of layers, from the products of units, or of examples if those are fewer."""
    unit_products = sum(layers.widths[i] * layers.widths[j] for i, j in layers.pairs)
    if layers.size and layers.size * sum(layers.widths) < unit_products:
        whole = next(layers.chunks(layers.size))
        return _cosines(layers, _hsic_by_kernels(whole, _linear_kernel))
    return _cosines(layers, _hsic_by_products(layers))


@precise
def rbf_cka(layers: Layers) -> np.ndarray:
    """Return the CKA of each pair of layers, with Gaussian kernels.

    The mean HSIC of blocks of examples is an unbiased estimate too (Nguyen et al. 2021).
    """
    hsic = np.zeros((len(layers.widths), len(layers.widths)))
    count = 0
    for block in _blocks_of_examples(layers):
        size = len(block[0])
        count += size
        if size >= LEAST_EXAMPLES:
            hsic += size * _hsic_by_kernels(block, _rbf_kernel)
    require_examples(count)
    return _cosines(layers, hsic)


def _blocks_of_examples(layers: Layers) -> Iterator[list[Dense]]:
    """Yield a stream's examples as they come. Examples in memory are one block if they are few, or else random ones."""
    if not layers.size:
        yield from layers.chunks(_BLOCK_ROWS)
        return
    whole = next(layers.chunks(layers.size))
    order = np.random.default_rng(0).permutation(layers.size)
    count = 1 if layers.size <= _EXACT_ROWS else layers.size // _BLOCK_ROWS
    for rows in np.array_split(order, count):
        yield [x[np.sort(rows)] for x in whole]


def _cosines(layers: Layers, hsic: np.ndarray) -> np.ndarray:
    """Return the CKA of the first network's layers × the second's, from the HSIC of all the layers × all."""
    scale = inverse_sqrt(hsic.diagonal())
    cosines = scale[:, None] * hsic * scale
    return cosines[np.ix_(layers.rows, layers.columns)].clip(-1, 1)


def _hsic_by_products(layers: Layers) -> np.ndarray:
    """Return the HSIC of linear kernels as layers × layers, from one pass over the examples.

    The kernels are never formed. Their diagonals, which the estimate leaves out, are the examples' squared lengths, so
    the pass also gathers the sums of those.
    """
    count = len(layers.widths)
    spans = layers.spans
    products = LayerProducts(layers, np.float32)
    diagonal_totals = np.zeros(count)
    diagonal_products = np.zeros((count, count))
    diagonals_by_units = np.zeros((count, sum(layers.widths)))
    scales = None
    for chunk in layers.chunks():
        if scales is None:  # The first chunk decides where the sums are, however short the last one is.
            scales = LayerScales(chunk)
            xp = jnp if devices.wanted(chunk) else np
        # The offsets come off before the rows go to a device, which may round them to float32.
        matrix = xp.asarray(scales.side_by_side(chunk, spans, np.result_type(*{x.dtype for x in chunk})))
        products.add(matrix)
        diagonals = xp.stack([xp.einsum("ij,ij->i", matrix[:, span], matrix[:, span]) for span in spans])
        diagonals_by_units += np.asarray(diagonals @ matrix)
        diagonals = np.asarray(diagonals, float)
        diagonal_totals += diagonals.sum(1)
        diagonal_products += diagonals @ diagonals.T
        del chunk, matrix  # The next are as large.
    require_examples(products.count)

    # With s the sum of a layer's rows, its kernel's row sums are X s, and its total is |s|².
    sums = [products.sums_of(layer) for layer in range(count)]
    entries = np.zeros((count, count))
    row_sums = np.zeros((count, count))
    for i, j in layers.pairs:
        product = products.between(i, j)
        entries[i, j] = entries[j, i] = np.vdot(product, product) - diagonal_products[i, j]
        with_diagonals = sums[i] @ diagonals_by_units[j, spans[i]] + sums[j] @ diagonals_by_units[i, spans[j]]
        row_sums[i, j] = row_sums[j, i] = sums[i] @ product @ sums[j] - with_diagonals + diagonal_products[i, j]
    totals = np.array([s @ s for s in sums]) - diagonal_totals
    return _unbiased_hsic(products.count, entries, row_sums, np.outer(totals, totals))


def _hsic_by_kernels(block: list[Dense], kernel: Callable[[Dense], KernelRows]) -> np.ndarray:
    """Return the HSIC of one block of examples as layers × layers, forming a few rows of each kernel at a time."""
    xp = jnp if devices.wanted(block) else np
    size = len(block[0])
    block = [xp.asarray(x) for x in LayerScales(block).each(block)]
    require_finite(x.sum() for x in block)
    kernels = [kernel(x) for x in block]
    entries = np.zeros((len(block), len(block)))
    row_sums_by_tile = []
    step = max(1, _TILE_ENTRIES // (len(block) * size))
    for start in range(0, size, step):
        rows = slice(start, start + step)
        is_diagonal = np.arange(size)[rows, None] == np.arange(size)
        tile = xp.where(is_diagonal, 0, xp.stack([kernel_rows(rows) for kernel_rows in kernels]))
        by_row = tile.transpose(1, 0, 2)  # A sum for each row is short enough for float32.
        entries += np.asarray(by_row @ by_row.mT, float).sum(0)
        row_sums_by_tile.append(np.asarray(tile.sum(2), float))
    row_sums = np.hstack(row_sums_by_tile)
    totals = row_sums.sum(1)
    return _unbiased_hsic(size, entries, row_sums @ row_sums.T, np.outer(totals, totals))


def _linear_kernel(x: Dense) -> KernelRows:
    return lambda rows: x[rows] @ x.T


def _rbf_kernel(x: Dense) -> KernelRows:
    """Return the Gaussian kernel whose bandwidth is the median distance between rows."""
    squared_lengths = (x * x).sum(1)
    sample = slice(None, None, math.ceil(len(x) / _BANDWIDTH_ROWS))
    squares = np.asarray(squared_lengths[sample, None] + squared_lengths[sample] - 2 * x[sample] @ x[sample].T)
    squares = squares[np.triu_indices(len(squares), 1)]
    distinct = squares[squares > _COPY_DISTANCE * squares.mean()]
    variance = float(np.median(distinct)) if len(distinct) else 1.0

    def kernel_rows(rows: slice) -> Dense:
        exponents = (x[rows] @ x.T - (squared_lengths[rows, None] + squared_lengths) / 2) / variance
        # CKA ignores a factor and a constant. These bring a typical entry to 0, where float32 is most accurate.
        return namespace(x).expm1(exponents + 0.5)

    return kernel_rows
