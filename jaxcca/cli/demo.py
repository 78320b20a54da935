"""`jaxcca demo`."""

from typing import Any

import jaxcca

COMPONENTS = 8
HELD_OUT = 400
SCENES, SHOWN = 600, 5

INTRODUCTION = f"""\
The left and right halves of 1,797 handwritten digits, with the digit itself as Z.
Each model finds {COMPONENTS} components. Every figure is from {HELD_OUT} images that it never saw.
"""

LEGEND = """
correlation   mean correlation between the two halves' scores
within digit  the same once the digit's effect is removed: shared handwriting
digit R²      share of the left half's scores that the digit explains
R@10          how often an image's right half is among the 10 nearest to its left

Deep models find more than linear ones. Partial models spend less of it on the digit."""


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
    print(f"{'model':<10}{'correlation':>13}{'within digit':>14}{'digit R²':>10}{'R@10':>7}", flush=True)
    for name, model in models.items():
        fitted = jaxcca.fit(model, (left, right), given=digit if model.needs_given else None)
        print("{:<10}{:>13.2f}{:>14.2f}{:>10.2f}{:>7.2f}".format(name, *_figures(fitted, *held)), flush=True)
    print(LEGEND)


def _figures(fitted: "jaxcca.Fitted", left: Any, right: Any, digit: Any) -> tuple[float, ...]:
    f, g = fitted.transform(left, view=0), fitted.transform(right, view=1)
    f_rest, g_rest = jaxcca.stats.residuals(f, digit), jaxcca.stats.residuals(g, digit)
    ranks = jaxcca.retrieval.ranks(fitted.embed(left, view=0), fitted.embed(right, view=1))
    return (
        float(jaxcca.stats.correlation(f, g).mean()),
        float(jaxcca.stats.correlation(f_rest, g_rest).mean()),
        float(1 - (f_rest.var(0) / f.var(0)).mean()),
        jaxcca.metrics.recall_at_k(ranks, 10),
    )
