"""The last stage of `fit`: solve each candidate, keep the best by the held-out rows, and see that Z has gone.

Most models have one candidate. The default DPCCA of tables has three: the closed form, its networks, and a closed form
whose scores may use Z. A rival replaces the closed form only if it is clearly better, and not by leaking Z.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np

from jaxcca import selection
from jaxcca._core import memory
from jaxcca._core.arrays import to_host, working_dtype
from jaxcca.confounds.adjusting import Trial, adjusted
from jaxcca.confounds.leaks import MIN_ROWS
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.planning import Recipe, Split, is_solved_directly
from jaxcca.fitting.result import Fitted, with_diagnostics
from jaxcca.fitting.scoring import scores_of
from jaxcca.fitting.solving import solve_invariant, solve_linear, solve_networks
from jaxcca.linalg import Affine
from jaxcca.linear._base import LinearModel
from jaxcca.train.loop import Run
from jaxcca.train.validation import History
from jaxcca.transforms.transform import Transform, Transforms, step_of

# It fits its last linear stage to some inputs. It also takes `is_final`, and skips the loadings if that is false.
Candidate = Callable[..., Fitted]

# With fewer training rows than either of these, networks only overfit.
_FEWEST_ROWS_FOR_NETWORKS = 1000
_FEWEST_ROWS_PER_COLUMN = 10
_NEGLIGIBLE_LEAK = 0.1  # the share of a score that Z may predict, for `transform` to do without Z
# The held-out rows pick the model and also test it. So the closed form gets this share of a test's level, and every
# rival that might have been kept shares the rest.
_CLOSED_FORM_LEVEL = 0.95


def too_few_rows(recipe: Recipe, transforms: Transforms) -> str | None:
    """Say why networks are not worth training, if they are not and the closed form may stand in for them."""
    if recipe.options.of_training or not _may_fall_back(recipe, transforms):
        return None
    size = recipe.split.seen.rows.size
    needed = max(_FEWEST_ROWS_FOR_NETWORKS, _FEWEST_ROWS_PER_COLUMN * max(_whitened_widths(transforms)))
    if size >= needed:
        return None
    return f"{size:,} training rows are too few for networks, which need {needed:,}"


def _may_fall_back(recipe: Recipe, transforms: Transforms) -> bool:
    """Say whether the user has left the encoders to `fit`, and the views are whitened, wide enough and in memory."""
    is_allowed = recipe.model.traits.falls_back and not recipe.split.seen.on_disk
    return is_allowed and min(_whitened_widths(transforms)) >= recipe.model.n_components


def _whitened_widths(transforms: Transforms) -> list[int]:
    """Return each view's number of columns after its whitening, or 0 if it is not whitened."""
    affines = (step_of(transform, Affine) for transform in transforms.views)
    return [affine.weights.shape[1] if affine and affine.weights.ndim == 2 else 0 for affine in affines]


def conclude(recipe: Recipe, transforms: Transforms, run: Run | None) -> tuple[Fitted, Trial | None]:
    """Return the fitted model, and its trial on the held-out rows if it had one. Without a `run` it is linear."""
    if run is not None:
        memory.release()
    trial: Trial | None = None

    def choose(curves: Transform | None) -> Fitted:
        nonlocal trial
        fitted, trial = _choose(recipe, transforms, run, curves)
        return fitted

    fitted = choose(None)
    if _checks_given(recipe):
        has_networks = run is not None and not fitted.diagnostics.fallback
        had_search = has_networks and recipe.model.traits.closed_form is not None
        fitted = adjusted(fitted, choose, recipe.split.everything, had_search)
    if trial is not None and fitted.diagnostics.is_free:
        leaks_without_given = trial.leaks[0]
        fitted = with_diagnostics(fitted, is_free=bool(leaks_without_given.max() <= _NEGLIGIBLE_LEAK))
    return fitted, trial


def _checks_given(recipe: Recipe) -> bool:
    """Say whether to look for what is left of Z. In retrieval it is no confound; and `splines=()` asks for lines."""
    if is_solved_directly(recipe.model):
        return recipe.model.traits.splines != ()
    return recipe.split.everything.rows.groups is None and recipe.options.monitor != "retrieval"


def _choose(
    recipe: Recipe, transforms: Transforms, run: Run | None, curves: Transform | None
) -> tuple[Fitted, Trial | None]:
    """Return the best candidate and its trial. Each also regresses on any further `curves` of Z."""
    split = recipe.split
    if is_solved_directly(recipe.model):
        return solve_linear(cast(LinearModel, recipe.model), split.everything, curves), None

    closed_form = cast(LinearModel, recipe.model.traits.closed_form)
    invariant: Candidate = functools.partial(solve_invariant, closed_form, transforms, curves=curves)
    networks: list[Candidate] = []
    if run is not None:
        networks.append(functools.partial(solve_networks, run, transforms, curves=curves))
    if not recipe.is_checked:
        only = networks[0] if networks else invariant
        return only(split.everything), None

    n_tries = run.schedule.epochs + 1 if run else 1  # any of its epochs may have been kept
    can_compare = split.held is not None and split.held.rows.size >= MIN_ROWS
    if networks and not (can_compare and _may_fall_back(recipe, transforms)):
        return _best(split, networks[0], [], level=1 / n_tries, rival_level=0)

    rivals: list[Candidate] = [*networks, functools.partial(invariant, may_use_given=True)]
    rival_level = (1 - _CLOSED_FORM_LEVEL) / (n_tries + 1)
    fitted, trial = _best(split, invariant, rivals, _CLOSED_FORM_LEVEL, rival_level)
    if isinstance(recipe.model, DeepModel) and not isinstance(fitted.model, DeepModel):
        reason = "networks did no better on the held-out rows" if run else too_few_rows(recipe, transforms)
        history = run.progress.history if run else History()
        fitted = with_diagnostics(_as_deep_model(fitted, recipe), history=history, fallback=reason)
    return fitted, trial


def _best(
    split: Split, first: Candidate, rivals: Sequence[Candidate], level: float, rival_level: float
) -> tuple[Fitted, Trial | None]:
    """Fit all the rows with the first rival that beats the `first` candidate and leaks no more, or else with that."""
    everything, seen, held, _ = split
    if held is None or held.rows.size < MIN_ROWS:
        fitted = first(everything)
        trial = Trial(fitted, everything) if everything.rows.size >= MIN_ROWS else None
        return fitted, trial

    is_final = seen is everything  # the validation rows are others, so there are no more rows to add
    held_rows = to_host(held.rows)
    winner = first
    fitted = first(seen, is_final=is_final)
    trial = Trial(fitted, seen, held, level)
    for rival in rivals:
        challenger = rival(seen, is_final=is_final)
        _, challenger_scores = scores_of(challenger, held_rows)
        _, scores = scores_of(fitted, held_rows)
        if not selection.beats(challenger_scores, scores):
            continue
        challenge = Trial(challenger, seen, held, rival_level)
        gained_by_leaking = challenge.leaks.any() and challenge.leaks.max() >= trial.leaks.max()
        if not gained_by_leaking:
            winner = rival
            fitted = challenger
            trial = challenge
            break
    if not is_final:
        fitted = winner(everything)
    return fitted, trial


def _as_deep_model(linear: Fitted, recipe: Recipe) -> Fitted:
    """Rewrite the closed form as a deep model whose MLPs have no hidden layer, so that training can go on from it."""
    dtype = working_dtype(recipe.split.everything.rows.views)
    params = {}
    heads = []
    for view, head in enumerate(linear.heads):
        mean, weights, _ = head.scores
        params[f"view{view}"] = {"network": {"Dense_0": {"kernel": jax.device_put(weights.astype(dtype))}}}
        centre_only = Affine(mean @ weights, np.eye(weights.shape[1]))
        heads.append(head._replace(scores=centre_only))
    model = recipe.model.replace(hidden=(), linear_start=False)
    return linear.replace(model=model, params=params, heads=tuple(heads))
