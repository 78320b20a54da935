"""Photographs as features, by a pretrained encoder. Pillow reads the files, and PyTorch runs the network."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcca._core.errors import InputError, optional
from jaxcca._core.progress import counter
from jaxcca._core.types import StrPath

ENCODER = "microsoft/resnet-50"

# Some of these need a plugin for Pillow. They are listed so that such a photograph is named, and not passed over.
_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_BATCH = 16  # photographs, whose activations fit in a laptop's memory


class _Encoder(NamedTuple):
    """A network from photographs × height × width × colours to features, and the width and height that it takes."""

    network: Callable[[np.ndarray], np.ndarray]
    size: tuple[int, int]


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
    for file in files:  # find any that is no photograph now, before the wait
        with _opened(file):
            pass
    network, size = _load_encoder(str(encoder))
    read = functools.partial(_read_pixels, size=size)
    features = []
    with ThreadPoolExecutor() as threads, counter(progress, len(files), "photographs") as show:
        for start in range(0, len(files), _BATCH):
            batch = files[start : start + _BATCH]
            pixels = np.stack(list(threads.map(read, batch)))
            features.append(network(pixels))
            show(start + len(batch))
    return np.vstack(features)


def photographs_in(folder: StrPath) -> dict[str, Path]:
    """Return the photographs in a folder and below it, by their paths from there. Hidden files are left out."""
    photographs = {}
    for file in Path(folder).rglob("*"):
        relative = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in relative.parts)
        if file.suffix.lower() in _SUFFIXES and not is_hidden and file.is_file():
            photographs[relative.as_posix()] = file
    if not photographs:
        raise InputError(f"{folder} has no photographs; check the path")
    return dict(sorted(photographs.items()))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Open a photograph with Pillow. A failure, then or as it is decoded, becomes an error that names the file."""
    pillow = optional("PIL.Image", "images")
    try:
        with pillow.open(file) as image:
            if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it
                raise ValueError("it is PostScript")
            yield image
    except Exception as error:  # each of Pillow's decoders has its own types for damage
        raise InputError(
            f"cannot read {file} as a photograph ({error}); save it as JPEG or PNG, or remove it"
        ) from error


def _read_pixels(file: Path, size: tuple[int, int]) -> Float[np.ndarray, "height width colours"]:
    """Return a photograph upright and at this width and height, from 0 to 1. What is transparent becomes white."""
    from PIL import Image, ImageOps

    with _opened(file) as image:
        least_side = 2 * max(size)
        image.draft("RGB", (least_side, least_side))  # a large JPEG is decoded at a smaller scale, which is far quicker
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # of 16 bits, which a conversion would clip and not scale
            image = Image.fromarray((np.asarray(image) // (65_535 // 255)).astype(np.uint8))
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        image = image.resize(size, Image.Resampling.BICUBIC)
        return np.asarray(image, np.float32) / 255


def _load_encoder(name: str) -> _Encoder:
    """Load an image model of transformers, with the size and scaling that its preprocessor states."""
    torch = optional("torch", "images")
    transformers = optional("transformers", "images")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the weights of the classifier, which go unused
    try:
        preprocessor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        pretrained, loading = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        mean = np.array(preprocessor["image_mean"], np.float32)
        deviation = np.array(preprocessor["image_std"], np.float32)
        size = _width_and_height(preprocessor.get("crop_size") or preprocessor["size"])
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

    return _Encoder(network, size)


def _width_and_height(size: int | dict[str, int]) -> tuple[int, int]:
    """Read a preprocessor's size. One that gives a single side means a square."""
    if isinstance(size, int):
        return size, size
    sides = [size[key] for key in ("width", "height", "shortest_edge") if key in size]
    return sides[0], sides[-1]
