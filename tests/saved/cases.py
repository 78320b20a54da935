"""The calls behind the folders in `v1/`. They use public names only, so any release can run them.

To record a new release, run `python -m tests.saved.cases FOLDER` with it. Never rewrite an older release's folders.
"""

import inspect
import json
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import optax
import pandas as pd

import jaxcca
from jaxcca import BCN, CCA, DCCA, DCCAE, DCCAEY, DCCANOI, DCCASDL, DPCCA, GCCA, PCCA, PPCCA, ImagePivot, OnlineDPCCA


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(nn.Dense(4)(x))))


def tables():
    """Sines, since a random generator may change between versions of NumPy."""
    waves = np.sin(np.arange(1, 97)[:, None] ** 2 * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31]))
    signal, z = waves[:, :2], waves[:, 2:4]
    x = np.c_[signal + 0.5 * z, z] + 0.4 * waves[:, 4:8]
    return 3 * x + 10, np.c_[signal - 0.5 * z, z[:, 0]] + 0.4 * waves[:, 8:], z


X, Y, Z = tables()
WORDS = [
    [" ".join(words[(i * i + i // k) % 7] for k in (1, 2, 5)) for i in range(96)] for words in ("abcdefg", "mnopqrs")
]
LABELS = pd.DataFrame({"site": np.where(Z[:, 0] > 0, "north", "south"), "age": Z[:, 1]})
GAPPY = np.where(np.arange(96)[:, None] % 5 == 4, np.nan, Z)
SMALL, BRIEF = {"hidden": (4,)}, {"epochs": 2, "batch_size": 32}

# The model, its views, Z, and the options of `fit`.
MODELS = {
    "cca": (CCA(2), (X, Y), None, {}),
    "cca-wide": (CCA(2, 0.5), (np.hstack([np.sin(k * X) for k in range(1, 26)]), Y), None, {}),
    "pcca-labels": (PCCA(2), (pd.DataFrame(X, columns=list("abcd")), Y), LABELS, {}),
    "pls": (jaxcca.PLS(2), (X, Y), None, {}),
    "sparse-cca": (jaxcca.SparseCCA(2, 0.7), (X, Y), None, {}),
    "gcca": (GCCA(2, weights=(1, 2, 1)), (X, Y, GAPPY), None, {}),
    "ncca": (jaxcca.NCCA(2), (X, Y), None, {}),
    "ppcca": (PPCCA(2), (X, Y), Z, {}),
    "ppcca-bayes": (PPCCA(3, bayesian=True), (X, Y), Z, {}),
    "bcn": (BCN(2, **SMALL), (X, Y), Z, BRIEF),
    "dcca": (DCCA(2, **SMALL), (X, Y), None, BRIEF),
    "dcca-ey": (DCCAEY(2, **SMALL), (X, Y, Z), None, BRIEF),
    "dcca-noi": (DCCANOI(2, **SMALL), (X, Y), None, BRIEF),
    "dcca-noi-text": (DCCANOI(2, **SMALL), WORDS, None, BRIEF),
    "dcca-sdl": (DCCASDL(2, **SMALL), (X, Y), None, BRIEF),
    "dccae": (DCCAE(2, **SMALL), (X, Y), None, BRIEF),
    "dpcca-a": (DPCCA(2, variant="a", **SMALL), (X, Y), Z, BRIEF),
    "dpcca-b": (DPCCA(2, variant="b", linear_start=True, **SMALL), (X, Y), Z, BRIEF),
    "dpcca-online": (OnlineDPCCA(2, **SMALL), (X, Y), Z, BRIEF),
    "img-pivot": (ImagePivot(2, width=4), WORDS, Z, BRIEF),
    "img-pivot-asym": (ImagePivot(2, similarity="order", **SMALL), (X, Y), None, BRIEF),
    "own-encoders": (DPCCA(2, encoders=(Own(), Own()), given_encoder=Own()), (X, Y), Z, BRIEF),
}
# Each was stopped after 2 epochs of 4.
CHECKPOINTS = {
    "dpcca": (DPCCA(2, **SMALL), (X, Y), Z, {"validation": 0.25}),
    "dcca-noi": (DCCANOI(2, **SMALL), (X, Y), None, {"optimizer": optax.adam(1e-2)}),
    "own-encoders": (DCCANOI(2, encoders=(Own(), Own())), (X, Y), None, {"validation": 0.25}),
}
SWEEP = {"grid": {"learning_rate": [1e-3, 1e-2]}, "validation": 0.25, **BRIEF}


def results(fitted, views, given):
    """What a user can ask of a model, on its first rows."""
    rows, z = views[0][:4], given[:4] if fitted.model.needs_given else None
    found = {"correlations": fitted.correlations, "scores": fitted.transform(rows), "vectors": fitted.embed(rows)}
    found |= {"given": fitted.transform(rows, 0, z), "predicted": fitted.predict(rows, 0, z, to=fitted.n_views - 1)}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def train(name, epochs, folder):
    model, views, given, options = CHECKPOINTS[name]
    fitted = jaxcca.fit(model, views, given, epochs=epochs, batch_size=24, checkpoint=folder, **options)
    return results(fitted, views, given) | {"loss": fitted.history.loss, "validation": fitted.history.score}


def sweep(folder):
    return jaxcca.sweep(DCCANOI(2, linear_start=False, **SMALL), (X, Y), checkpoint=folder, **SWEEP)


def captions(captioner):
    found = captioner.search(jaxcca.scenes.synthetic(4, seed=1).scenes)
    return {"captions": found.captions, "scores": found.scores}


def interface(owner=jaxcca, prefix="jaxcca"):
    """Every public name, with its parameters in order; * marks one that is keyword-only, and = one with a default."""
    found = {}
    for name in owner.__all__ if inspect.ismodule(owner) else [n for n in dir(owner) if not n.startswith("_")]:
        value, path = inspect.getattr_static(owner, name, None) or getattr(owner, name), f"{prefix}.{name}"
        value, found[path] = getattr(value, "__func__", value), []
        ours = (getattr(value, "__module__", None) or "").startswith("jaxcca")
        if ours and callable(value) and not (inspect.isclass(value) and issubclass(value, BaseException)):
            found[path] = [
                "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
                for p in inspect.signature(value).parameters.values()
                if not p.name.startswith("_")
            ]
        if inspect.ismodule(value) or (ours and inspect.isclass(value) and inspect.ismodule(owner)):
            found |= interface(value, path)
    return found


def main(root):
    def record(name, expected):
        (root / name / "expected.json").write_text(json.dumps(expected), encoding="utf-8")

    for name, (model, views, given, options) in MODELS.items():
        jaxcca.save(root / "models" / name, fitted := jaxcca.fit(model, views, given, **options))
        record(f"models/{name}", results(fitted, views, given))
    for name in CHECKPOINTS:
        train(name, 2, root / "checkpoints" / name)
        record(f"checkpoints/{name}", train(name, 4, None))
    record("sweep", sweep(root / "sweep").table["score"].tolist())
    settings = jaxcca.caption.Settings(n_components=8, max_phrase=2, history=0, cooling=0.9)
    jaxcca.caption.save(root / "scenes", captioner := jaxcca.caption.train(*jaxcca.scenes.synthetic(40), settings))
    record("scenes", captions(captioner))
    lines = (f"{name}({', '.join(parameters)})\n" for name, parameters in interface().items())
    (root / "interface.txt").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
