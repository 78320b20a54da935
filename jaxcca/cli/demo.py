"""`jaxcca demo`, a first look at the library that needs no data."""

import warnings

import jaxcca

COMPONENTS = 2
ROWS, NEW_ROWS = 6000, 2000
SCENES, SHOWN = 600, 5

INTRODUCTION = f"""\
A simulated study of {ROWS:,} people, with age as Z. Two views share age and two factors, one of them not linearly.
Each model finds {COMPONENTS} components. Every figure is from {NEW_ROWS:,} people that it never saw.
"""

LEGEND = """
correlation   mean correlation between the two views' scores
surviving     what is left of it once the effect of age is removed
leak          the largest share of a score that age predicts, by jaxcca.inference.leak

CCA's correlations look strong, and the check shows that they are largely age's. PCCA removes age only if it is
told it. InvariantCCA's scores are free of age unaided, but it finds only the linear factor. DPCCA's networks,
trained by NOI, find both."""


def demo() -> None:
    """Compare models on simulated data, then write captions. Needs no download."""
    _compare_models()
    _write_captions()


def _compare_models() -> None:
    """Print how much of each model's correlation on new rows is age's."""
    *views, age = jaxcca.data.simulated_study(ROWS)
    *new, new_age = jaxcca.data.simulated_study(NEW_ROWS, seed=1)
    models = {
        "cca": jaxcca.CCA(COMPONENTS),
        "pcca": jaxcca.PCCA(COMPONENTS),
        "dcca-noi": jaxcca.DCCANOI(COMPONENTS),
        "invariant-cca": jaxcca.InvariantCCA(COMPONENTS),
        "dpcca": jaxcca.DPCCA(COMPONENTS),
    }
    print(INTRODUCTION)
    print(f"{'model':<14}{'correlation':>13}{'surviving':>11}{'leak':>7}", flush=True)
    for name, model in models.items():
        with warnings.catch_warnings(action="ignore", category=jaxcca.JaxccaWarning):  # the table shows any leak
            fitted = jaxcca.fit(model, views, given=age if model.needs_given else None)
        scores = [fitted.transform(new[view], view, raw=True) for view in (0, 1)]
        check = jaxcca.inference.leak(fitted, new, new_age)
        correlation = jaxcca.stats.correlation(*scores).mean()
        leak = check[["leak 0", "leak 1"]].max(axis=None)
        print(f"{name:<14}{correlation:>13.2f}{check['surviving'].mean():>11.2f}{leak:>7.2f}", flush=True)
    print(LEGEND)


def _write_captions() -> None:
    """Train a small captioner, and print the objects of a few new scenes beside their two best captions."""
    introduction = f"Captions for synthetic scenes: trained on {SCENES} generated ones, then shown {SHOWN} more."
    print(f"\n{introduction}\n", flush=True)
    captioner = jaxcca.caption.train(*jaxcca.scenes.synthetic(SCENES), jaxcca.caption.Settings(n_components=32))
    scenes = jaxcca.scenes.synthetic(SHOWN, seed=1).scenes
    for scene, captions in zip(scenes, captioner.search(scenes, n_best=2).captions, strict=True):
        objects = ", ".join(str(item.name) for item in scene.objects)
        print(f"{objects:<28}{' / '.join(captions)}")
