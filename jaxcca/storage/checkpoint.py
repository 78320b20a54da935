"""A training run to and from a folder, for the `checkpoint` of `fit` and `sweep`.

A checkpoint holds the run's state and its identity: all the settings and data that determine its result. Only a run
with the same identity may resume it.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxcca._core.errors import InputError
from jaxcca._core.model import Model
from jaxcca._core.types import Params, StrPath
from jaxcca.data.inputs import Inputs, Schemas
from jaxcca.data.streams.flow import Flow, Place
from jaxcca.deep.base import DeepModel
from jaxcca.storage import folder, migrations, trees
from jaxcca.storage.fingerprints import behaves_alike, data_digest, describe, first_step_size, probe
from jaxcca.storage.folder import Json, Stored
from jaxcca.train.batches import Feed, Flowing
from jaxcca.train.loop import Progress, Run, TrainingData
from jaxcca.train.optimizer import Schedule
from jaxcca.train.validation import History, Tally
from jaxcca.transforms.transform import Transforms

KIND = "checkpoint"
_STEP_TOLERANCE = 1e-3  # the relative difference that another device's rounding can make to an optimiser's first step


class Checkpoint(NamedTuple):
    """A folder, the identity of the run that may use it, and what was `saved` there when that run began or resumed."""

    path: StrPath
    identity: Json
    schemas: Schemas
    saved: Stored | None = None

    @classmethod
    def of(
        cls, path: StrPath, model: Model, schedule: Schedule, seen: Inputs, held: Inputs | None, start: Params
    ) -> "Checkpoint":
        """Return the checkpoint of a run. Raise `InputError` if the folder cannot be written, or has another run."""
        folder.require_writable(path, KIND)
        description = describe(model)
        identity = {
            "model": description["class"],
            **description["settings"],
            "data": data_digest(seen, held),
            "optimizer": "own" if schedule.learning_rate is None else "default",
            "batch_size": schedule.batch_size,
            "seed": schedule.seed,
            "monitor": schedule.monitor,
            "learning_rate": schedule.learning_rate,
            "start": None if start is None else folder.digest(jax.tree.leaves(start)),
            "by_steps": True if isinstance(seen.stream, Flow) else None,  # None matches formats that lack the key
        }
        if not identity["splines"]:  # () and None train alike: any curves that `fit` finds come after training
            identity["splines"] = None
        checkpoint = cls(path, identity, seen.schemas)
        if folder.exists(path, KIND):
            return checkpoint._with_run_in(path)
        return checkpoint

    def from_earlier_sweep(self, root: StrPath) -> "Checkpoint":
        """Return this checkpoint, with any run of its settings that an earlier release's sweep left in `root`."""
        path = migrations.run_in_earlier_sweep(root, self.identity)
        return self if path is None else self._with_run_in(path)

    def _with_run_in(self, path: StrPath) -> "Checkpoint":
        """Return this checkpoint with what a folder holds, provided that it is of the same run."""
        saved = migrations.checkpoint(folder.read(path, KIND), self.identity, len(self.schemas.views))
        differing = migrations.differing_settings(saved.contents["identity"], self.identity)
        if "seed" in differing:  # The seed chooses the held-out rows, so the same data may have another digest.
            differing = [name for name in differing if name != "data"]
        if differing:
            raise self._another_run(", ".join(differing))
        return self._replace(saved=saved)

    @property
    def transforms(self) -> Transforms:
        """The transforms that the saved run was trained with."""
        assert self.saved
        return trees.unpack(self.saved.contents["transforms"], self.saved.arrays)

    def save(self, run: Run, transforms: Transforms, feed: Feed) -> None:
        """Write all that a later call needs to go on with a run."""
        state, best, tally, history, steps = run.progress
        arrays = trees.named_arrays(state, "state") | trees.named_arrays(best, "best")
        arrays |= probe(run.model, state.params, self.schemas, transforms)
        contents = {
            "identity": self.identity,
            "earlier_defaults": self.saved.contents["earlier_defaults"] if self.saved else {},
            "linear_start": run.model.linear_start,
            "step_size": first_step_size(run.schedule.optimizer, state.params),
            "transforms": trees.pack(transforms, "transforms", arrays),
            "best_score": float(tally.best_score),
            "level": float(tally.level),
            "waited": int(tally.waited),
            "history": history._asdict(),
            "place": feed.place(steps).stored() if isinstance(feed, Flowing) else None,
        }
        folder.write(self.path, KIND, contents, arrays)

    def resume(self, model: DeepModel, schedule: Schedule, data: TrainingData) -> Run:
        """Return the saved run, ready for its next epoch. Raise `InputError` if its networks or optimiser differ."""
        assert self.saved
        _, contents, arrays = self.saved
        model = model.replace(linear_start=contents["linear_start"])
        shapes = data.shapes(model, schedule)
        state = self._restore(shapes, "state")
        best = self._restore(shapes.params, "best")
        if not behaves_alike(model, state.params, self.schemas, self.transforms, arrays):
            raise self._another_run("what the encoders compute, as with another activation")
        step_size = first_step_size(schedule.optimizer, state.params)
        if not np.isclose(step_size, contents["step_size"], rtol=_STEP_TOLERANCE, atol=0):
            raise self._another_run("optimizer")

        history = History(**contents["history"])
        history = history._replace(loss=tuple(history.loss), score=tuple(history.score))
        epochs = len(history.loss)
        if epochs > schedule.epochs:
            raise InputError(
                f"the checkpoint in {self.path} has run {epochs} epochs; use epochs >= {epochs}, or another folder"
            )
        steps = int(state.step)
        if schedule.steps is not None and steps > schedule.steps:
            raise InputError(f"the checkpoint in {self.path} has run {steps} steps; use as many, or another folder")
        if isinstance(data.feed, Flowing):
            data.feed.seek(Place.restored(contents["place"]), steps)
        schedule = migrations.schedule_as_begun(schedule, contents, data.feed.rows.size)
        model = migrations.model_as_begun(model, self.saved)
        tally = Tally(contents["best_score"], contents["level"], contents["waited"])
        return Run(model, schedule, data.validation(model, schedule), Progress(state, best, tally, history, steps))

    def _restore(self, template: PyTree, path: str) -> PyTree:
        """Return the tree that was saved under a path, on the device, with the template's structure and types."""
        assert self.saved
        if trees.differences(template, path, self.saved.arrays):
            raise self._another_run("optimizer or encoders")
        tree = trees.fill(template, path, self.saved.arrays)
        return jax.device_put(jax.tree.map(lambda array, wanted: array.astype(wanted.dtype), tree, template))

    def _another_run(self, difference: str) -> InputError:
        """Return the error for a folder whose run differs from this one."""
        return InputError(
            f"the checkpoint in {self.path} is of another run: it differs in {difference}; "
            "use the same data and settings, or another folder"
        )
