"""All that jaxcca knows about formats 1 to 3, which earlier releases wrote. No file is ever changed.

`model`, `state`, `captioner` and `checkpoint` convert what `folder.read` returns to today's format. They write the JSON
nodes of `trees`, and so need no change when a class moves. `earlier_run` lets a run that an earlier release began go on
with that release's defaults.

Format 2 only added to format 1. Format 4 added to format 3, and changed how a training state is described.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca._core.model import M
from jaxcca._core.types import StrPath
from jaxcca.data.inputs import Inputs
from jaxcca.data.tables.screening import joint_patterns, patterns
from jaxcca.fitting.planning import Recipe, plan, split_by
from jaxcca.inference.dependence import Dependence
from jaxcca.storage import folder
from jaxcca.storage.fingerprints import data_digest, describe
from jaxcca.storage.folder import Arrays, Json, Stored
from jaxcca.storage.trees import Node
from jaxcca.train.optimizer import Options, Schedule, patience_for_any_gain

# Formats 1 and 2 do not mention a setting that had these values, which do what format 1 did.
_OMITTED_SETTINGS: Json = {
    "standardize": None,
    "tables": None,
    "sparse_dropout": 0.3,
    "contrast": None,
    "invariance": None,
    "adapt": None,
    "penalty": "absolute",
    "kernel": "local",
    "distinct": None,
    "tied": False,
    "cross_decoding": False,
}
# Their checkpoints also left out these settings if they were off.
_OFF = {"tables": False, "adapt": False, "invariance": 0.0, "distinct": False}
# A captioner that does not mention one of these settings was trained before it existed, and so with it off.
_OMITTED_CAPTION_SETTINGS: Json = {
    "epochs": 0,
    "consensus": 0.0,
    "symmetric": False,
    "splice_cost": 0.0,
    "prior": 0.0,
    "proposal": "published",
    "shortfall_cost": 0.0,
    "length_cost": 0.0,
}
# Patterns in the names of a checkpoint's arrays in formats 1 and 2, and what they are called now.
_CHECKPOINT_RENAMES = {r"^0/": "state/", r"^1/": "best/"}
_DEFAULT_OPTIMIZER_RENAMES = {
    r"inner_state/(rest/)?0/0/": "inner_state/0/inner_state/0/",
    r"inner_state/(rest/)?1/(?=steps|average)": "inner_state/0/inner_state/3/",
    r"inner_state/squares/": "inner_state/1/inner_state/0/squares/sparse_tables/",
}
_PUBLISHED_HIDDEN = [500, 500, 500]  # the layers of `DPCCA.published` in formats 1 and 2
_LONGEST_RUN = 396  # of consecutive rows that format 3 held out together
_FEWEST_RUNS = 8  # into which format 3 cut a series


# Models, states and captioners.


def model(stored: Stored) -> Stored:
    """Return a saved model in today's format."""
    version, contents, arrays = stored
    if version >= 3:
        return stored
    n_views = contents["views"]
    heads = []
    for view in range(n_views):
        parts = ("scores", "other", "explained", "other_given", "direct")
        heads.append(_node("Head", **{part: _affine(arrays, f"head/{view}/{part}") for part in parts}))
    fields = {
        "correlations": _array(arrays, "correlations"),
        "ranks": _tuple(contents["ranks"]),
        "schemas": _per_input("Schemas", [_schema(entry) for entry in contents["inputs"]], n_views),
        "transforms": _transforms(arrays, contents["fronts"], n_views),
        "curves": None,
        "heads": {"tuple": heads},
        "diagnostics": _diagnostics(arrays, contents),
    }
    settings = _with_omitted(contents["model"]["settings"])
    if not settings.get("splines"):
        settings["splines"] = []  # `fit` added no curves of its own
    description = {"own": False} | contents["model"] | {"settings": settings}
    return Stored(version, {"model": description, "fields": fields}, arrays)


def state(stored: Stored, classes: dict[str, Any]) -> Stored:
    """Return a saved training state in today's format. `classes` has the named tuples that it may hold, by name.

    Format 3 listed the leaves in order, under names such as ".params['view0']", and described their structure apart.
    """
    if "leaves" not in stored.contents:
        return stored
    arrays = {}
    key_types = {}
    for leaf in stored.contents["leaves"]:
        keys = re.findall(r"\.(\w+)|\['(.*?)'\]|\[(?:<flat index )?(.*?)>?\]", leaf["name"])
        name = "/".join(["state", *map("".join, keys)])
        arrays[name] = stored.arrays[leaf["name"]]
        if leaf["key"]:
            key_types[name] = leaf["key"]

    def convert(node: list[Any], path: str) -> Node:
        match node:
            case ["none"]:
                return None
            case ["leaf"]:
                return {"array": path}
            case ["dict", items]:
                return {"items": [[key, convert(part, f"{path}/{key}")] for key, part in items]}
            case ["tuple" | "list" as kind, parts]:
                return {kind: [convert(part, f"{path}/{i}") for i, part in enumerate(parts)]}
        _, parts, _module, name = node
        fields = zip(classes[name]._fields, parts, strict=True)
        return _node(name, **{field: convert(part, f"{path}/{field}") for field, part in fields})

    structure = None
    if stored.contents["structure"]:
        with contextlib.suppress(KeyError):  # a class is gone, but a template can still stand in for it
            structure = convert(stored.contents["structure"], "state")
    return Stored(stored.version, {"structure": structure, "keys": key_types}, arrays)


def captioner(stored: Stored) -> Stored:
    """Return a saved captioner in today's format."""
    version, contents, arrays = stored
    settings = _OMITTED_CAPTION_SETTINGS | contents["settings"]
    contents = {"swapped": [], "lengths": None} | contents | {"settings": settings}
    if version < 3:
        projection = _node("Affine", **{name: _array(arrays, name) for name in ("mean", "weights", "offset")})
        network = None
        if settings["epochs"]:
            network = _node("Consensus", hidden=_affine(arrays, "hidden"), output=_affine(arrays, "output"))
        contents["parts"] = {"tuple": [_schema(contents["input"]), projection, _array(arrays, "vectors"), network]}
    return Stored(version, contents, arrays)


def _with_omitted(settings: Json) -> Json:
    """Return a model's settings with those that formats 1 and 2 left out. A model ignores any that it does not have."""
    is_image_pivot = "vocabularies" in settings
    return _OMITTED_SETTINGS | {"like_authors": is_image_pivot} | settings


def _node(name: str, /, **fields: Node) -> Node:
    return {"class": name, "fields": fields}


def _tuple(items: list[Node] | None) -> Node:
    return {"tuple": items} if items else items


def _array(arrays: Arrays, name: str) -> Node:
    return {"array": name} if name in arrays else None


def _affine(arrays: Arrays, prefix: str) -> Node:
    if f"{prefix}/weights" not in arrays:
        return None
    return _node("Affine", **{name: {"array": f"{prefix}/{name}"} for name in ("mean", "weights", "offset")})


def _per_input(name: str, nodes: list[Node], n_views: int) -> Node:
    """Return a node with a part for each view, and one for Z if there are more nodes than views."""
    given = nodes[n_views] if len(nodes) > n_views else None
    return _node(name, views={"tuple": nodes[:n_views]}, given=given)


def _schema(entry: Json) -> Node:
    """Return the node of a `Schema`, from its entry in an old manifest."""
    fields = entry | {"shape": _tuple(entry.get("shape"))}
    if entry["vocabulary"]:
        fields["vocabulary"] = {"tuple": [_node("Block", **block) for block in entry["vocabulary"]]}
    return _node("Schema", **fields)


def _transforms(arrays: Arrays, fronts: list[Json | None], n_views: int) -> Node:
    """Return the node of every input's transform. Formats 1 and 2 called a transform a "front"."""
    transforms = []
    for i, front in enumerate(fronts):
        steps = _steps(arrays, f"front/{i}", front) if front else []
        transforms.append(_node("Transform", steps={"tuple": steps}))
    return _per_input("PerInput", transforms, n_views)


def _steps(arrays: Arrays, prefix: str, front: Json) -> list[Node]:
    """Return the steps of a front, which was one record with every kind of step, each optional, in this order."""
    if f"{prefix}/mean" not in arrays:
        return [_node("Scale", factors=_array(arrays, f"{prefix}/weights"))]
    steps = []
    if f"{prefix}/bounds" in arrays:
        arrays[f"{prefix}/low"], arrays[f"{prefix}/high"] = arrays[f"{prefix}/bounds"]
        steps.append(_node("Clip", low=_array(arrays, f"{prefix}/low"), high=_array(arrays, f"{prefix}/high")))
    steps.append(_affine(arrays, prefix))
    if front["gain"] is not None:
        steps.append(_node("Saturate", gain=front["gain"]))
    if "longest" in front:
        steps.append(_node("Rescale", length=front["longest"], shortest=front["longest"]))
    if "radius" in front:
        steps.append(_node("Rescale", length=front["radius"], shortest=1e-3))  # a constant of those releases
    if front.get("terms"):
        steps.append(_terms(arrays, f"{prefix}/terms", front["terms"]))
    if front.get("kernel"):
        parts = {name: _array(arrays, f"{prefix}/{name}") for name in ("points", "values")}
        steps.append(_node("Expansion", **parts, **front["kernel"]))
    return steps


def _terms(arrays: Arrays, prefix: str, entry: Json) -> Node:
    """Return the node of the terms of Z. The entry has the number of factors in each term."""
    terms = []
    values = []
    for i, n_factors in enumerate(entry["factors"]):
        terms.append({"tuple": [_factor(arrays, f"{prefix}/terms/{i}/{j}") for j in range(n_factors)]})
        values.append(_array(arrays, f"{prefix}/values/{i}"))
    mean = _array(arrays, f"{prefix}/mean")
    return _node("Terms", kept={"tuple": entry["kept"]}, terms={"tuple": terms}, values={"tuple": values}, mean=mean)


def _factor(arrays: Arrays, prefix: str) -> Node:
    """Return the node of a `Factor`, from the arrays that an old format kept under this prefix."""
    fields = {name: _array(arrays, f"{prefix}/{name}") for name in ("weights", "offset")}
    if f"{prefix}/spline/knots" in arrays:
        spline = {name: _array(arrays, f"{prefix}/spline/{name}") for name in ("knots", "bends")}
        fields["spline"] = _node("Spline", **spline)
    return _node("Factor", **fields)


def _diagnostics(arrays: Arrays, contents: Json) -> Node:
    """Return the node of a model's diagnostics, which formats 1 and 2 kept in several places."""
    settings = contents["model"]["settings"]
    structure = {name: _array(arrays, f"structure/{name}") for name in ("scores", "spectrum", "sizes")}
    for name in ("standardized", "loadings", "cross_loadings", "selected"):
        by_view = [_array(arrays, f"structure/{view}/{name}") for view in range(contents["views"])]
        structure[name] = {"tuple": by_view} if by_view[0] else None
    fields = {"structure": _node("Structure", **structure), "is_free": bool(settings.get("invariance"))}

    if "structure/evidence/leak" in arrays:
        names = ("leak", "leak_given", "sure", "correlation", "surviving", "p")
        evidence = {name: _array(arrays, f"structure/evidence/{name}") for name in names}
        if not arrays["structure/evidence/held"]:
            evidence["p"] = None
        fields["evidence"] = _node("Evidence", **evidence)

    history = contents["history"]
    if history:
        arrays |= {f"history/{name}": np.array(values, float) for name, values in history.items()}
        fields["epochs"] = {"tuple": [_array(arrays, f"history/{name}") for name in ("loss", "score", "best_epoch")]}
        head = arrays["head/0/scores/weights"]
        # Only the closed form was canonical already, so that its head was a rotation.
        if settings.get("adapt") and np.allclose(head.T @ head, np.eye(head.shape[1])):
            was_trained = bool(history["loss"])
            fields["fallback"] = (
                "networks did no better on the held-out rows" if was_trained else "the rows were too few"
            )
    return _node("Diagnostics", **fields)


# Checkpoints.


def checkpoint(stored: Stored, identity: Json, n_views: int) -> Stored:
    """Return a checkpoint in today's format. `identity` is that of the run that would resume it."""
    version, contents, arrays = stored
    # Earlier formats counted their patience from the best epoch.
    epochs_since_best = len(contents["history"]["loss"]) - contents["history"]["best_epoch"]
    converted = {"level": contents["best_score"], "waited": epochs_since_best} | contents
    converted["earlier_defaults"] = _changed_defaults(version, contents)
    if version < 3:
        arrays = _renamed_arrays(arrays, contents["identity"])
        converted["identity"] = _converted_identity(contents["identity"], identity)
        converted["linear_start"] = "state/params/view0/linear" in arrays
        converted["transforms"] = _transforms(arrays, contents["fronts"], n_views)
    return Stored(version, converted, arrays)


def _renamed_arrays(arrays: Arrays, identity: Json) -> Arrays:
    """Return the arrays of a checkpoint of format 1 or 2, under their paths in today's state."""
    renames = dict(_CHECKPOINT_RENAMES)
    if identity["optimizer"] == "default":
        renames |= _DEFAULT_OPTIMIZER_RENAMES
    is_noi = "whitening" in identity
    renamed = {}
    for name, array in arrays.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name, count=1)
        if is_noi and re.fullmatch(r"state/stats/[fgz]/mean", name):  # it keeps `Moments` now, which have a weight
            renamed[name.replace("mean", "weight")] = np.ones((), array.dtype)
            array = array.ravel()
        renamed[name] = array
    return renamed


def _converted_identity(old: Json, current: Json) -> Json:
    """Return an old checkpoint's identity, in a form that equals the current one if they are the same run."""
    converted = {name: value for name, value in _with_omitted(old).items() if name in old or name in current}
    for name in _OFF:  # None and False were the same
        if name in current and not current[name] and not converted[name]:
            converted[name] = current[name]
    if "vocabularies" in old and "vocabularies" in current:  # ImagePivot settled these later, from the same data
        converted |= {name: current[name] for name in ("vocabularies", "linear_start")}
    return converted


def differing_settings(saved: Json, current: Json) -> list[str]:
    """Return the keys in which two identities differ. A key that one format lacks counts as None."""
    return [key for key in saved | current if saved.get(key) != current.get(key)]


def _changed_defaults(version: int, contents: Json) -> dict[str, list[Any]]:
    """Return [today's value, the run's value] for each default that has changed since a checkpoint's run began.

    A run that is resumed saves this with its later checkpoints. Two keys are not settings of a model: "rows" marks a
    run that began in format 3 or before, and "dependence" one that began in format 1 or 2.
    """
    changes = dict(contents.get("earlier_defaults", {}))
    if version < 4:
        changes["rows"] = [4, 3]
    if version >= 3:
        return changes
    identity = contents["identity"]
    changes |= {name: [None, off] for name, off in _OFF.items() if not identity.get(name)}
    changes |= {"dependence": [None, "independent"], "splines": [None, []]}
    if "decorrelation" in identity and "penalty" not in identity:  # DCCASDL
        changes["penalty"] = ["squared", "absolute"]
    if "vocabularies" in identity and "like_authors" not in identity:  # ImagePivot
        changes["like_authors"] = [False, True]
    if identity.get("hidden") == _PUBLISHED_HIDDEN:
        changes["hidden"] = [["input"] * len(_PUBLISHED_HIDDEN), _PUBLISHED_HIDDEN]
        if "variant" in identity and "like_authors" not in identity:  # DPCCA
            changes["like_authors"] = [True, False]
    return changes


def schedule_as_begun(schedule: Schedule, contents: Json, n_rows: int) -> Schedule:
    """Return the schedule for resuming a checkpoint. Up to format 3, any gain in the score renewed the patience."""
    if "rows" not in contents["earlier_defaults"] or schedule.min_gain is not None:
        return schedule
    return schedule._replace(patience=patience_for_any_gain(n_rows // schedule.batch_size), min_gain=0.0)


def model_as_begun(model: M, saved: Stored) -> M:
    """Return the model for resuming a checkpoint, with format 3's default ρ where today's may be lower.

    That ρ averaged over 8 rows for each component and 2 for each regressor, and for a partial model was at least 0.75.
    """
    identity = saved.contents["identity"]
    has_default_rho = "rho" in identity and identity["rho"] is None
    has_changed = model.needs_given and identity.get("variant") != "predictive"
    if "rows" not in saved.contents["earlier_defaults"] or not has_default_rho or not has_changed:
        return model
    n_regressors = len(saved.arrays.get("state/stats/cross", ()))
    batches = (8 * model.n_components + 2 * n_regressors) / identity["batch_size"]
    return model.replace(rho=max((batches - 1) / (batches + 1), 0.75))


def run_in_earlier_sweep(root: StrPath, identity: Json) -> Path | None:
    """Return the subfolder of an earlier release's sweep that has a run of this identity, if any has.

    Each format names its subfolders differently. Of several runs the shortest is taken, since it is part of the others.
    """
    epochs_run = {}
    for subfolder in _sweep_subfolders(root):
        manifest = folder.peek(subfolder, "checkpoint")
        if manifest.get("version", folder.FORMAT_VERSION) < folder.FORMAT_VERSION:
            contents = manifest["contents"]
            if not differing_settings(_converted_identity(contents["identity"], identity), identity):
                epochs_run[subfolder] = len(contents["history"]["loss"])
    return min(epochs_run, key=epochs_run.__getitem__, default=None)


def _sweep_subfolders(root: StrPath) -> list[Path]:
    return [manifest.parent for manifest in Path(root).expanduser().glob("*/checkpoint.json")]


# Runs that an earlier release began.


class EarlierRun(NamedTuple):
    """What a run or a sweep that an earlier release began must keep, so that it ends as it would have then.

    Each method takes an argument of `fit` or `sweep`, and returns it with that release's defaults.
    """

    identities: list[Json]  # of the checkpoints that began in format 3 or before
    defaults: dict[str, list[Any]]  # from `_changed_defaults`: those that all the folder's checkpoints share
    is_before_format_3: bool

    def model(self, model: M) -> M:
        """Return the model with the run's value for each setting that has been left at a default that has changed."""
        settings = describe(model)["settings"]
        changes = {}
        for name, (today, then) in self.defaults.items():
            if name in settings and settings[name] == today:
                changes[name] = then
        return model.replace(**changes)

    def options(self, options: Options) -> Options:
        """Return the options with the run's batch size and learning rate, where the user has left those out."""
        names = ["batch_size"]
        if options.optimizer is None:
            names.append("learning_rate")
        for name in names:
            values = {identity[name] for identity in self.identities}
            if getattr(options, name) is None and len(values) == 1:
                options = dataclasses.replace(options, **{name: values.pop()})
        return options

    def source(self, source: Any) -> Any:
        """Return the rows, to be read as they were then: with pairs shuffled within groups, and rare words kept."""
        source = source._replace(shuffles_pairs=True, keeps_rare=True)
        if self.is_before_format_3:  # those formats had no lexicon, and never took rows for a series
            source = source._replace(dependence=source.dependence or "independent", finds_words=False)
        return source

    def recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the rows that the run held out.

        A checkpoint has only a digest of those, so this tries each way in which format 3 chose them.
        """
        digests = {identity["data"] for identity in self.identities}
        inputs, seen, held, _ = recipe.split
        if held is None or seen is inputs or data_digest(seen, held) in digests:
            return recipe
        for units in _earlier_units(inputs):
            with contextlib.suppress(InputError):
                split = split_by(recipe.model, inputs, recipe.options, Dependence(inputs.rows.size, units))
                if data_digest(split.seen, split.held) in digests:
                    return plan(recipe.model, inputs, recipe.options, recipe.start, split)
        return recipe


def earlier_run(path: StrPath) -> EarlierRun | None:
    """Return what to keep of the run or the sweep in a folder, or None unless an earlier release began it."""
    identities = []
    all_changes = []
    for location in [path, *_sweep_subfolders(path)]:
        manifest = folder.peek(location, "checkpoint")
        contents = manifest.get("contents", {})
        if "identity" not in contents:  # there is none, or it is damaged and opening it will say so
            continue
        changes = _changed_defaults(manifest.get("version", folder.FORMAT_VERSION), contents)
        all_changes.append(changes)
        if "rows" in changes:
            identities.append(contents["identity"])
    if not identities:
        return None
    shared = {name: values for name, values in all_changes[0].items() if all(name in other for other in all_changes)}
    return EarlierRun(identities, shared, any("dependence" in changes for changes in all_changes))


def _earlier_units(inputs: Inputs) -> Iterator[np.ndarray | None]:
    """Yield each way in which format 3 grouped rows to hold them out: singly, as stated, as copies, or in runs."""
    yield None
    yield inputs.units
    if inputs.is_dense:
        n_rows = inputs.rows.size
        yield joint_patterns(*map(patterns, inputs.rows.views[:2]))
        longest = min(max(n_rows // _FEWEST_RUNS, 2), _LONGEST_RUN)
        for length in range(2, longest + 1):
            yield np.arange(n_rows) // length
