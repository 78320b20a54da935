"""Retrieval in scripts that have no spaces, beside the same text with them.

python -m benchmarks scripts
"""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table

# The first letter of each, how many there are, and the letters in a word.
SCRIPTS = {"Han": (0x4E00, 2500, (1, 3)), "kana": (0x3042, 80, (2, 5)), "Thai": (0x0E01, 46, (2, 7))}


def respelled(sentences: list[str], script: str, seed: int) -> list[str]:
    """Each word gets a random spelling. Common words are shorter, and the letters follow Zipf's law."""
    (first, count, (least, most)), rng = SCRIPTS[script], np.random.default_rng(seed)
    split = [re.findall(r"\w+", sentence.lower()) for sentence in sentences]
    chances, spellings, taken = 1 / np.arange(10, count + 10), {}, {""}
    for rank, (word, _) in enumerate(Counter(word for words in split for word in words).most_common()):
        spelling = ""
        while spelling in taken:
            size = rng.integers(least, most + 1 if rank > 50 else least + 2)
            spelling = "".join(chr(first + i) for i in rng.choice(count, size, p=chances / chances.sum()))
        taken.add(spellings.setdefault(word, spelling))
    return [" ".join(map(spellings.__getitem__, words)) for words in split]


def recall(fit: Callable, source: list[str], target: list[str], held: int) -> float:
    """The mean R@1 of both directions, on the last rows."""
    fitted = fit((source[:-held], target[:-held]))
    with warnings.catch_warnings(action="ignore"):
        f, g = fitted.embed(source[-held:], 0), fitted.embed(target[-held:], 1)
    return float(np.mean([jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*pair)) for pair in ((f, g), (g, f))]))


def main() -> None:
    train, test = (jaxcca.data.load_multi30k(data_folder("multi30k"), split).views for split in ("train", "test_2016"))
    english, german = (seen[-5000:] + held for seen, held in zip(train, test, strict=True))

    def row(script: str, model: jaxcca.CCA | jaxcca.Contrastive) -> list[str]:
        spaced, fit = respelled(german, script, seed=7), functools.partial(jaxcca.fit, model)
        forms = spaced, [sentence.replace(" ", "") for sentence in spaced]
        return [script, type(model).__name__, *(f"{recall(fit, english, own, 1000):.3f}" for own in forms)]

    rows = (row(script, model) for script in SCRIPTS for model in (jaxcca.CCA(256), jaxcca.Contrastive(256)))
    print_table(["script", "model", "R@1 with spaces", "without"], rows)


if __name__ == "__main__":
    main()
