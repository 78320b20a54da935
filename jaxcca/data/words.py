"""Where words begin and end: by Unicode's character properties, and by a lexicon in scripts that have no spaces."""

import itertools
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import regex

# What each word costs in a split, in nats. A model saved with none keeps Python's \w, which has no vowel signs.
Lexicon = dict[str, float] | None

# Unicode's line breaking tells which letters stand with no spaces between words: Han, kana, Thai, Khmer and others.
_UNSPACED = r"[\w&&[\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{lb=NS}]]\p{M}*"
_LETTER, _RUN = regex.compile(rf"(?V1){_UNSPACED}"), regex.compile(rf"(?V1)(?:{_UNSPACED})+")
_GAP = regex.compile(rf"(?V1)(?<=(?:^| ){_UNSPACED}) (?={_UNSPACED}(?: |$))")
_TOKEN = r"\w+|[^\w\s]"

_LONGEST, _SAMPLE, _ROUNDS = 8, 300_000, 4  # letters in a word, and in the text that a lexicon is learned from
_UNKNOWN = 30.0  # the cost of a letter that is not in the lexicon
_BREVITY = 0.01  # against phrases that pass for words


def normalize(sentence: str) -> str:
    return unicodedata.normalize("NFKC", sentence).casefold()


def tokenizer(lexicon: Lexicon) -> Callable[[str], list[str]]:
    """Words and marks of punctuation, from text that has been through `with_spaces`."""
    return (re if lexicon is None else regex).compile(_TOKEN).findall


def with_spaces(text: str, lexicon: Lexicon) -> str:
    """Between the words of a script that has none. With an empty lexicon, each letter is a word."""
    if lexicon is None or text.isascii():
        return text
    return _RUN.sub(lambda run: f" {' '.join(_cheapest_split(run[0], lexicon))} ", text)


def without_spaces(words: Iterable[str]) -> str:
    """The reverse, for an empty lexicon."""
    return text if (text := " ".join(words)).isascii() else _GAP.sub("", text)


def count_words(text: str) -> float:
    """Roughly. Three letters of a script that has no spaces count as one."""
    rest, letters = _LETTER.subn(" ", text)
    return len(rest.split()) + letters / 3


def learn_lexicon(sentences: Sequence[str], least_rows: int = 2) -> dict[str, float]:
    """Find the words of the scripts that have no spaces, and the cost of each.

    A lexicon is saved, so it holds only words and letters that occur in at least `least_rows` of the sentences.
    """
    copies = Counter(normalize(text) for text in sentences if not text.isascii())
    sample: dict[str, list[str]] = {}
    size = 0
    for text in sorted(filter(_RUN.search, copies), key=lambda text: (zlib.crc32(ascii(text).encode()), text)):
        if size < _SAMPLE:
            sample[text] = _RUN.findall(text[:1000])
            size += len(text[:1000])
    runs = list(itertools.chain.from_iterable(sample.values()))
    rows: Counter[str] = Counter()
    if 2 * len(set(runs)) < len(runs):  # runs that repeat are words, which somebody has parted already
        for text, count in copies.items():
            rows.update(dict.fromkeys(_RUN.findall(text), count))
        lexicon = dict.fromkeys(sorted(rows), 1.0)
    else:
        lexicon = _unigram_costs(runs)
        for text, its_runs in sample.items():
            words = [piece for run in its_runs for piece in _pieces(run) if piece in lexicon]
            rows.update(dict.fromkeys(words, copies[text]))
    return {word: cost for word, cost in lexicon.items() if rows[word] >= least_rows}


def _pieces(run: str) -> Iterator[str]:
    """Yield each stretch of a run that is short enough to be a word."""
    letters = _LETTER.findall(run)
    for start in range(len(letters)):
        yield from itertools.accumulate(letters[start : start + _LONGEST])


def _unigram_costs(runs: list[str]) -> dict[str, float]:
    """Find the stretches of letters that describe the runs most briefly: a unigram model, by Viterbi training.

    A word costs its surprise, and its share of the cost of spelling it out once.
    """
    letters = Counter(letter for run in runs for letter in _LETTER.findall(run))
    surprise = {letter: math.log(2 * letters.total() / count) for letter, count in letters.items()}
    spellings: dict[str, float] = {}
    counts: Mapping[str, float] = Counter(piece for run in runs for piece in _pieces(run))
    for done in range(1, _ROUNDS + 1):
        counts = dict.fromkeys(letters, 0.5) | {word: n for word, n in counts.items() if n > 1 or word in letters}
        spellings = spellings or {word: sum(map(surprise.__getitem__, _LETTER.findall(word))) for word in counts}
        total = sum(counts.values())
        lexicon = {
            word: round(
                math.log(total / n) + spellings[word] * ((word not in letters) / n + _BREVITY * spellings[word]), 3
            )
            for word, n in counts.items()
        }
        if done < _ROUNDS:
            counts = Counter(word for run in runs for word in _cheapest_split(run, lexicon))
    return lexicon


def _cheapest_split(run: str, lexicon: dict[str, float]) -> list[str]:
    edges, costs, before = [0, *(letter.end() for letter in _LETTER.finditer(run))], [0.0], [0]
    for j, end in enumerate(edges[1:], 1):
        least, start = costs[-1] + lexicon.get(run[edges[j - 1] : end], _UNKNOWN), j - 1
        for i in range(max(0, j - _LONGEST), j - 1):
            if (word := run[edges[i] : end]) in lexicon and (cost := costs[i] + lexicon[word]) < least:
                least, start = cost, i
        costs.append(least)
        before.append(start)
    words, j = [], len(edges) - 1
    while j:
        words.append(run[edges[before[j]] : edges[j]])
        j = before[j]
    return words[::-1]
