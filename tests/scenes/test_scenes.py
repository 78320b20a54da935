"""Reading, describing and drawing scenes."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxcca import InputError, scenes
from jaxcca.scenes import Clipart, Scene
from jaxcca.scenes.clipart import CATEGORY
from jaxcca.scenes.mentions import absent

pytestmark = pytest.mark.tiny

SCENES = "2\n0\t2\nhb0_31s.png\t2\t31\t100\t200\t0\t1\na_2s.png\t4\t2\t60\t250\t1\t0\n0\t0\n"
CAPTIONS = "0\t0\tMike waves.\n0\t1\tThe dog isn't sad.\n\n1\t0\tNothing.\n"
MIKE, DOG = Clipart(2, 31, 100, 200, 0, True), Clipart(4, 2, 60, 250, 1)


def write(folder, scene_text=SCENES, caption_text=CAPTIONS):
    (folder / "SimpleSentences").mkdir(parents=True)
    (folder / "Scenes_2.txt").write_text(scene_text, encoding="utf-8", newline="")
    (folder / "SimpleSentences" / "SimpleSentences1_2.txt").write_text(caption_text, encoding="utf-8", newline="")
    return folder


@pytest.mark.parametrize("change", [str, lambda s: "\ufeff" + s.replace("\n", "\r"), lambda s: s.replace("\t", "  ")])
def test_reading(tmp_path, change):
    corpus = scenes.load(write(tmp_path, change(SCENES), change(CAPTIONS)))
    assert corpus == ([Scene((MIKE, DOG)), Scene(())], [["Mike waves.", "The dog isn't sad."], ["Nothing."]])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((SCENES.replace("\t60", ""), CAPTIONS), "line 4: expected"),
        ((SCENES.replace("60", "nan"), CAPTIONS), "line 4: cannot use"),
        ((SCENES.replace("250\t1", "250\t3"), CAPTIONS), "line 4: .*depth"),
        ((SCENES.replace("0\t2\n", "0\tx\n"), CAPTIONS), "line 2: 'x' is not a count"),
        (("3" + SCENES[1:], CAPTIONS), "ends at line 5"),
        (("1" + SCENES[1:], CAPTIONS), "line 5: there are more"),
        ((SCENES, CAPTIONS + "Mike runs."), "line 5: found"),
        ((SCENES, CAPTIONS + "2\t0\tMike runs."), "line 5: there is no scene 2"),
    ],
)
def test_a_malformed_file_gets_its_line_number(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        scenes.load(write(tmp_path, *files))


def test_every_family_of_features():
    crown, pie = Clipart(5, 1, 118, 110), Clipart(6, 0, 50, 145)
    found = set(scenes.features(Scene((MIKE, DOG, crown, pie))))
    assert found >= {
        "category: animal",
        "object: dog",
        "categories together: animal + child",
        "objects together: dog + mike",
        "position: dog middle left",
        "depth: dog midway",
        "relative: mike above dog",
        "facing: dog just in front of mike",
        "hand: pie at mike's hand",
        "head: crown at mike's head",
        "pose: mike waving",
        "expression: mike laughing",
        "interaction: mike smiling with dog",
    }
    turned = scenes.features(Scene((MIKE._replace(flip=False), DOG, pie)))
    assert "facing: dog just behind mike" in turned
    assert "hand: pie at mike's hand" not in turned
    assert (len(CATEGORY), len(set(CATEGORY.values()))) == (58, 11)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("mike's dogs", []),
        ("the hot dog", ["hot dog"]),
        ("jenny's hat", ["jenny's", "hat"]),
        ("a baseball bat", ["baseball bat"]),
    ],
)
def test_absent_objects(text, missing):
    assert absent(text.split(), Scene((MIKE, DOG))) == missing


def test_the_data_set(data_folder):
    corpus = scenes.load(data_folder / "abstract_scenes")
    assert [len(corpus.split(name)) for name in ("train", "validation", "test")] == [7020, 1000, 2000]
    assert sum(not scene.objects for scene in corpus.scenes) == 27
    assert set().union(*(scene.names() for scene in corpus.scenes)) == set(CATEGORY)


def write_corpus(folder):
    """Synthetic scenes in the data set's layout, with pictures for scene 85."""
    image = pytest.importorskip("PIL.Image", reason="install the extra 'plot'")
    corpus = scenes.synthetic(120)
    lines = [f"{len(corpus.scenes)}"]
    for scene in corpus.scenes:
        lines += ["0 3", *(" ".join([item.file, *(str(int(cell)) for cell in item)]) for item in scene.objects)]
    captions = [f"{i}\t{k}\t{text}" for i, group in enumerate(corpus.captions) for k, text in enumerate(group)]
    (write(folder, "\n".join(lines), "\n".join(captions)) / "Pngs").mkdir()
    image.new("RGB", (500, 400), "blue").save(folder / "Pngs" / "background.png")
    for item in corpus.scenes[85].objects:
        image.new("RGBA", (20, 20), "red").save(folder / "Pngs" / item.file)
    return corpus


def test_the_commands(command):
    corpus, image = write_corpus(Path("data")), pytest.importorskip("PIL.Image")
    Path("ids").write_text("85\n")
    assert "saved to model" in command("caption train data --ids train --out model --components 24").out
    number, text = command("caption decode model data --ids ids --png pictures").out.rstrip("\n").split("\t")
    assert (number, absent(text.split(), corpus.scenes[85])) == ("85", [])
    picture, child = np.asarray(image.open("pictures/85.png")), corpus.scenes[85].objects[0]
    assert (list(picture[child.y, child.x]), list(picture[0, 0])) == ([255, 0, 0], [0, 0, 255])
    assert picture[400:].min() < 100  # the caption's ink
    scores = json.loads(command("caption evaluate model data --ids test --baselines train --json").out)
    assert scores["captioner"]["BLEU"] > scores["commonest caption"]["BLEU"]
    assert {"dog", "cat"} <= set(command("caption decode model data --ids ids --require Dog,cat").out.split())
    assert "'yak'" in command("caption decode model data --ids ids --require dog --require yak", status=2).err
    Path("ids").write_text("1\n120\n")
    assert "line 2" in command("caption decode model data --ids ids", status=2).err
