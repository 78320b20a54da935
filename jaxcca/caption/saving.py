"""Captioners to and from folders. The decoder's tables are rebuilt from the saved captions and phrases."""

import dataclasses

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.consensus import Consensus
from jaxcca.caption.inputs import Reader
from jaxcca.caption.lengths import Lengths
from jaxcca.caption.settings import Settings
from jaxcca.decode.phrases import PhraseTable
from jaxcca.stats.affine import Affine
from jaxcca.storage import folder as store
from jaxcca.storage import migrations, trees


def save(path: StrPath, captioner: Captioner) -> None:
    """Write a captioner. If that fails, a captioner that was there stays intact.

    Args:
        path: A folder, which is created if need be.
        captioner: From `train` or `load`.
    """
    if not isinstance(captioner, Captioner):
        raise InputError(f"cannot save a {type(captioner).__name__}; call save(path, captioner) after train")
    settings = dataclasses.asdict(captioner.settings)
    parts = captioner._reader.schema, captioner._project, captioner._vectors, captioner._network
    arrays: store.Arrays = {}
    contents = {
        "settings": {name: value.item() if hasattr(value, "item") else value for name, value in settings.items()},
        "kind": captioner._reader.kind,
        "parts": trees.pack(parts, "parts", arrays, [Consensus]),
        "lengths": trees.pack(captioner._lengths, "lengths", arrays, [Lengths]),
        "captions": captioner.training_captions,
        "swapped": [" ".join(words) for words in captioner._swapped],
        "phrases": captioner.phrases,
    }
    store.write(path, "captioner", contents, arrays)


def load(path: StrPath) -> Captioner:
    """Read what `save` wrote, with this release or an earlier one.

    Args:
        path: The folder.

    Returns:
        The captioner.
    """
    stored = store.read(path, "captioner")
    with store.interpreting(path, "captioner"):
        _, contents, arrays = migrations.captioner(stored)
        settings = Settings(**contents["settings"])
        schema, project, vectors, network = trees.unpack(contents["parts"], arrays, [Consensus])
        sentences, swapped, phrases = (
            [tuple(text.split(" ")) for text in contents[key]] for key in ("captions", "swapped", "phrases")
        )
        table = PhraseTable.listed(sentences + swapped, phrases, settings.window)
        row = {text: i for i, text in enumerate(contents["phrases"])}
        order = [row[text] for text in table.texts()]
        if network:
            mean, weights, offset = network.output
            network = network._replace(output=Affine(mean, weights[:, order], offset[order]))
        reader = Reader(contents["kind"], schema)
        lengths = trees.unpack(contents.get("lengths"), arrays, [Lengths])
        return Captioner(settings, reader, project, sentences, table, vectors[order], network, swapped, lengths)
