"""Every closed-form model takes sparse views, most of them through their variates."""

import numpy as np
import pytest

import jaxcca
from jaxcca import KCCA, NCCA, PLS, PPCCA, SparseCCA, fit
from tests import reference


@pytest.mark.parametrize(
    "model",
    [PLS(40), SparseCCA(40), KCCA(40), NCCA(40), PPCCA(40), jaxcca.TCCA(40), jaxcca.RobustCCA(40)],
    ids=lambda model: type(model).__name__,
)
def test_every_closed_form_model_takes_text(model):
    views, (queries, answers) = reference.corpus(900), reference.corpus(30, seed=1)
    fitted = fit(model, views, np.arange(900) % 7 / 2 if model.needs_given else None)
    assert jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(fitted.embed(queries), fitted.embed(answers, 1))) > 0.7
