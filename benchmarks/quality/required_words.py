"""Captions that must name two objects of their scene, which no training caption names together.

python -m benchmarks required-words -- [--split validation] [--show]
"""

import argparse
import itertools
import warnings

import jax
import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.quality.captioners.grammar import are_whole, surprises
from jaxcca import caption, decode
from jaxcca.caption.scoring import grouped
from jaxcca.scenes.clipart import CATEGORY


def unseen_pairs(train, held) -> dict[int, list[str]]:
    """One pair, at random, for each scene that has any. Only objects whose name is one word take part."""
    words = [set(text.split()) for group in grouped(train.captions) for text in group]
    names = set(CATEGORY) & set().union(*words)
    seen = {pair for own in words for pair in itertools.combinations(sorted(own & names), 2)}
    rng, chosen = np.random.default_rng(0), {}
    for i, scene in enumerate(held.scenes):
        own = sorted({item.name for item in scene.objects} & names)
        if pairs := [pair for pair in itertools.combinations(own, 2) if pair not in seen]:
            chosen[i] = list(pairs[rng.integers(len(pairs))])
    return chosen


def by_rank(captioner, scenes, pairs) -> list[str]:
    """The training caption that scores best, of those with the most required words."""
    language, stored = captioner.language, set(captioner.training_captions)
    texts = sorted(text for text in stored if language.min_length <= len(text.split()) <= language.max_length)
    has = {word: np.array([word in text.split() for text in texts], int) for word in set().union(*pairs)}
    counts = (sum(has[word] for word in pair) for pair in pairs)
    return _best(captioner, scenes, [[texts[i] for i in np.flatnonzero(own == own.max())] for own in counts])


def by_insertion(captioner, scenes, pairs, captions) -> list[str]:
    """Each missing word in turn goes where it scores best."""

    def options(words, word):
        places = range(len(words) + 1) if word not in words and len(words) < captioner.max_length else ()
        return [" ".join([*words[:i], word, *words[i:]]) for i in places] or [" ".join(words)]

    for words in zip(*pairs, strict=True):
        captions = _best(captioner, scenes, list(map(options, map(str.split, captions), words)))
    return captions


def _best(captioner, scenes, candidates) -> list[str]:
    language, energies = captioner.language, jax.device_get(captioner.energy(scenes))
    rate = jax.jit(jax.vmap(lambda language, energy, y: decode.init(language, energy, y).energy, (None, None, 0)))
    best = []
    for i, texts in enumerate(candidates):
        rows = language.encode(texts)
        rows = np.resize(rows, (4 ** (len(rows).bit_length() // 2 + 1), rows.shape[1]))  # few sizes to compile
        best.append(texts[np.argmin(np.asarray(rate(language, jax.tree.map(lambda x, i=i: x[i], energies), rows)))])
    return best


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--split", default="test")
    parser.add_argument("--show", action="store_true", help="print the words, and each system's caption")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held = (corpus.take(corpus.split(name)) for name in ("train", options.split))
    chosen, captioner = unseen_pairs(train, held), caption.train(*train)
    (scenes, references), pairs = held.take(list(chosen)), list(chosen.values())
    ranked = by_rank(captioner, scenes, pairs)
    systems = {
        "search": captioner.decode(scenes, require=pairs),
        "search, no splice cost": captioner.replace(splice_cost=0).decode(scenes, require=pairs),
        "greedy insertion": by_insertion(captioner, scenes, pairs, ranked),
        "ranking": ranked,
    }
    rows, limit = [], np.quantile(surprises([own[0] for own in grouped(references) if own]), 0.95)
    for name, found in systems.items():
        both = np.mean([set(pair) <= set(text.split()) for text, pair in zip(found, pairs, strict=True)])
        scores = caption.evaluate(found, references, scenes=scenes)
        judged = np.mean(are_whole(found)), np.mean(surprises(found) <= limit)
        shares = (f"{share:.1%}" for share in (both, *judged, scores["absent"]))
        rows.append([name, f"{len(scenes):,}", *shares, f"{scores['BLEU']:.1f}"])
    print_table(["system", "scenes", "both words", "parsed", "GPT-2", "absent", "BLEU"], rows)
    if options.show:
        print(*map("\t".join, zip(map(" + ".join, pairs), *systems.values(), strict=True)), sep="\n")


if __name__ == "__main__":
    main()
