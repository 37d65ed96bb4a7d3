"""Photos as people save them, turned into upright 8-bit RGB."""

import io
import warnings

import cv2
import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageCms, ImageOps

from hoi_jax.data.dataset import Orientation, Photo

RGB = UInt8[np.ndarray, "rows columns 3"]

MAX_PIXELS = 175_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"}

# Pillow's own limit is twice its warning's, which is just above ours.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadPhoto(ValueError):
    """The message gives the cause; the caller knows the file."""


def decode(content: bytes, size: tuple[int, int] | None = None, orientation: Orientation | None = "upright") -> RGB:
    """Decode a file. Given its labels' `(width, height)`, take the orientation that has that size."""
    too_large = f"the photo has more than {MAX_PIXELS:,} pixels"
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadPhoto(too_large)
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # A phone's MPO adds only previews.
                raise BadPhoto("it has several frames or pages; save them as separate photos or as a video")
            turn = image.getexif().get(ExifTags.Base.Orientation, 1)
            upright = turn in range(2, 9) and _follows_exif(image.size, turn, size, orientation)
            if image.format == "JPEG" and image.mode == "RGB" and not upright:
                # The common case, in which OpenCV is faster. It gives None for a truncated file.
                flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
                if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
                    raise BadPhoto("the photo is truncated or broken")
                return pixels
            return from_pil(image, upright)
    except BadPhoto:
        raise
    except Image.DecompressionBombError:
        raise BadPhoto(too_large) from None
    except Image.UnidentifiedImageError:
        raise BadPhoto(
            f"not a photo in a known format ({', '.join(FORMATS)})" if content else "the file is empty"
        ) from None
    except (OSError, SyntaxError, ValueError, cv2.error) as error:
        raise BadPhoto(f"the photo is truncated or broken ({error})") from None


def _follows_exif(
    stored: tuple[int, int], turn: int, size: tuple[int, int] | None, orientation: Orientation | None
) -> bool:
    if size is not None and turn >= 5 and stored[0] != stored[1]:
        return size != stored
    if orientation is None:
        raise BadPhoto(
            "the photo has an EXIF rotation, and its size does not tell which way up it was labelled; "
            'add "orientation": "upright" or "stored" to the label file'
        )
    return orientation == "upright"


def from_pil(image: Image.Image, upright: bool = True) -> RGB:
    if upright:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        return from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    if image.mode == "F":
        return from_array(np.asarray(image))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
        except ImageCms.PyCMSError as error:
            raise BadPhoto(f"the photo's colour profile is broken ({error})") from None
    return from_array(np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")))


def from_array(pixels: np.ndarray) -> RGB:
    """From grey, RGB or RGBA in uint8, uint16, or floats from 0 to 1. Transparency shows white."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise BadPhoto(f"expected an array of (height, width) or (height, width, 1, 3 or 4), not {pixels.shape}")
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise BadPhoto(f"the photo has more than {MAX_PIXELS:,} pixels")
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.round(pixels * 255).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise BadPhoto(f"expected uint8, uint16 or floats from 0 to 1, not {pixels.dtype} up to {pixels.max()}")
    if pixels.shape[2] == 4:
        image = Image.fromarray(pixels)
        return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def load_photo(photo: Photo, content: bytes | None = None) -> RGB:
    assert photo.read is not None
    size = (photo.width, photo.height) if photo.width else None
    return decode(photo.read() if content is None else content, size, photo.orientation)
