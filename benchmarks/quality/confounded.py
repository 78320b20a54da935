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
    z: pd.DataFrame | None
    truth: Any = None

    def split(self, rows: int, seed: int = 0) -> tuple["Data", "Data"]:
        parts = np.split(np.random.default_rng(seed).permutation(len(self.x)), [rows])
        seen, new = (Data(*(None if x is None else x.take(own, axis=0) for x in self)) for own in parts)
        return seen, new


def confound(shape: str, z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, pd.DataFrame]:
    """Two standardised confounds, and Z as a frame."""
    label, total = rng.integers(6, size=len(z)), z.sum(1) / z.shape[1] ** 0.5
    values = np.array(SHAPES[shape](z[:, 0], z[:, 1 % z.shape[1]], total, label, rng.normal(size=(6, 2))), float).T
    frame = pd.DataFrame(z).add_prefix("z")
    return (values - values.mean(0)) / values.std(0), frame.assign(
        site=pd.Categorical(label)
    ) if shape == "labels" else frame


def correlations(f: np.ndarray, g: np.ndarray) -> np.ndarray:
    return np.diag(np.corrcoef(f.T, g.T), f.shape[1])


def forest_r2(inputs: Any, targets: Any, new_inputs: Any, new_targets: Any) -> np.ndarray:
    """Of each new target, by 100 extra trees with leaves of 5."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.metrics import r2_score

    forest = ExtraTreesRegressor(min_samples_leaf=5, n_jobs=-1, random_state=0).fit(inputs, np.squeeze(targets))
    return r2_score(new_targets, forest.predict(new_inputs), multioutput="raw_values")


def repeated(seen: list[np.ndarray], new: list[np.ndarray]) -> np.ndarray:
    """Of the second to the tenth score, from the earlier ones; in the view where that is more."""
    pairs, later = list(zip(seen, new, strict=True)), range(1, min(seen[0].shape[1], 10))
    return np.array([max(forest_r2(a[:, :j], a[:, j], b[:, :j], b[:, j])[0] for a, b in pairs) for j in later])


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
        (confounds, frame), signal = confound(self.shape, z, rng), rng.normal(size=(n, 2))
        other = {None: rng.normal(size=(n, 2)), "linear": signal, "curved": (signal**2 - 1) / 2**0.5}[self.signal]
        x, y = (
            (np.c_[confounds, own, np.zeros((n, 6))] + np.repeat([0.2, 0.7, 1], [2, 2, 6]) * noise(n, 10))
            @ np.linalg.qr(rng.normal(size=(10, 10)))[0]
            for own in (signal, other)
        )
        frame.iloc[:, : self.columns] = z[:, rng.permutation(self.columns)]
        return Data(x, y, frame, signal).split(self.rows)


def faces(seed: int) -> tuple[Data, Data]:
    """The left and right halves of a face, given the light's two angles."""
    file = np.load(data_folder("yale_b") / "yale_b_32x28.npz")
    left, right = (half.reshape(len(half), -1) / 255 for half in np.split(file["images"], 2, axis=2))
    light = pd.DataFrame({name: file[name].astype(float) for name in ("azimuth", "elevation")})
    return Data(left, right, light, file["subject"]).split(1700, seed)


def nhanes(seed: int, rows: int = 30_000) -> tuple[Data, Data]:
    """Body against blood, given age and sex."""
    table = pd.read_csv(data_folder("nhanes") / "nhanes_2005_2018.csv.gz")
    body, blood = table.loc[:, "BMXWT":"BPXDI1"].to_numpy(), table.loc[:, "LBXSAL":"LBXMPSI"].to_numpy()
    return Data(body, blood, table[["RIDAGEYR", "RIAGENDR"]]).split(rows, seed)


def impac(seed: int) -> tuple[Data, Data]:
    """The left against the right hemisphere, given site, sex and age."""
    files = (data_folder("impac") / name for name in ("anatomy.csv.gz", "participants.csv"))
    table = pd.merge(
        *(pd.read_csv(file, dtype={"subject_id": str, "site": "category", "sex": "category"}) for file in files)
    )
    left, right = (table.filter(regex=f"^{side}_").to_numpy() for side in ("lh", "rh"))
    seen, new = Data(left, right, table[["site", "sex", "age"]]).split(850, seed)
    return seen, new
