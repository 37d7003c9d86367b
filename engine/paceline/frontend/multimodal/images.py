"""Decodes an image as a viewer would show it. A file from a request is decoded in a helper process."""

import io
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
from PIL import ExifTags, Image, WebPImagePlugin

from paceline.frontend.isolation import IsolatedPool, ResourceLimits
from paceline.frontend.multimodal.fetching import fetch
from paceline.frontend.multimodal.image_metadata import without_metadata
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

# Some of Pillow's others start programs. Without WebP's plugin, looking for that would load them all.
FORMATS = ("JPEG", "PNG", WebPImagePlugin.WebPImageFile.format, "GIF", "BMP")
MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory in proportion to a side, however few the pixels
MAX_ASPECT_RATIO = 200
DECODE_SECONDS = 20
_PEAK_BYTES_PER_PIXEL = 32
# By EXIF orientation, what turns the stored pixels upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_helpers = IsolatedPool(8)


def refuse_image(cause: str) -> NoReturn:
    raise RequestError(f"An image cannot be used: {cause}.", "messages") from None


def open_image(source: Any, config: FrontendConfig) -> Image.Image:
    """Return the image at a URL, or a Pillow image, upright, in RGB, and over white where transparent."""
    if not isinstance(source, str | Image.Image):
        refuse_image("it must be given as a URL")
    max_pixels = config.max_image_pixels
    try:
        if isinstance(source, Image.Image):
            return _as_displayed(source, max_pixels)
        limits = ResourceLimits(
            cpu_seconds=DECODE_SECONDS, memory_bytes=2**28 + _PEAK_BYTES_PER_PIXEL * max_pixels
        )
        return _helpers.call(limits, _decode, fetch(source, config), max_pixels)
    except Image.UnidentifiedImageError:
        refuse_image(f"its format is none of {', '.join(FORMATS)}")
    except Exception as error:  # a FetchError, a LimitError, or one of the many kinds that decoders raise
        refuse_image(str(error))


def check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"one of its sides is more than {MAX_ASPECT_RATIO} times the other")


def _decode(data: bytes, max_pixels: int) -> Image.Image:
    def read(file: bytes) -> Image.Image:
        return _as_displayed(Image.open(io.BytesIO(file), formats=FORMATS), max_pixels)

    try:
        return read(data)
    except Exception:
        # Pillow refuses a whole file for a damaged or oversized comment, colour profile or the like.
        for keep_exif in (True, False):
            with suppress(Exception):
                return read(without_metadata(data, keep_exif=keep_exif))
        raise


def check_image_size(width: int, height: int, max_pixels: int) -> None:
    size = f"it has {width} by {height} pixels"
    if not 0 < width * height <= max_pixels:
        raise ValueError(f"{size}, of {max_pixels} allowed")
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"{size}, and a side may have at most {MAX_SIDE}")


def _as_displayed(image: Image.Image, max_pixels: int) -> Image.Image:
    check_image_size(*image.size, max_pixels)  # before the pixels are decoded
    image.load()
    if (turn := _turn_upright(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # or a processor could turn it again
    return image


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    """Read the orientation tag alone. `ImageOps.exif_transpose` can fail as it rewrites the others."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows such an image as it is stored
        return None
