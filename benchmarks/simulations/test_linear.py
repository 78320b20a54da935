"""The linear models on many random problems, and on real cells. The test suite keeps a sample of each simulation."""

import pytest

from benchmarks.quality import cells
from jaxcca import PCCA, fit
from tests.linear.test_probabilistic import assert_the_authors_form_finds
from tests.linear.test_robust import assert_gaussian_rows_seldom_lose_any
from tests.linear.test_wide import assert_exact_on_a_random_problem


@pytest.mark.parametrize("seed", range(40))
def test_the_iterative_solver_equals_the_exact_solution(seed):
    assert_exact_on_a_random_problem(seed)


@pytest.mark.parametrize(("rows", "widths"), [(150, (12, 10, 1)), (2000, (6, 5, 1))])
def test_gaussian_rows_seldom_lose_any(rows, widths):
    assert_gaussian_rows_seldom_lose_any(rows, widths)


@pytest.mark.parametrize("count", [1, 4])
def test_the_authors_bayesian_ppcca_finds_the_number_of_components(count):
    assert_the_authors_form_finds(count)


def test_cortex_cells(data_folder):
    seen, new = cells.split(data_folder / "snare_cortex")
    fitted = fit(PCCA(10), (seen.genes, seen.peaks), seen.batch, prepare="counts")
    total, transfer = cells.quality(fitted.transform, seen, new)
    assert total >= 5.7
    assert transfer >= 0.65
