"""Loading the data sets of the papers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxcca
from jaxcca import InputError

VALUES = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def test_multi30k_loader(data_folder):
    for split, rows in (("train", 29_000), ("val", 1014), ("test_2016", 1000)):
        (english, french), given = jaxcca.data.load_multi30k(data_folder / "multi30k", split, ("en", "fr"))
        assert len(english) == len(french) == len(given) == rows


def test_the_authors_hdf5_layout(tmp_path):
    h5py = pytest.importorskip("h5py", reason="install the extra 'hdf5'")
    with h5py.File(tmp_path / "file", "w") as file:
        for row in reversed(range(5)):
            for scale, name in enumerate(("eng_feats", "ger_feats", "vis_feats"), 1):
                file[f"val/{row:06d}/{name}"] = scale * VALUES[row : row + 1]
        file["test/000000/eng_feats"] = VALUES[0]
    assert_array_equal(jaxcca.data.read_hdf5(tmp_path / "file", "val"), [VALUES, 2 * VALUES, 3 * VALUES])
    with pytest.raises(InputError, match="test/000000 has no ger_feats"):
        jaxcca.data.read_hdf5(tmp_path / "file", "test")
