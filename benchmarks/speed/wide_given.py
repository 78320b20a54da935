"""The time of each form of DPCCA with a photograph's 2,048 features as Z, beside the matching form of DCCA_NOI.

python -m benchmarks wide-given

Each fit has default training on 6,000 translations, and compiles everything afresh.
"""

import warnings
from collections.abc import Iterator

import jax

import jaxcca
from benchmarks.common import print_table, seconds
from benchmarks.quality import flickr8k
from jaxcca import DCCANOI, DPCCA

COMPONENTS = 128
MATCHING = {
    DCCANOI(COMPONENTS): {"default": DPCCA(COMPONENTS)},
    DCCANOI(COMPONENTS, tables=False): {f"Variant {name}": DPCCA(COMPONENTS, variant=name.lower()) for name in "AB"},
    DCCANOI.published(COMPONENTS): {
        f"Variant {name}, published": DPCCA.published(COMPONENTS, variant=name.lower()) for name in "AB"
    },
}


def fit_seconds(model: jaxcca.DeepModel) -> float:
    views = [flickr8k.translations("train", language) for language in ("en", "de")]
    given = flickr8k.features("train") if model.needs_given else None
    jax.clear_caches()
    return seconds(jaxcca.fit, model, views, given)


def rows() -> Iterator[list[str]]:
    for plain, forms in MATCHING.items():
        without_z = fit_seconds(plain)
        for name, partial in forms.items():
            with_z = fit_seconds(partial)
            yield [name, f"{with_z:.1f}", f"{without_z:.1f}", f"{with_z / without_z:.1f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    print_table(["form", "DPCCA, s", "DCCA_NOI, s", "ratio"], rows())
