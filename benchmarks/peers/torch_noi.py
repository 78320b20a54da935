"""Algorithm 1 of the DPCCA supplement in PyTorch: the peer that jaxcca's step is timed against.

It has jaxcca's algorithm and precision: running means, relative ridges, Newton-Schulz roots, networks that may round
to TF32 or bfloat16, and statistics in full float32. Its state is updated in place, so a CUDA graph can hold a step.
"""

import contextlib
import itertools
from collections.abc import Iterator

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jaxcca.linalg import _stretches

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
FIRST_RUN, SECOND_RUN = _stretches(low=0.04, tolerance=2e-4), _stretches(low=0.003, tolerance=1e-12)


def tensor(x: np.ndarray) -> Tensor:
    return torch.from_numpy(x).to(DEVICE)


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def rounding() -> Iterator[None]:
    """To TF32, as JAX's networks do on a GPU."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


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
        half: bool = False,
    ) -> None:
        self.device = first[0].device
        self.networks = dict(zip("fgz", [*networks, nn.Identity()][: len(first)], strict=False))
        self.blocks = ["ff", "gg"] if variant == "noi" else ["ff", "gg", "zz", "zf", "zg"]
        self.rho, self.ridge, self.half = rho, ridge, half
        parameters = [p for network in networks for p in network.to(self.device).parameters()]
        capturable = fused and self.device.type == "cuda"
        self.optimizer = torch.optim.Adam(parameters, learning_rate, fused=fused or None, capturable=capturable)
        # Whether each root needed its second run last time. A graph cannot branch, so there these are `frozen`.
        self.needs_second_run: dict[str, bool] = {}
        self.frozen = False
        with torch.no_grad():
            outputs = dict(zip(self.networks, self.forward(first), strict=True))
            self.state = {name: x.mean(0) for name, x in outputs.items()}
            centred = {name: x - self.state[name] for name, x in outputs.items()}
            self.state |= {a + b: centred[a].T @ centred[b] / len(first[0]) for a, b in self.blocks}

    def forward(self, batch: tuple[Tensor, ...]) -> list[Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, self.half, cache_enabled=False):
            return [network(x).float() for network, x in zip(self.networks.values(), batch, strict=True)]

    def _ridged(self, matrix: Tensor) -> Tensor:
        return matrix + self.ridge * matrix.diagonal().mean() * torch.eye(len(matrix), device=self.device)

    def _inverse_root(self, matrices: Tensor, name: str) -> Tensor:
        """Of a stack."""
        norm = torch.linalg.matrix_norm(matrices, keepdim=True)
        eye = torch.eye(matrices.shape[-1], device=self.device).expand_as(matrices)

        def run(root: Tensor, inverse: Tensor, stretches: list[float]) -> tuple[Tensor, Tensor]:
            for stretch in stretches:
                correction = torch.baddbmm(eye, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
                root, inverse = root @ correction, correction @ inverse
            return root, inverse

        correction = FIRST_RUN[0] * (1.5 * eye - 0.5 * FIRST_RUN[0] ** 2 * matrices / norm)
        root, inverse = run(matrices / norm @ correction, correction, FIRST_RUN[1:])
        gap = eye - inverse @ root
        if not self.frozen:
            self.needs_second_run[name] = bool(gap.norm() >= 5e-3)
        inverse = run(root, inverse, SECOND_RUN)[1] if self.needs_second_run[name] else inverse + 0.5 * gap @ inverse
        return inverse / norm.sqrt()

    def _slopes(self, zz: Tensor, cross: Tensor) -> Tensor:
        """As in jaxcca, a CPU factorises, and a GPU takes products alone. No gradient goes through the iteration."""
        if self.device.type == "cpu":
            return torch.cholesky_solve(cross, torch.linalg.cholesky(zz))
        root = self._inverse_root(zz.detach()[None], "z")[0]
        slopes = root @ (root.T @ cross.detach())
        return slopes + root @ (root.T @ (cross - zz @ slopes))

    def loss(self, outputs: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """And the next running means and covariances."""
        rho, named = self.rho, dict(zip(self.networks, outputs, strict=True))
        new = {name: rho * self.state[name] + (1 - rho) * x.mean(0) for name, x in named.items()}
        centred = {name: x - new[name] for name, x in named.items()}
        share = (1 - rho) / len(outputs[0])
        for a, b in self.blocks:
            new[a + b] = torch.addmm(self.state[a + b], centred[a].T, centred[b], beta=rho, alpha=share)
        f, g, ff, gg = centred["f"], centred["g"], new["ff"].detach(), new["gg"].detach()
        if "z" in centred:
            bf, bg = self._slopes(self._ridged(new["zz"]), torch.hstack([new["zf"], new["zg"]])).chunk(2, dim=1)
            f, g = f - centred["z"] @ bf, g - centred["z"] @ bg
            with torch.no_grad():
                ff, gg = ff - new["zf"].T @ bf, gg - new["zg"].T @ bg
        with torch.no_grad():
            roots = self._inverse_root(torch.stack([self._ridged(gg), self._ridged(ff)]), "outputs")
            f_target, g_target = torch.stack([g, f]) @ roots
        loss = ((f - f_target).square().sum() + (g - g_target).square().sum()) / len(f)
        return loss, {name: x.detach() for name, x in new.items()}

    def step(self, batch: tuple[Tensor, ...]) -> Tensor:
        """The backward pass has two parts, since PyTorch's precision is one switch."""
        self.optimizer.zero_grad()
        with rounding():
            outputs = self.forward(batch)
        held = [x.detach().requires_grad_(x.requires_grad) for x in outputs]
        loss, new = self.loss(held)
        loss.backward()
        with rounding():
            trained = [(x, copy.grad) for x, copy in zip(outputs, held, strict=True) if x.requires_grad]
            torch.autograd.backward(*zip(*trained, strict=True))
        self.optimizer.step()
        for name, x in new.items():
            self.state[name].copy_(x)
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
    trees = [params["view0"]["network"], params["view1"]["network"], *([params["given"]] if variant == "b" else [])]
    return TorchNOI(variant, [copy_network(tree) for tree in trees], first, **settings)
