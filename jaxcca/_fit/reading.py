"""The first stage of `fit`, and the only one that knows frames, labels, text and streams."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, require_inputs
from jaxcca._inputs import stream
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Inputs
from jaxcca._inputs.schemas import Schemas
from jaxcca._inputs.stream import Stream
from jaxcca._inputs.text import TextFeatures
from jaxcca._runtime import devices, memory
from jaxcca.linear._base import JointModel, LinearModel


class Source(NamedTuple):
    """The rows as the user passed them. They are `shared` if each process of a mesh has its own."""

    views: Any
    given: Any = None
    text: TextFeatures | None = None
    weights: Any = None
    groups: Any = None
    missing: Missing = "error"
    shared: bool = False

    def read(self, model: Model, known: Schemas | None = None) -> Inputs:
        """Checked, and placed where the work will be done. Inputs that are `known` are read as they were before."""
        views, given = self.views, self.given
        if isinstance(views, tuple | list):
            if any(isinstance(x, jax.core.Tracer) for x in (*views, given)):
                raise InputError("fit checks values, so it cannot be traced; use jaxcca.linear.cca, or init and step")
            if known and len(known.views) != len(views) + (model.traits.given_as == "view" and given is not None):
                raise InputError(f"start was fitted on {len(known.views)} views; pass the same ones")
        schemas = known.flat if known else ()
        inputs = Inputs.read(model, views, given, self.text, self.weights, schemas, self.groups, self.missing)
        if is_linear := isinstance(model, LinearModel):
            inputs.schemas.require_flat()
        return (inputs.gathered() if self.shared else inputs).placed(always=not is_linear)

    @contextlib.contextmanager
    def opened(self, model: Model, known: Schemas | None = None) -> Iterator[Inputs]:
        """As `read`, but the rows of a stream go to disk, and stay there for as long as this is open."""
        if not (source := self.as_stream(model)):
            yield self.read(model, known)
            return
        schemas, chunks = stream.read(source, model.needs_given)
        require_inputs(model, len(schemas.views), model.needs_given)
        if known and any(ours != theirs for ours, theirs in zip(schemas.flat, known.flat, strict=False)):
            raise InputError("the stream's columns are not those that start was fitted on; pass the same, in order")
        with stream.on_disk(source, chunks) as arrays:
            inputs = Inputs(schemas, Rows(*PerInput.split(arrays, len(schemas.views))), on_disk=True)
            yield inputs.gathered() if self.shared else inputs

    def as_stream(self, model: Model) -> Stream | None:
        """Memory-mapped arrays stream too, if a copy of them would not fit."""
        if isinstance(self.views, Stream) and self.given is not None:
            raise InputError("given= cannot go with a stream; make Z the last part of each chunk")
        source = self.views if isinstance(self.views, Stream) else self._mapped(model)
        if source and self.weights is not None:
            raise InputError("rows on disk cannot be weighted; leave out sample_weight, or pass arrays in memory")
        if source and self.missing != "error":
            raise InputError("rows on disk must be whole; leave out missing, and mend each chunk")
        if source and self.groups is not None:
            raise InputError("rows on disk cannot be grouped; leave out groups, or pass arrays in memory")
        return source

    def _mapped(self, model: Model) -> Stream | None:
        arrays = PerInput(tuple(self.views), self.given).flat if isinstance(self.views, tuple | list) else []
        size = sum(x.size for x in arrays if isinstance(x, np.ndarray)) * (1 if isinstance(model, JointModel) else 12)
        if self.shared:  # each process would get the rows of all
            size = np.sum(devices.from_every_process(np.array([[size]], np.float64)))
        if any(isinstance(x, np.memmap) for x in arrays) and size > memory.capacity() / 4:
            require_inputs(model, len(self.views), self.given is not None and model.traits.given_as != "view")
            return Stream.from_arrays(*arrays)
        memory.require_memory(size, "working on these rows in memory", "pass memory-mapped arrays, or a jaxcca.Stream")
        return None
