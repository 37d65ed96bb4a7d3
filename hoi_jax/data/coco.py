"""COCO's JSON, on which V-COCO and the own-data format both build."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from etils import epath
from msgspec import Meta, Struct

from hoi_jax.data.dataset import Dataset, Fault, Id, Photo, Protocol, file_reader
from hoi_jax.errors import UserError
from hoi_jax.files import read_json
from hoi_jax.vocabulary import Role, Vocabulary, distinct, positions

_YEARLY_FOLDERS = ("train2014", "val2014", "train2017", "val2017")


class Image(Struct, gc=False):
    id: Id
    file_name: str
    width: Annotated[int, Meta(gt=0)]
    height: Annotated[int, Meta(gt=0)]


class Annotation(Struct, gc=False, omit_defaults=True):
    id: Id
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False
    ignore: bool = False
    unlabelled: bool = False


class Category(Struct):
    id: Id
    name: str


class Instances(Struct):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]


def plain_id(value: Id) -> Id:
    """7 and "7" are the same id."""
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def photo_paths(folders: Sequence[epath.Path], file_name: str) -> Callable[[], Iterable[epath.Path]]:
    """Where a photo may be: under its name or, if it is COCO's, under its 2014 or 2017 name and folder."""

    def paths() -> Iterable[epath.Path]:
        name = file_name.replace("\\", "/")
        places = [name]
        number = name[-16:]
        if number.startswith("000000"):
            years = sorted(_YEARLY_FOLDERS, key=lambda folder: folder not in name)
            names = [f"COCO_{folder}_{number}" if folder.endswith("14") else number for folder in years]
            places = [*(f"{folder}/{new}" for folder, new in zip(years, names, strict=True)), name, *names]
        return (folder / place for folder in folders for place in places)

    return paths


class Builder:
    """Makes Photos from COCO records, then takes actions by annotation id. Bad records become faults."""

    def __init__(
        self,
        file: str,
        instances: Instances,
        verbs: Sequence[str],
        folders: Sequence[epath.Path],
        only: Iterable[Id] | None = None,
    ) -> None:
        self.file, self.verbs = file, tuple(verbs)
        self.faults: list[Fault] = []
        self.objects = distinct(category.name for category in instances.categories)
        names = [category.name for category in instances.categories]
        categories = self._by_id(instances.categories, "category")
        self._categories = [(id, category.name) for id, category in categories.items()]
        label_of = {
            plain_id(c.id): i for c, i in zip(instances.categories, positions(names, self.objects), strict=True)
        }
        images = self._by_id(instances.images, "image")
        wanted = dict.fromkeys(images if only is None else map(plain_id, only))
        self.faults += [
            Fault(file, f"image {id}", "the split lists it, but this file does not")
            for id in wanted
            if id not in images
        ]
        self.dropped: set[Id] = set()
        kept = defaultdict(list)
        for id, annotation in self._by_id(instances.annotations, "annotation").items():
            image_id = plain_id(annotation.image_id)
            if image_id not in images:
                self._fault(id, f"unknown image id {image_id!r}")
            elif image_id not in wanted:
                continue
            elif plain_id(annotation.category_id) not in categories:
                self._fault(id, f"unknown category id {annotation.category_id!r}")
            elif not all(map(math.isfinite, annotation.bbox)) or min(annotation.bbox[2:]) < 0:
                self._fault(id, f"the box {list(annotation.bbox)} is not x, y, width, height")
            elif annotation.ignore:
                self.dropped.add(id)
            elif annotation.area is not None and annotation.area <= 0:
                self._fault(id, "its area is 0, so it is left out", fatal=False)
            else:
                kept[image_id].append(annotation)
        self.photos: list[Photo] = []
        self.places: dict[Id, tuple[int, int]] = {}
        self._pairs: dict[int, dict[tuple[int, int, int], None]] = defaultdict(dict)
        for id in wanted:
            if id in images:
                self._add_photo(images[id], kept[id], label_of, folders)

    def _by_id(self, records: Sequence[Any], kind: str) -> dict[Id, Any]:
        by_id: dict[Id, Any] = {}
        for record in records:
            if by_id.setdefault(plain_id(record.id), record) is not record:
                self.faults.append(Fault(self.file, f"{kind} {record.id}", "this id is used twice"))
        return by_id

    def _fault(self, annotation: Id, cause: str, fatal: bool = True) -> None:
        self.faults.append(Fault(self.file, f"annotation {annotation}", cause, fatal))
        self.dropped.add(annotation)

    def _add_photo(
        self, image: Image, records: list[Annotation], label_of: dict, folders: Sequence[epath.Path]
    ) -> None:
        self.places |= {plain_id(record.id): (len(self.photos), row) for row, record in enumerate(records)}
        boxes = np.array([record.bbox for record in records], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        self.photos.append(
            Photo(
                plain_id(image.id),
                image.file_name,
                image.width,
                image.height,
                boxes,
                labels=np.array([label_of[plain_id(record.category_id)] for record in records], np.int32),
                crowd=np.array([record.iscrowd for record in records], bool),
                labelled=np.zeros((len(records), len(self.verbs)), bool),
                actions=np.zeros((len(records), len(self.verbs)), bool),
                pairs=np.zeros((0, 3), np.int32),
                read=file_reader(photo_paths(folders, image.file_name)),
            )
        )

    def find(self, annotation: Id, file: object, record: str) -> tuple[int, int] | None:
        """The photo and row of an annotation, if it was kept."""
        annotation = plain_id(annotation)
        if annotation not in self.places and annotation not in self.dropped:
            self.faults.append(Fault(str(file), record, f"unknown annotation id {annotation!r}"))
        return self.places.get(annotation)

    def add_target(self, person: tuple[int, int], role: int, target: Id, file: object, record: str) -> None:
        if place := self.find(target, file, record):
            if place[0] == person[0]:
                self._pairs[person[0]][person[1], role, place[1]] = None
            else:
                self.faults.append(Fault(str(file), record, f"its target, annotation {target}, is in another photo"))

    def build(self, file: object, roles: Sequence[Role], protocol: Protocol, **fields: Any) -> Dataset:
        photos = [
            dataclasses.replace(photo, pairs=np.array(sorted(self._pairs[i]), np.int32).reshape(-1, 3), **fields)
            for i, photo in enumerate(self.photos)
        ]
        vocabulary = Vocabulary(self.objects, self.verbs, tuple(roles))
        return Dataset(str(file), vocabulary, photos, protocol, self.faults, categories=self._categories)


def read_instances(files: Sequence[epath.Path]) -> Instances:
    parts: list[Instances] = [read_json(file, Instances) for file in files]
    if any(part.categories != parts[0].categories for part in parts):
        raise UserError(f"{files[0].parent}: its instances files disagree on the categories")
    images = [image for part in parts for image in part.images]
    return Instances(images, [annotation for part in parts for annotation in part.annotations], parts[0].categories)
