"""The best sum of 50 test correlations that we have reached on MNIST halves, with settings of our own choice.

python -m benchmarks mnist-best -- [--tune] [--epochs N] [--dropout SHARE] [--decay RATE] [--width UNITS]

With --tune, it trains on the first 50,000 images and scores the other 10,000.
"""

import argparse
import time

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality.mnist import COMPONENTS, halves, total

BATCH, RATE = 512, 5e-3


class Network(nn.Module):
    """Two GELU layers, on pixels of which some are hidden in each step."""

    width: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Dropout(self.dropout, deterministic=not train)(x) - 0.13  # the mean pixel
        for _ in range(2):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(COMPONENTS, use_bias=False)(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--dropout", type=float, default=0.05)
    parser.add_argument("--decay", type=float, default=0.3)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    train, test = halves("train"), halves("test")
    if options.tune:
        train, test = zip(*(np.split(view, [50_000]) for view in train), strict=True)

    rates = optax.warmup_cosine_decay_schedule(0, RATE, 50, options.epochs * (len(train[0]) // BATCH))
    optimizer = optax.adamw(rates, b2=0.95, weight_decay=options.decay)
    model = jaxcca.DCCANOI(COMPONENTS, encoders=(Network(options.width, options.dropout),) * 2)
    begun = time.perf_counter()
    fitted = jaxcca.fit(model, train, epochs=options.epochs, batch_size=BATCH, optimizer=optimizer)
    seconds = time.perf_counter() - begun
    row = [
        f"392-{options.width}-{options.width}-50",
        str(options.epochs),
        f"{seconds:.0f}",
        f"{total(fitted, test):.2f}",
    ]
    print_table(["networks", "epochs", "seconds", "test sum"], [row])


if __name__ == "__main__":
    main()
