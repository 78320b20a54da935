"""Table 2 of Papasarantopoulos, Jiang and Cohen (2018), on the test scenes of the block split.

python -m benchmarks captions -- [SYSTEM ...] [--seeds 3]
"""

import argparse
import copy
import functools
import itertools
import sys
import time
import warnings

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.quality.captioners import neural, smt, template, variety
from benchmarks.quality.captioners.grammar import are_whole
from jaxcca import caption
from jaxcca.caption.scoring import grouped

FORMATS = {"BLEU": ".1f", "METEOR": ".1f", "distinct": ",.0f", "new": ".1%", "absent": ".1%", "at limit": ".1%"}
FORMATS |= {"garbled": ",.0f"}
PAPER = {"LBL": "7.3", "MLBL": "12.3", "Image": "12.8", "Keyword": "14.7", "Template": "40.3", "SMT": "43.7"}
PAPER |= {"SEQ2SEQ": "10.2", "published": "26.1", "references": "24.1"}
RIVALS = {"Template": template.template, "SMT": smt.smt, "SEQ2SEQ": neural.seq2seq, "MLBL": neural.mlbl}
RIVALS |= {"LBL": neural.lbl}
CAUTION = (8, 4, 2, 1, 0.5, 0.25, 0.1)  # the factor on `consensus` and `fluency`


def cautious(captioner: caption.Captioner, factor: float) -> caption.Captioner:
    own = captioner.settings
    splice_cost = max(1, factor) * own.splice_cost  # it must keep up with what a splice can gain
    return captioner.replace(consensus=factor * own.consensus, fluency=factor * own.fluency, splice_cost=splice_cost)


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held, test = (corpus.take(corpus.split(name)) for name in ("train", "validation", "test"))

    @functools.cache
    def default(seed, step=1, **changes):
        return caption.train(train.scenes[::step], train.captions[::step], caption.Settings(seed=seed, **changes))

    published = functools.cache(lambda: caption.train(*train, caption.Settings.published()))
    copied = functools.cache(lambda seed: caption.baselines(default(seed), test.scenes, *train, seed=seed))
    rival = functools.cache(lambda name, seed: itertools.tee(RIVALS[name](train, held, test.scenes, seed), 1)[0])
    systems = {
        "default": lambda seed: default(seed).decode(test.scenes, seed=seed),
        "its best start": lambda seed: default(seed).retrieve(test.scenes),
        "default, no splice cost": lambda seed: default(seed).replace(splice_cost=0).decode(test.scenes, seed=seed),
        "default, not symmetric": lambda seed: default(seed, symmetric=False).decode(test.scenes, seed=seed),
        "default, a tenth of the scenes": lambda seed: default(seed, 10).decode(test.scenes, seed=seed),
        "that one's best start": lambda seed: default(seed, 10).retrieve(test.scenes),
        "published": lambda seed: published().decode(test.scenes, seed=seed),
        "published, no word cost": lambda seed: published().replace(word_cost=0).decode(test.scenes, seed=seed),
        **{name: lambda seed, name=name: next(copy.copy(rival(name, seed))) for name in RIVALS},
        "Keyword": lambda seed: copied(seed)["keyword"],
        "Image": lambda seed: copied(seed)["nearest scene"],
        "references": None,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("systems", nargs="*", default=list(systems), help=", ".join(systems))
    parser.add_argument("--seeds", type=int, default=3)
    options, judging = parser.parse_args(), {"training": train.captions, "scenes": test.scenes, "meteor": True}

    seen, firsts = set(itertools.chain(*grouped(train.captions))), [own[0] for own in grouped(test.captions) if own]

    def garbled(found):
        return are_whole([text for text in found if text and text not in seen]).count(False)

    def measures(name, seed):
        if name == "references":
            return caption.agreement(test.captions, **judging) | {"at limit": 0, "garbled": garbled(firsts)}
        found = systems[name](seed)
        limit = np.mean([len(text.split()) >= published().max_length for text in found])
        return caption.evaluate(found, test.captions, **judging) | {"at limit": limit, "garbled": garbled(found)}

    rows = []
    for name in options.systems:
        begun, count = time.perf_counter(), 1 if name in ("Template", "SMT", "Keyword", "references") else options.seeds
        found = [measures(name, seed) for seed in range(count)]
        cells = [f"{np.mean([own[column] for own in found]):{form}}" for column, form in FORMATS.items()]
        spread = f" ± {np.std([own['BLEU'] for own in found], ddof=1):.1f}" if count > 1 else ""
        rows.append([name, PAPER.get(name, ""), cells[0] + spread, *cells[1:]])
        print(*rows[-1], f"({time.perf_counter() - begun:.0f} s)", sep=" | ", file=sys.stderr, flush=True)
    print_table(["system", "the paper's BLEU", *FORMATS], rows)
    if len(options.systems) < len(systems):
        return
    sweeps = {
        "default": (cautious(default(0), factor).decode(test.scenes) for factor in CAUTION),
        "its best start": (cautious(default(0), factor).retrieve(test.scenes) for factor in CAUTION),
        "published": (published().replace(n_components=m).decode(test.scenes) for m in (10, 30, 100, 300)),
        **{name: rival(name, 0) for name in RIVALS if name != "LBL"},
        **{name: [systems[name](0)] for name in ("LBL", "Keyword", "Image")},
    }
    variety.report({name: [caption.evaluate(own, test.captions) for own in each] for name, each in sweeps.items()})


if __name__ == "__main__":
    main()
