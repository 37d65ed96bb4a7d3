"""Several configs over several seeds, in one table."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from etils import epath
from jaxtyping import Float

from hoi_jax.config import PAPER_SIGMA, Config
from hoi_jax.config_files import load_config, override
from hoi_jax.console import note, print_table, results
from hoi_jax.data.dataset import Dataset
from hoi_jax.errors import UserError
from hoi_jax.evaluation.ap import Judgement, average_precision
from hoi_jax.evaluation.scores import judge
from hoi_jax.files import write_json
from hoi_jax.inference.evaluator import Evaluator, with_room_for, with_true_boxes
from hoi_jax.runs import Run, open_run
from hoi_jax.training.splits import load_checked
from hoi_jax.training.train import train, uses_cache
from hoi_jax.vocabulary import positions

RESAMPLES = 1000


class Row(msgspec.Struct):
    """A config's results. `difference` and its `interval` are against the first config."""

    config: str
    role_ap: list[float]
    sigma: list[float]
    role_ap_at_paper_sigma: float
    difference: float
    interval: tuple[float, float]
    log_likelihood: float
    log_likelihood_per_role: dict[str, float]
    seconds: float


class _Trial(NamedTuple):
    role_ap: float
    at_paper_sigma: float
    resampled: Float[np.ndarray, " resamples"]
    log_likelihoods: dict[str, list[float]]
    sigma: float
    seconds: float


def compare(
    names: Sequence[str], overrides: Sequence[str], seeds: int, out: str, base: str | None, true_boxes: bool
) -> list[Row]:
    """Train each config with each seed under `out`, or find it trained there, and score it on `data.val`."""
    configs = {
        Path(name).name.removesuffix(".yaml"): load_config(f"{base}+{name}" if base else name, overrides)
        for name in names
    }
    if len(configs) < len(names):
        raise UserError("two configs have the same name")
    val = _shared_val(list(configs.values()))
    counts = np.random.default_rng(0).multinomial(
        len(val.photos), np.full(len(val.photos), 1 / len(val.photos)), RESAMPLES
    )
    rows, first = [], None
    for name, config in configs.items():
        trials = []
        for seed in range(config.seed, config.seed + seeds):
            note(f"{name}, seed {seed}")
            train(override(config, [f"seed={seed}"]), folder := epath.Path(out) / name / f"seed{seed}")
            trials.append(_trial(open_run(folder, trust_code=True), val, counts, true_boxes))
        rows.append(_summarise(name, trials, first := first or trials))
    write_json(epath.Path(out) / ("comparison_true_boxes.json" if true_boxes else "comparison.json"), rows)
    return rows


def _shared_val(configs: list[Config]) -> Dataset:
    data = configs[0].data
    if not (data.root and data.val) or any(
        (c.data.root, c.data.val) != (data.root, data.val) or not c.model.branches for c in configs
    ):
        raise UserError("a comparison needs one data.root and data.val for all its configs, and models with branches")
    return load_checked(data.root, data.val, configs[0])


def _trial(run: Run, val: Dataset, counts: np.ndarray, true_boxes: bool) -> _Trial:
    evaluator = functools.partial(Evaluator, cached=uses_cache(run.config))
    oracle, truths = evaluator(with_room_for(run, val)), with_true_boxes(val)
    settings = [run.inference, msgspec.structs.replace(run.inference, sigma=PAPER_SIGMA)]
    found = (
        oracle.detect(run.weights, truths, settings)
        if true_boxes
        else evaluator(run).detect(run.weights, val, settings)
    )
    tuned, paper = (judge(val, detections) for detections in found)
    everyone = np.ones((1, len(val.photos)))
    ap, at_paper_sigma = (float(resampled_ap(judgement, everyone)[0]) for judgement in (tuned, paper))
    return _Trial(
        ap,
        at_paper_sigma,
        resampled_ap(tuned, counts),
        _log_likelihoods(oracle, truths),
        run.inference.sigma or PAPER_SIGMA,
        run.record.seconds,
    )


def resampled_ap(
    judgement: Judgement, counts: Float[np.ndarray, "resamples photos"]
) -> Float[np.ndarray, " resamples"]:
    """The mean AP when each photo is counted so many times, over the classes that then have positives."""
    total, classes = np.zeros((2, len(counts)))
    for rows, hit, photos in judgement.rankings.values():
        last = np.flatnonzero(hit).max(initial=-1) + 1  # What follows the last hit does not count.
        positives, weight = counts[:, photos].sum(1), counts[:, judgement.detections.photo[rows[:last]]]
        total += average_precision(hit[:last], positives, judgement.eleven_points, weight)
        classes += positives > 0
    return 100 * total / np.maximum(classes, 1)


def _log_likelihoods(oracle: Evaluator, truths: Dataset) -> dict[str, list[float]]:
    """The log-density of each true target given its true person, by role."""
    vocabulary = oracle.run.record.vocabulary
    found: dict[str, list[float]] = {}
    roles = positions(truths.vocabulary.role_titles, vocabulary.role_titles)
    known = positions(truths.vocabulary.objects, vocabulary.objects) >= 0
    photos = [oracle.in_own_labels(photo, truths) for photo in truths.photos]
    for photo, terms in zip(photos, oracle.terms(oracle.run.weights, photos), strict=True):
        given = ~photo.crowd & known[photo.labels]
        slot = np.cumsum(given) - 1
        for person, role, target in photo.pairs:
            if roles[role] >= 0 and given[person] and given[target]:
                value = terms.log_density[(terms.persons == slot[person]).argmax(), slot[target], roles[role]]
                found.setdefault(vocabulary.role_titles[roles[role]], []).append(float(value))
    return found


def _summarise(name: str, trials: list[_Trial], first: list[_Trial]) -> Row:
    def mean(field: str, of: list[_Trial] = trials) -> np.ndarray:
        return np.mean([getattr(trial, field) for trial in of], 0)

    low, high = np.percentile(mean("resampled") - mean("resampled", first), (2.5, 97.5)).tolist()
    per_role = {
        role: np.concatenate([trial.log_likelihoods[role] for trial in trials]) for role in trials[0].log_likelihoods
    }
    return Row(
        name,
        [trial.role_ap for trial in trials],
        [trial.sigma for trial in trials],
        float(mean("at_paper_sigma")),
        float(mean("role_ap") - mean("role_ap", first)),
        (low, high),
        float(np.concatenate(list(per_role.values())).mean()) if per_role else float("nan"),
        {role: float(values.mean()) for role, values in per_role.items()},
        float(mean("seconds")),
    )


def print_comparison(rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        spread = f" ± {np.std(row.role_ap, ddof=1):.1f}" if len(row.role_ap) > 1 else ""
        difference = "" if row is rows[0] else f"{row.difference:+.1f} [{row.interval[0]:+.1f}, {row.interval[1]:+.1f}]"
        figures = (f"{row.role_ap_at_paper_sigma:.1f}", f"{row.log_likelihood:.2f}", f"{row.seconds:.0f}")
        return [
            row.config,
            f"{np.mean(row.role_ap):.1f}{spread}",
            difference,
            " ".join(f"{s:g}" for s in row.sigma),
            *figures,
        ]

    print_table(
        ["config", "role AP", "difference [95%]", "σ", "AP at σ = 0.3", "log-likelihood", "seconds"], map(cells, rows)
    )
    results.print("± is the deviation over seeds. The interval is a paired bootstrap over photos.", soft_wrap=True)
