"""The first stage of `fit`, and the only one that knows frames, labels, text and streams."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core import devices, memory
from jaxcca._core.batch import MIN_PAIRED, PerInput, Rows
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.model import Model, require_inputs
from jaxcca._core.types import Matrix, StrPath
from jaxcca.confounds.new_levels import without_lone_rows
from jaxcca.data import annotated, categories, cells, missing, spool, stream
from jaxcca.data.cells import Missing
from jaxcca.data.copies import require_no_shared_column
from jaxcca.data.dead_columns import with_dead_columns
from jaxcca.data.flow import Flow
from jaxcca.data.ids import require_no_id
from jaxcca.data.inputs import (
    Inputs,
    Stated,
    crossed,
    in_order,
    index_groups,
    read_coordinates,
    read_groups,
    read_levels,
    read_weights,
    renumbered,
)
from jaxcca.data.preparation import Prepare, kinds_of
from jaxcca.data.schema import Schema, is_pandas, is_strings, learn, paired
from jaxcca.data.schemas import Schemas
from jaxcca.data.stream import Stream
from jaxcca.data.text import FOR_TABLES, TextFeatures
from jaxcca.linear._base import JointModel, LinearModel
from jaxcca.linear._spectral import SpectralModel
from jaxcca.storage.checkpoint import began_earlier, earlier_digests

_STREAMED_BYTES = 2**29  # of backed AnnData. A smaller file is read whole, which is quicker


class Source(NamedTuple):
    """The rows as the user passed them. They are `shared` if each process of a mesh has its own."""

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
    shuffles_pairs: bool = False  # within groups, as is done in any case for text, and for a model of retrieval
    keeps_rare: bool = False  # words and levels of Z that a single row has
    prepare: Prepare = None

    def as_begun(self, checkpoint: StrPath | None) -> "Source":
        """A run of an earlier release keeps its rows, pairs and words. Formats 1 and 2 had no lexicon or series."""
        if earlier_digests(checkpoint):
            self = self._replace(shuffles_pairs=True, keeps_rare=True)
        if began_earlier(checkpoint):
            self = self._replace(dependence=self.dependence or "independent", finds_words=False)
        return self

    def read(self, model: Model, known: Schemas | None = None) -> Inputs:
        """Checked, and placed where the work will be done. Inputs that are `known` are read as they were before."""
        require_choice("missing", self.missing, ("error", "drop", "mean"))
        views, given = in_order(self.views), self.given
        if any(isinstance(x, jax.core.Tracer) for x in (*views, given)):
            raise InputError("fit checks values, so it cannot be traced; use jaxcca.linear.cca, or init and step")
        if is_linear := isinstance(model, LinearModel):
            views, given = tuple(map(devices.for_formulas, views)), devices.for_formulas(given)
        if model.traits.given_as == "view" and given is not None:
            views, given = (*views, given), None
        if known and len(known.views) != len(views):
            raise InputError(f"start was fitted on {len(known.views)} views; pass the same ones")
        require_inputs(model, len(views), given is not None)
        inputs = self._as_matrices(model, PerInput(views, given), known.flat if known else [])
        schemas, rows = inputs.schemas, inputs.rows
        if rows.size < 2:
            raise InputError(
                "there is 1 row, and a correlation needs at least 2; rows are samples, so check for a transpose"
            )
        require_no_shared_column(schemas.views, rows)
        if rows.present is not None:
            missing.require_linked(rows.present, model.pairs(len(views)), MIN_PAIRED)
        if is_linear:
            schemas.require_flat()
        return (inputs.gathered() if self.shared else inputs).placed(always=not is_linear)

    def design(self, parts: list[Any]) -> dict[str, Any]:
        """Return the fields of `Inputs` that say how the rows were sampled. The rows of `parts` have been matched."""
        require_dependence(self)
        first = parts[0]
        units = None if self.dependence else index_groups(parts)
        units = units if self.groups is None else read_groups(self.groups, first)
        return {
            "dependence": self.dependence,
            "units": None if units is None else renumbered(units),
            "blocks": None if self.blocks is None else crossed(read_levels(self.blocks, "blocks", first)),
            "coordinates": None if self.coordinates is None else read_coordinates(self.coordinates, first),
            "labels": next((x.index for x in parts if is_pandas(x)), None),
        }

    def _as_matrices(self, model: Model, passed: PerInput[Any], known: list[Schema]) -> Inputs:
        traits, n_views = model.traits, len(passed.views)
        names = [*(f"view {i}" for i in range(n_views)), "Z"]
        titles = list(self.views) if isinstance(self.views, Mapping) else []
        parts, present = paired(dict(zip(names, passed.flat, strict=False))), None
        weights = None if self.weights is None else read_weights(self.weights, parts[0])
        design = self.design(parts)
        for name, x in zip(names[len(known) : n_views], parts, strict=False):
            if is_pandas(x) and x.ndim == 2:
                require_no_id(x, name)
        if (kept := cells.complete_rows(parts) if self.missing == "drop" else None) is not None:
            parts = [cells.take(x, kept) for x in parts]
            weights = None if weights is None else weights[kept]
        if traits.allows_missing:
            parts[:n_views], present = missing.separate(parts[:n_views])
        # Beside sentences, short strings are more likely words than labels.
        are_strings = [bool(self.text) or is_strings(x) for x in parts[:n_views]]
        lists = [traits.reads_labels and not all(are_strings)] * n_views + [not all(are_strings)]
        pivot = model.pairs(n_views)[0][0] if n_views > 2 else None

        kinds = [*kinds_of(self.prepare, n_views), None]

        def read(i: int, x: Any) -> tuple[Schema, Matrix]:
            if i < len(known):
                if kinds[i] not in (None, getattr(known[i].preparation, "kind", None)):
                    raise InputError(f'{names[i]} was not prepared by "{kinds[i]}" for start; leave out prepare')
                return known[i], known[i].read(x)
            default = FOR_TABLES if traits.embeds_sparse and i < n_views else TextFeatures()
            features = None if traits.reads_tokens and i != pivot else self.text or default
            schema, matrix = learn(
                x, names[i], features, self.missing == "mean", lists[i], self.finds_words, self.keeps_rare
            )
            schema = schema.with_preparation(kinds[i], matrix)._replace(title=titles[i] if i < len(titles) else None)
            if (is_pandas(x) or annotated.is_annotated(x)) and None not in x.index.names:
                schema = schema._replace(ids=list(map(str, x.index.names)))
            return schema, schema.prepared(matrix)

        if traits.tied and not known and all(map(is_strings, parts[:n_views])):  # one vocabulary
            shared = read(0, [sentence for x in parts[:n_views] for sentence in x])[0]
            known = [shared._replace(name=names[i], title=titles[i] if titles else None) for i in range(n_views)]
        schemas, matrices = zip(*itertools.starmap(read, enumerate(parts)), strict=True)
        rows = Rows(*PerInput.split(missing.restore(matrices, present), n_views), present, weights)
        if not known and (judged := with_dead_columns(schemas, rows)) != schemas:
            schemas, (views, given) = judged, PerInput.split(list(map(Schema.whole, judged, rows.matrices)), n_views)
            rows = rows._replace(views=views, given=given)
        if sparse.issparse(rows.given) and not schemas[-1].vocabulary:
            rows = rows._replace(given=_dense_given(rows.given))
        inputs = Inputs(Schemas.split(schemas, n_views), rows, traits.allows_missing, **design)
        inputs = inputs._replace(began_earlier=self.keeps_rare)
        inputs = inputs if kept is None else inputs.with_design_of(kept)
        is_text = any(schema.vocabulary for schema in inputs.schemas.views)
        is_retrieval = self.shuffles_pairs or is_text or traits.similarity
        if is_retrieval and self.groups is not None and not isinstance(model, LinearModel):
            inputs = inputs._replace(rows=rows._replace(groups=np.asarray(inputs.units, np.int32)))
        inputs = inputs if weights is None or weights.all() else inputs.take(np.flatnonzero(weights))
        return inputs if self.keeps_rare else without_lone_rows(inputs)

    def for_training(self, model: Model, known: Schemas | None, by_steps: bool) -> Inputs:
        """As `read`, but a stream's rows go to disk; or if training is `by_steps`, they are read as they are needed."""
        if not (source := self.as_stream(model, may_be_endless=by_steps)):
            return self.read(model, known)
        if by_steps and not source.is_fixed:
            if self.shared:
                raise InputError("several processes cannot read streams by steps; pass epochs=, or use one process")
            flow = Flow(source, model.needs_given)
            inputs = Inputs(flow.schemas, flow.sample, on_disk=True, stream=flow)
        else:
            schemas, chunks = stream.read(source, model.needs_given)
            inputs = self._on_disk(source, schemas, chunks)
        require_inputs(model, len(inputs.schemas.views), model.needs_given)
        earlier = [schema._replace(ids=None, encoder=None) for schema in known.flat] if known else []
        if any(ours != theirs for ours, theirs in zip(inputs.schemas.flat, earlier, strict=False)):
            raise InputError("the stream's columns are not those that start was fitted on; pass the same, in order")
        return inputs

    def _on_disk(self, source: Stream, schemas: Schemas, chunks: Iterator[Rows]) -> Inputs:
        def rows_of(chunks: Iterator[Rows]) -> Rows:
            rows = Rows(*PerInput.split(spool.on_disk(source, schemas, chunks), len(schemas.views)))
            return Inputs(schemas, rows, on_disk=True).gathered().rows if self.shared else rows

        def next_reading() -> Rows | None:
            chunks = stream.reread(source, schemas)
            first = next(chunks, None)  # a function may hand back an iterator that is used up
            return first and rows_of(itertools.chain([first], chunks))

        may_change = source.is_repeatable and not source.is_fixed and not self.keeps_rare
        return Inputs(schemas, rows_of(chunks), on_disk=True, stream=next_reading if may_change else None)

    def as_stream(self, model: Model, may_be_endless: bool = False) -> Stream | None:
        """Memory-mapped arrays stream too, if a copy of them would not fit."""
        require_dependence(self)
        if isinstance(self.views, Stream) and self.given is not None:
            raise InputError("given= cannot go with a stream; make Z the last part of each chunk")
        source = self.views if isinstance(self.views, Stream) else self._mapped(model)
        if source and source.is_endless and not may_be_endless:
            raise InputError("the stream never ends; train a deep model with steps=, or pass a part of it")
        if source and may_be_endless and not source.is_fixed and self.prepare is not None:
            raise InputError("prepare takes a whole pass, and with steps= a stream may not end; prepare each chunk")
        if source and self.weights is not None:
            raise InputError("rows on disk cannot be weighted; leave out sample_weight, or pass arrays in memory")
        if source and self.missing != "error":
            raise InputError("rows on disk must be whole; leave out missing, and mend each chunk")
        for name in ("groups", "blocks", "coordinates"):
            if source and getattr(self, name) is not None:
                raise InputError(
                    f"rows on disk cannot be grouped or placed; leave out {name}, or pass arrays in memory"
                )
        return source and stream.with_preparations(source, model.needs_given, self.prepare, self.shared)

    def _mapped(self, model: Model) -> Stream | None:
        arrays = PerInput(in_order(self.views), self.given).flat
        if self._is_backed(model, arrays):
            return Stream.from_arrays(*arrays)
        size = sum(x.size for x in arrays if isinstance(x, np.ndarray)) * (1 if isinstance(model, JointModel) else 12)
        if self.shared:  # each process would get the rows of all
            size = np.sum(devices.from_every_process(np.array([[size]], np.float64)))
        if any(isinstance(x, np.memmap) for x in arrays) and size > memory.capacity() / 4:
            require_inputs(model, len(self.views), self.given is not None and model.traits.given_as != "view")
            return Stream.from_arrays(*arrays)
        memory.require_memory(size, "working on these rows in memory", "pass memory-mapped arrays, or a jaxcca.Stream")
        return None

    def _is_backed(self, model: Model, arrays: list[Any]) -> bool:
        """Say whether some AnnData is in a large file, and the fit can do without all its rows at once."""
        files = [Path(x.filename) for x in arrays if annotated.is_anndata(x) and x.isbacked]
        is_plain = all(part is None for part in (self.weights, self.groups, self.blocks, self.coordinates))
        is_plain &= self.missing == "error" and not (model.traits.splines or model.traits.terms)
        is_large = sum(file.stat().st_size for file in files) > _STREAMED_BYTES
        return is_large and is_plain and isinstance(model, SpectralModel)


def require_dependence(source: Source) -> None:
    require_choice("dependence", source.dependence, (None, "independent", "series"))
    if source.dependence == "series" and source.groups is not None:
        raise InputError('dependence="series" cannot go with groups; for a series within each group, pass groups alone')
    if source.dependence and source.coordinates is not None:
        raise InputError("coordinates say how the rows depend on each other; leave out dependence (--dependence)")


def _dense_given(z: Matrix) -> np.ndarray:
    """A reduced Z would leave most of a confound of many levels in."""
    way_out = "merge its rarest levels; or if it is no confound, reduce it first, as by a truncated SVD"
    if z.shape[1] > categories.MOST_LEVELS:
        raise InputError(
            f"Z is sparse with {z.shape[1]:,} columns, and the limit is {categories.MOST_LEVELS:,}; {way_out}"
        )
    memory.require_memory(20 * z.shape[0] * z.shape[1], f"the {z.shape[1]:,} columns of Z", way_out)
    return z.toarray()
