"""A training run to and from a folder, with a check that a resumed run is the same run."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import M, Model
from jaxcca._core.types import Params, StrPath
from jaxcca.data.flow import Flow, Place
from jaxcca.data.inputs import Inputs
from jaxcca.data.schemas import Schemas
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.encoder import weights_of
from jaxcca.storage import folder, migrations, trees
from jaxcca.storage.folder import Stored
from jaxcca.storage.probe import behaves_alike, probe
from jaxcca.storage.settings import describe
from jaxcca.train.batches import Feed
from jaxcca.train.flowing import Flowing
from jaxcca.train.history import History
from jaxcca.train.loop import Progress, Run
from jaxcca.train.optimizer import Optimizer, propose
from jaxcca.train.runs import TrainingData
from jaxcca.train.schedule import Options, Schedule, patience_for_any_gain
from jaxcca.train.step import by_path
from jaxcca.train.validation import Tally
from jaxcca.transforms.transform import Transforms

KIND = "checkpoint"


def as_begun(model: M, path: StrPath | None) -> M:
    """A run that an earlier release began keeps that release's defaults."""
    if not (each := list(map(migrations.earlier_defaults, _manifests(path)))):
        return model
    now = describe(model)["settings"]
    shared = {name: values for name, values in each[0].items() if all(name in other for other in each)}
    return model.replace(**{name: then for name, (today, then) in shared.items() if now.get(name, ...) == today})


def began_earlier(path: StrPath | None) -> bool:
    """Whether the run began in format 1 or 2."""
    return any("dependence" in migrations.earlier_defaults(manifest) for manifest in _manifests(path))


def earlier_digests(path: StrPath | None) -> set[str]:
    """Return the digests of the data of the runs that began in format 3 or before."""
    earlier = (own for own in _manifests(path) if "rows" in migrations.earlier_defaults(own))
    return {manifest["contents"]["identity"]["data"] for manifest in earlier}


def options_as_begun(options: Options, path: StrPath | None) -> Options:
    """Runs that began in format 3 or before keep the batch size and learning rate that were the defaults then."""
    identities = [own["contents"]["identity"] for own in _manifests(path) if "rows" in migrations.earlier_defaults(own)]
    for name in ("batch_size", "learning_rate") if options.optimizer is None else ("batch_size",):
        if getattr(options, name) is None and len(values := {identity[name] for identity in identities}) == 1:
            options = dataclasses.replace(options, **{name: values.pop()})
    return options


def data_digest(seen: Inputs, held: Inputs | None) -> str:
    arrays, parts = [], [inputs.rows for inputs in (seen, held) if inputs]
    if seen.stream is not None:  # it may give other rows each time, so only their widths can be compared
        parts[0] = Rows(tuple(np.array([x.shape[1]]) for x in seen.rows.matrices))
    for x in jax.tree.leaves(parts):
        arrays += [x.data, x.indices.astype(np.int64), x.indptr.astype(np.int64)] if sparse.issparse(x) else [x]
    return folder.digest(arrays)


def _manifests(path: StrPath | None) -> list[dict[str, Any]]:
    places = [] if path is None else [path, *_subfolders(path)]
    return list(filter(None, (folder.peek(place, KIND) for place in places)))


def _subfolders(path: StrPath) -> list[Path]:
    """Those of a sweep."""
    return [manifest.parent for manifest in Path(path).expanduser().glob(f"*/{KIND}.json")]


class Checkpoint(NamedTuple):
    """A folder, the settings of the run that may use it, and what that run has `saved` so far."""

    path: StrPath
    identity: dict[str, Any]
    schemas: Schemas
    saved: Any = None

    @classmethod
    def of(
        cls, path: StrPath, model: Model, schedule: Schedule, seen: Inputs, held: Inputs | None, start: Params
    ) -> "Checkpoint":
        folder.require_writable(path, KIND)
        description = describe(model)
        identity = {"model": description["class"], **description["settings"], "data": data_digest(seen, held)}
        identity["splines"] = identity["splines"] or None  # the curves that `fit` adds come after training
        identity["optimizer"] = "own" if schedule.learning_rate is None else "default"
        identity |= {name: schedule._asdict()[name] for name in ("batch_size", "seed", "monitor", "learning_rate")}
        identity["start"] = start and folder.digest(jax.tree.leaves(start))
        identity["by_steps"] = isinstance(seen.stream, Flow) or None
        checkpoint = cls(path, identity, seen.schemas)
        return checkpoint._opened(path) if folder.exists(path, KIND) else checkpoint

    def from_earlier_sweep(self, root: StrPath) -> "Checkpoint":
        """Other formats name their subfolders otherwise. The shortest run of these settings is part of any longer."""
        lengths = {
            place: len(manifest["contents"]["history"]["loss"])
            for place in _subfolders(root)
            if (manifest := folder.peek(place, KIND)).get("version", folder.FORMAT_VERSION) < folder.FORMAT_VERSION
            and not self._differences(migrations.identity(manifest["contents"]["identity"], self.identity))
        }
        return self._opened(min(lengths, key=lengths.__getitem__)) if lengths else self

    def _opened(self, path: StrPath) -> "Checkpoint":
        saved = migrations.checkpoint(folder.read(path, KIND), self.identity, len(self.schemas.views))
        if differences := self._differences(saved.contents["identity"]):
            raise self._another_run(", ".join(differences))
        return self._replace(saved=saved)

    def _differences(self, other: dict[str, Any]) -> list[str]:
        return [key for key in other | self.identity if self.identity.get(key) != other.get(key)]

    @property
    def transforms(self) -> Transforms:
        return trees.unpack(self.saved.contents["transforms"], self.saved.arrays)

    def save(self, run: Run, transforms: Transforms, feed: Feed) -> None:
        state, best, tally, history, steps = run.progress
        arrays = by_path({"state": state, "best": best}) | probe(run.model, state.params, self.schemas, transforms)
        contents = {
            "identity": self.identity,
            "earlier_defaults": self.saved.contents["earlier_defaults"] if self.saved else {},
            "linear_start": run.model.linear_start,
            "step_size": _step_size(run.schedule.optimizer, state.params),
            "transforms": trees.pack(transforms, "transforms", arrays),
            "best_score": float(tally.best_score),
            "level": float(tally.level),
            "waited": int(tally.waited),
            "history": history._asdict(),
            "place": feed.place(steps).stored() if isinstance(feed, Flowing) else None,
        }
        folder.write(self.path, KIND, contents, arrays)

    def resume(self, model: DeepModel, schedule: Schedule, data: TrainingData) -> Run:
        saved: Stored = self.saved
        model = model.replace(linear_start=saved.contents["linear_start"])
        shapes = data.shapes(model, schedule)
        wanted = by_path(template := {"state": shapes, "best": shapes.params})
        stored = {name: x.shape for name, x in saved.arrays.items() if name.startswith(("state/", "best/"))}
        if {name: x.shape for name, x in wanted.items()} != stored:
            raise self._another_run("optimizer or encoders")
        leaves = [saved.arrays[name].astype(x.dtype) for name, x in wanted.items()]
        restored = jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))
        params = restored["state"].params
        if not behaves_alike(model, params, self.schemas, self.transforms, saved.arrays):
            raise self._another_run("what the encoders compute, as with another activation")
        if not np.isclose(_step_size(schedule.optimizer, params), saved.contents["step_size"], 1e-3, 0):
            raise self._another_run("optimizer")
        history = History(**saved.contents["history"])
        history = history._replace(loss=tuple(history.loss), score=tuple(history.score))
        if (done := len(history.loss)) > schedule.epochs:
            raise InputError(
                f"the checkpoint in {self.path} has run {done} epochs; use epochs >= {done}, or another folder"
            )
        if (taken := int(restored["state"].step)) > (schedule.steps or taken):
            raise InputError(f"the checkpoint in {self.path} has run {taken} steps; use as many, or another folder")
        if isinstance(data.feed, Flowing):
            data.feed.seek(Place.restored(saved.contents["place"]), taken)
        if "rows" in saved.contents["earlier_defaults"] and schedule.min_gain is None:  # it stops as its release would
            steps = data.feed.rows.size // schedule.batch_size
            schedule = schedule._replace(patience=patience_for_any_gain(steps), min_gain=0.0)
        best_score = saved.contents["best_score"]
        since_best = done - history.best_epoch  # what earlier formats waited by
        tally = Tally(best_score, saved.contents.get("level", best_score), saved.contents.get("waited", since_best))
        progress = Progress(restored["state"], restored["best"], tally, history, taken)
        return Run(model, schedule, data.validation(model, schedule), progress)

    def _another_run(self, what: str) -> InputError:
        return InputError(
            f"the checkpoint in {self.path} is of another run: it differs in {what}; "
            "use the same data and settings, or another folder"
        )


def _step_size(optimizer: Optimizer, params: Params) -> float:
    """An optimiser is code, and cannot be compared. Its first step on a gradient of ones can."""
    return float(_first_step(optimizer, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), weights_of(params))))


@functools.partial(jax.jit, static_argnames="optimizer")
def _first_step(optimizer: Optimizer, ones: Params) -> jax.Array:
    def bowl(params: Params) -> jax.Array:
        return optax.tree.norm(params, squared=True) / 2

    return optax.tree.norm(propose(optimizer, ones, optimizer.init(ones), ones, bowl(ones), bowl)[0])
