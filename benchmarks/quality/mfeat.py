"""Five views of 2,000 handwritten digits (van Breukelen et al. 1998), for the models that take many.

python -m benchmarks mfeat -- [MODEL ...]

Of the rows, 1,300 train, 200 tune and 500 test. The view of six morphological features is left out, as it would limit
the linear models to six components. "Transfer" trains a classifier on one view's scores, and tests it on another's.
In the last column, the models were trained with 30% of each view's rows missing.
"""

import itertools

import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import zoo

COMPONENTS, NAMES = 20, ("fou", "kar", "pix", "zer", "fac")
DEEP = ("dcca-ey", "barlow-twins", "vicreg", "dvcca", "contrastive", "img-pivot", "bcn")
MODELS = {
    "gcca, shared": jaxcca.GCCA(COMPONENTS, ridge=0.01),
    "gcca, pairwise": jaxcca.GCCA(COMPONENTS, ridge=0.01, form="pairwise"),
    **{name: zoo.build(name, COMPONENTS) for name in DEEP},
    "bcn, published": jaxcca.BCN.published(COMPONENTS),
}


def main() -> None:
    tables = [np.loadtxt(data_folder("mfeat") / f"mfeat-{name}.csv", delimiter=",", skiprows=1) for name in NAMES]
    rng = np.random.default_rng(0)
    train, held, test = np.split(rng.permutation(2000), [1300, 1500])
    views, labels, pairs = [t[:, :-1] for t in tables], tables[0][:, -1], list(itertools.permutations(range(5), 2))
    gappy = [np.where(rng.random((1300, 1)) < 0.3, np.nan, view[train]) for view in views]

    def scores(fitted: jaxcca.Fitted, test: np.ndarray) -> list[float]:
        f = [fitted.transform(view, i) for i, view in enumerate(views)]
        vectors = [fitted.embed(view[test], i) for i, view in enumerate(views)]
        judges = [LogisticRegression(max_iter=1000).fit(own[train], labels[train]) for own in f]
        return [
            np.mean([jaxcca.stats.correlation(f[a][test], f[b][test]).mean() for a, b in pairs]),
            np.mean([jaxcca.metrics.retrieval_scores(vectors[a], vectors[b])["R@1"] for a, b in pairs]),
            np.mean([judges[a].score(f[b][test], labels[test]) for a, b in pairs]),
        ]

    def run(name: str, model, seed: int, **options) -> list[float]:
        whole = zoo.fit(model, [view[train] for view in views], None, seed, epochs=60, **options)
        gaps = zoo.fit(model, gappy, None, seed, epochs=60, **options) if model.traits.allows_missing else None
        return [scores(whole, held)[2], *scores(whole, test), scores(gaps, test)[2] if gaps else np.nan]

    columns = {"correlation": ".3f", "R@1": ".3f", "transfer": ".3f", "with gaps": ".3f"}
    zoo.experiment(__doc__, MODELS, columns, run, seeds=2)


if __name__ == "__main__":
    main()
