"""Canonical correlation inference beyond scenes: English from German, on Multi30K.

python -m benchmarks translation

η and the fluency weight are tuned on part of the validation set, and the scores are of test 2016.
"""

import warnings

import jaxcca
from benchmarks.common import data_folder, print_table
from jaxcca import caption

TUNING_ROWS = 128
SETTINGS = caption.Settings(
    n_components=512,
    ridge=0.5,
    max_phrase=3,
    order=3,
    history=0,
    epochs=0,
    strictness=0.15,
    splice_cost=0.06,
    shortfall_cost=0.0,
    length_cost=0.0,
    start_temperature=0.02,
    stop_temperature=0.001,
    cooling=0.998,
)


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    folder = data_folder("multi30k")
    train, held, test = (
        jaxcca.data.load_multi30k(folder, s, ("de", "en")).views for s in ("train", "val", "test_2016")
    )
    grid = {"eta": [0.0, 0.01], "fluency": [0.002, 0.004]}
    captioner, table = caption.tune(caption.train(*train, SETTINGS), *(x[:TUNING_ROWS] for x in held), **grid)
    print(table.to_string(index=False), end="\n\n")
    systems = {"sampler": captioner.decode(test[0]), "its best start": captioner.retrieve(test[0])}
    systems |= {"nearest German sentence": caption.baselines(captioner, test[0], *train)["nearest scene"]}
    scores = {name: caption.evaluate(found, test[1], training=train[1]) for name, found in systems.items()}
    print_table(["system", "BLEU", "new"], [[n, f"{s['BLEU']:.1f}", f"{s['new']:.0%}"] for n, s in scores.items()])
    for german, english in zip(test[0][:5], systems["sampler"], strict=False):
        print(f"\n{german}\n{english}")


if __name__ == "__main__":
    main()
