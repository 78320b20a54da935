"""Paired views with a confound: a family of generators, and three real data sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import data_folder

# Each takes Z's first two columns, its sum, a label from 0 to 5, and six pairs of levels; and gives two confounds.
SHAPES: dict[str, Callable[..., list]] = {
    "linear": lambda a, b, total, label, levels: [a, total],
    "smooth": lambda a, b, total, label, levels: [np.cos(2 * a), b**2],
    "stepped": lambda a, b, total, label, levels: [np.abs(a) > 0.8, np.floor(1.5 * b) % 2],
    "interaction": lambda a, b, total, label, levels: [a * b, np.sin(1.5 * a) * np.cos(1.5 * b)],
    "labels": lambda a, b, total, label, levels: [(-1.0) ** label * a, levels[label, 0] + np.cos(2 * b + label)],
    "index": lambda a, b, total, label, levels: [np.tanh(2 * total), np.abs(a + b)],
}


class Data(NamedTuple):
    """`truth` is what the scores should hold: a generator's signal, or who a face is."""

    x: np.ndarray
    y: np.ndarray
    z: pd.DataFrame
    truth: Any = None

    def split(self, rows: int, seed: int = 0) -> tuple["Data", "Data"]:
        parts = np.split(np.random.default_rng(seed).permutation(len(self.x)), [rows])
        seen, new = (Data(*(None if x is None else x.take(own, axis=0) for x in self)) for own in parts)
        return seen, new


class Generator(NamedTuple):
    """Each view is a rotation of [two confounds + 0.2 noise, two signals + 0.7 noise, six columns of noise].

    Without a `signal` each view has its own, so the views are independent given Z. A "curved" one reaches y as its
    square. With `heavy` tails, Z and the noise are Student's t with 3 degrees of freedom.
    """

    shape: str
    rows: int
    columns: int
    heavy: bool = False
    signal: str | None = None

    def draw(self, seed: int, new: int = 4000) -> tuple[Data, Data]:
        rng, n = np.random.default_rng([seed, self.rows, self.columns]), self.rows + new

        def noise(*shape: int) -> np.ndarray:
            return rng.standard_t(3, shape) / 3**0.5 if self.heavy else rng.normal(size=shape)

        z = 1.2 * noise(n, self.columns) if self.heavy else rng.uniform(-2, 2, (n, self.columns))
        a, b, label = z[:, 0], z[:, 1 % self.columns], rng.integers(6, size=n)
        total = z.sum(1) / self.columns**0.5
        confound = np.array(SHAPES[self.shape](a, b, total, label, rng.normal(size=(6, 2))), float).T
        confound, signal = (confound - confound.mean(0)) / confound.std(0), rng.normal(size=(n, 2))
        other = {None: rng.normal(size=(n, 2)), "linear": signal, "curved": (signal**2 - 1) / 2**0.5}[self.signal]
        x, y = (
            (np.c_[confound, own, np.zeros((n, 6))] + np.repeat([0.2, 0.7, 1], [2, 2, 6]) * noise(n, 10))
            @ np.linalg.qr(rng.normal(size=(10, 10)))[0]
            for own in (signal, other)
        )
        frame = pd.DataFrame(z[:, rng.permutation(self.columns)]).add_prefix("z")
        if self.shape == "labels":
            frame["site"] = pd.Categorical(label)
        return Data(x, y, frame, signal).split(self.rows)


def faces(seed: int) -> tuple[Data, Data]:
    """The left and right halves of a face, given the light's two angles."""
    file = np.load(data_folder("yale_b") / "yale_b_32x28.npz")
    left, right = (half.reshape(len(half), -1) / 255 for half in np.split(file["images"], 2, axis=2))
    light = pd.DataFrame({name: file[name].astype(float) for name in ("azimuth", "elevation")})
    return Data(left, right, light, file["subject"]).split(1700, seed)


def nhanes(seed: int) -> tuple[Data, Data]:
    """Body against blood, given age and sex."""
    table = pd.read_csv(data_folder("nhanes") / "nhanes_2005_2018.csv.gz")
    body, blood = table.loc[:, "BMXWT":"BPXDI1"].to_numpy(), table.loc[:, "LBXSAL":"LBXMPSI"].to_numpy()
    return Data(body, blood, table[["RIDAGEYR", "RIAGENDR"]]).split(30_000, seed)


def impac(seed: int) -> tuple[Data, Data]:
    """The left against the right hemisphere, given site, sex and age."""
    files = (data_folder("impac") / name for name in ("anatomy.csv.gz", "participants.csv"))
    table = pd.merge(
        *(pd.read_csv(file, dtype={"subject_id": str, "site": "category", "sex": "category"}) for file in files)
    )
    left, right = (table.filter(regex=f"^{side}_").to_numpy() for side in ("lh", "rh"))
    seen, new = Data(left, right, table[["site", "sex", "age"]]).split(850, seed)
    return seen, new
