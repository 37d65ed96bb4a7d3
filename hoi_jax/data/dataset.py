"""The one form in which every labelled data set is held."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hoi_jax.errors import UserError, some
from hoi_jax.files import digest
from hoi_jax.vocabulary import Vocabulary, positions, union

Id = int | str
Orientation = Literal["stored", "upright"]
Protocol = Literal["v-coco", "hico-det", "own", "coco"]

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+20\d\d_)?(000000\d{6})\.jpg")


class Fault(NamedTuple):
    """Something wrong with a data set. One that is not fatal has an obvious repair, which has been made."""

    file: str
    record: str
    cause: str
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.file}, {self.record}: {self.cause}"


class ScoredBoxes(NamedTuple):
    boxes: Float[np.ndarray, "n 4"]
    scores: Float[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo's labels, in its own continuous pixels. A row of `pairs` is a person, a role and a target.

    An action without a pair has no visible target. A person for whom no verb is `labelled` is ignored.
    """

    id: Id
    file_name: str
    width: int
    height: int
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]
    crowd: Bool[np.ndarray, " boxes"]
    labelled: Bool[np.ndarray, "boxes verbs"]
    actions: Bool[np.ndarray, "boxes verbs"]
    pairs: Int[np.ndarray, "pairs 3"]
    read: Callable[[], bytes] | None = None
    orientation: Orientation | None = "stored"
    """Which pixels the boxes follow, where the size does not tell."""
    known_objects: Int[np.ndarray, " _"] | None = None
    """For HICO-DET's known-object setting."""
    checksum: str | None = None
    """Of the file, once it has been checked."""
    given: ScoredBoxes | None = None
    """Boxes to use in place of a detector's."""

    @property
    def identity(self) -> str:
        """The same for the same photo in any data set, as far as can be told."""
        if coco := _COCO_NAME.fullmatch(PurePosixPath(self.file_name).name):
            return f"coco/{int(coco[1])}"
        return self.checksum or self.file_name

    def label_digest(self) -> str:
        arrays = (self.boxes, self.labels, self.crowd, self.labelled, self.actions, self.pairs)
        return digest(repr((self.width, self.height)).encode(), *(array.tobytes() for array in arrays))


class HoiClass(NamedTuple):
    verb: str
    object: str
    rare: bool


@dataclass(frozen=True, eq=False)
class Dataset:
    file: str
    vocabulary: Vocabulary
    photos: Sequence[Photo]
    protocol: Protocol
    faults: Sequence[Fault] = ()
    classes: Sequence[HoiClass] = ()
    """HICO-DET's verb-object classes, in its order."""
    categories: Sequence[tuple[Id, str]] = ()
    """The label file's own ids for the objects, which COCO result files use."""

    @cached_property
    def _index(self) -> dict[str, int]:
        index: dict[str, int] = {}
        for key in (lambda p: PurePosixPath(p.file_name).name, lambda p: p.file_name, lambda p: str(p.id)):
            keys = [key(photo) for photo in self.photos]
            if len(set(keys)) == len(keys):
                index |= {name: i for i, name in enumerate(keys)}
        return index

    def index_of(self, ids: Iterable[int | str], source: object = "the results") -> Int[np.ndarray, " ids"]:
        """The places in `photos` of these ids, file names or paths."""
        names = [str(name) for name in ids]
        places = {name: self._find(name) for name in dict.fromkeys(names)}
        if unknown := [name for name, place in places.items() if place < 0]:
            raise UserError(
                f"{source}: {len(unknown)} of its {len(places)} photos ({some(unknown, 3)}) are not in {self.file}; "
                "are these results for another split?"
            )
        return np.array([places[name] for name in names], np.int32)

    def _find(self, name: str) -> int:
        parts = re.split(r"[/\\]", name)
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._index[ending] for ending in endings if ending in self._index), -1)

    def with_photos(self, photos: Iterable[Photo]) -> "Dataset":
        return dataclasses.replace(self, photos=list(photos))

    def in_vocabulary(self, vocabulary: Vocabulary) -> "Dataset":
        """The same labels, numbered by a vocabulary that has all of this one's objects."""
        own = self.vocabulary
        if (own.objects, own.verbs, own.role_titles) == (vocabulary.objects, vocabulary.verbs, vocabulary.role_titles):
            return dataclasses.replace(self, vocabulary=vocabulary)
        objects, roles = (
            positions(own.objects, vocabulary.objects),
            positions(own.role_titles, vocabulary.role_titles),
        )
        column = positions(vocabulary.verbs, own.verbs)

        def by_verb(table: np.ndarray) -> np.ndarray:
            return np.pad(table, ((0, 0), (0, 1)))[:, column]

        def renumber(photo: Photo) -> Photo:
            pairs = np.stack([photo.pairs[:, 0], roles[photo.pairs[:, 1]], photo.pairs[:, 2]], 1)
            return dataclasses.replace(
                photo,
                labels=objects[photo.labels],
                labelled=by_verb(photo.labelled),
                actions=by_verb(photo.actions),
                pairs=pairs[pairs[:, 1] >= 0],
                known_objects=None if photo.known_objects is None else objects[photo.known_objects],
                given=photo.given and photo.given._replace(labels=objects[photo.given.labels]),
            )

        return dataclasses.replace(self, vocabulary=vocabulary, photos=[renumber(photo) for photo in self.photos])


def merge(datasets: Sequence[Dataset], vocabulary: Vocabulary | None = None) -> Dataset:
    """Several splits as one. Of two records of a photo, the one that labels more is kept."""
    vocabulary = vocabulary or union([dataset.vocabulary for dataset in datasets])
    photos: dict[tuple, Photo] = {}
    for dataset in datasets:
        for photo in dataset.in_vocabulary(vocabulary).photos:
            key = (str(photo.id), photo.file_name)
            if key not in photos or photo.labelled.sum() > photos[key].labelled.sum():
                photos[key] = photo
    return dataclasses.replace(datasets[0], vocabulary=vocabulary, photos=list(photos.values()))


def raise_fatal(faults: Iterable[Fault]) -> None:
    if fatal := [fault for fault in faults if fault.fatal]:
        rest = f" (and {len(fatal) - 1} more faults, which `hoi-jax check` lists)" if len(fatal) > 1 else ""
        raise UserError(f"{fatal[0]}{rest}")


def file_reader(candidates: Callable[[], Iterable]) -> Callable[[], bytes]:
    """Reads the first of some paths that exists. Nothing is looked up until then, since scoring needs no photos."""

    def read() -> bytes:
        paths = list(candidates())
        for path in paths:
            try:
                return path.read_bytes()
            except FileNotFoundError:
                continue
        raise FileNotFoundError(f"the photo is missing; looked for {some(paths, 2)}")

    return read
