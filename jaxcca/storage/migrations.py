"""From what earlier formats stored to format 4. Format 2 only added to format 1, and format 4 to format 3.

It works on manifests and array names alone, in the form of `trees.pack`, and so needs no change when a class does.
"""

import re
from typing import Any

import numpy as np

from jaxcca.storage.folder import Arrays, Stored

Node = Any
Settings = dict[str, Any]

# Both left out a setting that came after format 1, if it had the value that did what format 1 did.
_UNSAID: Settings = {"standardize": None, "tables": None, "sparse_dropout": 0.3, "contrast": None, "invariance": None}
_UNSAID |= {"adapt": None, "like_authors": False, "penalty": "absolute", "kernel": "local", "distinct": None}
_UNSAID |= {"tied": False, "cross_decoding": False}  # these came after format 2
# A checkpoint left these out if they were off.
_OFF = {"tables": False, "adapt": False, "invariance": 0.0, "distinct": False}
_HEAD_PARTS = ("scores", "other", "explained", "other_given", "direct")
_CHECKPOINT_NAMES = {r"^0/": "state/", r"^1/": "best/"}
_DEFAULT_OPTIMIZER_NAMES = {
    r"inner_state/(rest/)?0/0/": "inner_state/0/inner_state/0/",
    r"inner_state/(rest/)?1/(?=steps|average)": "inner_state/0/inner_state/3/",
    r"inner_state/squares/": "inner_state/1/inner_state/0/squares/sparse_tables/",
}


def model(stored: Stored) -> Stored:
    if stored.version >= 3:
        return stored
    contents, arrays = stored.contents, dict(stored.arrays)
    description, n_views = contents["model"], contents["views"]
    schemas = list(map(_schema, contents["inputs"]))
    maps = [{name: _affine(arrays, f"head/{view}/{name}") for name in _HEAD_PARTS} for view in range(n_views)]
    fields = {
        "correlations": _array(arrays, "correlations"),
        "ranks": contents["ranks"] and {"tuple": contents["ranks"]},
        "schemas": _per_input("Schemas", schemas, n_views),
        "transforms": _transforms(arrays, contents["fronts"], n_views),
        "curves": None,
        "heads": {"tuple": [_node("Head", **parts) for parts in maps]},
        "diagnostics": _diagnostics(arrays, contents),
    }
    settings = _said(description["settings"])
    settings["splines"] = settings.get("splines") or []  # `fit` added no curves of its own
    description = {"own": False} | description | {"settings": settings}
    return Stored(3, {"model": description, "fields": fields}, arrays)


def checkpoint(stored: Stored, current: dict[str, Any], n_views: int) -> Stored:
    """`current` is the identity of the run that would resume it."""
    if stored.version >= 3:
        return stored._replace(contents=stored.contents | {"earlier_defaults": earlier_defaults(stored._asdict())})
    contents, old, arrays = stored.contents, stored.contents["identity"], {}
    renames = _CHECKPOINT_NAMES | (_DEFAULT_OPTIMIZER_NAMES if old["optimizer"] == "default" else {})
    for name, array in stored.arrays.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name, count=1)
        if "whitening" in old and re.fullmatch(r"state/stats/[fgz]/mean", name):  # NOI keeps `Moments` now
            arrays[name.replace("mean", "weight")], array = np.ones((), array.dtype), array.ravel()
        arrays[name] = array
    changed = {
        "identity": identity(old, current),
        "earlier_defaults": earlier_defaults({"version": stored.version, "contents": contents}),
        "linear_start": "state/params/view0/linear" in arrays,
        "transforms": _transforms(arrays, contents["fronts"], n_views),
    }
    return Stored(3, contents | changed, arrays)


def identity(old: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    said = {name: value for name, value in _said(old).items() if name in old or name in current}
    said |= {name: current[name] for name in _OFF if name in current and not current[name] and not said[name]}
    if "vocabularies" in old and "vocabularies" in current:  # ImagePivot settled these later, from the same data
        said |= {name: current[name] for name in ("vocabularies", "linear_start")}
    return said


def earlier_defaults(manifest: dict[str, Any]) -> dict[str, list[Any]]:
    """For each setting of a checkpoint whose default has changed since it began: today's, and the run's."""
    contents = manifest.get("contents", {})
    version = manifest.get("version", 4) if "identity" in contents else 4
    rows = {"rows": [4, 3]} if version < 4 else {}  # which of them are held out, left out and paired afresh
    if version >= 3:
        return contents.get("earlier_defaults", {}) | rows
    old = contents["identity"]
    changes: Settings = {name: [None, off] for name, off in _OFF.items() if not old.get(name)}
    changes |= rows | {"dependence": [None, "independent"], "splines": [None, []]}
    if "decorrelation" in old and "penalty" not in old:
        changes["penalty"] = ["squared", "absolute"]
    if "vocabularies" in old and "like_authors" not in old:
        changes["like_authors"] = [False, True]
    if old.get("hidden") == [500] * 3:  # `published`
        changes["hidden"] = [["input"] * 3, [500] * 3]
        changes |= {"like_authors": [True, False]} if "variant" in old and "like_authors" not in old else {}
    return changes


def captioner(stored: Stored) -> Stored:
    contents, arrays = stored.contents, stored.arrays
    unsaid: dict[str, Any] = {"epochs": 0, "consensus": 0.0, "symmetric": False}
    unsaid |= {"splice_cost": 0.0, "prior": 0.0, "proposal": "published"}
    unsaid |= {"shortfall_cost": 0.0, "length_cost": 0.0}
    settings = unsaid | contents["settings"]
    if stored.version >= 3:
        return stored._replace(contents=contents | {"settings": settings})
    layers = {name: _affine(arrays, name) for name in ("hidden", "output")}
    parts = [
        _schema(contents["input"]),
        _node("Affine", **{name: _array(arrays, name) for name in ("mean", "weights", "offset")}),
        _array(arrays, "vectors"),
        _node("Consensus", **layers) if settings["epochs"] else None,
    ]
    return Stored(3, {"swapped": []} | contents | {"settings": settings, "parts": {"tuple": parts}}, arrays)


def _said(settings: dict[str, Any]) -> dict[str, Any]:
    """With those that were left out. A model ignores any that it does not have."""
    return _UNSAID | {"like_authors": "vocabularies" in settings} | settings


def _node(name: str, /, **fields: Node) -> Node:
    return {"class": name, "fields": fields}


def _array(arrays: Arrays, name: str) -> Node:
    return {"array": name} if name in arrays else None


def _affine(arrays: Arrays, prefix: str) -> Node:
    parts = {name: {"array": f"{prefix}/{name}"} for name in ("mean", "weights", "offset")}
    return _node("Affine", **parts) if f"{prefix}/weights" in arrays else None


def _per_input(name: str, nodes: list[Node], n_views: int) -> Node:
    return _node(name, views={"tuple": nodes[:n_views]}, given=nodes[n_views] if len(nodes) > n_views else None)


def _schema(entry: dict[str, Any]) -> Node:
    blocks = entry["vocabulary"] and {"tuple": [_node("Block", **block) for block in entry["vocabulary"]]}
    return _node("Schema", **entry | {"vocabulary": blocks, "shape": entry.get("shape") and {"tuple": entry["shape"]}})


def _transforms(arrays: Arrays, fronts: list[Any], n_views: int) -> Node:
    steps = [_steps(arrays, f"front/{i}", front) if front else [] for i, front in enumerate(fronts)]
    return _per_input("PerInput", [_node("Transform", steps={"tuple": each}) for each in steps], n_views)


def _steps(arrays: Arrays, prefix: str, front: dict[str, Any]) -> list[Node]:
    """A "front" was one record with every kind of step, each optional, in this order."""
    if f"{prefix}/mean" not in arrays:
        return [_node("Scale", factors=_array(arrays, f"{prefix}/weights"))]
    steps = [_affine(arrays, prefix)]
    if f"{prefix}/bounds" in arrays:
        arrays[f"{prefix}/low"], arrays[f"{prefix}/high"] = arrays[f"{prefix}/bounds"]
        steps.insert(0, _node("Clip", low=_array(arrays, f"{prefix}/low"), high=_array(arrays, f"{prefix}/high")))
    if front["gain"] is not None:
        steps.append(_node("Saturate", gain=front["gain"]))
    if "longest" in front:
        steps.append(_node("Rescale", length=front["longest"], shortest=front["longest"]))
    if "radius" in front:
        steps.append(_node("Rescale", length=front["radius"], shortest=1e-3))
    if terms := front.get("terms"):
        steps.append(_terms(arrays, f"{prefix}/terms", terms["kept"], terms["factors"]))
    if kernel := front.get("kernel"):
        points, values = _array(arrays, f"{prefix}/points"), _array(arrays, f"{prefix}/values")
        steps.append(_node("Expansion", points=points, values=values, **kernel))
    return steps


def _terms(arrays: Arrays, prefix: str, kept: list[int], sizes: list[int]) -> Node:
    def factor(name: str) -> Node:
        knots, bends = _array(arrays, f"{name}/spline/knots"), _array(arrays, f"{name}/spline/bends")
        weights, offset = _array(arrays, f"{name}/weights"), _array(arrays, f"{name}/offset")
        return _node(
            "Factor", weights=weights, offset=offset, spline=knots and _node("Spline", knots=knots, bends=bends)
        )

    terms = [{"tuple": [factor(f"{prefix}/terms/{i}/{j}") for j in range(size)]} for i, size in enumerate(sizes)]
    values = [_array(arrays, f"{prefix}/values/{i}") for i in range(len(sizes))]
    mean = _array(arrays, f"{prefix}/mean")
    return _node("Terms", kept={"tuple": kept}, terms={"tuple": terms}, values={"tuple": values}, mean=mean)


def _diagnostics(arrays: Arrays, contents: dict[str, Any]) -> Node:
    structure = {name: _array(arrays, f"structure/{name}") for name in ("scores", "spectrum", "sizes")}
    for name in ("standardized", "loadings", "cross_loadings", "selected"):
        each = [_array(arrays, f"structure/{view}/{name}") for view in range(contents["views"])]
        structure[name] = each[0] and {"tuple": each}
    evidence = None
    if "structure/evidence/leak" in arrays:
        names = ["leak", "leak_given", "sure", "correlation", "surviving", "p"]
        evidence = _node("Evidence", **{name: _array(arrays, f"structure/evidence/{name}") for name in names})
        evidence["fields"] |= {} if arrays["structure/evidence/held"] else {"p": None}
    epochs, fallback = None, None
    if history := contents["history"]:
        arrays |= {f"history/{name}": np.array(values, float) for name, values in history.items()}
        epochs = {"tuple": [_array(arrays, f"history/{name}") for name in ("loss", "score", "best_epoch")]}
        head = arrays["head/0/scores/weights"]
        # Only the closed form was canonical already, so that its head was a rotation.
        if contents["model"]["settings"].get("adapt") and np.allclose(head.T @ head, np.eye(head.shape[1])):
            fallback = "networks did no better on the held-out rows" if history["loss"] else "the rows were too few"
    is_free = bool(contents["model"]["settings"].get("invariance"))
    parts = {"evidence": evidence, "epochs": epochs, "fallback": fallback, "is_free": is_free}
    return _node("Diagnostics", structure=_node("Structure", **structure), **parts)
