"""The first stage of `fit`, and the only one that knows frames, labels, text and streams.

A `Source` is what the user passed. `read_inputs` turns it into `Inputs` in memory, and `read_for_training` takes
streams too. The readers of each form of input are in `jaxcca.data`; this file chooses among them for a model.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from scipy import sparse

from jaxcca._core import devices, memory
from jaxcca._core.arrays import formula
from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.model import Model, require_inputs
from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca.data.inputs import (
    Inputs,
    Schemas,
    Stated,
    crossed,
    in_order,
    index_groups,
    input_names,
    paired,
    read_coordinates,
    read_groups,
    read_levels,
    read_weights,
)
from jaxcca.data.streams.disk import on_disk
from jaxcca.data.streams.flow import Flow
from jaxcca.data.streams.processes import gathered, pooled
from jaxcca.data.streams.stream import Stream, read_again, read_stream, with_preparations
from jaxcca.data.tables import missing
from jaxcca.data.tables.forms import is_anndata, is_annotated, is_pandas, is_strings
from jaxcca.data.tables.ids import require_no_id
from jaxcca.data.tables.labels import BYTES_PER_INDICATOR, MOST_LEVELS
from jaxcca.data.tables.missing import Missing
from jaxcca.data.tables.preparation import Kind, Prepare, kinds_of
from jaxcca.data.tables.schema import Schema, learn_schema
from jaxcca.data.tables.screening import require_no_shared_column, with_dead_columns
from jaxcca.data.text.vocabulary import DEFAULT_FEATURES, FOR_TABLES, TextFeatures
from jaxcca.deep.base import DeepModel
from jaxcca.linear._base import JointModel, LinearModel
from jaxcca.linear._spectral import SpectralModel

_STREAMED_BYTES = 2**29  # of backed AnnData. A smaller file is read whole, which is quicker
_BYTES_PER_NUMBER = 12  # that a fit needs for its copies of the rows, unless it takes only their moments
_MAPPED_SHARE = 1 / 4  # of the memory. Memory-mapped arrays that would need more are streamed


class Source(NamedTuple):
    """The rows as the user passed them. The fields that are not listed here are arguments of `fit`.

    Attributes:
        weights: The argument `sample_weight`.
        shared: Whether each process of a mesh has passed its own rows.
        finds_words: Whether to learn a lexicon for scripts that have no spaces. Runs of formats 1 and 2 did not.
        shuffles_pairs: Whether to pair the views afresh within groups, even if neither text nor the model calls for it.
        keeps_rare: Whether to keep the words, and the levels of Z, that a single row has. Runs of format 3 did.
    """

    views: Any
    given: Any = None
    text: TextFeatures | None = None
    weights: Any = None
    groups: Any = None
    missing: Missing = "error"
    shared: bool = False
    dependence: Stated = None
    finds_words: bool = True
    blocks: Any = None
    coordinates: Any = None
    shuffles_pairs: bool = False
    keeps_rare: bool = False
    prepare: Prepare = None


def read_inputs(source: Source, model: Model, known: Schemas | None = None) -> Inputs:
    """Return the rows as checked matrices in memory, placed where the work will be done.

    Inputs whose schemas are `known`, from the model that a fit starts from, are read as they were then.
    """
    require_choice("missing", source.missing, get_args(Missing))
    passed = _views_and_given(source, model)
    n_views = len(passed.views)
    if known and len(known.views) != n_views:
        raise InputError(f"start was fitted on {len(known.views)} views; pass the same ones")
    require_inputs(model, n_views, passed.given is not None)

    inputs = _read_rows(source, model, passed, known.flat if known else [])
    if inputs.rows.size < 2:
        raise InputError(
            "there is 1 row, and a correlation needs at least 2; rows are samples, so check for a transpose"
        )
    require_no_shared_column(inputs.schemas.views, inputs.rows)
    if inputs.rows.present is not None:
        missing.require_linked(inputs.rows.present, model.pairs(n_views))
    is_linear = isinstance(model, LinearModel)
    if is_linear:
        inputs.schemas.require_flat()
    if source.shared:
        inputs = gathered(inputs)

    # The masks and weights steer the host, so they stay there.
    views, given = devices.place((inputs.rows.views, inputs.rows.given), always=not is_linear)
    return inputs._replace(rows=inputs.rows._replace(views=views, given=given))


def read_design(source: Source, parts: list[Any]) -> dict[str, Any]:
    """Return the fields of `Inputs` that say how the rows were sampled. The rows of `parts` have been matched."""
    _require_one_dependence(source)
    index = next((x.index for x in parts if is_pandas(x)), None)
    design = {"dependence": source.dependence, "labels": index}
    if source.groups is not None:
        design["units"] = read_groups(source.groups, parts[0])
    elif index is not None and source.dependence is None:
        design["units"] = index_groups(index)
    if source.blocks is not None:
        design["blocks"] = crossed(read_levels(source.blocks, "blocks", parts[0]))
    if source.coordinates is not None:
        design["coordinates"] = read_coordinates(source.coordinates, parts[0])
    return design


def _require_one_dependence(source: Source) -> None:
    """Stop if the user has said in two ways that conflict how the rows depend on each other."""
    require_choice("dependence", source.dependence, (None, "independent", "series"))
    if source.dependence == "series" and source.groups is not None:
        raise InputError('dependence="series" cannot go with groups; for a series within each group, pass groups alone')
    if source.dependence and source.coordinates is not None:
        raise InputError("coordinates say how the rows depend on each other; leave out dependence (--dependence)")


def _views_and_given(source: Source, model: Model) -> PerInput[Any]:
    """Return the inputs as the model counts them. For some models, Z is one more view."""
    views = in_order(source.views)
    inputs = PerInput(views, source.given).flat
    if any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise InputError("fit checks values, so it cannot be traced; use jaxcca.linear.cca, or init and step")
    if isinstance(model, LinearModel):
        inputs = list(map(devices.for_formulas, inputs))
    n_views = len(inputs) if model.traits.given_as == "view" else len(views)
    return PerInput.split(inputs, n_views)


def _read_rows(source: Source, model: Model, passed: PerInput[Any], known: list[Schema]) -> Inputs:
    """Match the inputs' rows, convert them to matrices, and drop the rows that cannot count."""
    n_views = len(passed.views)
    names = input_names(n_views, passed.given is not None)
    parts = paired(dict(zip(names, passed.flat, strict=True)))
    weights = None if source.weights is None else read_weights(source.weights, parts[0])
    design = read_design(source, parts)
    for name, x in zip(names, parts[:n_views], strict=False):
        if not known and is_pandas(x) and x.ndim == 2:
            require_no_id(x, name)

    complete = missing.complete_rows(parts) if source.missing == "drop" else None
    if complete is not None:
        parts = [missing.take_rows(x, complete) for x in parts]
        weights = None if weights is None else weights[complete]
    schemas, rows = _as_matrices(source, model, PerInput.split(parts, n_views), known)
    rows = rows._replace(weights=weights)
    inputs = Inputs(schemas, rows, model.traits.allows_missing, began_earlier=source.keeps_rare, **design)
    if complete is not None:
        inputs = inputs.with_design_of(complete)

    if _shuffles_pairs(source, model, schemas):
        inputs = inputs._replace(rows=rows._replace(groups=np.asarray(inputs.units, np.int32)))
    if weights is not None and not weights.all():
        inputs = inputs.take(np.flatnonzero(weights))
    return inputs if source.keeps_rare else _without_lone_rows(inputs)


def _without_lone_rows(inputs: Inputs) -> Inputs:
    """Leave out each row that is alone in a level of Z. It has no residual, and its offset would give it away."""
    if not inputs.has_table_z:
        return inputs
    while True:  # leaving out one row may leave another alone, in a level of another column
        is_any_lone, is_lone = _lone_rows(inputs.rows.given)
        if not is_any_lone:
            return inputs
        others = np.flatnonzero(~np.asarray(is_lone))
        if len(others) < 2:
            raise InputError("each row has a level of Z to itself, so nothing is left of it; leave any id out of Z")
        inputs = inputs.take(others)


@formula()
def _lone_rows(z: Dense) -> tuple[Any, Vector]:
    """Return whether some row is the only one that an indicator marks, and a mask of those rows."""
    has_one_row = (z != 0).sum(0) == 1
    is_lone = ((z == 1) & has_one_row).any(1)
    return is_lone.any(), is_lone


def _shuffles_pairs(source: Source, model: Model, schemas: Schemas) -> bool:
    """Say whether the rows of a group describe one thing, so that training may pair their views afresh."""
    if source.groups is None or isinstance(model, LinearModel):
        return False
    is_text = any(schema.vocabulary for schema in schemas.views)
    return bool(source.shuffles_pairs or is_text or model.traits.similarity)


def _as_matrices(source: Source, model: Model, parts: PerInput[Any], known: list[Schema]) -> tuple[Schemas, Batch]:
    """Convert inputs whose rows have been matched. The first few are read by the `known` schemas."""
    n_views = len(parts.views)
    present = None
    if model.traits.allows_missing:
        views, present = missing.without_absent_rows(parts.views)
        parts = parts._replace(views=tuple(views))
    kinds = {} if source.prepare is None else dict(enumerate(kinds_of(source.prepare, n_views)))
    is_tied = isinstance(model, DeepModel) and model.tied
    if not known and is_tied and all(map(is_strings, parts.views)):
        known = _with_one_vocabulary(source, model, parts, kinds.get(0))

    schemas = []
    matrices = []
    for number, x in enumerate(parts.flat):
        if number < len(known):
            schema = known[number]
            _require_same_preparation(schema, kinds.get(number))
            matrix = schema.read(x)
        else:
            schema, matrix = _learn_input(source, model, parts, number, kinds.get(number))
        schemas.append(schema)
        matrices.append(matrix)

    if present is not None:
        matrices = missing.with_absent_rows(matrices, present)
    if not known:
        judged = with_dead_columns(schemas, Batch(*PerInput.split(matrices, n_views), present))
        if judged != schemas:
            schemas = judged
            matrices = list(map(Schema.without_gaps, schemas, matrices))
    rows = Batch(*PerInput.split(matrices, n_views), present)
    if sparse.issparse(rows.given) and not schemas[-1].vocabulary:
        rows = rows._replace(given=_dense_given(rows.given))
    return Schemas.split(schemas, n_views), rows


def _learn_input(
    source: Source, model: Model, parts: PerInput[Any], number: int, kind: Kind | None
) -> tuple[Schema, Matrix]:
    """Read one input for the first time, and give it this `kind` of preparation. Z's number follows the views'."""
    x = parts.flat[number]
    n_views = len(parts.views)
    is_view = number < n_views
    # Beside sentences, short strings are more likely words than labels.
    are_all_text = source.text is not None or all(map(is_strings, parts.views))
    schema, matrix = learn_schema(
        x,
        f"view {number}" if is_view else "Z",
        _text_features(source, model, number, n_views),
        fills_gaps=source.missing == "mean",
        prefers_labels=not are_all_text and (model.traits.strings_as == "labels" or not is_view),
        finds_words=source.finds_words,
        keeps_rare=source.keeps_rare,
    )
    schema = schema.with_preparation(kind, matrix)._replace(title=_title(source, number))
    if (is_pandas(x) or is_annotated(x)) and None not in x.index.names:
        schema = schema._replace(ids=list(map(str, x.index.names)))
    return schema, schema.prepared(matrix)


def _text_features(source: Source, model: Model, number: int, n_views: int) -> TextFeatures | None:
    """Return how an input becomes features if it is text, or None if the model reads it word by word."""
    if model.traits.strings_as == "tokens":
        is_pivot = n_views > 2 and number == model.pairs(n_views)[0][0]
        if not is_pivot:
            return None
    if source.text is not None:
        return source.text
    return FOR_TABLES if model.traits.embeds_sparse and number < n_views else DEFAULT_FEATURES


def _title(source: Source, number: int) -> str | None:
    """Return the user's name for an input, which it has if it was passed in a dict of views."""
    if isinstance(source.views, Mapping) and number < len(source.views):
        return list(source.views)[number]
    return None


def _with_one_vocabulary(source: Source, model: Model, parts: PerInput[Any], kind: Kind | None) -> list[Schema]:
    """Return schemas for views of text that share one encoder. They are learned from the sentences of all."""
    sentences = list(itertools.chain.from_iterable(parts.views))
    schema, _ = _learn_input(source, model, parts._replace(views=(sentences, *parts.views[1:])), 0, kind)
    return [schema._replace(name=f"view {view}", title=_title(source, view)) for view in range(len(parts.views))]


def _require_same_preparation(schema: Schema, kind: Kind | None) -> None:
    if kind is not None and (schema.preparation is None or schema.preparation.kind != kind):
        raise InputError(f'{schema.name} was not prepared by "{kind}" for start; leave out prepare')


def _dense_given(z: Matrix) -> np.ndarray:
    """Return a sparse Z as an array. Reducing it, as sparse views are, would leave in most of a confound's levels."""
    n_rows, width = z.shape
    way_out = "merge its rarest levels; or if it is no confound, reduce it first, as by a truncated SVD"
    if width > MOST_LEVELS:
        raise InputError(f"Z is sparse with {width:,} columns, and the limit is {MOST_LEVELS:,}; {way_out}")
    memory.require_memory(BYTES_PER_INDICATOR * n_rows * width, f"the {width:,} columns of Z", way_out)
    return z.toarray()


def read_for_training(source: Source, model: Model, known: Schemas | None, by_steps: bool) -> Inputs:
    """Do as `read_inputs` does, but take a stream too.

    A stream's rows go to disk. If training is bounded `by_steps`, they are read as they are needed instead, since the
    stream may never end.
    """
    stream = as_stream(source, model, may_be_endless=by_steps)
    if stream is None:
        return read_inputs(source, model, known)
    if by_steps and not stream.is_fixed:
        if source.shared:
            raise InputError("several processes cannot read streams by steps; pass epochs=, or use one process")
        flow = Flow(stream, model.needs_given)
        inputs = Inputs(flow.schemas, flow.sample, on_disk=True, stream=flow)
    else:
        inputs = _read_to_disk(source, stream, model.needs_given)
    require_inputs(model, len(inputs.schemas.views), model.needs_given)
    for schema, earlier in zip(inputs.schemas.flat, known.flat if known else [], strict=False):
        if schema != earlier._replace(ids=None, encoder=None):
            raise InputError("the stream's columns are not those that start was fitted on; pass the same, in order")
    return inputs


def _read_to_disk(source: Source, stream: Stream, has_given: bool) -> Inputs:
    """Return one reading of a stream, on disk. If it may give other rows each time, the result can read it again."""
    schemas, first_reading = read_stream(stream, has_given)

    def store(chunks: Iterator[Batch]) -> Batch:
        rows = on_disk(stream, schemas, chunks)
        return pooled(schemas, rows) if source.shared else rows

    def next_reading() -> Batch | None:
        chunks = read_again(stream, schemas)
        first = next(chunks, None)
        if first is None:  # a function may hand back an iterator that is used up
            return None
        return store(itertools.chain([first], chunks))

    # Runs of format 3 read a stream once.
    may_change = stream.is_repeatable and not stream.is_fixed and not source.keeps_rare
    return Inputs(schemas, store(first_reading), on_disk=True, stream=next_reading if may_change else None)


def as_stream(source: Source, model: Model, may_be_endless: bool = False) -> Stream | None:
    """Return the rows as a stream, if they are one or are too many to read from their files; otherwise None."""
    _require_one_dependence(source)
    if isinstance(source.views, Stream):
        if source.given is not None:
            raise InputError("given= cannot go with a stream; make Z the last part of each chunk")
        stream = source.views
    else:
        arrays = PerInput(in_order(source.views), source.given).flat
        if not _stays_in_anndata_files(source, model, arrays) and not _stays_mapped(source, model, arrays):
            return None
        stream = Stream.from_arrays(*arrays)

    if stream.is_endless and not may_be_endless:
        raise InputError("the stream never ends; train a deep model with steps=, or pass a part of it")
    if may_be_endless and not stream.is_fixed and source.prepare is not None:
        raise InputError("prepare takes a whole pass, and with steps= a stream may not end; prepare each chunk")
    if source.weights is not None:
        raise InputError("rows on disk cannot be weighted; leave out sample_weight, or pass arrays in memory")
    if source.missing != "error":
        raise InputError("rows on disk must be whole; leave out missing, and mend each chunk")
    for name in ("groups", "blocks", "coordinates"):
        if getattr(source, name) is not None:
            raise InputError(f"rows on disk cannot be grouped or placed; leave out {name}, or pass arrays in memory")
    return with_preparations(stream, model.needs_given, source.prepare, source.shared)


def _stays_in_anndata_files(source: Source, model: Model, arrays: list[Any]) -> bool:
    """Say whether some AnnData is in a large file, and the fit can do without all its rows at once."""
    files = [Path(x.filename) for x in arrays if is_anndata(x) and x.isbacked]
    is_large = sum(file.stat().st_size for file in files) > _STREAMED_BYTES
    has_design = any(part is not None for part in (source.weights, source.groups, source.blocks, source.coordinates))
    needs_all_rows = has_design or source.missing != "error" or model.traits.splines or model.traits.terms
    return is_large and not needs_all_rows and isinstance(model, SpectralModel)


def _stays_mapped(source: Source, model: Model, arrays: list[Any]) -> bool:
    """Say whether some array is memory-mapped, and copies would crowd the memory. Stop if other arrays cannot fit."""
    size: Any = sum(x.size for x in arrays if isinstance(x, np.ndarray))
    if not isinstance(model, JointModel):
        size *= _BYTES_PER_NUMBER
    if source.shared:  # each process would get the rows of all
        size = np.sum(devices.from_every_process(np.array([[size]], np.float64)))
    if any(isinstance(x, np.memmap) for x in arrays) and size > _MAPPED_SHARE * memory.capacity():
        require_inputs(model, len(source.views), source.given is not None and model.traits.given_as != "view")
        return True
    memory.require_memory(size, "working on these rows in memory", "pass memory-mapped arrays, or a jaxcca.Stream")
    return False
