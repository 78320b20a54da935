"""The NOI step with bfloat16 networks, beside float32 ones. Statistics and parameters are float32 in both.

python -m benchmarks.half_precision [--width 2048] [--batch 4096]
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxcca
from benchmarks.common import machine, print_table, seconds
from benchmarks.noi_step import COMPONENTS, OPTIMIZER, draw
from jaxcca.train.epoch import compiled_epoch

STEPS, ROUNDS = 16, 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=4096)
    options, held, table = parser.parse_args(), draw(4096, seed=1), []
    data = jax.device_put(jaxcca.Batch(tuple(draw(STEPS * options.batch, seed=2)[:2])))
    rows = jnp.arange(STEPS * options.batch).reshape(STEPS, -1)
    for dtype in (jnp.float32, jnp.bfloat16):
        hidden = [layer for _ in range(3) for layer in (nn.Dense(options.width, dtype=dtype), nn.tanh)]
        encoder = nn.Sequential([*hidden, nn.Dense(COMPONENTS, dtype=dtype)])
        model = jaxcca.DCCANOI(COMPONENTS, encoders=(encoder, encoder))
        states = [jaxcca.init(model, OPTIMIZER, jax.random.key(0), data)]

        def train(model=model, states=states) -> None:
            states[0] = jax.block_until_ready(compiled_epoch()(model, OPTIMIZER, states[0], data, rows))[0]

        step = np.median([seconds(train) for _ in range(ROUNDS)][1:]) / STEPS
        outputs = [model.encode(states[0].params, held[view], view) for view in (0, 1)]
        quality = jaxcca.fit(jaxcca.CCA(COMPONENTS), outputs).correlations.mean()
        table.append([dtype.dtype.name, f"{1e3 * step:.2f}", f"{quality:.3f}"])
    print(f"{machine()}\n")
    print_table(["networks", "ms a step", "quality"], table)


if __name__ == "__main__":
    main()
