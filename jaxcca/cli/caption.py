"""`jaxcca caption`."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import jaxcca
from jaxcca._core.errors import InputError, printable
from jaxcca.cli.options import Command, Encoder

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
    from jaxcca.storage import folder as store

    caption = jaxcca.caption
    changes = _given(n_components=components, min_count=min_count, eta=eta, fluency=fluency)
    settings = (caption.Settings.published if published else caption.Settings)(**changes)
    store.require_writable(out, "captioner")
    seen: Any
    if captions or encoder:
        from jaxcca.cli.photographs import encoder_name

        _require_no_scene_options(ids=ids)
        encoder = encoder_name(encoder)
        seen = _photographs(scenes, captions, column, encoding, encoder)
        held: Any = tune and _photographs(scenes, Path(tune), column, encoding, encoder)
    else:
        corpus = _scenes(scenes, encoding)
        seen, held = _captioned(corpus, ids, scenes), tune and _captioned(corpus, tune, scenes)
    captioner = caption.train(
        seen[0], seen[1], settings, phrases=caption.read_phrases(phrases, encoding) if phrases else None
    )
    if held:
        sizes = sorted({max(1, captioner.n_components // part) for part in (1, 2)})
        captioner, table = caption.tune(captioner, *held, n_components=sizes, eta=[-0.01, 0.0, 0.01, 0.05])
        print(table.to_string(index=False))
    reader = captioner._reader._replace(schema=captioner._reader.schema._replace(encoder=encoder))
    caption.save(out, dataclasses.replace(captioner, _reader=reader))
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

    changes = _given(eta=eta, fluency=fluency, max_length=max_length, consensus=consensus)
    captioner = jaxcca.caption.load(folder).replace(**changes)
    inputs: Any
    if captioner._reader.kind == "rows":
        from jaxcca.cli.photographs import read_folder

        _require_no_scene_options(ids=ids, png=png)
        inputs = read_folder(scenes, captioner._reader.schema, encoder)
        chosen = list(inputs.index)
    else:
        corpus = Corpus(read_scenes(file := scene_file(scenes)), [])
        chosen, pictures = _ids(corpus, ids), file.parent / "Pngs"
        inputs = [corpus.scenes[i] for i in chosen]
    if png:
        require_local(png)
        require_harmless("--png", [png / f"{i}.png" for i in chosen], [file, ids, *pictures.glob("*")])
    words = [word for listed in require or [] for word in listed.split(",") if word.strip()]
    found = captioner.search(inputs, require=words, n_best=n_best, seed=seed)
    for i, captions, scores in zip(chosen, found.captions, found.scores, strict=True):
        for caption, score in zip(captions, scores, strict=True):
            print(printable(str(i), keep=""), caption, *([f"{score:.4f}"] if n_best > 1 else []), sep="\t")
    if png:
        png.mkdir(parents=True, exist_ok=True)
        for i, captions in zip(chosen, found.captions, strict=True):
            with replacing(png / f"{i}.png") as draft:
                jaxcca.scenes.draw(corpus.scenes[i], captions[0], pictures).save(draft)


@app.command(cls=Command)
def evaluate(
    folder: Folder,
    scenes: Scenes,
    ids: Ids = None,
    baselines: Annotated[
        str | None, Option(metavar="FILE", help="Add the baselines, built from these training scene ids or this table.")
    ] = None,
    seed: Seed = 0,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    encoding: Encoding = None,
    captions: Captions = None,
    column: Column = None,
    encoder: Encoder = None,
) -> None:
    """Decode photographs or scenes, and score the captions against their references."""
    import pandas as pd

    captioner = jaxcca.caption.load(folder)
    options: Any = {"training": captioner.training_captions, "meteor": importlib.util.find_spec("nltk") is not None}
    seen: Any
    if captioner._reader.kind == "rows":
        from jaxcca.cli.photographs import encoder_of

        _require_no_scene_options(ids=ids)
        encoder = encoder_of(captioner._reader.schema, encoder, scenes)
        inputs, references = _photographs(scenes, captions, column, encoding, encoder)
        seen = baselines and _photographs(scenes, Path(baselines), column, encoding, encoder)
    else:
        corpus = _scenes(scenes, encoding)
        inputs, references = _captioned(corpus, ids, scenes)
        seen, options["scenes"] = baselines and _captioned(corpus, baselines, scenes), inputs
    systems = {"captioner": captioner.decode(inputs, seed=seed)}
    if seen:
        systems |= jaxcca.caption.baselines(captioner, inputs, seen[0], seen[1], seed=seed)
    scores = {name: jaxcca.caption.evaluate(found, references, **options) for name, found in systems.items()}
    if any(len(group) > 1 for group in references):
        scores["references"] = jaxcca.caption.agreement(references, **options)
    formats = {"BLEU": "{:.1f}", "METEOR": "{:.1f}", "distinct": "{:.0f}", "new": "{:.1%}", "absent": "{:.1%}"}
    formatters = {name: form.format for name, form in formats.items()}
    print(json.dumps(scores) if as_json else pd.DataFrame(scores).T.to_string(formatters=formatters))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _photographs(
    folder: Path, table: Path | None, column: str | None, encoding: str | None, encoder: str
) -> tuple[Any, Any]:
    """Return the features of the photographs that the table lists, and the captions of each."""
    from jaxcca.cli import photographs
    from jaxcca.data.files.delimited import Format

    if not table:
        raise InputError("photographs need a table of their file names and captions; pass it as --captions")
    files, texts = photographs.read_captions(table, folder, column, Format(encoding=encoding))
    features, owners = photographs.encode(files, encoder)
    groups: list[list[str]] = [[] for _ in features]
    for owner, text in zip(owners, texts, strict=True):
        groups[owner].append(text)
    return features, groups


def _require_no_scene_options(**options: Any) -> None:
    for name in _given(**options):
        raise InputError(f"--{name} is for abstract scenes, and these are photographs; leave it out")


def _scenes(path: Path, encoding: str | None) -> "jaxcca.scenes.Corpus":
    try:
        return jaxcca.scenes.load(path, encoding)
    except InputError as error:
        if path.is_dir():
            error.add_note("For a folder of photographs, pass a table of their captions as --captions.")
        raise


def _ids(corpus: "jaxcca.scenes.Corpus", ids: str | None) -> list[int]:
    from jaxcca.scenes.reading import read_ids

    if ids is None:
        return list(range(len(corpus.scenes)))
    if ids in ("train", "validation", "test") and not Path(ids).is_file():
        return corpus.split(ids)
    return read_ids(ids, len(corpus.scenes))


def _captioned(corpus: "jaxcca.scenes.Corpus", ids: str | None, path: Path) -> "jaxcca.scenes.Corpus":
    chosen = corpus.take(_ids(corpus, ids))
    if not any(chosen.captions):
        raise InputError(f"these scenes of {path} have no captions; put them in SimpleSentences/SimpleSentences1.txt")
    return chosen
