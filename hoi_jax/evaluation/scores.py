"""Scoring by whichever protocol a data set has, and printing the scores."""

from typing import Any

import numpy as np

from hoi_jax.console import print_table, results
from hoi_jax.data.dataset import Dataset
from hoi_jax.errors import UserError, some
from hoi_jax.evaluation.ap import Judgement
from hoi_jax.evaluation.coco import score_boxes
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.hico import class_titles, judge_hico, score_hico
from hoi_jax.evaluation.labels import flatten
from hoi_jax.evaluation.vcoco import judge_roles, official_labels, score_vcoco, scored_roles
from hoi_jax.vocabulary import positions

Scores = dict[str, Any]

TITLES = {
    "agent_ap": "agent AP",
    "role_ap_scenario_1": "role AP, scenario 1",
    "role_ap_scenario_2": "role AP, scenario 2",
    "default": "default",
    "known_object": "known object",
    "box_ap": "box AP",
}
_MEANS = {
    "mean": "mean",
    "mean_with_point": "mean with point",
    "mean_19": "mean of the 19 roles",
    "full": "full",
    "rare": "rare",
    "non_rare": "non-rare",
    "ap50": "at IoU 0.5",
    "ap75": "at IoU 0.75",
}


def score(dataset: Dataset, detections: Detections) -> Scores:
    """AP in percent. A class without positives has None and is left out of the means."""
    if len(detections) and not 0 <= detections.photo.min() <= detections.photo.max() < len(dataset.photos):
        raise UserError(f"Detections.photo: must index the {len(dataset.photos)} photos; see Dataset.index_of")
    vocabulary, boxes = dataset.vocabulary, is_boxes(dataset, detections)
    hico = dataset.protocol == "hico-det"
    known = (
        vocabulary.objects if boxes else class_titles(dataset) if hico else vocabulary.verbs + vocabulary.role_titles
    )
    foreign = positions(detections.classes, known) < 0
    if len(detections) and foreign.all():
        raise UserError(
            f"{dataset.file} has none of the results' classes ({some(detections.classes, 3)}); it has {some(known, 3)}"
        )
    scores = (score_boxes if boxes else score_hico if hico else score_vcoco)(dataset, detections)
    used = np.bincount(detections.label, minlength=len(foreign)) > 0
    if unscored := [name for name, left_out in zip(detections.classes, foreign & used, strict=True) if left_out]:
        scores["notes"] = [f"Not scored, since these labels lack them: {some(unscored, 8)}."]
    return scores


def is_boxes(dataset: Dataset, detections: Detections) -> bool:
    """Whether these are a detector's boxes, with objects for classes."""
    return not dataset.vocabulary.verbs or any(positions(detections.classes, ["person"]) >= 0)


def judge(dataset: Dataset, detections: Detections) -> Judgement:
    """The verdicts behind the headline: role AP in scenario 1, or HICO-DET's default setting."""
    if dataset.protocol == "hico-det":
        return judge_hico(dataset, flatten(dataset), detections)
    judgement = judge_roles(dataset, official_labels(dataset), detections)[0]
    return judgement._replace(rankings={title: judgement.rankings[title] for title in scored_roles(dataset)})


def means(scores: Scores) -> dict[str, float]:
    """Every mean, by `setting/name`."""
    return {
        f"{setting}/{name}": value
        for setting in TITLES
        for name, value in (scores.get(setting) or {}).items()
        if name in _MEANS and value is not None
    }


def headline(scores: Scores) -> float:
    return _headline(means(scores))


def _headline(found: dict[str, float]) -> float:
    keys = ("role_ap_scenario_1/mean", "default/full", "box_ap/mean", "agent_ap/mean")
    return next((found[key] for key in keys if key in found), 0.0)


def mean_rows(scores: Scores) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the table of means."""
    settings = [setting for setting in TITLES if scores.get(setting)]
    names = [name for name in _MEANS if any(name in scores[setting] for setting in settings)]
    labels = _MEANS | ({"mean": "mean, as in papers (roles without point)"} if "mean_19" in names else {})
    rows = [[labels[name], *(_cell(scores[setting], name) for setting in settings)] for name in names]
    return ["", *(TITLES[setting] for setting in settings)], rows


def remarks(scores: Scores) -> list[str]:
    tables = [scores[setting]["per_class"] for setting in TITLES if scores.get(setting)]
    lines = list(scores.get("notes", ()))
    if empty := dict.fromkeys(name for table in tables for name, ap in table.items() if ap is None):
        lines.append(f"Left out of the means, having no positives: {some(empty, 8)}.")
    if "at_paper_sigma" in scores:
        paper = _headline(scores["at_paper_sigma"])
        lines.append(
            f"σ = {scores['sigma']:g} was chosen in training. At the paper's σ = 0.3 the score is {paper:.2f}."
        )
    if "default" in scores and scores["known_object"] is None:
        lines.append("Known object cannot be given: it needs anno.mat beside the labels, or anno_bbox.mat.")
    return lines


def print_scores(scores: Scores, per_class: bool = True) -> None:
    header, rows = mean_rows(scores)
    if per_class:
        tables = [scores[setting]["per_class"] for setting in TITLES if scores.get(setting)]
        names = dict.fromkeys(name for table in tables for name in table)
        names = dict.fromkeys(sorted(names)) if "agent_ap" in scores else names
        rows = [*([name, *(_cell(table, name) for table in tables)] for name in names), [""], *rows]
    print_table(header, rows)
    for line in remarks(scores):
        results.print(line, soft_wrap=True)


def _cell(table: dict[str, float | None], name: str) -> str:
    return "" if name not in table else "-" if table[name] is None else f"{table[name]:.2f}"
