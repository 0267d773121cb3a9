"""Decodes an image to the upright RGB picture that a person sees, or says what is wrong with it."""

import base64
import io
import math
import warnings
from typing import TYPE_CHECKING

from llmtune.errors import UsageError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS, MOST_BYTES = 80_000_000, 256_000_000
_THUMBNAIL_PIXELS = 320 * 240
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some of Pillow's others run a program
_TOO_LARGE = f"has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down."


def decode(content: bytes, name: str) -> "Image":
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return in_rgb(Image.open(io.BytesIO(content), formats=_FORMATS), name)
    except UsageError:
        raise
    except Image.DecompressionBombError:
        raise UsageError(f"{name} {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise UsageError(f"{name} is damaged: {first_line(error)}.") from None


def in_rgb(image: "Image", name: str) -> "Image":
    """Turns an image as its EXIF data says, and lays it on white where it is transparent."""
    from PIL import Image, ImageOps

    if image.width * image.height > MOST_PIXELS:
        raise UsageError(f"{name} {_TOO_LARGE}")
    if getattr(image, "is_animated", False) and image.format != "MPO":  # which is a photo with its previews
        raise UsageError(f"{name} has several frames or pages, and llmtune reads only single images.")
    if image.mode in ("I", "F"):
        raise UsageError(f"{name} has 32-bit pixels, whose range is not known. Save it in 8 or 16 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def within(image: "Image", least: int | None, most: int | None) -> "Image":
    """Scales an image so that its number of pixels is within the bounds."""
    area = image.width * image.height
    if (wanted := min(max(area, least or 0), most or math.inf)) == area:
        return image
    rounded, scale = math.floor if wanted < area else math.ceil, math.sqrt(wanted / area)
    return image.resize((max(rounded(image.width * scale), 1), max(rounded(image.height * scale), 1)))


def as_png(image: "Image") -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(image: "Image") -> str:
    """Returns a small copy as a data: URL, for a page to show."""
    return (
        "data:image/png;base64," + base64.b64encode(as_png(within(image, None, _THUMBNAIL_PIXELS))).decode()
    )
