"""The photos that a run trains, tunes and scores on, checked before the first step."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from etils import epath

from hoi_jax.config import Config
from hoi_jax.console import note
from hoi_jax.data.checks import Inspection, inspect_photos, shared_photos, with_inspections
from hoi_jax.data.dataset import Dataset, Photo, merge, raise_fatal
from hoi_jax.data.formats import load_dataset
from hoi_jax.devices import gather, own_share
from hoi_jax.errors import UserError
from hoi_jax.evaluation.results import with_given_boxes
from hoi_jax.files import digest, read_text
from hoi_jax.vocabulary import Vocabulary, union

HELD_OUT = 0.15


class Splits(NamedTuple):
    train: Dataset
    labels_only: Sequence[Photo]
    held_out: Dataset | None
    val: Dataset | None

    def checksum(self) -> str:
        photos = (*self.train.photos, *self.labels_only)
        parts = [f"{photo.checksum}{photo.label_digest()}".encode() for photo in photos]
        given = [array.tobytes() for photo in photos for array in photo.given or ()]
        return digest(msgspec.json.encode(self.train.vocabulary), *parts, *given)


def load_checked(root: str, split: str | None, config: Config) -> Dataset:
    """A split whose photos have all been opened, each by one host."""
    dataset = load_dataset(root, split)
    if config.data.detections:
        dataset = with_given_boxes(dataset, config.data.detections, split, config.model.detector.min_score)
    own = inspect_photos([dataset.photos[i] for i in own_share(len(dataset.photos))])
    shares = [msgspec.json.decode(share, type=list[Inspection]) for share in gather(msgspec.json.encode(own), True)]
    dataset = with_inspections(dataset, (shares[i % len(shares)][i // len(shares)] for i in range(len(dataset.photos))))
    raise_fatal(dataset.faults)
    if dataset.faults:
        note(f"{dataset.file}: {len(dataset.faults)} small faults were worked around; `hoi-jax check` lists them")
    return dataset


def load_splits(config: Config) -> Splits:
    data = config.data
    if data.root is None or not data.train:
        raise UserError("set data.root to the data set's folder and data.train to a split's name")
    names = (data.train,) if isinstance(data.train, str) else data.train
    excluded = _excluded_ids(data.root, data.exclude)
    loaded = {name: load_checked(data.root, name, config) for name in dict.fromkeys((*names, data.val)) if name}
    extra = [load_dataset(data.root, name) for name in data.labels_only]
    vocabulary = union([*(loaded[name].vocabulary for name in names), *(dataset.vocabulary for dataset in extra)])
    train = merge([loaded[name] for name in names], vocabulary)
    train = train.with_photos(sorted((p for p in train.photos if str(p.id) not in excluded), key=lambda p: str(p.id)))
    val = loaded[data.val] if data.val else None
    if val and data.val not in names and train.protocol == "own":
        raise_fatal(shared_photos(train, val, fatal=True))

    train, held_out = _hold_out(train, config)
    unseen = {photo.identity for dataset in (held_out, val) if dataset for photo in dataset.photos}
    unseen |= {photo.file_name for dataset in (held_out, val) if dataset for photo in dataset.photos}
    labels_only = [
        photo
        for photo in (merge(extra, vocabulary).photos if extra else ())
        if photo.identity not in unseen and photo.file_name not in unseen and str(photo.id) not in excluded
    ]
    if not config.model.branches:
        train = train.in_vocabulary(Vocabulary(vocabulary.objects))
    elif not any(photo.labelled[~photo.crowd].any() for photo in train.photos):
        raise UserError(
            f"{train.file}: no training photo has a labelled person; for boxes alone use the config coco_detector"
        )
    if not train.photos:
        raise UserError(f"{train.file}: data.exclude leaves no photo to train on")
    return Splits(train, labels_only, held_out, val)


def held_out_share(config: Config) -> float:
    if config.data.held_out is not None:
        return config.data.held_out
    return HELD_OUT if config.inference.sigma is None and config.model.branches else 0


def _hold_out(dataset: Dataset, config: Config) -> tuple[Dataset, Dataset | None]:
    """The same photos for every seed and config, so that their cached features and scores can be shared."""
    share = 0 if config.data.refit else held_out_share(config)
    shuffled = sorted(dataset.photos, key=lambda photo: digest(photo.identity.encode()))
    held = {photo.identity for photo in shuffled[: int(share * len(shuffled))]}
    if not held:
        return dataset, None
    return (
        dataset.with_photos(photo for photo in dataset.photos if photo.identity not in held),
        dataset.with_photos(photo for photo in dataset.photos if photo.identity in held),
    )


def _excluded_ids(root: str, files: Sequence[str]) -> set[str]:
    ids: set[str] = set()
    for name in files:
        # V-COCO's repository keeps COCO in a folder of its own.
        places = (
            epath.Path(root).expanduser() / name,
            epath.Path(root).expanduser().resolve().parent / name,
            epath.Path(name),
        )
        if (file := next((place for place in places if place.exists()), None)) is None:
            raise UserError(
                f"data.exclude: {name} is not under data.root, beside it or here. It lists photos to keep out of "
                "training; give its path, or set data.exclude=[] to train on every photo"
            )
        ids |= {id.lstrip("0") or "0" for id in read_text(file).split()}
    return ids
