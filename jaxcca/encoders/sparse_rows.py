"""Sparse rows with fixed shapes, and their product with a table, for use under jit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca._core.platforms import by_platform
from jaxcca.linalg import matmul

_CHUNK = 64


@struct.dataclass
class SparseRows:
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

    values: Any
    columns: Any
    rows: Any
    row_starts: Any
    width: int = struct.field(pytree_node=False)
    used: Any = None
    transposed: Any = None
    whole_table: Any = None
    places: Any = None

    @classmethod
    def of(cls, x: Any, capacity: int | None = None) -> "SparseRows":
        """Pack a SciPy matrix.

        Args:
            x: Rows × columns.
            capacity: Room for the non-zeros. Batches of one capacity share their compiled code, and can be stacked for
                a scan. By default it is the next power of two.

        Returns:
            The rows.
        """
        x, capacity = x.tocsr(), capacity or max(1024, 1 << x.nnz.bit_length())
        if capacity < x.nnz:
            raise InputError(f"capacity={capacity} is too small for {x.nnz} non-zeros; raise it")
        x = x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)
        return cls._of(x.data[: x.nnz], x.indices[: x.nnz], x.indptr, x.shape[1], capacity)

    @classmethod
    def for_training(cls, x: Any, capacity: int, most_used: int) -> "SparseRows":
        """As `of`, with the transpose too, which makes a table's gradient ten times as fast on a CPU.

        Args:
            x: A CSR array.
            capacity: Room for the non-zeros.
            most_used: Room for the columns that have any.

        Returns:
            The rows.
        """
        other = x.tocsc()
        used = np.flatnonzero(np.diff(other.indptr))
        starts = _padded(other.indptr[used], most_used + 1, x.nnz)
        return cls.of(x, capacity).replace(  # type: ignore[attr-defined]
            used=np.concatenate([used, x.shape[1] + np.arange(most_used - len(used))]).astype(np.int32),
            transposed=cls._of(other.data, other.indices, starts, x.shape[0], capacity),
        )

    @classmethod
    def _of(cls, values: Any, columns: Any, starts: Any, width: int, capacity: int) -> "SparseRows":
        rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        values, columns, rows = (_padded(own, capacity) for own in (values, columns.astype(np.int32), rows))
        return cls(values, columns, rows, starts.astype(np.int32), width)

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def times(self, table: Array) -> Array:
        """The matrix product.

        Args:
            table: A row for each column.

        Returns:
            Rows × the table's width.
        """
        table = table.astype(self.dtype)
        if self.transposed is None:
            return _multiply(self, table)
        if self.whole_table is not None:
            return _product(self, self.whole_table, table if self.places is None else table[self.places])
        return _product(self, jax.lax.stop_gradient(table), pick(table, self.used))

    def transposed_times(self, other: Array) -> Array:
        """The product of the transpose with a matrix.

        Args:
            other: A row for each of these rows.

        Returns:
            Columns × the other's width.
        """
        other, product = other.astype(self.dtype), jnp.zeros((self.width, other.shape[1]), self.dtype)
        if self.transposed is None:
            return product.at[self.columns].add(self.values[:, None] * other[self.rows])
        return product.at[self.used].set(_multiply(self.transposed, other), mode="drop", indices_are_sorted=True)

    def folded(self, width: int) -> Array:
        """Hash the columns.

        Args:
            width: Column j is added into column j mod this.

        Returns:
            Dense rows.
        """
        return jnp.zeros((len(self), width), self.dtype).at[self.rows, self.columns % width].add(self.values)


def pack(tree: Any) -> Any:
    return jax.tree.map(lambda x: SparseRows.of(x) if sparse.issparse(x) else x, tree)


def is_packed(x: Any) -> bool:
    return isinstance(x, SparseRows)


def pick(table: Array, used: Array) -> Array:
    return jnp.asarray(table).at[used].get(mode="clip", indices_are_sorted=True)


def _padded(x: np.ndarray, size: int, value: int = 0) -> np.ndarray:
    return np.concatenate([x, np.full(size - len(x), value, x.dtype)])


@jax.custom_vjp
def _product(x: SparseRows, table: Array, used_rows: Array) -> Array:
    """The gradient goes to `used_rows`. JAX's own rule scatters, which on a CPU takes ten times as long."""
    return _multiply(x, table)


_product.defvjp(
    lambda x, table, _: (_multiply(x, table), x.transposed),
    lambda transposed, change: (None, None, _multiply(transposed, change)),
)


def _multiply(x: SparseRows, dense: Array) -> Array:
    from jax.experimental.sparse import BCSR  # slow to import

    return by_platform(
        cpu=lambda: BCSR((x.values, x.columns, x.row_starts), shape=x.shape) @ dense,  # it has a native kernel
        accelerator=lambda: _row_sums(x, x.values[:, None] * dense[x.columns]),
    )


def _row_sums(x: SparseRows, terms: Array) -> Array:
    """A GPU's scatter adds in no fixed order, so a run could not be repeated. These additions have one."""
    starts, ends = x.row_starts[:-1], x.row_starts[1:]
    return jnp.where((ends > starts)[:, None], _running_sums(terms, x.rows)[ends - 1], 0)


def _running_sums(terms: Array, rows: Array) -> Array:
    """Of each term and the earlier ones of its row: within chunks by a product, and then from chunk to chunk."""
    size, spare = len(terms), -len(terms) % _CHUNK
    terms = jnp.pad(terms, ((0, spare), (0, 0))).reshape(-1, _CHUNK, terms.shape[1])
    rows = jnp.pad(rows, (0, spare)).reshape(-1, _CHUNK)
    counted = (rows[:, :, None] == rows[:, None]) & np.tri(_CHUNK, dtype=bool)[None]
    sums = matmul(counted.astype(terms.dtype), terms)
    if len(rows) > 1:
        last_rows = rows[:-1, -1]
        carried = jnp.pad(_running_sums(sums[:-1, -1], last_rows), ((1, 0), (0, 0)))
        sums += jnp.where((rows == jnp.pad(last_rows, (1, 0))[:, None])[..., None], carried[:, None], 0)
    return sums.reshape(-1, sums.shape[2])[:size]
