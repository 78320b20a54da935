"""Are translations whole and long enough, with default settings and only 12,000 German sentences to learn from?

python -m benchmarks whole-translations
"""

import warnings

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.quality.photograph_captions import FOR_SCENES
from jaxcca import caption
from jaxcca.decode.ngrams import tokenize

ROWS = 12_000
# A model wrote this list, to judge by. The captioner knows none.
FUNCTION_WORDS = """a an the his her their its of in on at with to for by from as into near over under through
and while that who is are"""


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    folder = data_folder("multi30k")
    train, test = (jaxcca.data.load_multi30k(folder, split, ("de", "en")).views for split in ("train", "test_2016"))
    captioner = caption.train(*(sentences[:ROWS] for sentences in train))
    systems = {
        "default": captioner.decode(test[0]),
        "the costs for scenes": captioner.replace(**FOR_SCENES).decode(test[0]),
        "references": test[1],
    }

    def row(name: str, found: list[str]) -> list[str]:
        sentences = list(map(tokenize, found))
        broken = np.mean([words[-1] in FUNCTION_WORDS.split() for words in sentences])
        bleu = "" if found is test[1] else f"{caption.evaluate(found, test[1])['BLEU']:.1f}"
        return [name, bleu, f"{np.mean(list(map(len, sentences))):.1f}", f"{broken:.1%}"]

    print_table(["system", "BLEU", "words", "end on a function word"], map(row, systems, systems.values()))


if __name__ == "__main__":
    main()
