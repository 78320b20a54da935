"""The NOI step beside eager PyTorch, at batch 256 with 500-500-500-500-128 tanh networks and Adam.

python -m benchmarks.noi_step

Every contender takes the same batches, and all but the online one the same weights. Rounds are interleaved, and a
ratio is the median over rounds, so that a slow spell of the machine falls on both sides.
"""

import argparse
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxcca
from benchmarks import torch_noi
from benchmarks.common import machine, print_table, seconds
from benchmarks.torch_noi import DEVICE, tensor, wait
from jaxcca.cli.throughput import product_rate
from jaxcca.train.epoch import compiled_epoch

INPUTS, COMPONENTS, HELD_OUT = 500, 128, 4096
OPTIMIZER = optax.adam(1e-4)
EAGER, FUSED, COMPILED = "PyTorch", "PyTorch, fused Adam", "PyTorch, compiled"


class Size(NamedTuple):
    """The paper's, by default. A round has `steps` steps of each of the `members` of an ensemble."""

    batch: int = 256
    hidden: int = 500
    members: int = 1
    steps: int = 30

    def flops(self, variant: str) -> int:
        """A step's forward and backward products in the networks, which no implementation can avoid."""
        layers = [2 * self.batch * a * b for a, b in itertools.pairwise((INPUTS, *[self.hidden] * 3, COMPONENTS))]
        return self.members * (3 if variant == "b" else 2) * (3 * sum(layers) - layers[0])


def draw(rows: int, seed: int) -> list[np.ndarray]:
    """x, y and z. The views share 128 signals, and 32 more with z."""
    maps = np.random.default_rng(0).normal(size=(3, 160, INPUTS)) / 160**0.5
    maps[2, :128] = 0
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(rows, 160))
    return [(0.7 * (shared @ m + rng.normal(size=(rows, INPUTS)))).astype(np.float32) for m in maps]


class Ours:
    """The members of an ensemble train under vmap."""

    def __init__(self, variant: str, first: list[np.ndarray], size: Size) -> None:
        cls = {"noi": jaxcca.DCCANOI, "online": jaxcca.OnlineDPCCA}.get(variant, jaxcca.DPCCA)
        settings = {"variant": variant} if cls is jaxcca.DPCCA else {}
        settings |= {"like_authors": False} if cls is jaxcca.DPCCA else {}  # Algorithm 1, as the peer has it
        self.model = cls.published(COMPONENTS, hidden=(size.hidden,) * 3, **settings)
        start = self.prepare(first if variant == "online" else [x[: size.batch] for x in first])  # it measures Z once
        states = [jaxcca.init(self.model, OPTIMIZER, jax.random.key(seed), start) for seed in range(size.members)]
        self.start = states[0].params
        each = [(self.model, state, jnp.arange(len(first[0])).reshape(-1, size.batch)) for state in states]
        mapped = size.members > 1
        self.model, self.state, self.rows = jax.tree.map(lambda *x: jnp.stack(x), *each) if mapped else each[0]
        begun = time.perf_counter()
        lowered = compiled_epoch(mapped).lower(self.model, OPTIMIZER, self.state, self.prepare(first), self.rows)
        self.epoch = lowered.compile()
        self.compile_seconds = time.perf_counter() - begun

    def prepare(self, data: list[np.ndarray]) -> jaxcca.Batch:
        batch = jaxcca.Batch(tuple(data[:2]), data[2] if self.model.needs_given else None)
        return jax.block_until_ready(jax.device_put(batch))

    def train(self, data: jaxcca.Batch) -> None:
        self.state, loss = jax.block_until_ready(self.epoch(self.model, self.state, data, self.rows))
        assert np.isfinite(loss).all(), "training diverged, so its time means nothing"

    def encode(self, x: np.ndarray, view: int) -> np.ndarray:
        return np.asarray(self.model.encode(self.state.params, x, view))


class Peer:
    """An ensemble takes one member's round that many times."""

    def __init__(self, variant: str, params: dict, first: list[np.ndarray], size: Size, form: str) -> None:
        self.count, self.size = 2 if variant == "noi" else 3, size
        start = tuple(x[: size.batch] for x in self.prepare(first))
        self.trainer = torch_noi.twin(variant, params, start, fused=form != EAGER)
        if form == COMPILED:
            torch.compiler.reset()  # after a few shapes it would stop compiling
            self.trainer.loss = torch.compile(self.trainer.loss)

    def prepare(self, data: list[np.ndarray]) -> list[torch.Tensor]:
        return [tensor(x) for x in data[: self.count]]

    def train(self, data: list[torch.Tensor]) -> None:
        for rows in torch.arange(len(data[0]), device=DEVICE).split(self.size.batch) * self.size.members:
            self.trainer.step(tuple(x[rows] for x in data))
        wait()

    @torch.no_grad()
    def encode(self, x: np.ndarray, view: int) -> np.ndarray:
        return self.trainer.networks["fg"[view]](tensor(x)).cpu().numpy()


def race(contenders: dict[str, Ours | Peer], rounds: Iterable[list[np.ndarray]], size: Size) -> dict[str, np.ndarray]:
    """Each one's seconds a step, in every round but the first, which warms up."""
    times = [[seconds(own.train, own.prepare(data)) for own in contenders.values()] for data in rounds]
    return dict(zip(contenders, np.transpose(times[1:]) / size.steps, strict=True))


def quality(contender: Ours | Peer, variant: str) -> float:
    """Mean canonical correlation of the outputs on new rows, given z for the partial variants."""
    x, y, z = draw(HELD_OUT, seed=1)
    model = jaxcca.CCA(COMPONENTS) if variant == "noi" else jaxcca.PCCA(COMPONENTS)
    outputs = contender.encode(x, 0), contender.encode(y, 1)
    return float(jaxcca.fit(model, outputs, z if model.needs_given else None).correlations.mean())


def compare(variant: str, rounds: int, rate: float, compiled: bool) -> list[list[str]]:
    size = Size()
    first, *rest = (draw(size.batch * size.steps, seed=10 + round_) for round_ in range(rounds + 1))
    ours = {"jaxcca": Ours(variant, first, size)}
    if variant == "a":
        ours["jaxcca, online"] = Ours("online", first, size)
    forms = [EAGER, FUSED, COMPILED][: 2 + compiled]
    contenders = ours | {form: Peer(variant, ours["jaxcca"].start, first, size, form) for form in forms}
    times = race(contenders, [first, *rest], size)
    return [
        [
            variant,
            name,
            "{:.3g} ({:.3g} to {:.3g})".format(*1e3 * np.percentile(own, [50, 25, 75])),
            *(f"{np.median(times[peer] / own):.2f}" for peer in (EAGER, FUSED)),
            f"{size.flops(variant) / np.median(own) / rate:.0%}",
            f"{quality(contenders[name], variant):.3f}",
            f"{ours[name].compile_seconds:.1f}" if name in ours else "",
        ]
        for name, own in times.items()
    ]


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
