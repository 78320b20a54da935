"""The best sum of 50 test correlations that we have reached on MNIST halves, with settings of our own choice.

python -m benchmarks mnist-best -- [--tune] [--epochs N] [--decay RATE] [--width UNITS]

With --tune, it trains on the first 50,000 images and scores the other 10,000.
"""

import argparse

import numpy as np
import optax

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality.mnist import COMPONENTS, halves, total

BATCH, RATE, MEAN_PIXEL = 512, 5e-3, 0.13


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--decay", type=float, default=0.35)
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args()
    train, test = ([x - MEAN_PIXEL for x in halves(split)] for split in ("train", "test"))
    if options.tune:
        train, test = zip(*(np.split(view, [50_000]) for view in train), strict=True)

    rates = optax.warmup_cosine_decay_schedule(0, RATE, 50, options.epochs * (len(train[0]) // BATCH))
    optimizer = optax.adamw(rates, b2=0.95, weight_decay=options.decay)
    model = jaxcca.DCCANOI(COMPONENTS, hidden=(options.width, options.width), standardize=False)
    fitted = jaxcca.fit(model, train, epochs=options.epochs, batch_size=BATCH, optimizer=optimizer)
    row = [f"392-{options.width}-{options.width}-50", str(options.epochs), f"{total(fitted, test):.2f}"]
    print_table(["networks", "epochs", "test sum"], [row])


if __name__ == "__main__":
    main()
