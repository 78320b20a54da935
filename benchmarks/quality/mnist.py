"""The left and right halves of MNIST: the sum of 50 canonical correlations on the test images.

python -m benchmarks mnist -- [MODEL ...]

Models train on the first 55,000 images, and are tuned on the other 5,000. Deep models have their default networks and
optimiser for 8 epochs. NCCA uses the first 15,000 images.
"""

import numpy as np

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import zoo

COMPONENTS, NAMES = 50, "dcca dccae dcca-ey dcca-noi barlow-twins vicreg dvcca dcca-sdl"
MODELS = {
    "cca": jaxcca.CCA(COMPONENTS, ridge=1e-2),
    "kcca": jaxcca.KCCA(COMPONENTS, ridge=1e-6, landmarks=2000),
    "ncca": jaxcca.NCCA(COMPONENTS),
    "ncca, local": jaxcca.NCCA(COMPONENTS, kernel="local"),
    "ncca, published": jaxcca.NCCA.published(COMPONENTS),
    **{name: zoo.build(name, COMPONENTS) for name in NAMES.split()},
    "dcca-sdl, absolute": jaxcca.DCCASDL(COMPONENTS, penalty="absolute"),
}


def halves(split: str) -> list[np.ndarray]:
    images = np.load(data_folder("mnist") / f"mnist_{split}.npz")["images"].reshape(-1, 28, 28)
    return [half.reshape(len(half), -1).astype(np.float32) / 255 for half in np.split(images, 2, axis=2)]


def total(fitted: jaxcca.Fitted, test: list[np.ndarray]) -> float:
    """Each component is fixed in training, and only measured here."""
    return float(jaxcca.stats.correlation(fitted.transform(test[0], 0), fitted.transform(test[1], 1)).sum())


def main() -> None:
    (train, held), test = zip(*(np.split(view, [55_000]) for view in halves("train")), strict=True), halves("test")

    def run(name: str, model, seed: int, **options) -> list[float]:
        views = [view[:15_000] for view in train] if isinstance(model, jaxcca.NCCA) else train
        fitted = zoo.fit(model, views, None, seed, epochs=8, **options)
        return [total(fitted, held), total(fitted, test)]

    zoo.experiment(__doc__, MODELS, {"sum of test correlations": ".2f"}, run, seeds=2)


if __name__ == "__main__":
    main()
