"""What users hand to `predict`, as one stream of pictures: files, folders, videos, arrays and PIL images."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from hoi_jax.console import note
from hoi_jax.data.photos import MAX_PIXELS, RGB, SUFFIXES, BadPhoto, decode, from_array, from_pil
from hoi_jax.errors import UserError, some

Input = str | os.PathLike[str] | np.ndarray | Image.Image

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
# These are photos too, and a failure that names them is better than passing them over.
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".dng", ".jxl"}


class Picture(NamedTuple):
    """A photo or a frame that has yet to be decoded. `load` raises BadPhoto or OSError if it cannot be."""

    name: str
    load: Callable[[], RGB]
    frame: int | None = None
    frames_per_second: float = 0.0


def list_inputs(inputs: Input | Iterable[Input]) -> list[Input]:
    """The inputs with each folder replaced by the photos and videos in it and below it."""
    if isinstance(inputs, str | os.PathLike | Image.Image) or (isinstance(inputs, np.ndarray) and inputs.ndim < 4):
        inputs = [inputs]
    listed: list[Input] = []
    for given in inputs:
        if not isinstance(given, str | os.PathLike | np.ndarray | Image.Image):
            raise UserError(f"expected a path, a NumPy array or a PIL image, not {type(given).__name__}")
        is_folder = isinstance(given, str | os.PathLike) and os.path.isdir(given)
        listed += _in_folder(Path(str(given))) if is_folder else [given]
    return listed


def _raise(error: OSError) -> None:
    raise error


def _in_folder(folder: Path) -> list[Input]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    known = SUFFIXES | VIDEO_SUFFIXES | _UNREADABLE_SUFFIXES
    if others := [file.name for file in files if file.suffix.lower() not in known]:
        note(f"{folder}: passing over what is not named as a photo or video: {some(others, 3)}")
    if len(others) == len(files):
        raise UserError(f"{folder}: there are no photos or videos in this folder")
    return [file for file in files if file.suffix.lower() in known]


def count_pictures(inputs: Iterable[Input]) -> int:
    return sum(max(1, int(_open(given).get(cv2.CAP_PROP_FRAME_COUNT))) if _is_video(given) else 1 for given in inputs)


def pictures(inputs: Iterable[Input]) -> Iterator[Picture]:
    for number, given in enumerate(inputs):
        if isinstance(given, np.ndarray):
            yield Picture(f"<array {number}>", functools.partial(from_array, given))
        elif isinstance(given, Image.Image):
            # Copied now, since PIL's lazy loading is not safe in the threads that decode.
            yield Picture(
                getattr(given, "filename", "") or f"<image {number}>", functools.partial(from_pil, given.copy())
            )
        elif _is_video(given):
            yield from _frames(given)
        else:
            yield Picture(_name(given), functools.partial(_read_photo, given))


def _name(path: str | os.PathLike[str]) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _read_photo(path: str | os.PathLike[str]) -> RGB:
    return decode(Path(path).read_bytes())


def _is_video(given: Input) -> bool:
    return (
        isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in VIDEO_SUFFIXES and os.path.isfile(given)
    )


def _open(path: Input) -> cv2.VideoCapture:
    return cv2.VideoCapture(os.path.abspath(str(path)), cv2.CAP_FFMPEG)


def _frames(path: str | os.PathLike[str]) -> Iterator[Picture]:
    def failure(cause: str) -> Picture:
        def load() -> RGB:
            raise BadPhoto(cause)

        return Picture(_name(path), load)

    video, read = _open(path), 0
    rate, promised = video.get(cv2.CAP_PROP_FPS), int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    try:
        if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            yield failure(f"its frames have more than {MAX_PIXELS:,} pixels")
            return
        while (pixels := video.read()[1]) is not None:
            yield Picture(_name(path), functools.partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB), read, rate)
            read += 1
    finally:
        video.release()
    if not read:
        yield failure("not a video that can be read")
    elif read < 0.95 * promised - 2:  # Some containers only estimate their length.
        yield failure(f"the video breaks off after {read} of its {promised} frames")
