"""Captions of 1,000 real photographs, beside the consensus of neighbours and a small neural captioner.

python -m benchmarks photograph-captions

Every system learns from the five English descriptions of 6,000 photographs, and sees the same ResNet-50 features.
"""

import warnings
from collections import Counter

import numpy as np
from scipy import sparse

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality import flickr8k
from benchmarks.quality.captioners import neural
from benchmarks.quality.captioners.grammar import surprises
from jaxcca import caption
from jaxcca.caption.scoring import grouped
from jaxcca.scenes import Corpus

NEIGHBOURS = 30
FOR_SCENES = {"splice_cost": 0.06, "shortfall_cost": 0, "length_cost": 0}
SHOWN = 200  # captions that are printed, for reading


def ngrams(text: str) -> Counter:
    words = text.split()
    return Counter(tuple(words[i : i + n]) for n in range(1, 5) for i in range(len(words) - n + 1))


def consensus_of_neighbours(train: Corpus, x: np.ndarray) -> list[str]:
    """Of the nearest photographs' captions, take the one whose n-grams agree best with the others (Devlin 2015)."""
    groups, chosen = grouped(train.captions), []
    for nearest in jaxcca.retrieval.top_k(x, train.scenes, NEIGHBOURS).indices:
        counted = {text: ngrams(text) for i in nearest for text in groups[i]}
        pooled = Counter(gram for grams in counted.values() for gram in grams)
        usual = np.mean([grams.total() for grams in counted.values()])
        # This is the mean F-measure against the others, with their mean length in place of each one's.
        agreement = {
            text: sum(pooled[g] - 1 for g in grams) / (grams.total() + usual) for text, grams in counted.items()
        }
        chosen.append(max(agreement, key=agreement.get))
    return chosen


def gru(train: Corpus, held: Corpus, x: np.ndarray) -> list[str]:
    train, held = (Corpus(sparse.csr_array(part.scenes), part.captions) for part in (train, held))
    return next(neural.seq2seq(train, held, sparse.csr_array(x), 0, lengths=(9, 13, 21)))


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    train, held, test = (Corpus(flickr8k.features(part), flickr8k.descriptions(part, "en")) for part in flickr8k.ROWS)
    captioner = caption.train(*train)
    systems = {
        "default": captioner.decode(test.scenes),
        "its best start": captioner.retrieve(test.scenes),
        "the costs for scenes": captioner.replace(**FOR_SCENES).decode(test.scenes),
        "consensus of 30 neighbours": consensus_of_neighbours(train, test.scenes),
        "GRU": gru(train, held, test.scenes),
    }
    print(*systems["default"][:SHOWN], "", sep="\n")
    references = [group[0] for group in grouped(test.captions)]
    limit = np.quantile(surprises(references), 0.95)

    def row(name: str, found: list[str]) -> list[str]:
        scores = caption.evaluate(found, test.captions, training=captioner.training_captions)
        words = np.mean([len(text.split()) for text in found])
        figures = [f"{scores['BLEU']:.1f}", f"{words:.1f}", f"{scores['distinct']:,}", f"{scores['new']:.0%}"]
        return [name, *figures, f"{np.mean(surprises(found) > limit):.1%}"]

    print_table(["system", "BLEU", "words", "distinct", "new", "odd to GPT-2"], map(row, systems, systems.values()))


if __name__ == "__main__":
    main()
