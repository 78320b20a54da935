"""An input's chains depend on it alone. This turns on how XLA's optimised code rounds, so it is not marked tiny."""

import functools

import numpy as np
import pytest

from tests.caption.captioners import HELD, may_run_long, trained

pytestmark = may_run_long


@pytest.mark.thorough
def test_a_caption_does_not_depend_on_the_batch():
    hot = trained().replace(start="random", start_temperature=1.0, stop_temperature=0.5)
    search = functools.partial(hot.search, trace=True)
    for seed in (5, 4, 3):  # a product may round the last rows of a block otherwise, which only some sentences show
        whole = search(HELD.scenes, seed=seed)
        assert search(HELD.scenes[::-1], seed=seed).scores == whole.scores[::-1]
    assert [search([scene], seed=3).captions[0] for scene in HELD.scenes[30:]] == whole.captions[30:]
    assert search(HELD.scenes, seed=4).captions != whole.captions


def test_each_input_has_its_own_start_and_stream():
    hot = trained().replace(start="random", start_temperature=1e6, stop_temperature=5e5)
    accepted = hot.search(HELD.scenes, trace=True).trace.accepted
    assert len(np.unique(accepted[:, 0], axis=0)) == len(HELD.scenes)
