"""What earlier releases saved still opens, and gives what it gave then. Never regenerate these folders."""

import functools
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from tests.marks import sampled
from tests.saved import cases, saved

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

MODELS = {"v1": cases.MODELS, "v2": cases.MODELS_2, "v3": cases.MODELS_3}
CHECKPOINTS = {f"v1/checkpoints/{name}": case for name, case in cases.CHECKPOINTS.items()}
CHECKPOINTS |= {f"v2/checkpoints/{name}": case for name, case in cases.CHECKPOINTS_2.items()}
CHECKPOINTS |= {f"v2/checkpoints/{name}": (*case[:3], {}) for name, case in cases.OLD_DEFAULTS.items()}
CHECKPOINTS |= {f"v3/checkpoints/{name}": case for name, case in cases.CHECKPOINTS_3.items()}
# These pass through every migration of a run.
QUICK_CHECKPOINTS = [name for name in CHECKPOINTS if name.startswith("v1/") or "dcca-noi" in name]
QUICK_CHECKPOINTS += [f"v2/checkpoints/{name}" for name in ("dpcca-b", "dcca-sdl-absolute", "img-pivot", "normed")]
QUICK_CHECKPOINTS += [f"v3/checkpoints/{name}" for name in ("dpcca", "dpcca-curved")]
# Their training is that of the release. The terms of Z in their last linear stage are those of today's search.
SEARCHED_AFTER = [f"v3/checkpoints/{name}" for name in ("dpcca-b", "dpcca-online")]
# Own encoders get their input unchanged, which corrects the release. The text's variates tie, in any order.
REPEATED = sorted(set(cases.MODELS) - {"own-encoders", "dcca-noi-text"})
CLOSED_FORMS = [name for name, (model, *_) in cases.MODELS.items() if not isinstance(model, jaxcca.DeepModel)]
# Where a default has improved since format 1.
FIRST_DEFAULTS = {"dcca-sdl": {"penalty": "absolute"}, "ncca": {"kernel": "local"}}
FIRST_DEFAULTS |= dict.fromkeys(("img-pivot", "img-pivot-asym"), {"like_authors": True})  # noqa: RUF024
FIRST_DEFAULTS |= {
    name: {"splines": ()} for name in ("dpcca-a", "dpcca-b", "dpcca-online")
}  # their encoders bend Z's effect


def expected(name):
    return json.loads((saved(name) / "expected.json").read_text(encoding="utf-8"))


def assert_same(actual, wanted, tolerance=1e-4):
    assert actual.keys() == wanted.keys()
    for name in wanted:
        assert_allclose(actual[name], wanted[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in MODELS for name in MODELS[version]])
def test_a_released_model_opens_and_can_be_saved_again(version, name, tmp_path):
    model, views, given, _ = MODELS[version][name]
    code = model if isinstance(model, jaxcca.DeepModel) and isinstance((model.encoders or [0])[0], nn.Module) else None
    jaxcca.save(tmp_path, opened := jaxcca.load(saved(f"{version}/models/{name}"), code))
    wanted = expected(f"{version}/models/{name}")
    report = {key: wanted.pop(key) for key in ("summary", "history") if key in wanted}
    for fitted in (opened, jaxcca.load(tmp_path, code)):
        # That one's features of Z nearly repeat each other, so its release too differs by 1e-4 between CPUs.
        assert_same(cases.results(fitted, views, given), wanted, 3e-4 if name == "dpcca-text" else 1e-4)
        assert not report or json.loads(json.dumps(cases.report(fitted))) == report


@pytest.mark.parametrize("name", sampled(REPEATED, [*CLOSED_FORMS, "dcca-noi", "dpcca-b"]))
def test_the_same_call_gives_the_released_result(name):
    model, views, given, options = cases.MODELS[name]
    if name in ("dpcca-a", "dpcca-b", "dpcca-online"):  # the changelog's step, for a default that only training reads
        model = model.replace(rho=0.75)
    fitted = jaxcca.fit(model.replace(**FIRST_DEFAULTS.get(name, {})), views, given, **options)
    results = cases.results(fitted, views, given)
    if name in ("pls", "sparse-cca"):  # the release numbered these by correlation, not by their objective
        order = np.argsort(results["correlations"])[::-1]
        results = {key: x if key == "predicted" else np.take(x, order, -1) for key, x in results.items()}
    assert_same(results, expected(f"v1/models/{name}"), 2e-3)


@pytest.mark.parametrize("name", FIRST_DEFAULTS)
def test_a_changed_default_changes_no_saved_model(name):
    model = jaxcca.load(saved(f"v1/models/{name}")).model
    assert model == model.replace(**FIRST_DEFAULTS[name])


@pytest.mark.parametrize("name", ["v1/dpcca", "v1/kcca", "v1/pcca", "v1/text"])
def test_the_other_released_models_open(name):
    case = expected(name)
    assert_allclose(jaxcca.load(saved(name)).transform(case["rows"], 0, case["given"]), case["result"], atol=1e-4)


@pytest.mark.parametrize("name", sampled(CHECKPOINTS, QUICK_CHECKPOINTS))
def test_a_half_finished_run_ends_where_the_release_did(name, tmp_path):
    (model, views, given, options), epochs = CHECKPOINTS[name], []
    case = model, views, given, options | {"callback": lambda record: epochs.append(record.epoch)}
    cases.train(case, 3, folder := shutil.copytree(saved(name), tmp_path / "copy"))  # and so in today's format
    actual, wanted = cases.train(case, 4, folder), expected(name)
    if name in SEARCHED_AFTER:
        actual, wanted = ({key: own[key] for key in ("loss", "validation")} for own in (actual, wanted))
    assert_same(actual, wanted, 2e-3)
    assert epochs == [3, 4]


@pytest.mark.parametrize("version", MODELS)
def test_a_released_sweep_is_found_and_not_trained_again(version, tmp_path, monkeypatch):
    monkeypatch.delattr("jaxcca.train.loop._train")
    result = cases.sweep(shutil.copytree(saved(f"{version}/sweep"), tmp_path / "copy"))
    assert result.table["score"].tolist() == expected(f"{version}/sweep")


@pytest.mark.parametrize("version", MODELS)
def test_a_released_captioner_scores_its_captions_as_it_did_and_finds_as_good_ones(version):
    """Its chains drew NumPy's random numbers, and now draw JAX's."""
    captioner, wanted = jaxcca.caption.load(saved(f"{version}/scenes")), expected(f"{version}/scenes")
    language, scenes = captioner.language, jaxcca.scenes.synthetic(4, seed=1).scenes
    tokens = np.stack([language.encode(best) for (best,) in wanted["captions"]])
    chains = jax.vmap(functools.partial(jaxcca.decode.init, language))(captioner.energy(scenes), tokens)
    assert_allclose(chains.scores, wanted["scores"], atol=1e-4)
    assert (np.array(captioner.replace(chains=64).search(scenes).scores) > np.array(wanted["scores"]) - 1e-4).all()


def test_a_released_captioner_of_arrays_retrieves_the_same_captions():
    case = expected("v1/captioner")
    assert jaxcca.caption.load(saved("v1/captioner")).retrieve(case["rows"]) == case["result"]


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_released_index_opens_with_its_model_saved_again(version, tmp_path):
    jaxcca.save(tmp_path, jaxcca.load(saved(f"{version}/models/contrastive-text")))
    actual = cases.search(jaxcca.Index.load(saved(f"{version}/index")), jaxcca.load(tmp_path))
    wanted = expected(f"{version}/index")
    assert actual["sentences"] == wanted["sentences"]
    assert_allclose(actual["scores"], wanted["scores"], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*unknown words")
def test_a_released_model_and_run_keep_their_own_words(tmp_path):
    views, folder = cases.in_two_scripts(), shutil.copytree(saved("v2/scripts"), tmp_path / "copy")
    jaxcca.save(tmp_path, jaxcca.load(folder))
    resumed = jaxcca.fit(jaxcca.Contrastive(2), views, epochs=2, batch_size=40, checkpoint=folder)
    for fitted in (jaxcca.load(tmp_path), resumed):
        assert_allclose([fitted.embed(x[:6], i) for i, x in enumerate(views)], expected("v2/scripts"), atol=2e-3)


def test_a_released_state_takes_the_same_next_step():
    state = cases.stepped(jaxcca.load(saved("v3/state")))
    assert_allclose(state.params["view0"]["network"]["Dense_0"]["kernel"].sum(), expected("v3/state"), atol=1e-4)
