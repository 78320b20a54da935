"""The NOI step beside eager PyTorch, at batch 256 with 500-500-500-500-128 tanh networks and Adam.

python -m benchmarks.noi_step

Every contender takes the same batches, and all but the online one the same weights. Rounds are interleaved, and a
ratio is the median over rounds, so that a slow spell of the machine falls on both sides.
"""

import argparse
import itertools
import time

import jax
import numpy as np
import optax
import torch

import jaxcca
from benchmarks import torch_noi
from benchmarks.common import machine, print_table, seconds
from benchmarks.torch_noi import DEVICE, tensor, wait
from jaxcca.cli.throughput import product_rate
from jaxcca.train.step import compiled_epoch, compiled_init

BATCH, STEPS, WIDTHS = 256, 30, (500, 500, 500, 500, 128)
COMPONENTS, HELD_OUT = WIDTHS[-1], 4096
OPTIMIZER = optax.adam(1e-4)


def draw(rows: int, seed: int) -> list[np.ndarray]:
    """x, y and z. The views share 128 signals, and 32 more with z."""
    maps = np.random.default_rng(0).normal(size=(3, 160, WIDTHS[0])) / 160**0.5
    maps[2, :128] = 0
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(rows, 160))
    return [(0.7 * (shared @ m + rng.normal(size=(rows, WIDTHS[0])))).astype(np.float32) for m in maps]


def batches(round_: int) -> list[np.ndarray]:
    return draw(BATCH * STEPS, seed=10 + round_)


class Ours:
    def __init__(self, variant: str, first: list[np.ndarray]) -> None:
        settings = {"hidden": WIDTHS[1:-1]}
        cls = {"noi": jaxcca.DCCANOI, "online": jaxcca.OnlineDPCCA}.get(variant, jaxcca.DPCCA)
        self.model = cls.published(COMPONENTS, **settings, **({"variant": variant} if cls is jaxcca.DPCCA else {}))
        start = first if variant == "online" else [x[:BATCH] for x in first]  # it measures Z only once
        self.state = compiled_init()(self.model, OPTIMIZER, jax.random.key(0), self.prepare(start))
        self.rows = np.arange(BATCH * STEPS).reshape(STEPS, BATCH)
        begun = time.perf_counter()
        self.epoch = compiled_epoch().lower(self.model, OPTIMIZER, self.state, self.prepare(first), self.rows).compile()
        self.compile_seconds = time.perf_counter() - begun

    def prepare(self, data: list[np.ndarray]) -> jaxcca.Batch:
        batch = jaxcca.Batch(tuple(data[:2]), data[2] if self.model.needs_given else None)
        return jax.block_until_ready(jax.device_put(batch))

    def train(self, data: jaxcca.Batch) -> None:
        self.state = jax.block_until_ready(self.epoch(self.model, self.state, data, self.rows))[0]

    def encode(self, x: np.ndarray, view: int) -> np.ndarray:
        return np.asarray(self.model.encode(self.state.params, x, view))


class Peer:
    def __init__(self, variant: str, params: dict, first: list[np.ndarray], fused: bool) -> None:
        self.count = 2 if variant == "noi" else 3
        self.trainer = torch_noi.twin(variant, params, tuple(x[:BATCH] for x in self.prepare(first)), fused=fused)

    def prepare(self, data: list[np.ndarray]) -> list[torch.Tensor]:
        return [tensor(x) for x in data[: self.count]]

    def train(self, data: list[torch.Tensor]) -> None:
        for rows in torch.arange(BATCH * STEPS, device=DEVICE).split(BATCH):
            self.trainer.step(tuple(x[rows] for x in data))
        wait()

    @torch.no_grad()
    def encode(self, x: np.ndarray, view: int) -> np.ndarray:
        return self.trainer.networks["fg"[view]](tensor(x)).cpu().numpy()


def network_flops(variant: str) -> int:
    """The networks' forward and backward products, which no implementation can avoid."""
    layers = [2 * BATCH * a * b for a, b in itertools.pairwise(WIDTHS)]
    return (3 if variant == "b" else 2) * (3 * sum(layers) - layers[0])


def quality(contender: Ours | Peer, variant: str) -> float:
    """Mean canonical correlation of the outputs on new rows, given z for the partial variants."""
    x, y, z = draw(HELD_OUT, seed=1)
    model = jaxcca.CCA(COMPONENTS) if variant == "noi" else jaxcca.PCCA(COMPONENTS)
    outputs = contender.encode(x, 0), contender.encode(y, 1)
    return float(jaxcca.fit(model, outputs, z if model.needs_given else None).correlations.mean())


def compare(variant: str, rounds: int, rate: float, compiled: bool) -> list[list[str]]:
    first = batches(0)
    ours = {"jaxcca": Ours(variant, first)}
    if variant == "a":
        ours["jaxcca, online"] = Ours("online", first)
    params = ours["jaxcca"].state.params
    peers = {"PyTorch": Peer(variant, params, first, False), "PyTorch, fused Adam": Peer(variant, params, first, True)}
    if compiled:
        peers["PyTorch, compiled"] = peer = Peer(variant, params, first, True)
        peer.trainer.loss = torch.compile(peer.trainer.loss)
    times: dict[str, list[float]] = {name: [] for name in ours | peers}
    for round_ in range(rounds + 1):
        data = batches(round_)
        for name, contender in (ours | peers).items():
            times[name].append(seconds(contender.train, contender.prepare(data)) / STEPS)
    rows = []
    for name, contender in (ours | peers).items():
        own = np.array(times[name][1:])  # the first round warms up
        rows.append(
            [
                variant,
                name,
                "{:.3g} ({:.3g} to {:.3g})".format(*1e3 * np.percentile(own, [50, 25, 75])),
                *(f"{np.median(times[peer][1:] / own):.2f}" for peer in ("PyTorch", "PyTorch, fused Adam")),
                f"{network_flops(variant) / np.median(own) / rate:.0%}",
                f"{quality(contender, variant):.3f}",
                f"{contender.compile_seconds:.1f}" if name in ours else "",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which needs a C++ compiler")
    options = parser.parse_args()
    rate = max(product_rate() for _ in range(5))
    print(f"{machine()}; torch {torch.__version__} on {DEVICE}; best product rate {rate / 1e9:.0f} GFLOP/s\n")
    header = ["variant", "step", "ms (quartiles)", "× PyTorch", "× fused", "share of rate", "quality", "compile, s"]
    rows = [row for variant in ("noi", "a", "b") for row in compare(variant, options.rounds, rate, options.compile)]
    print_table(header, rows)


if __name__ == "__main__":
    main()
