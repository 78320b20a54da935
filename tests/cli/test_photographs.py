"""Photographs become features, and go through the commands. A small random network stands in for a pretrained one."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import InputError
from jaxcca.cli.photographs import read_captions
from jaxcca.data import image_features
from jaxcca.data.files.layout import FileOptions
from tests.marks import thorough

transformers = pytest.importorskip("transformers", reason="install the extra 'images'")
Image = pytest.importorskip("PIL.Image")

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 230, 20)}
FRAMES = ["a {} square is in the picture", "the picture has a {} square", "there is a {} square, and nothing else"]


def saved(model, folder):
    model.save_pretrained(folder)
    stated = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    transformers.set_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    return saved(transformers.ResNetModel(config), tmp_path_factory.mktemp("encoder"))


def square(colour, seed):
    pixels = np.random.default_rng(seed).integers(90, 130, (48, 64, 3), dtype=np.uint8)
    pixels[4:36, 8:40] = COLOURS[colour]
    return Image.fromarray(pixels)


def album(folder, count, seed=0):
    """Write photographs of squares, and return the table of their captions."""
    folder.mkdir()
    rows = []
    for i, colour in enumerate(list(COLOURS) * count):
        square(colour, seed + i).save(folder / f"{colour} {i}.JPG", quality=95)
        rows += [(f"{colour} {i}.JPG", frame.format(colour)) for frame in FRAMES]
    return pd.DataFrame(rows, columns=["image", "caption"])


def test_the_features_are_the_networks_own(encoder, tmp_path):
    torch = pytest.importorskip("torch")
    (image := square("red", 0).resize((32, 32))).save(tmp_path / "a.png")
    pixels = torch.tensor((np.asarray(image, np.float32) / 255 - 0.5) / 0.25).permute(2, 0, 1)[None]
    expected = transformers.AutoModel.from_pretrained(encoder)(pixels).pooler_output.flatten(1).detach()
    assert_allclose(image_features([tmp_path / "a.png"] * 20, encoder), np.tile(expected, (20, 1)), atol=1e-5)


def test_a_transformer_with_no_pooling_layer_gives_the_same_features_each_time(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=16, **sizes))
    square("red", 0).save(tmp_path / "a.png")
    first, second = (image_features(tmp_path / "a.png", saved(model, tmp_path / name)) for name in "xy")
    assert_allclose(first, second)


def test_orientation_depth_and_transparency_do_not_change_a_photograph(encoder, tmp_path):
    (grey := square("blue", 0).convert("L")).save(tmp_path / "0 plain.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    grey.rotate(90, expand=True).save(tmp_path / "1 turned.png", exif=exif)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "2 deep.png")
    grey.convert("RGBA").save(tmp_path / "3 opaque.png")
    grey.rotate(90, expand=True).save(tmp_path / "4 sideways.png")
    (tmp_path / "._0 plain.png").write_bytes(b"left by macOS")
    features = image_features(tmp_path, encoder)
    assert_allclose(features[:4], features[[0] * 4], atol=1e-5)
    assert abs(features[4] - features[0]).max() > 1e-3


@pytest.mark.parametrize("kept", [0, 10, 800])
def test_a_file_that_cannot_be_read_is_named(encoder, tmp_path, kept):
    for name in ("a.jpg", "b.jpg"):
        square("red", 0).save(tmp_path / name)
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cannot read .*b\.jpg as a photograph"):
        image_features(tmp_path, encoder)


def test_an_encoder_is_never_unpickled(encoder, tmp_path):
    model = transformers.AutoModel.from_pretrained(encoder)
    (saved(model, tmp_path) / "model.safetensors").unlink()
    pytest.importorskip("torch").save(model.state_dict(), tmp_path / "pytorch_model.bin")
    square("red", 0).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="cannot load the encoder"):
        image_features(tmp_path / "a.png", tmp_path)


@pytest.mark.parametrize("form", ["plain", "no header", "semicolons", "flickr", "stems", "numbered", "xlsx", "windows"])
def test_tables_of_captions_as_people_save_them(tmp_path, form):
    table, file = album(tmp_path / "photos", 2), tmp_path / ("a.xlsx" if form == "xlsx" else "a.txt")
    {
        "plain": lambda: table.to_csv(file, index=False),
        "no header": lambda: table.to_csv(file, index=False, header=False),
        "semicolons": lambda: table.iloc[:, ::-1].to_csv(file, sep=";", index=False, encoding="utf-8-sig"),
        "flickr": lambda: table.assign(image=table["image"] + "#0").to_csv(file, sep="\t", index=False, header=False),
        "stems": lambda: table.assign(image=table["image"].str[:-4].str.upper()).to_csv(file, index=False),
        "numbered": lambda: table.assign(number=1).to_csv(file, sep="|"),
        "xlsx": lambda: table.to_excel(file, index=False, startrow=2),
        "windows": lambda: table.assign(image="photos\\" + table["image"]).to_csv(file, index=False),
    }[form]()
    files, texts = read_captions(file, tmp_path / "photos", None, FileOptions())
    assert ([file.name for file in files], texts) == (list(table["image"]), list(table["caption"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.replace("red 0.JPG", "lost.jpg"), "line 2: 'lost.jpg' is not in"),
        (lambda table: table.assign(caption=table["caption"].mask(table.index == 4)), "line 6: the caption is missing"),
        (lambda table: table.assign(german="ein Quadrat"), "2 columns of text"),
        (lambda table: table.assign(image="other.jpg"), "no column of .* names the photographs"),
    ],
)
def test_a_table_that_does_not_fit_the_folder_stops(tmp_path, change, message):
    change(album(tmp_path / "photos", 1)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        read_captions(tmp_path / "a.csv", tmp_path / "photos", None, FileOptions())


def cells(output):
    return [line.split("\t") for line in output.out.splitlines()]


def test_searching_photographs_by_sentence_takes_two_commands(command, encoder):
    album(Path("photos"), 10).to_csv("captions.csv", index=False)
    album(Path("new"), 1, seed=100)
    Path("queries.txt").write_text("".join(f"a {colour} square\n" for colour in COLOURS))
    assert (
        "120 captions of 40 photographs"
        in command(f"fit photos captions.csv --encoder {encoder} --components 3 --out m").err
    )
    assert jaxcca.load("m").schemas.views[0].encoder == str(encoder)
    for candidates in ("new", "new --index index", "new --index index", "index"):
        found = cells(command(f"retrieve m queries.txt {candidates}"))
        assert [row[3].split()[0] for row in found] == list(COLOURS)
    assert all(row[0].split()[0] in row[3] for row in cells(command("retrieve m new queries.txt")))
    assert command("transform m new").out.startswith("photograph,component 1")

    Path("new/red 0.JPG").rename("new/red again.JPG")
    assert cells(command("retrieve m queries.txt new --index index"))[0][3] == "red again.JPG"


def test_photographs_as_z(command, encoder):
    table = album(Path("photos"), 10)
    table.assign(other=table["caption"].str.upper().str[::-1]).to_csv("captions.csv", index=False)
    line = "fit captions.csv captions.csv --columns-a caption --columns-b other --given photos --components 2"
    command(f"{line} --encoder {encoder} --out m")
    assert jaxcca.load("m").schemas.given.encoder == str(encoder)


@pytest.mark.tiny
def test_captioning_new_photographs_takes_two_commands(command, encoder):
    album(Path("photos"), 10).to_csv("captions.csv", index=False)
    album(Path("new"), 1, seed=100).to_csv("new.csv", index=False)
    assert "--captions" in command("caption train photos --out c", status=2).err
    command(f"caption train photos --captions captions.csv --encoder {encoder} --out c")
    found = cells(command("caption decode c new"))
    assert len(found) == 4
    assert all(name.split()[0] in caption for name, caption in found)
    assert json.loads(command("caption evaluate c new --captions new.csv --json").out)["captioner"]["BLEU"] > 90


@pytest.mark.tiny
def test_contrastive_gives_features_beside_text_one_linear_layer():
    rng = np.random.default_rng(0)
    words, directions = rng.integers(30, size=(600, 3)), rng.normal(size=(30, 300))
    x, sentences = (
        directions[words].sum(1) + rng.normal(size=(600, 300)),
        [" ".join(f"w{i}" for i in row) for row in words],
    )
    fitted = jaxcca.fit(jaxcca.Contrastive(16), (x[:500], sentences[:500]), epochs=30)
    assert (fitted.model.hidden, fitted.model.sparse_dropout) == ((), 0.65)
    assert np.mean(jaxcca.retrieval.ranks(fitted.embed(x[500:]), fitted.embed(sentences[500:], 1)) <= 3) > 0.8
    assert jaxcca.fit(jaxcca.Contrastive(16), (x[:, :20], sentences), epochs=1).model.hidden is None


@pytest.mark.tiny
@pytest.mark.parametrize("variant", ["predictive", *thorough("a")])
def test_networks_of_text_get_the_components_of_a_wide_z_and_the_scores_are_free_of_all_of_it(variant, tmp_path):
    rng = np.random.default_rng(0)
    words = rng.integers(30, size=(1500, 3))
    views = [[" ".join(f"{letter}{i}" for i in row) for row in words] for letter in "ab"]
    z = rng.normal(size=(1500, 560)) * np.geomspace(1e-3, 1e3, 560)
    z[:, 0] = 7.0
    # Two nearly equal columns hide what the views share in the last principal component.
    z[:, 1] = z[:, 2] * (1 + 0.05 * (words == 0).any(1)) + 1e-4 * (words == 1).any(1)
    fitted = jaxcca.fit(jaxcca.DPCCA(4, variant=variant), views, z, epochs=1)
    assert fitted.transforms.given(z).shape == (1500, 500)
    jaxcca.save(tmp_path, fitted)
    scores = jaxcca.load(tmp_path).transform(views[0], given=z)
    predictors = np.c_[np.ones(1500), z[:, 1:] / z[:, 1:].std(0)]
    explained = predictors @ np.linalg.lstsq(predictors, scores, rcond=None)[0]
    assert explained.var(0).max() < 1e-4 * scores.var(0).min()
