import functools
import math
import tracemalloc
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from benchmarks.peers.python_decoder import PythonDecoder
from jaxcca import InputError, JaxccaWarning, caption, scenes
from jaxcca.caption import Settings, consensus
from jaxcca.caption.projections import ridge_cca
from jaxcca.caption.scoring import grouped
from jaxcca.scenes import Clipart, Scene
from jaxcca.scenes.symmetry import swap
from tests import reference

TRAIN, HELD = scenes.synthetic(400), scenes.synthetic(40, seed=1)
SMALL = Settings(n_components=32, cooling=0.98)
may_run_long = pytest.mark.filterwarnings("ignore:.*reached max_length")  # a hot or a loose chain does


@functools.cache
def trained():
    return caption.train(*TRAIN, SMALL)


@pytest.mark.parametrize("columns", [30, 1400], ids=["exact", "lanczos"])
def test_figure_one_matches_the_dense_svd(columns):
    x, y = ((v > 3).astype(float) for v in reference.views(500, (columns, 50, 1))[:2])
    x[:, 0] = 0
    a, values, b = jaxcca.linear.diagonal_cca(sparse.csr_array(x), sparse.csr_array(y), 3)
    dx, dy = (np.maximum(v.sum(0), 1) ** -0.5 for v in (x, y))
    u, expected, vt = np.linalg.svd(dx[:, None] * (x.T @ y) * dy, full_matrices=False)
    assert_allclose(values, expected[:3], rtol=1e-4)
    assert_allclose(a @ b.T, (dx[:, None] * u[:, :3]) @ (vt[:3] * dy), atol=1e-5)


def test_figure_one_needs_no_dense_matrix():
    rng = np.random.default_rng(0)
    x, y = (sparse.random_array((2000, d), density=20 / d, rng=rng) for d in (20_000, 30_000))
    tracemalloc.start()
    jaxcca.linear.diagonal_cca(x, y, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 20_000 * 30_000 / 4


def facts(text):
    """Its words, less those that the templates choose at random."""
    return set(text.lower().rstrip(".").split()) - {"a", "the", "near", "next", "to"}


def test_captions_describe_their_scenes():
    found = trained().decode(HELD.scenes)
    scores = caption.evaluate(found, HELD.captions, scenes=HELD.scenes)
    assert scores["absent"] == 0
    for text, (has, near, feels) in zip(found, HELD.captions, strict=True):
        mood = facts(feels.split(" to see")[0])
        assert facts(text) in [facts(has), facts(near), mood, mood | facts(near) | {"see"}], text
    assert scores["distinct"] > len(found) / 2
    many = scenes.synthetic(400, seed=1)  # on 40, the templates' random words move BLEU by 6
    plain = caption.train(*TRAIN, Settings(n_components=32, cooling=0.98, symmetric=False))
    each = [own.decode(many.scenes) for own in (trained(), plain)]
    each.append(caption.baselines(plain, many.scenes, *TRAIN)["nearest scene"])
    swapped, unswapped, nearest = (caption.evaluate(own, many.captions)["BLEU"] for own in each)
    assert unswapped > nearest + 5
    assert swapped > nearest + 2


@may_run_long
def test_a_caption_does_not_depend_on_the_batch():
    hot = trained().replace(start="random", start_temperature=1.0, stop_temperature=0.5)
    for seed in (5, 4, 3):  # a product may round the last rows of a block otherwise, which only some sentences show
        whole = hot.search(HELD.scenes, seed=seed)
        assert hot.search(HELD.scenes[::-1], seed=seed).scores == whole.scores[::-1]
    assert [hot.decode([scene], seed=3) for scene in HELD.scenes[30:]] == whole.captions[30:]
    assert hot.search(HELD.scenes, seed=4).captions != whole.captions


@may_run_long
def test_each_input_has_its_own_start_and_stream():
    found = (
        trained().replace(start="random", start_temperature=1e6, stop_temperature=5e5).search(HELD.scenes, trace=True)
    )
    assert len(np.unique(found.trace.accepted[:, 0], axis=0)) == len(HELD.scenes)


def test_the_public_decoder_and_the_starts_have_the_captioners_energy():
    captioner, few = trained(), HELD.scenes[:5]
    found, language, energies = captioner.search(few), captioner.language, captioner.energy(few)
    score = jax.jit(jax.vmap(lambda own, tokens: -jaxcca.decode.init(language, own, tokens).energy))
    assert_allclose(
        score(energies, language.encode([own for (own,) in found.captions])), np.ravel(found.scores), atol=1e-5
    )
    pool = sorted(set(captioner.training_captions))
    pool = [text for text in pool if captioner.min_length <= len(text.split()) <= captioner.max_length]
    each = jax.vmap(lambda tokens: score(energies, jax.numpy.tile(tokens, (5, 1))))(language.encode(pool))
    assert captioner.retrieve(few) == [pool[i] for i in np.argmax(each, 0)]


def test_the_network_knows_which_phrases_a_scene_will_get():
    captioner = trained()
    gains = np.asarray(captioner.energy(HELD.scenes).gains)[:, np.asarray(captioner.language._tables.phrases)]
    present = np.array(
        [[f" {own} " in f" {' | '.join(group)} " for own in captioner.phrases] for group in grouped(HELD.captions)]
    )
    chances = gains * np.take(consensus.PRECISIONS, [own.count(" ") for own in captioner.phrases])
    assert np.square(chances - present).mean() < 0.6 * present.var(0).mean()


def test_n_best_and_the_trace():
    found = trained().search(HELD.scenes[:3], n_best=4, trace=True)
    assert [captions[0] for captions in found.captions] == trained().decode(HELD.scenes[:3])
    assert all(len(set(captions)) == 4 for captions in found.captions)
    assert (np.diff(found.scores) <= 0).all()
    assert found.trace.accepted.shape == (3, SMALL.chains, SMALL.steps)


def test_the_python_peer_scores_alike():
    peer, language = PythonDecoder(captioner := trained()), captioner.language
    energies, rng = captioner.energy(HELD.scenes), np.random.default_rng(0)
    walks = [
        peer.anneal(u, gains, rng.integers(3, len(language.words), 6).tolist(), [0.5] * 5 * i, i)
        for i, (u, gains) in enumerate(zip(np.asarray(energies.u), energies.gains.tolist(), strict=True))
    ]
    tokens = language.encode([language.text(words) for words, _ in walks])
    ours = jax.jit(jax.vmap(lambda own, y: -jaxcca.decode.init(language, own, y).energy))(energies, tokens)
    assert_allclose([score for _, score in walks], ours, atol=1e-4)


def test_required_words_are_in_every_caption_and_change_no_other():
    wanted = [["dog", "Jenny"], [], ["next to", "cat"], ["dog", "dog"]] * 10
    found = trained().search(HELD.scenes, require=wanted, n_best=3).captions
    for captions, phrases in zip(found, wanted, strict=True):
        assert all(f" {phrase.lower()} " in f" {text} " for text in captions for phrase in phrases)
    best = [captions[0] for captions in found]
    assert best[1::4] == trained().decode(HELD.scenes[1::4])
    assert best[::4] == trained().decode(HELD.scenes[::4], require=["jenny", "dog"])


@may_run_long
def test_required_words_may_fill_the_caption():
    words = trained().language.words[3:][: trained().max_length]
    assert sorted(trained().decode(HELD.scenes[:1], require=words)[0].split()) == sorted(words)


@pytest.mark.parametrize("form", ["names", "numbers", "sentences"])
def test_any_inputs_and_sentences_that_were_never_seen(form, tmp_path):
    colours, animals = ["red", "green", "blue", "grey"], ["fox", "hen", "elk", "cod"]
    pairs = [(c, a) for c in range(4) for a in range(4)]
    inputs = {
        "names": [{f"colour {c}", f"animal {a}"} for c, a in pairs],
        "numbers": [np.r_[np.eye(4)[c], np.eye(4)[a]] * 1e3 + 1e6 for c, a in pairs],
        "sentences": [
            f"{['rot', 'grün', 'blau', 'fahl'][c]} {['Fuchs', 'Huhn', 'Elch', 'Dorsch'][a]}" for c, a in pairs
        ],
    }[form]
    captions = [f"a {colours[c]} little {animals[a]}" for c, a in pairs]
    settings = Settings(max_phrase=2, min_count=2, order=2, history=0, start_temperature=0.2)
    caption.save(tmp_path, caption.train(inputs[1:], captions[1:], settings))
    assert caption.load(tmp_path).decode(inputs) == captions


def test_save_then_load_changes_nothing(tmp_path):
    caption.save(tmp_path, trained())
    assert caption.load(tmp_path).search(HELD.scenes).scores == trained().search(HELD.scenes).scores


def test_the_published_settings_warn_at_the_length_limit():
    published = caption.train(*TRAIN, Settings.published(n_components=32, max_phrase=3, eta=0.5, word_cost=0))
    assert published.settings.steps == math.ceil(math.log(3e-7) / math.log(0.995))
    assert not any(name.startswith("interaction") for name in published.feature_names)
    with pytest.warns(JaxccaWarning, match="reached max_length=8"):
        found = published.search(HELD.scenes)
    assert list(found.at_limit) == [len(captions[0].split()) == 8 for captions in found.captions]


@may_run_long
def test_only_the_search_can_name_a_pair_that_training_never_showed():
    def pair(text):
        return {"jenny", "dog"} <= facts(text)

    captioner = caption.train(
        TRAIN.scenes,
        [[text for text in own if not any(map(pair, own))] for own in TRAIN.captions],
        replace(SMALL, symmetric=False),
    )
    wanted = [scene for scene, own in zip(*scenes.synthetic(400, seed=2), strict=True) if any(map(pair, own))]
    loose = captioner.replace(strictness=0.01, fluency=0.005, consensus=0, splice_cost=0, prior=0)
    assert not any(map(pair, loose.retrieve(wanted)))
    assert np.mean(list(map(pair, loose.decode(wanted)))) > 0.2  # a reference names it about half of the time


def test_what_one_child_does_is_learned_of_the_other(tmp_path):
    def pair(text):
        return {"jenny", "dog"} <= facts(text)

    fewer = [[text for text in own if not pair(text)] for own in TRAIN.captions]
    caption.save(tmp_path, caption.train(TRAIN.scenes, fewer, SMALL))
    both_ways, one_way = caption.load(tmp_path), caption.train(TRAIN.scenes, fewer, replace(SMALL, symmetric=False))
    wanted = [scene for scene, own in zip(*scenes.synthetic(400, seed=2), strict=True) if any(map(pair, own))]
    assert not any(map(pair, both_ways.retrieve(wanted)))
    assert sum(map(pair, both_ways.decode(wanted))) > 3 + 2 * sum(map(pair, one_way.decode(wanted)))


def test_the_children_swap_in_english_only():
    before = ["mike's dog is near her", "mike and jenny love her hat", "the boy gave jenny his ball"]
    after = ["jenny's dog is near him", "mike and jenny love his hat", "the girl gave mike her ball"]
    (copy,), found = swap(
        [Scene((Clipart(2, 7, 100, 50), Clipart(4, 2, 120, 60, 1, True)))], [(0, tuple(own.split())) for own in before]
    )
    assert [" ".join(words) for _, words in found] == after
    assert copy == Scene((Clipart(3, 7, 400, 50, 0, True), Clipart(4, 2, 380, 60, 1, False)))
    assert swap([copy], [(0, ("mike", "wirft", "seinen", "ball"))]) == ([], [])


def test_empty_scenes_and_unknown_objects():
    with pytest.warns(JaxccaWarning, match="empty"):
        (text,) = trained().decode([Scene(())])
    assert text in trained().training_captions
    scene = HELD.scenes[0]
    with pytest.warns(JaxccaWarning, match="type 9, object 1"):
        assert trained().decode([Scene((*scene.objects, Clipart(9, 1, 0, 0)))]) == trained().decode([scene])


@pytest.mark.parametrize(
    "lines", ["Mike is\nJenny 's\n\nthe dog\nunicorn", "a ||| mike is ||| 1\nb ||| the dog ||| 1 1"]
)
def test_a_users_phrases(lines, tmp_path):
    (tmp_path / "phrases").write_text(lines)
    assert sorted(caption.train(*TRAIN, phrases=caption.read_phrases(tmp_path / "phrases")).phrases) == [
        "mike is",
        "the dog",
    ]


def test_tuning_selects_on_the_held_out_scenes():
    tuned, table = caption.tune(trained().replace(), *HELD, fluency=[5.0, 0.02])
    assert table["BLEU"][1] > table["BLEU"][0]
    assert tuned.settings.fluency == 0.02
    with pytest.raises(InputError, match="distinct"):
        caption.tune(tuned, *HELD, fluency=[5.0], min_distinct=0.9)


def test_scores():
    references = [["a b c d e f", "x"], "A b, c d e f."]
    scores = caption.evaluate(["a b c d", "a b c d e"], references, training=["a b c d"])
    assert scores == {"BLEU": pytest.approx(100 * math.exp(1 - 12 / 9)), "distinct": 2, "new": 0.5}
    assert caption.agreement([["a b c d", "a b c d"]])["BLEU"] == pytest.approx(100)
    pytest.importorskip("nltk", reason="install the extra 'meteor'")
    meteor = caption.evaluate(["the dogs run"], ["the dog runs"], meteor=True)["METEOR"]
    assert meteor == pytest.approx(100 * (1 - 0.5 / 27))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: caption.train(TRAIN.scenes, TRAIN.captions[1:]), "400 inputs and 399"),
        (lambda: caption.train(TRAIN.scenes, [None] * 400), "not all text"),
        (lambda: caption.train(*TRAIN, phrases=["unicorn"]), "no phrase"),
        (lambda: caption.train(TRAIN.scenes, ["the same"] * 400), "different captions"),
        (lambda: trained().decode(["a sentence"]), "trained on Scene"),
        (lambda: trained().decode(HELD.scenes[0]), "pass a list"),
        (lambda: trained().decode(HELD.scenes, require=["dog", "unicorn"]), "the word 'unicorn'"),
        (lambda: trained().decode(HELD.scenes, require=[["dog"], ["cat"]]), "each of the 40 inputs"),
        (lambda: trained().decode(HELD.scenes, require=trained().language.words[3:]), "max_length is"),
        (lambda: trained().replace(ridge=1), "cannot change"),
        (lambda: trained().replace(n_components=33), "train again"),
        (lambda: trained().replace(max_length=2).decode(HELD.scenes), "widen"),
        (lambda: Settings(cooling=1.0), "below 1"),
        (lambda: caption.evaluate(["a"], ["a", "b"]), "1 captions, 2 sets"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_abstract_scenes(data_folder):
    corpus = scenes.load(data_folder / "abstract_scenes")
    train, test = (corpus.take(corpus.split(name)) for name in ("train", "test"))
    with pytest.warns(JaxccaWarning, match="empty"):
        found = (captioner := caption.train(*train)).decode(test.scenes)
    scores = caption.evaluate(found, test.captions, training=train.captions, scenes=test.scenes)
    assert scores["BLEU"] >= 50
    assert scores["distinct"] >= 570
    assert scores["absent"] <= 0.017
    assert scores["new"] >= 0.02
    garbled = ["the dog a hamburger", "the cat is a helicopter", "mike is wearing a rocket in the sky"]
    whole = ["the dog has a hamburger", "the cat sees a helicopter", "mike is watching a rocket in the sky"]
    language = captioner.language
    signs = jax.jit(jax.vmap(lambda y: jaxcca.decode.init(language, lambda y: y.splice, y).energy))
    assert (signs(language.encode(garbled)) > signs(language.encode(whole)) + 1).all()


def test_the_length_of_a_caption_follows_its_input_and_is_saved(tmp_path):
    """Each sentence is its input's words in order, so only the length tells how many of them to write."""
    rng = np.random.default_rng(0)
    sentences = [
        " ".join(f"w{i}" for i in np.sort(rng.choice(40, rng.integers(4, 13), replace=False))) for _ in range(1540)
    ]
    inputs = np.array(
        [np.bincount([int(word[1:]) for word in text.split()], minlength=40) for text in sentences], float
    )
    captioner = caption.train(inputs[:1500], sentences[:1500], caption.Settings(n_components=16, epochs=0))
    assert captioner.settings.length_cost > 0.1

    def error(captioner):
        with warnings.catch_warnings(action="ignore"):
            return np.mean([len(text.split()) for text in captioner.decode(inputs[1500:])] - inputs[1500:].sum(1)) ** 2

    lengths = [len(text.split()) for text in captioner.retrieve(inputs[1500:])]
    assert np.corrcoef(lengths, inputs[1500:].sum(1))[0, 1] > 0.9
    assert error(captioner) < min(1, error(captioner.replace(length_cost=0.0)))
    caption.save(tmp_path, captioner)
    assert caption.load(tmp_path).retrieve(inputs[1500:]) == captioner.retrieve(inputs[1500:])


def test_a_sentence_that_breaks_off_or_starts_late_has_a_shortfall():
    nouns = ["dog", "cat", "man", "boy", "girl", "bird"]
    sentences = [f"the {a} sits in a {b}" for a in nouns for b in ("car", "tree", "boat", "field")] * 8
    language = jaxcca.decode.Language.of(sentences, min_length=1, max_length=8)

    def shortfall(text):
        return float(jaxcca.decode.init(language, lambda y: y.shortfall, language.encode(text)).energy)

    assert shortfall("the dog sits in a car") == 0
    assert min(map(shortfall, ["the dog sits in a", "sits in a car"])) > 1


def test_dense_inputs_get_the_projections_that_sparse_ones_do():
    x, y = reference.views(400, (60, 90, 1))[:2]
    x, y = (x - x.mean(0)) / x.std(0, ddof=1), sparse.csr_array((y > y.mean(0)).astype(np.float32))
    found = [ridge_cca(rows, y, 40, 0.1) for rows in (x, sparse.csr_array(x))]
    assert_allclose(found[0][1], found[1][1], rtol=0.01)
    products = [project.weights[:, :5] @ v[:, :5].T for project, _, v in found]
    assert_allclose(*products, atol=0.02 * abs(products[1]).max())
