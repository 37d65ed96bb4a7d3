"""Result files of every kind: the two official formats, COCO's, and the JSON Lines of `predict`."""

import dataclasses
import re

import numpy as np
from etils import epath
from msgspec import Struct

from hoi_jax.data.coco import plain_id
from hoi_jax.data.dataset import Dataset, Id, ScoredBoxes
from hoi_jax.errors import UserError
from hoi_jax.evaluation.coco import corner_and_sides
from hoi_jax.evaluation.detections import Detections, class_name, from_rows
from hoi_jax.evaluation.hico_results import read_mats, write_mats
from hoi_jax.evaluation.scores import is_boxes
from hoi_jax.evaluation.vcoco_results import read_pickle, write_pickle
from hoi_jax.files import AnyPath, parse_json, read_json, read_text, write_json
from hoi_jax.prediction import Prediction
from hoi_jax.vocabulary import COCO_SLOTS

_NO_BOX = (float("nan"),) * 4


class _Box(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float


def read_results(path: AnyPath, dataset: Dataset) -> Detections:
    """Read a V-COCO pickle, HICO-DET's `.mat` file or folder, `predict`'s JSON Lines or COCO's box results."""
    file = epath.Path(path).expanduser()
    if not file.exists():
        raise UserError(f"{path}: no such file or folder")
    if file.is_dir() or file.suffix == ".mat":
        if dataset.protocol != "hico-det":
            raise UserError(f"{path}: a folder or .mat file holds HICO-DET results, and {dataset.file} is not HICO-DET")
        found = read_mats(file, dataset)
    else:
        with file.open("rb") as opened:
            start = opened.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
        readers = {b"{": _read_lines, b"[": _read_boxes, b"": lambda *_: from_rows([])}
        found = readers.get(start, read_pickle)(file, dataset)
    if not len(found):
        raise UserError(f"{path}: the result file is empty")
    return found


def write_results(path: AnyPath, dataset: Dataset, detections: Detections) -> None:
    """Write the official result file of the data set's protocol."""
    write = (
        _write_boxes
        if is_boxes(dataset, detections)
        else write_mats
        if dataset.protocol == "hico-det"
        else write_pickle
    )
    write(epath.Path(path).expanduser(), dataset, detections)


def _read_lines(file: epath.Path, dataset: Dataset) -> Detections:
    """These have no agent score for a verb with roles, so the person's best triplet stands for it."""
    lines = enumerate(read_text(file).split("\n"), 1)
    photos: list[Prediction] = [parse_json(line, Prediction, f"{file}, line {n}") for n, line in lines if line.strip()]
    rows, seen = [], set()
    for photo, prediction in zip(dataset.index_of([photo.file for photo in photos], file), photos, strict=True):
        labelled = dataset.photos[photo]
        if photo in seen:
            raise UserError(f"{file}: two lines are for {labelled.file_name}")
        seen.add(photo)
        if labelled.width and (prediction.width, prediction.height) != (labelled.width, labelled.height):
            raise UserError(
                f"{file}: {prediction.file} is {prediction.width} × {prediction.height} upright, but labelled as "
                f"{labelled.width} × {labelled.height}; `hoi-jax eval` follows the labels' orientation"
            )
        agents: dict[tuple, float] = {}
        for found in prediction.interactions:
            agent = (class_name(dataset.protocol, found.verb, None, None), found.human.box)
            agents[agent] = max(found.score, agents.get(agent, found.score))
            name = class_name(dataset.protocol, found.verb, found.role, found.object.label if found.object else None)
            if found.role and name:
                rows.append((photo, name, found.human.box, found.object.box if found.object else _NO_BOX, found.score))
        rows += [(photo, verb, box, _NO_BOX, score) for (verb, box), score in agents.items() if verb]
    return from_rows(rows)


def _categories(dataset: Dataset) -> dict[Id, str]:
    return dict(dataset.categories) or {id: name for id, name in enumerate(COCO_SLOTS) if name}


def _boxes_table(records: list[_Box], photos: np.ndarray, dataset: Dataset, file: object) -> Detections:
    categories = _categories(dataset)
    label_of = {id: label for label, id in enumerate(categories)}
    if unknown := {plain_id(record.category_id) for record in records} - label_of.keys():
        raise UserError(f"{file}: unknown category id {unknown.pop()!r}")
    boxes = np.array([record.bbox for record in records]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    labels, scores = (
        np.array([label_of[plain_id(r.category_id)] for r in records]),
        np.array([r.score for r in records]),
    )
    return Detections(list(categories.values()), photos, labels, boxes, np.full_like(boxes, np.nan), scores)


def _read_boxes(file: epath.Path, dataset: Dataset) -> Detections:
    records: list[_Box] = read_json(file, list[_Box])
    return _boxes_table(records, dataset.index_of([record.image_id for record in records], file), dataset, file)


def _write_boxes(file: epath.Path, dataset: Dataset, detections: Detections) -> None:
    ids = list(categories := _categories(dataset))
    found = detections.in_classes(list(categories.values()))
    rows = zip(*(column.tolist() for column in (found.photo, found.label, found.human, found.score)), strict=True)
    write_json(
        file, [_Box(dataset.photos[p].id, ids[label], corner_and_sides(box), score) for p, label, box, score in rows]
    )


def with_given_boxes(dataset: Dataset, pattern: str, split: str | None, min_score: float) -> Dataset:
    """Give each photo its boxes from a COCO results file. `{split}` in its name stands for the split's."""
    file = pattern.replace("{split}", split or "")
    records: list[_Box] = read_json(file, list[_Box])
    places: dict[Id, int] = {key: i for i, photo in enumerate(dataset.photos) for key in (photo.id, photo.file_name)}
    if dataset.protocol == "hico-det" and any(isinstance(plain_id(record.image_id), int) for record in records):
        if "{split}" not in pattern:
            raise UserError(
                f"{file}: HICO-DET's splits share their numbers; use file names as ids, or a file per {{split}}"
            )
        places = {int(re.findall(r"\d+", photo.file_name)[-1]): i for i, photo in enumerate(dataset.photos)}
    records = [record for record in records if plain_id(record.image_id) in places]
    if not records:
        raise UserError(f"{file}: it has no boxes for the photos of {dataset.file}")
    found = _boxes_table(records, np.array([places[plain_id(r.image_id)] for r in records]), dataset, file)
    found = found[found.score > min_score].in_classes(dataset.vocabulary.objects)
    order = np.argsort(found.photo, kind="stable")
    groups = np.split(order, np.searchsorted(found.photo[order], np.arange(1, len(dataset.photos))))
    return dataset.with_photos(
        dataclasses.replace(photo, given=ScoredBoxes(found.human[rows], found.score[rows], found.label[rows]))
        for photo, rows in zip(dataset.photos, groups, strict=True)
    )
