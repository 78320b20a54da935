"""A test that ranking cannot pass: no training caption names these pairs of child and object.

python -m benchmarks held-out-pairs -- [--split validation]

The pairs are the ten objects that captions most often name with one child, given to Mike and Jenny in turn.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from jaxcca.caption.scoring import grouped
from jaxcca.scenes.clipart import CATEGORY, CHILDREN

NAMES = re.compile(rf"\b({'|'.join(sorted(CATEGORY, key=len, reverse=True))})\b")


def named(caption: str) -> set[str]:
    return set(NAMES.findall(caption))


def pairs_in(caption: str, pairs: list[set[str]]) -> list[set[str]]:
    names = named(caption)
    return [pair for pair in pairs if pair <= names]


def choose_pairs(groups: list[list[str]]) -> list[set[str]]:
    each = (named(caption) for group in groups for caption in group)
    counts = Counter(name for own in each if len(own & {*CHILDREN}) == 1 for name in sorted(own - {*CHILDREN}))
    return [{CHILDREN[i % 2], name} for i, (name, _) in enumerate(counts.most_common(10))]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--split", default="test")
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held = (corpus.take(corpus.split(name)) for name in ("train", parser.parse_args().split))
    pairs = choose_pairs(groups := grouped(train.captions))
    wanted = [[pair for caption in group for pair in pairs_in(caption, pairs)] for group in grouped(held.captions)]
    shares = [
        np.mean([bool(pairs_in(caption, pairs)) for caption in group or [""]]) for group in grouped(held.captions)
    ]
    scenes, wanted = zip(*((scene, own) for scene, own in zip(held.scenes, wanted, strict=True) if own), strict=True)

    def right(captions: list[str]) -> float:
        return np.mean([bool(pairs_in(caption, own)) for caption, own in zip(captions, wanted, strict=True)])

    fewer = [[caption for caption in group if not pairs_in(caption, pairs)] for group in groups]
    rows = []
    for name, (captions, symmetric) in {
        "the pairs": (fewer, True),
        "the pairs, with `symmetric=False`": (fewer, False),
        "nothing": (groups, True),
    }.items():
        captioner = jaxcca.caption.train(train.scenes, captions, jaxcca.caption.Settings(symmetric=symmetric))
        loose = captioner.replace(splice_cost=0.0)
        searches = [np.mean([right(own.decode(scenes, seed=seed)) for seed in range(3)]) for own in (captioner, loose)]
        rows.append([name, f"{right(captioner.retrieve(scenes)):.1%}", *(f"{own:.1%}" for own in searches)])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(f"{len(scenes)} scenes whose references name one of {[' + '.join(sorted(own)) for own in pairs]}")
    print(f"a single reference names it in {np.mean(list(filter(None, shares))):.1%}\n")
    print_table(["held out", "ranking", "search", "search, no splice cost"], rows)


if __name__ == "__main__":
    main()
