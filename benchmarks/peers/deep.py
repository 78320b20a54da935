"""Seconds to a test sum of 47.0 on MNIST halves, beside cca-zoo's deep models. Needs the extra `peers`.

python -m benchmarks deep -- [--limit SECONDS]

All have 392-512-512-50 GELU networks and batch 512, and tuned settings were chosen on the last 10,000 training
images. cca-zoo's losses run in a bare loop with fused Adam, which spares them Lightning's overhead; their time is
the epochs and one final linear CCA. jaxcca's is one whole `fit` in a new process, compilation included.
"""

import argparse
import json
import sys
import time

import optax

import jaxcca
from benchmarks.common import measure, print_table
from benchmarks.quality.mnist import COMPONENTS, halves, total

TARGET, BATCH = 47.0, 512
PEERS = {
    "DCCA, its default rate": ("DCCA", 1e-3, {}),
    "DCCA, tuned": ("DCCA", 3e-3, {}),
    "DMCCA, tuned": ("DMCCA", 3e-3, {}),
    "DCCANOI, tuned": ("DCCANOI", 2e-3, {"rho": 0.1}),
}


def peer(name: str, rate: float, settings: dict, limit: float) -> tuple[int, float, float]:
    """Epochs, seconds and the test sum, at the target or the time limit."""
    import torch
    from cca_zoo import deep
    from torch import nn

    from benchmarks.peers.torch_noi import DEVICE, tensor, wait

    torch.manual_seed(0)
    train, test = halves("train"), halves("test")
    train, test = ([tensor(v - seen.mean(0)) for v, seen in zip(part, train, strict=True)] for part in (train, test))
    networks = [
        nn.Sequential(nn.Linear(392, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, COMPONENTS))
        for _ in train
    ]
    model = getattr(deep, name)(COMPONENTS, networks, **settings).to(DEVICE)
    optimizer, epoch, spent = torch.optim.Adam(model.parameters(), rate, fused=True), 0, 0.0
    while True:
        begun = time.perf_counter()
        for rows in torch.randperm(len(train[0]), device=DEVICE).split(BATCH)[:-1]:
            optimizer.zero_grad()
            model.loss({"views": [view[rows] for view in train]})["objective"].backward()
            optimizer.step()
        wait()
        epoch, spent, begun = epoch + 1, spent + time.perf_counter() - begun, time.perf_counter()
        with torch.no_grad():
            head = jaxcca.fit(jaxcca.CCA(COMPONENTS), [output.cpu().numpy() for output in model(train)])
            finishing, score = time.perf_counter() - begun, total(head, [x.cpu().numpy() for x in model(test)])
        if score >= TARGET or spent > limit:
            return epoch, spent + finishing, score


def ours(epochs: int) -> tuple[int, float, float]:
    train, fit, model = halves("train"), jaxcca.fit, jaxcca.DCCANOI(COMPONENTS, hidden=(512, 512))
    half = epochs * (len(train[0]) // BATCH) // 2
    rates = optax.join_schedules([optax.linear_schedule(1e-3, 6e-3, 5), optax.linear_schedule(6e-3, 0, half)], [half])
    optimizer, begun = optax.adamw(rates, b1=0.8, b2=0.95, weight_decay=0.6), time.perf_counter()
    fitted = fit(model, train, epochs=epochs, batch_size=BATCH, optimizer=optimizer)
    return epochs, time.perf_counter() - begun, total(fitted, halves("test"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=90, help="give up on a peer after this many seconds")
    parser.add_argument("--epochs", type=int, help="run only jaxcca, for this long")
    if (options := parser.parse_args()).epochs:
        print(json.dumps(ours(options.epochs)))
        return
    for epochs in range(3, 9):
        result = json.loads(measure(["--epochs", str(epochs)], [sys.executable, "-m", __spec__.name])[2])
        if result[2] >= TARGET:
            break
    results = {"jaxcca, DCCANOI": result} | {f"cca-zoo, {n}": peer(*row, options.limit) for n, row in PEERS.items()}
    rows = [[name, str(e), f"{t:.1f}", f"{s:.2f}", f"{result[1] / t:.2f}"] for name, (e, t, s) in results.items()]
    print_table(["model", "epochs", "seconds", "test sum", "jaxcca's share of the time"], rows)


if __name__ == "__main__":
    main()
