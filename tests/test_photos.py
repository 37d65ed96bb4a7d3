"""A photo gives the same pixels, and so the same triplets, however it was saved."""

import struct
import zlib

import numpy as np
import pytest
from helpers import encoded
from PIL import Image

from hoi_jax.data.photos import BadPhoto, decode, from_array

COLOUR = (
    np.array([[(250, 10, 10), (10, 200, 10), (255, 255, 255)], [(10, 10, 250), (0, 0, 0), (90, 90, 90)]], np.uint8)
    .repeat(16, 0)
    .repeat(16, 1)
)
IMAGE = Image.fromarray(COLOUR)
GREY = np.asarray(IMAGE.convert("L"))
WHITE = (COLOUR == 255).all(2, keepdims=True)
# What is white is black and transparent here.
CUT_OUT = Image.fromarray(np.dstack([COLOUR * ~WHITE, np.uint8(255) * ~WHITE]))


def turned(format, turn, undo):
    exif = Image.Exif()
    exif[0x0112] = turn
    return encoded(IMAGE.transpose(undo), format, exif=exif, quality=100, subsampling=0, lossless=True)


FORMS = {
    "JPEG": (encoded(IMAGE, "JPEG", quality=100, subsampling=0), COLOUR),
    "CMYK": (encoded(IMAGE.convert("CMYK"), "JPEG", quality=100), COLOUR),
    "paletted": (encoded(IMAGE.quantize()), COLOUR),
    "WebP": (encoded(IMAGE, "WEBP", lossless=True), COLOUR),
    "TIFF": (encoded(IMAGE, "TIFF"), COLOUR),
    "transparent": (encoded(CUT_OUT), COLOUR),
    "paletted and transparent": (encoded(CUT_OUT.quantize()), COLOUR),
    "grey": (encoded(IMAGE.convert("L"), "JPEG", quality=100), GREY[..., None]),
    "16-bit": (encoded(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None]),
    "turned JPEG": (turned("JPEG", 6, Image.Transpose.ROTATE_90), COLOUR),
    "mirrored JPEG": (turned("JPEG", 2, Image.Transpose.FLIP_LEFT_RIGHT), COLOUR),
    "turned WebP": (turned("WEBP", 8, Image.Transpose.ROTATE_270), COLOUR),
    "turned PNG": (turned("PNG", 3, Image.Transpose.ROTATE_180), COLOUR),
}


@pytest.mark.parametrize(("content", "wanted"), FORMS.values(), ids=FORMS)
def test_each_form_decodes_to_the_same_pixels(content, wanted):
    pixels = decode(content)
    assert pixels.shape == COLOUR.shape and pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - wanted).max() <= 2


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT")


BROKEN = {
    "empty": (b"", "empty"),
    "text": (b"<html>404</html>", "not a photo"),
    "truncated JPEG": (FORMS["JPEG"][0][:-40], "truncated"),
    "truncated PNG": (encoded(IMAGE)[:-60], "truncated"),
    "animated": (encoded(IMAGE, "GIF", save_all=True, append_images=[IMAGE.rotate(180)]), "several frames"),
    "just too large": (png_header(13_300), "175,000,000 pixels"),
    "far too large": (png_header(100_000), "175,000,000 pixels"),
}


@pytest.mark.parametrize(("content", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_bad_file_names_its_cause(content, cause):
    with pytest.raises(BadPhoto, match=cause):
        decode(content)


def test_arrays_in_other_types_and_those_that_are_ambiguous():
    assert np.array_equal(from_array(COLOUR / 255), COLOUR)
    for array in (COLOUR.astype(float), COLOUR.transpose(2, 0, 1)):
        with pytest.raises(BadPhoto, match="expected"):
            from_array(array)
