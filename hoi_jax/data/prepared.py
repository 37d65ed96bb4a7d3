"""Prepared data: a tensorflow-datasets set in array_record format, which pods can read from a bucket.

Each split is a tfds set of its own under `SPLIT/`. Beside it, `SPLIT.labels.msgpack` repeats the labels
without the photos, so that opening a split reads one small file. That file is written last.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from etils import epath

from hoi_jax.console import progress_bar
from hoi_jax.data.dataset import Dataset, HoiClass, Id, Orientation, Photo, Protocol
from hoi_jax.errors import UserError
from hoi_jax.files import AnyPath, write_atomically
from hoi_jax.vocabulary import Vocabulary

FORMAT = 1
INDEX_SUFFIX = ".labels.msgpack"
_TFDS_NAME, _TFDS_VERSION, _TFDS_SPLIT = "hoi", "1.0.0", "train"


class _Labels(msgspec.Struct, array_like=True):
    id: Id
    file_name: str
    width: int
    height: int
    orientation: Orientation | None
    checksum: str | None
    known_objects: list[int] | None
    boxes: list[float]
    labels: list[int]
    crowd: list[bool]
    labelled: bytes
    actions: bytes
    pairs: list[int]


class _Index(msgspec.Struct):
    format: int
    protocol: Protocol
    vocabulary: Vocabulary
    classes: list[HoiClass]
    categories: list[tuple[Id, str]]
    photos: list[_Labels]


def write_prepared(dataset: Dataset, out: AnyPath, split: str) -> None:
    """Write a checked split. Photos without a checksum are kept as labels only."""
    import tensorflow_datasets as tfds

    folder = epath.Path(out).expanduser()
    if (folder / f"{split}{INDEX_SUFFIX}").exists():
        raise UserError(f"{out}: it already has the split {split!r}; prepare into another folder")
    home = folder / split / _TFDS_NAME / _TFDS_VERSION
    if (folder / split).exists() and any(entry.name != _TFDS_NAME for entry in (folder / split).iterdir()):
        raise UserError(f"{folder / split}: this folder holds other files; prepare into another folder")
    if home.exists():  # Left by a run that was stopped before it wrote the index.
        home.rmtree()

    def flat(dtype: type) -> Any:
        return tfds.features.Tensor(shape=(None,), dtype=dtype)

    class Info(tfds.core.DatasetInfo):
        def initialize_from_bucket(self) -> None:
            """tfds would look the name up in its public bucket."""

    class Hoi(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        VERSION = tfds.core.Version(_TFDS_VERSION)
        pkg_dir_path = epath.Path(__file__).parent

        def _info(self) -> Any:
            features = {"index": np.int64, "file_name": np.str_, "photo": tfds.features.Tensor(shape=(), dtype=np.str_)}
            features |= {"boxes": flat(np.float32), **{name: flat(np.int32) for name in ("labels", "actions", "pairs")}}
            return Info(builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True)

        def _split_generators(self, _: Any) -> dict[str, Any]:
            return {_TFDS_SPLIT: self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
            with progress_bar() as bar:
                for i, photo in enumerate(bar.track(dataset.photos, description=f"Preparing {split}")):
                    content = photo.read() if photo.read and photo.checksum else b""
                    whole = {"labels": photo.labels, "actions": np.argwhere(photo.actions), "pairs": photo.pairs}
                    arrays = {name: array.ravel().astype(np.int32) for name, array in whole.items()}
                    arrays["boxes"] = photo.boxes.ravel().astype(np.float32)
                    yield i, {"index": i, "file_name": photo.file_name, "photo": content, **arrays}

    tfds.disable_progress_bar()
    builder = Hoi(data_dir=folder / split, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    labels = [_pack(photo) for photo in dataset.photos]
    index = _Index(
        FORMAT, dataset.protocol, dataset.vocabulary, list(dataset.classes), list(dataset.categories), labels
    )
    write_atomically(folder / f"{split}{INDEX_SUFFIX}", msgspec.msgpack.encode(index))


def read_prepared(file: epath.Path) -> Dataset:
    content = file.read_bytes()
    try:
        if msgspec.msgpack.decode(content, type=dict[str, msgspec.Raw]).get("format") != msgspec.Raw(
            msgspec.msgpack.encode(FORMAT)
        ):
            raise UserError(f"{file}: not prepared data of format {FORMAT}; if a newer hoi-jax wrote it, upgrade")
        index = msgspec.msgpack.decode(content, type=_Index)
    except msgspec.DecodeError as error:
        raise UserError(f"{file}: {error}") from None
    read = _record_reader(file.parent / file.name.removesuffix(INDEX_SUFFIX) / _TFDS_NAME / _TFDS_VERSION)
    photos = [
        dataclasses.replace(
            _unpack(labels, len(index.vocabulary.verbs)), read=functools.partial(read, i) if labels.checksum else None
        )
        for i, labels in enumerate(index.photos)
    ]
    return Dataset(str(file), index.vocabulary, photos, index.protocol, (), index.classes, index.categories)


def _record_reader(home: epath.Path) -> Callable[[int], bytes]:
    lock, local = threading.Lock(), threading.local()

    def read(index: int) -> bytes:
        if not hasattr(local, "source"):  # Each thread has its own readers, so that reads overlap.
            with lock:
                import tensorflow_datasets as tfds

                local.source = tfds.builder_from_directory(home).as_data_source(_TFDS_SPLIT)
        return local.source[index]["photo"]

    return read


def _pack(photo: Photo) -> _Labels:
    known = None if photo.known_objects is None else photo.known_objects.tolist()
    return _Labels(
        *(photo.id, photo.file_name, photo.width, photo.height, photo.orientation, photo.checksum, known),
        *(photo.boxes.ravel().tolist(), photo.labels.tolist(), photo.crowd.tolist()),
        *(np.packbits(photo.labelled).tobytes(), np.packbits(photo.actions).tobytes(), photo.pairs.ravel().tolist()),
    )


def _unpack(labels: _Labels, verbs: int) -> Photo:
    count = len(labels.labels)

    def bits(packed: bytes) -> np.ndarray:
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=count * verbs).reshape(count, verbs).astype(bool)

    return Photo(
        *(labels.id, labels.file_name, labels.width, labels.height),
        *(
            np.array(labels.boxes, float).reshape(-1, 4),
            np.array(labels.labels, np.int32),
            np.array(labels.crowd, bool),
        ),
        *(bits(labels.labelled), bits(labels.actions), np.array(labels.pairs, np.int32).reshape(-1, 3)),
        orientation=labels.orientation,
        known_objects=None if labels.known_objects is None else np.array(labels.known_objects, np.int32),
        checksum=labels.checksum,
    )
