"""Barlow Twins, VICReg and DVCCA beside cca-zoo's. Needs the extra `peers`.

python -m benchmarks deep-families -- [FAMILY ...]

All have two GELU layers of 512 and batches of 256. The peer trains for 8 epochs in a bare loop with fused Adam, with
its defaults and with settings chosen on validation images. jaxcca has its defaults, and the fewest epochs that match
the better of those. Its time is a whole `fit` in a new process, compilation included.

Barlow Twins and VICReg get the sum of 50 test correlations on MNIST halves, after a linear CCA. DVCCA gets its paper's
task on 20,000 images: one view is a rotated digit, and the other is another image of that digit, with noise. Its score
is the accuracy of a linear classifier on the first view's 20 shared latents.
"""

import argparse
import json
import sys
import time

import numpy as np
from scipy import ndimage
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxcca
from benchmarks.common import data_folder, measure, print_table
from benchmarks.quality.mnist import COMPONENTS, halves, total

EPOCHS, BATCH, WIDTH, LATENTS = 8, 256, 512, 20
FAMILIES = {
    "BarlowTwins": {"rate": 2e-3, "lam": 0.06},
    "VICReg": {"rate": 2e-3, "cov_coeff": 4.0, "std_coeff": 12.0},
    "DVCCA": {"rate": 1e-3, "scale": 2.0},  # its noise is fixed at 1, so the data is scaled
}


def noisy(split: str, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    file, rng = np.load(data_folder("mnist") / f"mnist_{split}.npz"), np.random.default_rng(0)
    images, labels = file["images"][:count].reshape(-1, 28, 28).astype(np.float32) / 255, file["labels"][:count]
    turned = np.empty_like(images)
    for rows, angle in zip(np.array_split(rng.permutation(count), 91), range(-45, 46), strict=True):
        turned[rows] = ndimage.rotate(images[rows], angle, (1, 2), reshape=False, order=1)
    partners = np.empty(count, int)
    partners[np.argsort(labels)] = np.lexsort((rng.random(count), labels))
    other = (images[partners] + rng.random(images.shape, np.float32)).clip(0, 1)
    return [x.reshape(count, -1) for x in (turned, other)], labels


def task(family: str):
    """The training views, and a score of a function that encodes a view's rows."""
    if family != "DVCCA":
        train, test = halves("train"), halves("test")

        def correlations(encode) -> float:
            head = jaxcca.fit(jaxcca.CCA(COMPONENTS), [encode(x, view) for view, x in enumerate(train)])
            return total(head, [encode(x, view) for view, x in enumerate(test)])

        return train, correlations
    (train, seen), (test, new) = noisy("train", 20_000), noisy("test", 5000)
    return (
        train,
        lambda encode: LinearDiscriminantAnalysis().fit(encode(train[0], 0), seen).score(encode(test[0], 0), new),
    )


def peer(family: str, train, score, rate: float = 1e-3, scale: float = 1.0, **settings) -> tuple[int, float, float]:
    import torch
    from cca_zoo import deep
    from torch import nn

    def mlp(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, outputs)
        )

    def prepared(x: np.ndarray, view: int) -> torch.Tensor:
        return torch.from_numpy(scale * (x - train[view].mean(0)))

    torch.manual_seed(0)
    columns, views = train[0].shape[1], [prepared(x, view) for view, x in enumerate(train)]
    if family == "DVCCA":
        shared, *private = (mlp(columns, 2 * LATENTS) for _ in range(3))
        model = deep.DVCCAPrivate(LATENTS, shared, private, [mlp(2 * LATENTS, columns) for _ in train], LATENTS)
    else:
        model = getattr(deep, family)(COMPONENTS, [mlp(columns, COMPONENTS) for _ in train], **settings)
    optimizer, begun = torch.optim.Adam(model.parameters(), rate, fused=True), time.perf_counter()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(train[0])).split(BATCH)[:-1]:
            optimizer.zero_grad()
            model.loss({"views": [x[rows] for x in views]})["objective"].backward()
            optimizer.step()
    seconds, count = time.perf_counter() - begun, LATENTS if family == "DVCCA" else COMPONENTS
    with torch.no_grad():
        return EPOCHS, seconds, score(lambda x, view: model.encoders[view](prepared(x, view))[:, :count].numpy())


def ours(family: str, train, score, epochs: int) -> tuple[int, float, float]:
    model = getattr(jaxcca, family)(LATENTS if family == "DVCCA" else COMPONENTS, hidden=(WIDTH, WIDTH))
    fit, begun = jaxcca.fit, time.perf_counter()
    fitted = fit(model, train, epochs=epochs, batch_size=BATCH)
    return epochs, time.perf_counter() - begun, score(fitted.transform)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--epochs", type=int, help="run only jaxcca, for this long")
    options, rows = parser.parse_args(), []
    for family in options.families:
        data = task(family)
        if options.epochs:
            return print(json.dumps(ours(family, *data, options.epochs)))
        results = {"cca-zoo": peer(family, *data), "cca-zoo, tuned": peer(family, *data, **FAMILIES[family])}
        target, command = max(own[2] for own in results.values()), [sys.executable, "-m", __spec__.name]
        for epochs in range(3, EPOCHS + 1):
            results["jaxcca"] = json.loads(measure([family, "--epochs", str(epochs)], command)[2])
            if results["jaxcca"][2] >= target:
                break
        rows += [[family, name, str(e), f"{t:.1f}", f"{s:.4g}"] for name, (e, t, s) in results.items()]
    print_table(["family", "library", "epochs", "seconds", "score"], rows)


if __name__ == "__main__":
    main()
