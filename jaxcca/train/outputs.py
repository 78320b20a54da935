"""The encoders' outputs on any number of rows, a block at a time."""

import functools
from collections.abc import Sequence

import jax

from jaxcca._core.arrays import is_traced, on_device
from jaxcca._core.batch import Rows
from jaxcca._core.blocks import in_blocks
from jaxcca._core.compiling import compiled
from jaxcca._core.types import Matrix, Params
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.sparse_rows import pack

Inputs = tuple[tuple[Matrix, ...], Matrix]  # the views and Z; any may be None


def encode(model: DeepModel, params: Params, rows: Rows) -> Rows:
    """Each view that is not None, and the features of Z. They are where the rows are."""
    return encode_each(model, params, [rows])[0]


def encode_each(model: DeepModel, params: Params, parts: Sequence[Rows]) -> list[Rows]:
    """On a device this is one program."""
    inputs = [(rows.views, rows.given) for rows in parts]
    if is_traced(model, params, inputs):
        outputs = _in_blocks(model, params, inputs)
    elif on_device(inputs):
        outputs = compiled(_in_blocks)(model, params, inputs)
    else:
        run = functools.partial(compiled(_encode), model, params)
        outputs = [in_blocks(lambda block: run(pack(block)), _block_size(part), part) for part in inputs]
    return [rows._replace(views=views, given=given) for rows, (views, given) in zip(parts, outputs, strict=True)]


def _block_size(inputs: Inputs) -> int:
    """With only a few sizes, a new number of rows needs no new compilation. Images have large activations."""
    arrays = jax.tree.leaves(inputs)
    count = arrays[0].shape[0]
    if not isinstance(count, int) or count <= 64:  # it is not a number in an export
        return 64
    return 256 if any(x.ndim > 2 for x in arrays) else 512 if count <= 4096 else 2048


def _in_blocks(model: DeepModel, params: Params, parts: list[Inputs]) -> list[Inputs]:
    run = functools.partial(_encode, model, params)
    return [in_blocks(run, 8 * _block_size(part), part) if is_traced(part) else run(pack(part)) for part in parts]


def _encode(model: DeepModel, params: Params, inputs: Inputs) -> Inputs:
    (views, given), model = inputs, model.replace(dtype=None)
    # Training may round products to TF32 or bfloat16. The head would magnify that, and differently in each batch.
    with jax.default_matmul_precision("highest"):
        outputs = tuple(x if x is None else model.encode(params, x, view) for view, x in enumerate(views))
        return outputs, given if given is None else model.condition(params, given)
