"""Past a limit comes a refusal, before the work."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import jaxcca
from jaxcca import CCA, InputError, caption, fit
from jaxcca._core import memory
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(300)
TALL = np.random.default_rng(0).normal(size=(20_000, 2))
SOURCE, TARGET = reference.corpus(300)
BAGS = [set(sentence.split()[:2]) for sentence in SOURCE]


def captioner(words, **settings):
    captions = [" ".join(TARGET[0].split()[:4] * (words // 4)), *TARGET[1:]]
    return caption.train(BAGS, captions, caption.Settings(epochs=0, cooling=0.9, **settings))


TOO_MUCH = {
    "landmarks": lambda: fit(jaxcca.KCCA(1, landmarks=10_000), (TALL, TALL[::-1])),
    "neighbours": lambda: fit(jaxcca.NCCA(1, neighbours=10_000), (TALL, TALL[::-1])),
    "4,000 components": lambda: fit(CCA(4000), [sparse.eye_array(19_000, format="csr")] * 2),
    "matches": lambda: jaxcca.retrieval.top_k(TALL, TALL, 20_000),
    "layers": lambda: fit(jaxcca.DCCANOI(1, hidden=(4,) * 101), (X, Y)),
    "spline_dof": lambda: fit(jaxcca.PCCA(1, splines=(0,), spline_dof=101), (X, Y), Z),
    "views": lambda: fit(jaxcca.GCCA(1), [X] * 1001),
    "grid": lambda: jaxcca.sweep(jaxcca.DCCANOI(1), (X, Y), grid={"seed": range(10**9)}),
    "characters": lambda: fit(CCA(1), ([*SOURCE[1:], "ab " * 10**6], TARGET)),
    "20,000 words": lambda: captioner(20_000),
    "order": lambda: captioner(4, order=10**6),
    "each chain": lambda: captioner(4, chains=10_000).search(BAGS, n_best=1000),
    "count": lambda: jaxcca.scenes.synthetic(10**9),
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_refusal_names_its_cause(cause, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 4e9)
    with pytest.raises(InputError, match=cause):
        TOO_MUCH[cause]()


@pytest.mark.filterwarnings("ignore:.*reached max_length")
def test_one_long_caption_does_not_lengthen_the_others():
    assert max(len(own.split()) for own in captioner(100).decode(BAGS[:10])) <= 7


def test_a_report_of_many_rows_is_small(command):
    for name, view in zip("xy", reference.views(100_000), strict=False):
        np.save(name, view)
    command("fit x.npy y.npy --components 2 --report report")
    assert Path("report/report.html").stat().st_size < 3e6
