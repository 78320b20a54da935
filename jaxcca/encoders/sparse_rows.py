"""Sparse rows with fixed shapes, which jit can trace, and their product with an embedding table."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PyTree
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca._core.platforms import by_platform
from jaxcca._core.types import AnyArray
from jaxcca.linalg import matmul

_LEAST_CAPACITY = 1024  # so that all small batches share one program
_CHUNK = 64  # terms that an accelerator adds up in one product


class SparseRows(struct.PyTreeNode):
    """Sparse rows of a fixed size, which jit can trace. Make them with `of`.

    Attributes:
        values: The non-zeros, row by row, and then padding of value 0.
        columns: The column of each.
        rows: The row of each.
        row_starts: Where each row begins among them.
        width: The number of columns.
        used: The columns that have a non-zero, and then padding that is out of range.
        transposed: A row for each of `used`, for the gradient.
        whole_table: With this, `times` takes a change of 0 to some of its rows, and so gives their gradient.
        places: Where `used` stands among those rows, if they serve other views too.
    """

    values: Float[AnyArray, " capacity"]
    columns: Int[AnyArray, " capacity"]
    rows: Int[AnyArray, " capacity"]
    row_starts: Int[AnyArray, " rows+1"]
    width: int = struct.field(pytree_node=False)
    used: Int[AnyArray, " used"] | None = None
    transposed: "SparseRows | None" = None
    whole_table: Float[Array, "columns outputs"] | None = None
    places: Int[Array, " used"] | None = None

    @classmethod
    def of(cls, x: sparse.sparray, capacity: int | None = None) -> "SparseRows":
        """Pack a SciPy matrix.

        Args:
            x: Rows × columns.
            capacity: Room for the non-zeros. Batches of one capacity share their compiled code, and can be stacked for
                a scan. By default it is the next power of two.

        Returns:
            The rows.
        """
        x = x.tocsr()
        if not capacity:
            capacity = max(_LEAST_CAPACITY, 2 ** x.nnz.bit_length())
        if capacity < x.nnz:
            raise InputError(f"capacity={capacity} is too small for {x.nnz} non-zeros; raise it")
        if x.dtype not in (np.float32, np.float64):
            x = x.astype(np.float32)
        return _from_csr(x.data[: x.nnz], x.indices[: x.nnz], x.indptr, x.shape[1], capacity)

    @classmethod
    def for_training(cls, x: sparse.csr_array, capacity: int, most_used: int) -> "SparseRows":
        """Pack a matrix with its transpose, which makes an embedding table's gradient ten times as fast on a CPU.

        Args:
            x: A CSR array.
            capacity: Room for the non-zeros.
            most_used: Room for the columns that have any.

        Returns:
            The rows.
        """
        by_column = x.tocsc()
        used = np.flatnonzero(np.diff(by_column.indptr))
        column_starts = _padded(by_column.indptr[used], most_used + 1, x.nnz)
        out_of_range = x.shape[1] + np.arange(most_used - len(used))
        return cls.of(x, capacity).replace(
            used=np.concatenate([used, out_of_range]).astype(np.int32),
            transposed=_from_csr(by_column.data, by_column.indices, column_starts, x.shape[0], capacity),
        )

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def times(self, table: Array) -> Array:
        """Return the matrix product.

        Args:
            table: A row for each column.

        Returns:
            Rows × the table's width.
        """
        table = table.astype(self.dtype)
        if self.used is None:
            return _multiply(self, table)
        if self.whole_table is None:
            return _multiply_for_training(self, jax.lax.stop_gradient(table), take_rows(table, self.used))
        change = table if self.places is None else table[self.places]
        return _multiply_for_training(self, self.whole_table, change)

    def transposed_times(self, other: Array) -> Array:
        """Return the product of the transpose with a matrix.

        Args:
            other: A row for each of these rows.

        Returns:
            Columns × the other's width.
        """
        other = other.astype(self.dtype)
        zeros = jnp.zeros((self.width, other.shape[1]), self.dtype)
        if self.transposed is None:
            return zeros.at[self.columns].add(self.values[:, None] * other[self.rows])
        return zeros.at[self.used].set(_multiply(self.transposed, other), mode="drop", indices_are_sorted=True)

    def folded(self, width: int) -> Array:
        """Hash the columns.

        Args:
            width: Column j is added into column j mod this.

        Returns:
            Dense rows.
        """
        return jnp.zeros((len(self), width), self.dtype).at[self.rows, self.columns % width].add(self.values)


def pack(tree: PyTree) -> PyTree:
    """Return a tree with each SciPy matrix in it as `SparseRows`."""
    return jax.tree.map(lambda x: SparseRows.of(x) if sparse.issparse(x) else x, tree)


def take_rows(table: Array, used: Int[AnyArray, " used"]) -> Array:
    """Return the rows of these ascending numbers. A number that is out of range gets the last row."""
    return jnp.asarray(table).at[used].get(mode="clip", indices_are_sorted=True)


def _from_csr(values: np.ndarray, columns: np.ndarray, row_starts: np.ndarray, width: int, capacity: int) -> SparseRows:
    """Pad the arrays of a CSR matrix. They stay on the host until jit takes them."""
    rows = np.repeat(np.arange(len(row_starts) - 1, dtype=np.int32), np.diff(row_starts))
    return SparseRows(
        values=_padded(values, capacity),
        columns=_padded(columns.astype(np.int32), capacity),
        rows=_padded(rows, capacity),
        row_starts=row_starts.astype(np.int32),
        width=width,
    )


def _padded(x: np.ndarray, size: int, value: int = 0) -> np.ndarray:
    return np.concatenate([x, np.full(size - len(x), value, x.dtype)])


@jax.custom_vjp
def _multiply_for_training(x: SparseRows, table: Array, used_rows: Array) -> Array:
    """Return x @ table, and give its gradient to `used_rows`. JAX's own rule scatters, ten times as slowly on a CPU."""
    return _multiply(x, table)


_multiply_for_training.defvjp(
    lambda x, table, _: (_multiply(x, table), x.transposed),
    lambda transposed, d_product: (None, None, _multiply(transposed, d_product)),
)


def _multiply(x: SparseRows, dense: Array) -> Array:
    """Return x @ dense."""
    from jax.experimental.sparse import BCSR  # slow to import

    csr_arrays: PyTree = x.values, x.columns, x.row_starts
    return by_platform(
        cpu=lambda: BCSR(csr_arrays, shape=x.shape) @ dense,  # it has a native kernel
        accelerator=lambda: _row_sums(x, x.values[:, None] * dense[x.columns]),
    )


def _row_sums(x: SparseRows, terms: Float[AnyArray, "capacity outputs"]) -> Float[Array, "rows outputs"]:
    """Add up each row's terms in a fixed order. A GPU's scatter has none, so a run could not be repeated."""
    starts = x.row_starts[:-1]
    ends = x.row_starts[1:]
    has_terms = (ends > starts)[:, None]
    return jnp.where(has_terms, _running_sums(terms, x.rows)[ends - 1], 0)


def _running_sums(
    terms: Float[AnyArray, "terms outputs"], rows: Int[AnyArray, " terms"]
) -> Float[Array, "terms outputs"]:
    """Return the sum of each term and the earlier ones of its row.

    One product gives the sums within each chunk of terms. A row that spans chunks then gets the sum of its earlier
    chunks, which is the same problem on the chunks' last terms.
    """
    count, outputs = terms.shape
    padding = -count % _CHUNK
    terms = jnp.pad(terms, ((0, padding), (0, 0))).reshape(-1, _CHUNK, outputs)
    rows = jnp.pad(rows, (0, padding)).reshape(-1, _CHUNK)
    is_same_row = rows[:, :, None] == rows[:, None]
    is_counted = is_same_row & np.tri(_CHUNK, dtype=bool)[None]
    sums = matmul(is_counted.astype(terms.dtype), terms)
    if len(rows) > 1:
        last_rows = rows[:-1, -1]
        carried = jnp.pad(_running_sums(sums[:-1, -1], last_rows), ((1, 0), (0, 0)))
        continues_row = rows == jnp.pad(last_rows, (1, 0))[:, None]
        sums += jnp.where(continues_row[..., None], carried[:, None], 0)
    return sums.reshape(-1, outputs)[:count]
