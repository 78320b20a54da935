"""Table 2 of Papasarantopoulos, Jiang and Cohen (2018), on the test scenes of the block split.

python -m benchmarks captions -- [SYSTEM ...] [--seeds 3]
"""

import argparse
import functools
import sys
import time
import warnings

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.quality.captioners import neural, smt, template
from jaxcca import caption

FORMATS = {"BLEU": ".1f", "METEOR": ".1f", "distinct": ",.0f", "new": ".1%", "absent": ".1%", "at limit": ".1%"}
PAPER = {"LBL": "7.3", "MLBL": "12.3", "Image": "12.8", "Keyword": "14.7", "Template": "40.3", "SMT": "43.7"}
PAPER |= {"SEQ2SEQ": "10.2", "published": "26.1", "references": "24.1"}
SAFER = {"consensus": 0.06, "fluency": 0.007}


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held, test = (corpus.take(corpus.split(name)) for name in ("train", "validation", "test"))

    @functools.cache
    def default(seed, step=1, **changes):
        return caption.train(train.scenes[::step], train.captions[::step], caption.Settings(seed=seed, **changes))

    published = functools.cache(lambda: caption.train(*train, caption.Settings.published()))
    copied = functools.cache(lambda seed: caption.baselines(default(seed), test.scenes, *train, seed=seed))
    others = {"Template": template.template, "SMT": smt.smt, "SEQ2SEQ": neural.seq2seq, "MLBL": neural.mlbl}
    systems = {
        "default": lambda seed: default(seed).decode(test.scenes, seed=seed),
        "its best start": lambda seed: default(seed).retrieve(test.scenes),
        "default, safer": lambda seed: default(seed).replace(**SAFER).decode(test.scenes, seed=seed),
        "default, not symmetric": lambda seed: default(seed, symmetric=False).decode(test.scenes, seed=seed),
        "default, a tenth of the scenes": lambda seed: default(seed, 10).decode(test.scenes, seed=seed),
        "that one's best start": lambda seed: default(seed, 10).retrieve(test.scenes),
        "published": lambda seed: published().decode(test.scenes, seed=seed),
        "published, no word cost": lambda seed: published().replace(word_cost=0).decode(test.scenes, seed=seed),
        **{
            name: functools.partial(own, train, held, test.scenes)
            for name, own in (others | {"LBL": neural.lbl}).items()
        },
        "Keyword": lambda seed: copied(seed)["keyword"],
        "Image": lambda seed: copied(seed)["nearest scene"],
        "references": None,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("systems", nargs="*", default=list(systems), help=", ".join(systems))
    parser.add_argument("--seeds", type=int, default=3)
    options, judging = parser.parse_args(), {"training": train.captions, "scenes": test.scenes, "meteor": True}

    def measures(name, seed):
        if name == "references":
            return caption.agreement(test.captions, **judging) | {"at limit": 0}
        found = systems[name](seed)
        limit = np.mean([len(text.split()) >= published().max_length for text in found])
        return caption.evaluate(found, test.captions, **judging) | {"at limit": limit}

    rows = []
    for name in options.systems:
        begun, count = time.perf_counter(), 1 if name in ("Template", "SMT", "Keyword", "references") else options.seeds
        found = [measures(name, seed) for seed in range(count)]
        cells = [f"{np.mean([own[column] for own in found]):{form}}" for column, form in FORMATS.items()]
        spread = f" ± {np.std([own['BLEU'] for own in found], ddof=1):.1f}" if count > 1 else ""
        rows.append([name, PAPER.get(name, ""), cells[0] + spread, *cells[1:]])
        print(*rows[-1], f"({time.perf_counter() - begun:.0f} s)", sep=" | ", file=sys.stderr, flush=True)
    print_table(["system", "the paper's BLEU", *FORMATS], rows)


if __name__ == "__main__":
    main()
