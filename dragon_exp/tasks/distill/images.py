"""Find, read, crop and augment images."""

import importlib.util
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from dragon_exp.config.schema import DataConfig
from dragon_exp.data.reading.finding import find_files
from dragon_exp.data.reading.sources import cache_folder, disk_cached, sha256
from dragon_exp.errors import UsageError, require_extra
from dragon_exp.runs.console import log

# The images in scikit-image's wheel that it marks as CC0 or free of copyright.
PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png"),
    *("retina.jpg", "rocket.jpg", "text.png"),
)
# Pillow reads more formats, but runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_READABLE = (
    "avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp",
)  # fmt: skip
_SUFFIXES = (*_READABLE, "heic", "heif", "jxl")  # the last three get an error, not a silent skip
_PHOTOMETRIC = 262  # a TIFF tag; its value 0 means that a pixel of 0 is white
_NAMED = 5  # the most unreadable files that a message names


def find_pictures(pattern: str | None, key: str, config: DataConfig) -> dict[str, Path]:
    """The image files, keyed and sorted by the hash of their bytes. Unreadable ones are refused."""
    if pattern is None:
        require_extra("data=images without data.path", "skimage", "vision")
        package: Any = importlib.util.find_spec("skimage")
        files = [Path(package.origin).with_name("data") / name for name in PHOTOGRAPHS]
    else:
        files = find_files(pattern, key, config)
    pictures = [file for file in files if file.suffix[1:].lower() in _SUFFIXES]
    if not pictures:
        kinds = ", ".join(_READABLE)
        raise UsageError(f"{key}={pattern} has no images. Their names must end in one of {kinds}.")

    def check() -> list[str]:
        if others := sorted({*files} - {*pictures}):
            log.info(f"Not named as images, so left out: {others[0]} ({len(others):,} in all)")
        return _check(pictures)

    digests = disk_cached("images", pictures, cache_folder(config), check)
    return dict(sorted(zip(digests, pictures, strict=True)))


def _check(files: list[Path]) -> list[str]:
    def digest(file: Path) -> str | UsageError:
        try:
            read_picture(file, 1)
        except UsageError as error:
            return error
        return sha256(file)[:32]

    log.info(f"Checking {len(files):,} image{'s' * (len(files) > 1)}")
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(digest, files))
    if errors := [str(each) for each in found if isinstance(each, UsageError)]:
        more = [f"... and {len(errors) - _NAMED:,} more."] * (len(errors) > _NAMED)
        advice = f"Convert or remove {'them' if len(errors) > 1 else 'it'}."
        raise UsageError("\n".join([*errors[:_NAMED], *more, advice]))
    return list(map(str, found))


def read_picture(file: Path, side: int) -> Image.Image:
    """The image upright, in 8-bit RGB, on a white background, with a short side up to `side`."""
    try:
        # Given a path, Pillow maps a grey TIFF into memory, and then turns it wrongly.
        with file.open("rb") as stream, Image.open(stream, formats=_FORMATS) as stored:
            stored.draft(None, (side, side))  # a JPEG is then decoded no larger than is needed
            is_negative = getattr(stored, "tag_v2", {}).get(_PHOTOMETRIC) == 0
            image = _eight_bits(ImageOps.exif_transpose(stored), is_negative)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
    except UnidentifiedImageError:
        kinds = ", ".join(_FORMATS)
        raise UsageError(f"Cannot read {file}: Pillow reads it as none of {kinds}.") from None
    except Exception as error:  # each decoder raises its own kinds
        raise UsageError(f"Cannot read {file}: {str(error).rstrip('.')}.") from None
    scale = min(1, side / min(image.size))
    return image.resize((round(image.width * scale), round(image.height * scale)))


def _eight_bits(image: Image.Image, is_negative: bool) -> Image.Image:
    """Scale 16-bit or float grey to 8 bits. Pillow would clip it at 255, leaving it all white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    if white > 1 and 0 < values.max() < 2**12:  # as a camera of 12 bits writes them
        raise ValueError(f"its values end at {values.max()}, nearly black where white is {white}")
    values = white - values if is_negative else values
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def random_crop(
    image: Image.Image, size: int, min_area: float, seed: int | None
) -> NDArray[np.uint8]:
    """A square crop [size, size, 3]. Without a seed, the largest one at the centre."""
    draw = random.Random(seed).random  # the one method that Python keeps the same in each version
    area, across, down = (1, 0.5, 0.5) if seed is None else (min_area ** draw(), draw(), draw())
    side = min(image.size) * math.sqrt(area)
    left, top = across * (image.width - side), down * (image.height - side)
    box = (left, top, min(left + side, image.width), min(top + side, image.height))
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def augment(pixels: NDArray[np.uint8], seed: int) -> NDArray[np.uint8]:
    """Mirror, rotate and recolour a crop at random."""
    draw = random.Random(seed).random
    pixels = np.rot90(pixels[:, :: 1 if draw() < 0.5 else -1], int(4 * draw()))
    x = pixels[..., np.argsort([draw(), draw(), draw()])].astype(np.float32)
    if draw() < 0.25:
        x[:] = x.mean(-1, keepdims=True)
    contrast, shift = 2 ** (2 * draw() - 1), 100 * draw() - 50
    tint = np.array([40 * draw() - 20 for _ in range(3)], np.float32) * (draw() < 0.5)
    return ((x - x.mean()) * contrast + x.mean() + shift + tint).clip(0, 255).astype(np.uint8)


def blend(under: NDArray[np.uint8], over: NDArray[np.uint8], seed: int) -> NDArray[np.uint8]:
    """Random blobs of one crop on another, with edges from sharp to as wide as the crop."""
    draw = random.Random(seed).random
    cells, sharpness = 2 + int(6 * draw()), 100 ** draw()
    coarse = np.array([draw() for _ in range(cells**2)], np.float32).reshape(cells, cells)
    smooth = np.asarray(Image.fromarray(coarse).resize((len(under), len(under))))
    share = ((smooth - 0.55) * sharpness + 0.5).clip(0, 1)[..., None]
    return (under * (1 - share) + over * share).round().astype(np.uint8)
