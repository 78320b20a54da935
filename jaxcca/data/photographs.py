"""Photographs as features, by a pretrained encoder."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError, optional
from jaxcca._core.progress import counter
from jaxcca._core.types import StrPath

ENCODER = "microsoft/resnet-50"

# Some of these need a plugin for Pillow. They are listed so that such a photograph is named, and not passed over.
_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_BATCH = 16


class _Encoder(NamedTuple):
    """A network from photographs × height × width × colours to features, and the size of a photograph for it."""

    network: Callable[[np.ndarray], np.ndarray]
    width: int
    height: int


def image_features(
    paths: StrPath | Iterable[StrPath], encoder: StrPath = ENCODER, *, progress: bool | None = None
) -> np.ndarray:
    """Encode photographs with a pretrained network. It needs the extra `images`.

    Each is turned upright by its EXIF orientation, and scaled whole to the encoder's size, so that nothing is cropped.

    Args:
        paths: The files; or a folder, whose photographs are taken in the order of their paths.
        encoder: The name of an image model of Hugging Face's transformers, or a folder that holds one. Its weights
            must be in the safetensors format, and no code of its own is run.
        progress: Whether to show it. By default it is shown in a terminal or a notebook.

    Returns:
        Photographs × features, in float32.
    """
    if isinstance(paths, str | os.PathLike):
        paths = photographs_in(paths).values() if Path(paths).is_dir() else [paths]
    files = list(map(Path, paths))
    if not files:
        raise InputError("there are no photographs to encode; pass their paths, or a folder")
    for file in files:  # before the wait
        _opened(file, lambda image: None)
    network, *size = _load(str(encoder))
    features = []
    with ThreadPoolExecutor() as threads, counter(progress, len(files), "photographs") as show:
        for start in range(0, len(files), _BATCH):
            batch = files[start : start + _BATCH]
            pixels = threads.map(_opened, batch, itertools.repeat(lambda image: _pixels(image, size)))
            features.append(network(np.stack(list(pixels))))
            show(start + len(batch))
    return np.vstack(features)


def photographs_in(folder: StrPath) -> dict[str, Path]:
    """Return the photographs in a folder and below it, by their paths from there. Hidden files are left out."""
    files = (file for file in Path(folder).rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
    by_name = {file.relative_to(folder).as_posix(): file for file in files}
    shown = {name: by_name[name] for name in sorted(by_name) if "/." not in f"/{name}"}
    if not shown:
        raise InputError(f"{folder} has no photographs; check the path")
    return shown


def _opened(file: Path, use: Callable[[Any], Any]) -> Any:
    pillow = optional("PIL.Image", "images")
    try:
        with pillow.open(file) as image:
            if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it
                raise ValueError("it is PostScript")
            return use(image)
    except Exception as error:  # each of Pillow's decoders has its own types for damage
        raise InputError(
            f"cannot read {file} as a photograph ({error}); save it as JPEG or PNG, or remove it"
        ) from error


def _pixels(image: Any, size: Sequence[int]) -> np.ndarray:
    """Return height × width × colours, from 0 to 1. What is transparent becomes white."""
    from PIL import Image, ImageOps

    image.draft("RGB", (2 * max(size),) * 2)  # a large JPEG is decoded at a smaller scale, which is far quicker
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # of 16 bits, which a conversion would clip and not scale
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC), np.float32) / 255


def _load(name: str) -> _Encoder:
    torch, transformers = optional("torch", "images"), optional("transformers", "images")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the weights of the classifier, which go unused
    try:
        stated = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        pretrained, loading = transformers.AutoModel.from_pretrained(name, **options)
        mean, deviation = (np.array(stated[key], np.float32) for key in ("image_mean", "image_std"))
        size = stated.get("crop_size") or stated["size"]
        sides = (
            [size]
            if isinstance(size, int)
            else [size[key] for key in ("width", "height", "shortest_edge") if key in size]
        )
        width, height = sides[0], sides[-1]
    except Exception as error:  # of the network, the hub or the files
        raise InputError(
            f"cannot load the encoder {name!r} ({str(error)[:300]}); name an image model such as {ENCODER}, or a "
            "folder that its save_pretrained wrote, with the preprocessor's"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A network of images and text, such as CLIP, has a part for each.
    vision = getattr(pretrained, "vision_model", pretrained).float().eval().to(device)
    # A checkpoint of a classifier may lack the pooling layer, which would then be random.
    has_pooler = not any("pooler" in key for key in loading["missing_keys"])

    def network(pixels: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy((pixels - mean) / deviation).permute(0, 3, 1, 2).to(device)
        with torch.inference_mode():
            outputs = vision(pixel_values=inputs)
        features = outputs.pooler_output if has_pooler else outputs.last_hidden_state[:, 0]
        return features.flatten(1).cpu().numpy()

    return _Encoder(network, width, height)
