"""Captioners to and from folders. The decoder's lookup tables are rebuilt from the saved captions and phrases."""

import dataclasses

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.consensus import Consensus
from jaxcca.caption.inputs import Reader
from jaxcca.caption.lengths import Lengths
from jaxcca.caption.settings import Settings
from jaxcca.decode.ngrams import Words
from jaxcca.decode.phrases import PhraseTable
from jaxcca.linalg import Affine
from jaxcca.storage import folder, migrations, trees

_KIND = "captioner"
_CLASSES = (Consensus, Lengths)  # their names, and those of their fields, are part of the saved format


def save(path: StrPath, captioner: Captioner) -> None:
    """Write a captioner. If that fails, a captioner that was there stays intact.

    Args:
        path: A folder, which is created if need be.
        captioner: From `train` or `load`.
    """
    if not isinstance(captioner, Captioner):
        raise InputError(f"cannot save a {type(captioner).__name__}; call save(path, captioner) after train")
    settings = {}
    for name, value in dataclasses.asdict(captioner.settings).items():
        settings[name] = value.item() if hasattr(value, "item") else value  # `tune` may have set a NumPy scalar
    parts = captioner._reader.schema, captioner._project, captioner._vectors, captioner._network
    arrays: folder.Arrays = {}
    contents = {
        "settings": settings,
        "kind": captioner._reader.kind,
        "parts": trees.pack(parts, "parts", arrays, _CLASSES),
        "lengths": trees.pack(captioner._lengths, "lengths", arrays, _CLASSES),
        "captions": captioner.training_captions,
        "swapped": [" ".join(words) for words in captioner._swapped],
        "phrases": captioner.phrases,
    }
    folder.write(path, _KIND, contents, arrays)


def load(path: StrPath) -> Captioner:
    """Read what `save` wrote, with this release or an earlier one.

    Args:
        path: The folder.

    Returns:
        The captioner.
    """
    stored = folder.read(path, _KIND)
    with folder.interpreting(path, _KIND):
        _, contents, arrays = migrations.captioner(stored)
        settings = Settings(**contents["settings"])
        schema, project, vectors, network = trees.unpack(contents["parts"], arrays, _CLASSES)
        lengths = trees.unpack(contents["lengths"], arrays, _CLASSES)
        sentences = _split(contents["captions"])
        swapped = _split(contents["swapped"])
        table = PhraseTable.listed(sentences + swapped, _split(contents["phrases"]), settings.window)

        # An earlier release may have numbered the phrases differently.
        saved_row = {text: row for row, text in enumerate(contents["phrases"])}
        order = [saved_row[text] for text in table.texts()]
        if network:
            mean, weights, offset = network.output
            network = network._replace(output=Affine(mean, weights[:, order], offset[order]))
        reader = Reader(contents["kind"], schema)
        return Captioner(settings, reader, project, sentences, table, vectors[order], network, swapped, lengths)


def _split(texts: list[str]) -> list[Words]:
    return [tuple(text.split(" ")) for text in texts]
