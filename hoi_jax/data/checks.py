"""The faults that only show when the labels are set beside the photos, or beside another split."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hoi_jax.console import progress_bar
from hoi_jax.data.dataset import Dataset, Fault, Photo
from hoi_jax.data.photos import BadPhoto, load_photo
from hoi_jax.files import digest
from hoi_jax.ops.boxes import area, clip


class Inspection(NamedTuple):
    """What a photo's file turned out to hold."""

    width: int = 0
    height: int = 0
    checksum: str | None = None
    problem: str | None = None
    missing: bool = False


def inspect_photos(photos: Sequence[Photo]) -> list[Inspection]:
    with ThreadPoolExecutor(os.cpu_count()) as threads, progress_bar() as bar:
        return list(bar.track(threads.map(_inspect, photos), len(photos), description="Checking photos"))


def _inspect(photo: Photo) -> Inspection:
    if photo.checksum:  # Prepared data was checked when it was written.
        return Inspection(photo.width, photo.height, photo.checksum)
    try:
        if photo.read is None:
            raise FileNotFoundError("the data set was prepared without this photo")
        content = photo.read()
        height, width, _ = load_photo(photo, content).shape
    except (BadPhoto, OSError) as error:
        return Inspection(problem=str(error), missing=isinstance(error, FileNotFoundError))
    return Inspection(width, height, digest(content))


def with_inspections(dataset: Dataset, inspections: Iterable[Inspection]) -> Dataset:
    """The data set with each photo's true size and checksum, and with the faults that were found."""
    photos, faults = [], list(dataset.faults)
    for photo, found in zip(dataset.photos, inspections, strict=True):
        record = f"image {photo.id} ({photo.file_name})" if photo.id != photo.file_name else photo.file_name
        if found.problem:
            faults.append(Fault(dataset.file, record, found.problem))
        else:
            if photo.width and (found.width, found.height) != (photo.width, photo.height):
                cause = f"labelled as {photo.width} × {photo.height}, but the photo is {found.width} × {found.height}"
                # A few of HICO-DET's official sizes are wrong, while their boxes follow the stored pixels.
                faults.append(Fault(dataset.file, record, cause, fatal=dataset.protocol != "hico-det"))
            photo = dataclasses.replace(photo, width=found.width, height=found.height, checksum=found.checksum)
        faults += [Fault(dataset.file, record, *fault) for fault in _box_faults(photo, dataset.protocol == "own")]
        photos.append(photo)
    return dataclasses.replace(dataset, photos=photos, faults=faults)


def _box_faults(photo: Photo, strict: bool) -> Iterator[tuple[str, bool]]:
    if not photo.width:
        return
    size = np.array([photo.width, photo.height])
    inside = clip(photo.boxes, size)
    overshoot = np.abs(photo.boxes - inside).max(1, initial=0)
    for row in np.flatnonzero((overshoot > 1) | (area(inside) <= 0)):
        box = f"the box with corners {np.round(photo.boxes[row], 1).tolist()}"
        if overshoot[row] > 1:
            # Labelling tools overshoot by a little. More than that means another convention or size.
            fatal = strict and bool(overshoot[row] > 2 + 0.02 * size.max())
            yield (f"{box} is outside the {size[0]} × {size[1]} photo{'' if fatal else ', so it is clipped'}", fatal)
        else:
            yield f"{box} has no area, so it is not trained on", False


def shared_photos(first: Dataset, second: Dataset, fatal: bool) -> list[Fault]:
    known = {photo.identity for photo in first.photos}
    return [
        Fault(second.file, f"image {photo.id} ({photo.file_name})", f"the photo is also in {first.file}", fatal)
        for photo in second.photos
        if photo.identity in known
    ]
