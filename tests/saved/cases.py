"""The calls behind `v1/`, `v2/` and the archives in `v3/`. They use public names only, so a later release can run them.

To record a new release, run `python -m tests.saved.cases FOLDER` with it. Never rewrite an older release's folders.
"""

import json
import sys
import warnings
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd

import jaxcca
from jaxcca import BCN, CCA, DCCA, DCCAE, DCCAEY, DCCANOI, DCCASDL, DPCCA, GCCA, PCCA, PPCCA, ImagePivot, OnlineDPCCA


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(nn.Dense(4)(x))))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x)))


def tables(rows=96):
    """Sines, since a random generator may change between versions of NumPy."""
    waves = np.sin(np.arange(1, rows + 1)[:, None] ** 2 * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31]))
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

# Format 2 added these.
LONG_X, LONG_Y, LONG_Z = tables(600)
CURVED = LONG_X + 4 * np.cos(3 * LONG_Z[:, :1]), LONG_Y + np.cos(3 * LONG_Z[:, :1])
WAVES = np.sin(np.arange(1, 601)[:, None] ** 2 * np.sqrt(np.arange(37, 69) + 0.5))
SIZED = [
    np.exp(2 * WAVES[:, side, None]) * (WAVES[:, :16] + 0.3 * np.roll(WAVES, side, 0)[:, 16:]) for side in (20, 21)
]
ALONG_Z = [LONG_Z[:, :1] + WAVES[:, :1] + 0.1 * WAVES[:, side : side + 2] * [1, 9] for side in (1, 3)]
BLOCKS = {"x": X, "y": Y, "site": LABELS["site"].astype("category")}
IMAGES = X.reshape(96, 2, 2), Y
MODELS_2 = MODELS | {
    "barlow-twins": (jaxcca.BarlowTwins(2, **SMALL), (X, Y), None, BRIEF),
    "bcn-published": (BCN.published(2), (X, Y, GAPPY), None, BRIEF),
    "cca-filled": (CCA(2, pca=(3, None)), (np.where(X > 14, np.nan, X), Y), None, {"missing": "mean"}),
    "cca-text": (CCA(2), WORDS, None, {}),
    "contrastive": (jaxcca.Contrastive(2, **SMALL), IMAGES, None, BRIEF),
    "contrastive-text": (jaxcca.Contrastive(2), WORDS, None, BRIEF),
    "dccae-tables": (DCCAE(2, tables=True, **SMALL), (WORDS[0], Y), None, BRIEF),
    "dcca-noi-variates": (DCCANOI(2, tables=False, **SMALL), WORDS, None, BRIEF),
    "dpcca": (DPCCA(2, **SMALL), CURVED, LONG_Z, BRIEF | {"validation": 0.25}),
    "dpcca-linear": (DPCCA(2), CURVED, LONG_Z, {}),
    "dpcca-spherical": (DPCCA(2), SIZED, LONG_Z, {}),
    "dpcca-with-z": (DPCCA(1, invariance=1e3), ALONG_Z, LONG_Z[:, :1], {}),
    "dpcca-published": (DPCCA.published(2, variant="a"), (X, Y), Z, BRIEF),
    "dpcca-text": (DPCCA(2), WORDS, [*WORDS[0][-2::-1], "a b c d"], BRIEF),
    "dvcca": (jaxcca.DVCCA(2, **SMALL), (X, Y), None, BRIEF),
    "img-pivot-asym": (ImagePivot(4, similarity="order", hidden=(8,)), (X, Y), Z, BRIEF),
    "kcca": (jaxcca.KCCA(2, landmarks=20), (X, Y), None, {}),
    "normed": (DCCANOI(2, encoders=(Normed(), Normed())), (X, Y), None, BRIEF),
    "pcca-splines": (PCCA(2, splines=["age"]), (X, Y), LABELS, {}),
    "robust-cca": (jaxcca.RobustCCA(2), (X, Y), None, {}),
    "sgcca": (jaxcca.SGCCA(1, keep=(2, 2, None)), BLOCKS, None, {}),
    "tcca": (jaxcca.TCCA(1), (X, Y, Z), None, {}),
    "vicreg": (jaxcca.VICReg(2, **SMALL), (X, Y), None, BRIEF),
}
CHECKPOINTS_2 = CHECKPOINTS | {
    "contrastive-text": (jaxcca.Contrastive(2), WORDS, None, {"groups": np.arange(96) // 2}),
    "dcca-noi-text": (DCCANOI(2, **SMALL), WORDS, None, {"optimizer": optax.adam(1e-2)}),
    "dcca-sdl": (DCCASDL(2, **SMALL), (X, Y), None, {}),
    "dpcca-b": (DPCCA(2, variant="b", linear_start=True, **SMALL), (X, Y), Z, {}),
    "dpcca-few-rows": (DPCCA(2), (X, Y), Z, {"validation": 0.25}),
    "dpcca-online": (OnlineDPCCA(2, **SMALL), (X, Y), Z, {}),
    "own-encoders": (DCCANOI(2, encoders=(Own(), Own()), standardize=True), (X, Y), None, {"validation": 0.25}),
    "img-pivot": (ImagePivot(2, width=4), WORDS, Z, {}),
    "normed": (DPCCA(2, encoders=(Normed(), Own()), given_encoder=Normed()), (X, Y), Z, {}),
}
# Runs with the defaults of format 1. The call that resumes each leaves those settings out.
OLD_DEFAULTS = {
    "dcca-sdl-absolute": (DCCASDL(2, **SMALL), (X, Y), None, {"penalty": "absolute"}),
    "dcca-noi-no-tables": (DCCANOI(2, **SMALL), WORDS, None, {"tables": False}),
}

# Format 3 added these: the terms of Z that `fit` finds, numbers that it took for codes, and how rows depend.
SITE = np.arange(600) % 12
STUDY = pd.DataFrame({"age": LONG_Z[:, 0], "dose": LONG_Z[:, 1], "sex": np.where(WAVES[:, 30] > 0, "f", "m")})


def moved_by(effect):
    return LONG_X + 6 * effect[:, None], LONG_Y + 2 * effect[:, None]


MODELS_3 = MODELS_2 | {
    "cca-chosen-ridge": (CCA(2), (np.hstack([np.sin(k * X) for k in range(1, 26)]), Y), None, {}),
    "cca-groups": (CCA(2), (X, Y), None, {"groups": np.arange(96) // 3, "sample_weight": 1 + np.arange(96) % 3}),
    "cca-series": (CCA(2), (X.cumsum(0), Y.cumsum(0)), None, {"dependence": "series"}),
    "dcca-noi-tied": (DCCANOI(2, tied=True, **SMALL), (X[:, :3], Y), None, BRIEF),
    "dpcca-distinct": (DPCCA(2, distinct=True, **SMALL), CURVED, STUDY, BRIEF | {"validation": 0.25}),
    "invariant-cca": (jaxcca.InvariantCCA(2), CURVED, STUDY, {}),
    "pcca-codes": (PCCA(2), moved_by(np.sin(SITE**2.0)), pd.DataFrame({"site": SITE}), {}),
    "pcca-curve": (PCCA(2), CURVED, STUDY, {}),
    "pcca-interaction": (PCCA(2), moved_by(np.where(STUDY.sex == "f", 1, -1) * LONG_Z[:, 0]), STUDY, {}),
    "pcca-step": (PCCA(2), moved_by(1.0 * (LONG_Z[:, 1] > 0.3)), STUDY, {}),
    "pcca-textbook": (PCCA(2, splines=()), CURVED, STUDY, {}),
}
CHECKPOINTS_3 = CHECKPOINTS_2 | {
    "dcca-noi-groups": (DCCANOI(2, **SMALL), (X, Y), None, {"groups": np.arange(96) // 2, "validation": 0.25}),
    "dcca-noi-series": (DCCANOI(2, **SMALL), (X.cumsum(0), Y.cumsum(0)), None, {"validation": 0.25}),
    "dpcca-curved": (DPCCA(2, **SMALL), CURVED, STUDY, {"validation": 0.25}),
}
ADAM = optax.adam(1e-2)
SWEEP = {"grid": {"learning_rate": [1e-3, 1e-2]}, "validation": 0.25, **BRIEF}


def results(fitted, views, given):
    """What a user can ask of a model, on its first rows."""
    views = list(views.values()) if isinstance(views, dict) else views
    rows, z = views[0][:4], given[:4] if fitted.model.needs_given else None
    found = {
        "correlations": fitted.correlations,
        "scores": fitted.transform(rows, raw=True),
        "vectors": fitted.embed(rows),
    }
    found |= {"given": fitted.transform(rows, 0, z), "predicted": fitted.predict(rows, 0, z, to=fitted.n_views - 1)}
    if fitted.schemas.views[-1].is_labels:  # it gives probabilities now, from the regression that was stored
        found["predicted"] = fitted.heads[0].other(found["scores"])[:, -fitted.schemas.views[-1].width :]
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def report(fitted):
    """The summary's tables, and the history."""
    text = str(fitted.summary())
    return {"summary": text[text.index("\nCorrelations on the training rows") :], "history": fitted.history}


def train(case, epochs, folder):
    model, views, given, options = case
    fitted = jaxcca.fit(model, views, given, epochs=epochs, batch_size=24, checkpoint=folder, **options)
    return results(fitted, views, given) | {"loss": fitted.history.loss, "validation": fitted.history.score}


def sweep(folder):
    return jaxcca.sweep(DCCANOI(2, linear_start=False, **SMALL), (X, Y), checkpoint=folder, **SWEEP)


def captions(captioner):
    found = captioner.search(jaxcca.scenes.synthetic(4, seed=1).scenes)
    return {"captions": found.captions, "scores": found.scores}


def search(index, fitted):
    matches = index.search(fitted, WORDS[0][:4], k=2)
    return {"scores": matches.scores.tolist(), "sentences": list(map(index.sentence, matches.indices[:, 0]))}


def stepped(state):
    """One more step of a training state, or the first."""
    model, batch = DCCANOI(2, linear_start=False, **SMALL), jaxcca.Batch((np.float32(X), np.float32(Y)))
    state = jaxcca.init(model, ADAM, jax.random.key(0), batch) if state is None else state
    return jaxcca.step(model, ADAM, state, batch)[0]


def main(root):
    def record(name, expected):
        (root / name / "expected.json").write_text(json.dumps(expected), encoding="utf-8")

    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    for name, (model, views, given, options) in MODELS_3.items():
        jaxcca.save(root / "models" / name, fitted := jaxcca.fit(model, views, given, **options))
        record(f"models/{name}", results(fitted, views, given) | report(fitted))
    for name, case in CHECKPOINTS_3.items():
        train(case, 2, root / "checkpoints" / name)
        record(f"checkpoints/{name}", train(case, 4, None))
    record("sweep", sweep(root / "sweep").table["score"].tolist())
    settings = jaxcca.caption.Settings(n_components=8, max_phrase=2, history=0, cooling=0.9)
    jaxcca.caption.save(root / "scenes", captioner := jaxcca.caption.train(*jaxcca.scenes.synthetic(40), settings))
    record("scenes", captions(captioner))
    fitted = jaxcca.load(root / "models" / "contrastive-text")
    jaxcca.Index.build(fitted, WORDS[1], reference=fitted.embed(WORDS[0])).save(root / "index")
    record("index", search(jaxcca.Index.load(root / "index"), fitted))
    jaxcca.save(root / "state", state := stepped(None))
    record("state", float(stepped(state).params["view0"]["network"]["Dense_0"]["kernel"].sum()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))


def in_two_scripts():
    """Devanagari with vowel signs, and Han with no spaces."""
    words = "किताब कुत्ता बिल्ली पानी लड़की सूरज".split(), "书本 小狗 猫 水 女孩 太阳".split()  # noqa: SIM905
    picks = (np.arange(80)[:, None] // [1, 3, 7]) % 6
    return [[space.join(own[i] for i in row) for row in picks] for own, space in zip(words, (" ", ""), strict=True)]
