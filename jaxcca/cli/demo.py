"""`jaxcca demo`."""

import warnings

import jaxcca

COMPONENTS = 2
HELD_OUT = 400
SCENES, SHOWN = 600, 5

INTRODUCTION = f"""\
The left and right halves of 1,797 handwritten digits, with the digit itself as Z.
Each model finds {COMPONENTS} components. Every figure is from {HELD_OUT} images that it never saw.
"""

LEGEND = """
correlation   mean correlation between the two halves' scores
surviving     what is left of it once the digit's effect is removed: shared handwriting
leak          the largest share of a score that the digit predicts, by jaxcca.inference.leak

CCA's correlations look strong, and the check shows that they are largely the digit's. A deep model finds more
of the same. PCCA removes the digit only if it is told it. DPCCA's scores are nearly free of it, unaided."""


def demo() -> None:
    """Compare models on bundled data, then write captions. Needs no download."""
    _digits()
    _captions()


def _captions() -> None:
    print(
        f"\nCaptions for synthetic scenes: trained on {SCENES} generated ones, then shown {SHOWN} more.\n", flush=True
    )
    captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(SCENES), jaxcca.caption.Settings(n_components=32))
    scenes = jaxcca.scenes.synthetic(SHOWN, seed=1).scenes
    for scene, captions in zip(scenes, captioner.search(scenes, n_best=2).captions, strict=True):
        print(f"{', '.join(str(item.name) for item in scene.objects):<28}{' / '.join(captions)}")


def _digits() -> None:
    import numpy as np

    order = np.random.default_rng(0).permutation(1797)
    data = jaxcca.data.digit_halves()
    left, right, digit = (x[order[HELD_OUT:]] for x in data)
    held = [x[order[:HELD_OUT]] for x in data]
    models = {
        "cca": jaxcca.CCA(COMPONENTS, ridge=0.01),
        "pcca": jaxcca.PCCA(COMPONENTS, ridge=0.01),
        "dcca-noi": jaxcca.DCCANOI(COMPONENTS),
        "dpcca": jaxcca.DPCCA(COMPONENTS),
    }
    print(INTRODUCTION)
    print(f"{'model':<10}{'correlation':>13}{'surviving':>11}{'leak':>7}", flush=True)
    for name, model in models.items():
        with warnings.catch_warnings(action="ignore", category=jaxcca.JaxccaWarning):  # the table shows any leak
            fitted = jaxcca.fit(model, (left, right), given=digit if model.needs_given else None)
        scores = [fitted.transform(held[view], view, raw=True) for view in (0, 1)]
        check = jaxcca.inference.leak(fitted, held[:2], held[2])
        correlation, leak = jaxcca.stats.correlation(*scores).mean(), check[["leak 0", "leak 1"]].max(axis=None)
        print(f"{name:<10}{correlation:>13.2f}{check['surviving'].mean():>11.2f}{leak:>7.2f}", flush=True)
    print(LEGEND)
