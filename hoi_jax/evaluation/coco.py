"""COCO's box AP, by pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np

from hoi_jax.data.dataset import Dataset
from hoi_jax.evaluation.detections import Detections


def score_boxes(dataset: Dataset, detections: Detections) -> dict[str, Any]:
    from pycocotools.cocoeval import COCOeval

    objects = dataset.vocabulary.objects
    found = detections.in_classes(objects)
    truths = [
        _record(i, label, box, iscrowd=int(crowd))
        for i, photo in enumerate(dataset.photos)
        for label, box, crowd in zip(photo.labels.tolist(), photo.boxes.tolist(), photo.crowd, strict=True)
    ]
    rows = zip(*(column.tolist() for column in (found.photo, found.label, found.human, found.score)), strict=True)
    results = [_record(photo, label, box, score=score) for photo, label, box, score in rows]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_index(dataset, truths), _index(dataset, results), "bbox")
        # The sizes go by mask area, which a Dataset does not keep.
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]  # IoU × recall × class, and -1 without positives.

    def mean(values: np.ndarray) -> float | None:
        return 100 * float(values[values >= 0].mean()) if (values >= 0).any() else None

    per_class = {name: mean(precision[..., i]) for i, name in enumerate(objects)}
    return {
        "box_ap": {
            "mean": mean(precision),
            "ap50": mean(precision[0]),
            "ap75": mean(precision[5]),
            "per_class": per_class,
        }
    }


def corner_and_sides(box: list[float]) -> tuple[float, float, float, float]:
    return box[0], box[1], box[2] - box[0], box[3] - box[1]


def _record(photo: int, label: int, box: list[float], **fields: float) -> dict[str, Any]:
    bbox = list(corner_and_sides(box))
    return {"image_id": photo, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3], **fields}


def _index(dataset: Dataset, records: list[dict[str, Any]]) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in range(len(dataset.photos))],
        "categories": [{"id": i} for i in range(len(dataset.vocabulary.objects))],
        "annotations": [record | {"id": i} for i, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco
