"""`jaxcca caption`, whose commands train, run and score a captioner of photographs or of abstract scenes."""

import dataclasses
import functools
import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import jaxcca
from jaxcca._core.errors import InputError, printable
from jaxcca.cli.options import AsJson, Command, Encoder, stated

_TUNED_ETAS = [-0.01, 0.0, 0.01, 0.05]  # bonuses for each word, from a slight penalty to a clear reward
_SCORE_FORMATS = {"BLEU": "{:.1f}", "METEOR": "{:.1f}", "distinct": "{:.0f}", "new": "{:.1%}", "absent": "{:.1%}"}

app = Typer(help="Write captions for photographs or abstract scenes.", no_args_is_help=True)

Folder = Annotated[Path, Argument(metavar="DIR", help="A captioner that `caption train` saved.")]
Scenes = Annotated[
    Path, Argument(metavar="INPUTS", help="A folder of photographs; or the Abstract Scenes folder, or its scene file.")
]
Ids = Annotated[
    str | None,
    Option(metavar="FILE", help="One scene id a line; or train, validation or test.", show_default="all scenes"),
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Fixes the sampler.")]
Eta = Annotated[float | None, Option(help="The bonus for each word.")]
Fluency = Annotated[float | None, Option(help="The weight of the language model.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of captions that are not Unicode, as in cp1252.")]
Captions = Annotated[Path | None, Option(metavar="TABLE", help="The file names and captions of the photographs.")]
Column = Annotated[str | None, Option(metavar="NAME", help="That table's column of captions, if it has several.")]
MaxLength = Annotated[int | None, Option(help="The most words in a caption.")]


@app.command(cls=Command)
def train(
    scenes: Scenes,
    out: Annotated[Path, Option(metavar="DIR", help="Save the captioner here.")],
    ids: Ids = None,
    published: Annotated[bool, Option("--published", help="Use the paper's settings.")] = False,
    phrases: Annotated[Path | None, Option(metavar="FILE", help="A phrase list or a Moses phrase table.")] = None,
    components: Annotated[int | None, Option(metavar="M", help="Dimensions of the shared space.")] = None,
    min_count: Annotated[int | None, Option(help="How often a phrase or feature must occur.")] = None,
    eta: Eta = None,
    fluency: Fluency = None,
    tune: Annotated[
        str | None,
        Option(metavar="FILE", help="Choose m and η on these held-out scene ids, or this table of captions."),
    ] = None,
    encoding: Encoding = None,
    captions: Captions = None,
    column: Column = None,
    encoder: Encoder = None,
) -> None:
    """Learn from photographs or scenes, and their captions."""
    from jaxcca.storage.folder import require_writable

    caption = jaxcca.caption
    changes = stated(n_components=components, min_count=min_count, eta=eta, fluency=fluency)
    settings = caption.Settings.published(**changes) if published else caption.Settings(**changes)
    require_writable(out, "captioner")
    if captions or encoder:
        from jaxcca.cli.photographs import encoder_name

        _require_no_scene_options(ids=ids)
        encoder = encoder_name(encoder)
        read = functools.partial(_captioned_photographs, scenes, column, encoding, encoder)
        inputs, references = read(captions)
    else:
        read = functools.partial(_captioned_scenes, _load_scenes(scenes, encoding), scenes)
        inputs, references = read(ids)
    held_out = read(tune) if tune else None

    phrase_list = caption.read_phrases(phrases, encoding) if phrases else None
    captioner = caption.train(inputs, references, settings, phrases=phrase_list)
    if held_out:
        sizes = sorted({max(1, captioner.n_components // 2), captioner.n_components})
        captioner, scores = caption.tune(captioner, *held_out, n_components=sizes, eta=_TUNED_ETAS)
        print(scores.to_string(index=False))
    schema = captioner._reader.schema._replace(encoder=encoder)
    caption.save(out, dataclasses.replace(captioner, _reader=captioner._reader._replace(schema=schema)))
    print(f"{captioner}, with eta={captioner.settings.eta:g}\nsaved to {out}")


@app.command(cls=Command)
def decode(
    folder: Folder,
    scenes: Scenes,
    ids: Ids = None,
    require: Annotated[
        list[str] | None, Option(metavar="WORDS", help="Words or phrases that each caption must have, as in dog,kite.")
    ] = None,
    n_best: Annotated[int, Option(min=1, help="Captions for each scene. Past 1, scores are printed too.")] = 1,
    png: Annotated[Path | None, Option(metavar="DIR", help="Draw each scene and its caption to DIR/ID.png.")] = None,
    seed: Seed = 0,
    eta: Eta = None,
    fluency: Fluency = None,
    max_length: MaxLength = None,
    consensus: Annotated[float | None, Option(help="The weight of the expected BLEU.")] = None,
    encoder: Encoder = None,
) -> None:
    """Print the file name of each photograph, or the id of each scene, and after a tab its caption."""
    from jaxcca.data.files.writing import replacing, require_harmless, require_local
    from jaxcca.scenes.reading import Corpus, read_scenes, scene_file

    changes = stated(eta=eta, fluency=fluency, max_length=max_length, consensus=consensus)
    captioner = jaxcca.caption.load(folder).replace(**changes)
    if captioner._reader.kind == "rows":
        from jaxcca.cli.photographs import read_folder

        _require_no_scene_options(ids=ids, png=png)
        inputs = read_folder(scenes, captioner._reader.schema, encoder)
        names = list(inputs.index)
    else:
        file = scene_file(scenes)
        clip_art = file.parent / "Pngs"
        corpus = Corpus(read_scenes(file), [])
        names = _scene_ids(corpus, ids)
        inputs = [corpus.scenes[i] for i in names]
    if png:
        require_local(png)
        require_harmless("--png", [png / f"{name}.png" for name in names], [file, ids, *clip_art.glob("*")])

    words = [word for word in ",".join(require).split(",") if word.strip()] if require else []
    decoded = captioner.search(inputs, require=words, n_best=n_best, seed=seed)
    for name, captions, scores in zip(names, decoded.captions, decoded.scores, strict=True):
        for caption, score in zip(captions, scores, strict=True):
            line = printable(str(name), keep="") + "\t" + caption
            print(f"{line}\t{score:.4f}" if n_best > 1 else line)
    if png:
        png.mkdir(parents=True, exist_ok=True)
        for name, scene, captions in zip(names, inputs, decoded.captions, strict=True):
            with replacing(png / f"{name}.png") as draft:
                jaxcca.scenes.draw(scene, captions[0], clip_art).save(draft)


@app.command(cls=Command)
def evaluate(
    folder: Folder,
    scenes: Scenes,
    ids: Ids = None,
    baselines: Annotated[
        str | None, Option(metavar="FILE", help="Add the baselines, built from these training scene ids or this table.")
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
    encoding: Encoding = None,
    captions: Captions = None,
    column: Column = None,
    encoder: Encoder = None,
) -> None:
    """Decode photographs or scenes, and score the captions against their references."""
    import pandas as pd

    captioner = jaxcca.caption.load(folder)
    has_nltk = importlib.util.find_spec("nltk") is not None
    scoring: dict[str, Any] = {"training": captioner.training_captions, "meteor": has_nltk}
    if captioner._reader.kind == "rows":
        from jaxcca.cli.photographs import encoder_of

        _require_no_scene_options(ids=ids)
        encoder = encoder_of(captioner._reader.schema, encoder, scenes)
        read = functools.partial(_captioned_photographs, scenes, column, encoding, encoder)
        inputs, references = read(captions)
    else:
        read = functools.partial(_captioned_scenes, _load_scenes(scenes, encoding), scenes)
        inputs, references = read(ids)
        scoring["scenes"] = inputs
    training = read(baselines) if baselines else None

    systems = {"captioner": captioner.decode(inputs, seed=seed)}
    if training:
        systems |= jaxcca.caption.baselines(captioner, inputs, *training, seed=seed)
    scores = {name: jaxcca.caption.evaluate(output, references, **scoring) for name, output in systems.items()}
    if any(len(group) > 1 for group in references):
        scores["references"] = jaxcca.caption.agreement(references, **scoring)
    formatters = {name: form.format for name, form in _SCORE_FORMATS.items()}
    print(json.dumps(scores) if as_json else pd.DataFrame(scores).T.to_string(formatters=formatters))


def _require_no_scene_options(**options: Any) -> None:
    """Refuse any of these options that the user has given with photographs."""
    for name in stated(**options):
        raise InputError(f"--{name} is for abstract scenes, and these are photographs; leave it out")


def _captioned_photographs(
    folder: Path, column: str | None, encoding: str | None, encoder: str, table: Path | str | None
) -> tuple[Any, list[list[str]]]:
    """Return the features of the photographs that the table lists, and the captions of each."""
    from jaxcca.cli.photographs import encode, read_captions
    from jaxcca.data.files.layout import FileOptions

    if not table:
        raise InputError("photographs need a table of their file names and captions; pass it as --captions")
    files, texts = read_captions(Path(table), folder, column, FileOptions(encoding=encoding))
    features, photograph_numbers = encode(files, encoder)
    captions: list[list[str]] = [[] for _ in features]
    for number, text in zip(photograph_numbers, texts, strict=True):
        captions[number].append(text)
    return features, captions


def _load_scenes(path: Path, encoding: str | None) -> "jaxcca.scenes.Corpus":
    """Read the scenes. If a folder has none, the error says what a folder of photographs needs."""
    try:
        return jaxcca.scenes.load(path, encoding)
    except InputError as error:
        if path.is_dir():
            error.add_note("For a folder of photographs, pass a table of their captions as --captions.")
        raise


def _scene_ids(corpus: "jaxcca.scenes.Corpus", ids: str | None) -> list[int]:
    """Return the ids that --ids stands for: all, those of a split, or those in a file."""
    from jaxcca.scenes.reading import read_ids

    if ids is None:
        return list(range(len(corpus.scenes)))
    if ids in ("train", "validation", "test") and not Path(ids).is_file():
        return corpus.split(ids)
    return read_ids(ids, len(corpus.scenes))


def _captioned_scenes(corpus: "jaxcca.scenes.Corpus", path: Path, ids: str | None) -> tuple[Any, list[list[str]]]:
    """Return the chosen scenes, and the captions of each."""
    chosen = corpus.take(_scene_ids(corpus, ids))
    if not any(chosen.captions):
        raise InputError(f"these scenes of {path} have no captions; put them in SimpleSentences/SimpleSentences1.txt")
    return chosen.scenes, chosen.captions
