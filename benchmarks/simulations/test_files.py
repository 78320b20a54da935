"""The readers on many random files, the demo at its full size, and a real encoder. tests/ has a quick form of each."""

import numpy as np
import pytest

from jaxcca import InputError
from jaxcca.data import image_features
from tests.cli.test_pairing import assert_variables_are_no_ids
from tests.data.files.test_dialects import assert_random_dialects_are_read
from tests.data.files.test_formats import assert_tabs_among_spaces_are_read
from tests.data.files.test_random_exports import assert_random_exports_are_read
from tests.data.files.test_suspects import assert_clean_frames_pass


def test_random_exports(tmp_path):
    assert_random_exports_are_read(tmp_path, 400)


def test_random_dialects(tmp_path):
    assert_random_dialects_are_read(tmp_path, 1000)


def test_clean_frames():
    assert_clean_frames_pass(1500)


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
@pytest.mark.parametrize("width", [2, 3, 400])
def test_tabs_among_spaces(tmp_path, name, width):
    assert_tabs_among_spaces_are_read(tmp_path, name, width, 20)


@pytest.mark.parametrize("kind", ["ranks", "quantiles", "halves", "items", "counts"])
def test_variables_with_the_same_values(kind):
    assert_variables_are_no_ids(kind, 100)


def test_demo(command):
    study, captions = command("demo").out.split("synthetic scenes")
    assert " is " in captions.splitlines()[-1]
    rows = {cells[0]: cells[1:] for cells in map(str.split, study.splitlines()) if cells}
    cca, pcca, deep, partial = (np.array(rows[name], float) for name in ("cca", "pcca", "dcca-noi", "dpcca"))
    assert deep[0] > cca[0] + 0.1
    assert cca[1] < cca[0] - 0.15
    assert partial[1] > max(pcca[1], float(rows["invariant-cca"][1])) + 0.2
    assert partial[2] < 0.1 < 0.3 < min(cca[2], pcca[2], deep[2])


def test_resnet_gives_the_stored_features(data_folder):
    stored = np.load(data_folder / "flickr8k" / "resnet50.npz")
    try:
        features = image_features([data_folder / "flickr8k" / "photos" / name for name in stored["image"][-16:]])
    except InputError as error:
        if "cannot load the encoder" not in str(error):
            raise
        pytest.skip("microsoft/resnet-50 cannot be downloaded")
    expected = stored["features"][-16:].astype(float)
    cosines = (features * expected).sum(1) / np.linalg.norm(features, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() > 0.98
