"""Algorithm 1 of the DPCCA supplement in eager PyTorch: the peer that jaxcca's step is timed against.

It follows the paper line by line, with running means and relative ridges as in jaxcca. It is meant to be
what a careful PyTorch user would write: one backward pass, no graph for what is held fixed, and a linear
solve where the paper writes an inverse.
"""

import itertools

import jax
import numpy as np
import torch
from torch import Tensor, nn

# The peer runs where jaxcca does, and may round to TF32 there as JAX's networks do.
DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True


def tensor(x: np.ndarray) -> Tensor:
    return torch.from_numpy(x).to(DEVICE)


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def mlp(widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias=False))


class TorchNOI:
    """Variant "noi", "a" or "b". `first` is the batch that sets the statistics: (x, y) or (x, y, z)."""

    def __init__(
        self,
        variant: str,
        networks: list[nn.Module],
        first: tuple[Tensor, ...],
        learning_rate: float = 1e-4,
        rho: float = 0.75,
        ridge: float = 1e-4,
        fused: bool = False,
    ) -> None:
        self.networks = dict(zip("fgz", [*networks, nn.Identity()][: len(first)], strict=False))
        for network in networks:
            network.to(first[0].device)
        self.blocks = ["ff", "gg"] if variant == "noi" else ["ff", "gg", "zz", "zf", "zg"]
        self.rho, self.ridge = rho, ridge
        parameters = [p for network in networks for p in network.parameters()]
        self.optimizer = torch.optim.Adam(parameters, learning_rate, fused=fused or None)
        self.means: dict[str, Tensor] = dict.fromkeys(self.networks, first[0].new_zeros(()))
        self.covariances: dict[str, Tensor] = dict.fromkeys(self.blocks, first[0].new_zeros(()))
        with torch.no_grad():
            self._update(first, rho=0.0)

    def _update(self, batch: tuple[Tensor, ...], rho: float) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        centred, sigma = {}, {}
        for (name, network), x in zip(self.networks.items(), batch, strict=True):
            output = network(x)
            mean = rho * self.means[name] + (1 - rho) * output.mean(0)
            centred[name], self.means[name] = output - mean, mean.detach()
        for block in self.blocks:
            a, b = centred[block[0]], centred[block[1]]
            sigma[block] = torch.addmm(self.covariances[block], a.T, b, beta=rho, alpha=(1 - rho) / len(a))
            self.covariances[block] = sigma[block].detach()
        return centred, sigma

    def _ridged(self, matrix: Tensor) -> Tensor:
        return matrix + self.ridge * matrix.diagonal().mean() * torch.eye(len(matrix), device=matrix.device)

    def _whiten(self, x: Tensor, covariance: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(self._ridged(covariance))
        return x @ (vectors * values.rsqrt() @ vectors.T)

    def loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        centred, sigma = self._update(batch, self.rho)
        f, g, ff, gg = centred["f"], centred["g"], sigma["ff"].detach(), sigma["gg"].detach()
        if "z" in centred:
            solved = torch.linalg.solve(self._ridged(sigma["zz"]), torch.hstack([sigma["zf"], sigma["zg"]]))
            bf, bg = solved.chunk(2, dim=1)
            f, g = f - centred["z"] @ bf, g - centred["z"] @ bg
            with torch.no_grad():
                ff, gg = ff - sigma["zf"].T @ bf, gg - sigma["zg"].T @ bg
        with torch.no_grad():
            f_target, g_target = self._whiten(g, gg), self._whiten(f, ff)
        return ((f - f_target).square().sum() + (g - g_target).square().sum()) / len(f)

    def step(self, batch: tuple[Tensor, ...]) -> Tensor:
        loss = self.loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def copy_network(params: dict) -> nn.Sequential:
    """A tanh network with the weights of one of jaxcca's MLPs."""
    layers = [params[f"Dense_{i}"] for i in range(len(params))]
    network = mlp([len(layers[0]["kernel"]), *(layer["kernel"].shape[1] for layer in layers)])
    with torch.no_grad():
        for linear, layer in zip(network[::2], layers, strict=True):
            linear.weight.copy_(torch.tensor(np.asarray(layer["kernel"]).T))
            if "bias" in layer:
                linear.bias.copy_(torch.tensor(np.asarray(layer["bias"])))
    return network


def twin(variant: str, params: dict, first: tuple[Tensor, ...], **settings: float) -> TorchNOI:
    """The PyTorch trainer that starts from the parameters of a jaxcca state."""
    trees = [
        params["view0"]["network"],
        params["view1"]["network"],
        *([params["given"]] if variant == "b" else []),
    ]
    return TorchNOI(variant, [copy_network(tree) for tree in trees], first, **settings)
