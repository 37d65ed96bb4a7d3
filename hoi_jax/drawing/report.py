"""One self-contained HTML page for a scored result."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from hoi_jax.data.dataset import Dataset, Photo
from hoi_jax.data.photos import BadPhoto, load_photo
from hoi_jax.drawing.canvas import WHITE, Canvas, to_jpeg
from hoi_jax.errors import UserError
from hoi_jax.evaluation.ap import Judgement, Ranking, precision_envelope
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.mistakes import CAUSES, diagnose
from hoi_jax.evaluation.scores import Scores, is_boxes, judge, mean_rows, remarks
from hoi_jax.evaluation.vcoco import is_no_box

GALLERY = 6
THUMBNAIL = 420
CURVE_POINTS = 200


def render_report(
    title: str, dataset: Dataset, detections: Detections, scores: Scores, log: Sequence[dict] = ()
) -> str:
    if is_boxes(dataset, detections):
        raise UserError("a report is about triplets, and these results are boxes alone")
    judgement = judge(dataset, detections)
    causes, per_class = diagnose(dataset, judgement), judgement.per_class()
    classes: list[dict[str, Any]] = [
        {
            "name": name,
            "ap": per_class[name],
            "positives": len(ranking.positives),
            "curve": _precision_recall(ranking),
            "all": _counts(causes[name]),
            # Most false positives score too low to matter. These are the ones that stand where hits should.
            "top": _counts(causes[name][: len(ranking.positives)]),
        }
        for name, ranking in judgement.rankings.items()
    ]
    template = jinja2.Environment(autoescape=True).from_string(
        Path(__file__).with_name("report.html").read_text("utf-8")
    )
    return template.render(
        title=title,
        labels=Path(dataset.file).name,
        photos=len(dataset.photos),
        means=mean_rows(scores),
        remarks=remarks(scores),
        setting="the default setting" if dataset.protocol == "hico-det" else "scenario 1",
        causes=CAUSES,
        classes=classes,
        totals={part: [sum(row[part][i] for row in classes) for i in range(len(CAUSES))] for part in ("top", "all")},
        curves=_training_curves(log),
        gallery=_gallery(dataset, judgement, causes),
    )


def _counts(causes: np.ndarray) -> list[int]:
    return np.bincount(causes[causes >= 0], minlength=len(CAUSES)).tolist()


def _points(x: np.ndarray, y: np.ndarray) -> str:
    """An SVG polyline in a box of 100 × 60, from values between 0 and 1."""
    return " ".join(f"{100 * a:.1f},{60 - 60 * b:.1f}" for a, b in zip(x, y, strict=True))


def _precision_recall(ranking: Ranking) -> str:
    found, precision = precision_envelope(ranking.hit)
    kept = np.unique(np.linspace(0, len(found) - 1, min(len(found), CURVE_POINTS // 2)).astype(int))
    recall = np.r_[0, found[kept] / max(1, len(ranking.positives))]
    return _points(recall.repeat(2), np.r_[0, precision[kept].repeat(2), 0])


def _training_curves(log: Sequence[dict]) -> list[dict[str, Any]]:
    curves = []
    for name in dict.fromkeys(key for entry in log for key in entry if key not in ("step", "time", "seconds")):
        rows = np.array([(entry["step"], entry[name]) for entry in log if name in entry], float)
        if len(rows) > 1:
            steps, values = np.array([part.mean(0) for part in np.array_split(rows, min(len(rows), CURVE_POINTS))]).T
            low, high = min(0, values.min()), values.max()
            points = _points(steps / rows[-1, 0], (values - low) / (high - low or 1))
            curves.append(
                {
                    "name": name,
                    "points": points,
                    "low": low,
                    "high": high,
                    "last": rows[-1, 1],
                    "steps": int(rows[-1, 0]),
                }
            )
    return curves


def _gallery(dataset: Dataset, judgement: Judgement, causes: dict[str, np.ndarray]) -> dict[str, list[dict[str, Any]]]:
    """The best-scored false positives of each cause, one from a photo."""
    found = judgement.detections
    rows = np.concatenate([np.zeros(0, int), *(ranking.row for ranking in judgement.rankings.values())])
    cause_of = np.concatenate([np.zeros(0, int), *causes.values()])
    gallery = {}
    for number, cause in enumerate(CAUSES):
        own = rows[cause_of == number]
        own = own[np.argsort(-found.score[own], kind="stable")]
        worst = own[np.sort(np.unique(found.photo[own], return_index=True)[1])[:GALLERY]]
        gallery[cause] = [
            {
                "name": found.classes[found.label[row]],
                "score": found.score[row],
                "file": dataset.photos[found.photo[row]].file_name,
                "picture": _thumbnail(dataset.photos[found.photo[row]], found.human[row], found.target[row]),
            }
            for row in worst
        ]
    return gallery


def _thumbnail(photo: Photo, human: np.ndarray, target: np.ndarray) -> str | None:
    try:
        if photo.read is None:
            return None
        image = load_photo(photo)
    except (BadPhoto, OSError):
        return None  # The page says that the photo is not at hand.
    scale = THUMBNAIL / max(image.shape[:2])
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    canvas = Canvas(cv2.resize(image, size, interpolation=cv2.INTER_AREA), THUMBNAIL, text_share=1 / 26)
    for row in np.unique(np.r_[np.flatnonzero(photo.labelled.any(1)), photo.pairs[:, 2]]):
        canvas.box((photo.boxes[row] * scale).tolist(), WHITE, thin=True)
    person = (np.nan_to_num(human) * scale).tolist()
    canvas.box(person, (255, 214, 10))
    if np.isfinite(target).all() and not is_no_box(target[None])[0]:
        canvas.box((target * scale).tolist(), (255, 90, 130))
        canvas.link(person, (target * scale).tolist(), (255, 90, 130))
    return base64.b64encode(to_jpeg(canvas.image, 80)).decode()
