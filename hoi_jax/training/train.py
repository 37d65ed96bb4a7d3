"""A training run from its config to its folder: start or resume, train, tune, score."""

import contextlib

import jax
import msgspec
from etils import epath

from hoi_jax import runs
from hoi_jax.config import PAPER_SIGMA, Config, ImageConfig
from hoi_jax.config_files import settings_of
from hoi_jax.console import note
from hoi_jax.devices import cache_compilations, is_chief, join_cluster, on_chief
from hoi_jax.errors import UserError, some
from hoi_jax.evaluation.labels import flatten
from hoi_jax.evaluation.scores import Scores, means
from hoi_jax.files import AnyPath, read_json, read_text, write_atomically, write_json
from hoi_jax.inference.evaluator import Evaluator
from hoi_jax.inference.feature_cache import FeatureCache
from hoi_jax.modeling.heads import INTERACTIONS, density_file, make_density, make_interaction
from hoi_jax.ops.boxes import encode
from hoi_jax.runs import Record, Run
from hoi_jax.structures import Weights
from hoi_jax.training.batches import Batches
from hoi_jax.training.checkpoints import has_checkpoint
from hoi_jax.training.lock import LOCK, locked
from hoi_jax.training.log import Log
from hoi_jax.training.loop import run_steps
from hoi_jax.training.optimizer import split_frozen
from hoi_jax.training.splits import Splits, held_out_share, load_splits
from hoi_jax.weights.initial import initialise

# These do not change what is learned. The data is compared by its content, wherever it lies.
FREE_ON_RESUME = {"data.root", "train.micro_batch", "train.checkpoint_every", "train.eval_every", "train.log_every"}


def train(config: Config, out: AnyPath) -> Scores | None:
    """Train into the folder `out`, or resume there, and return the scores on `data.val`."""
    join_cluster()
    cache_compilations()
    folder = epath.Path(out).expanduser()
    file = density_file(config.model.density)
    code = read_text(file) if file else None
    validate(config, code)
    on_chief(lambda: _refuse_other_contents(folder, config, code))
    splits = load_splits(config)
    with contextlib.ExitStack() as stack:
        on_chief(lambda: stack.enter_context(locked(folder)))
        on_chief(lambda: _refuse_other_contents(folder, config, code))
        run = _resume(folder, config, splits, code) or _tune_first(folder, _start(folder, config, splits, code))
        evaluator = Evaluator(run, uses_cache(config))
        if not on_chief((folder / runs.TRAINED).exists):
            run = _fit(folder, run, splits, evaluator)
        if splits.val is None:
            return None
        if on_chief((folder / runs.METRICS).exists):
            note(f"{folder} has already finished")
            return on_chief(lambda: read_json(folder / runs.METRICS, Scores))
        scores = _score(run, splits, evaluator)
        Log(folder, config.train.steps).write(config.train.steps, means(scores))
        on_chief(lambda: write_json(folder / runs.METRICS, scores))
        return scores


def uses_cache(config: Config) -> bool:
    return config.train.cache and "detector" in config.train.freeze and config.model.branches


def validate(config: Config, density_code: str | None = None) -> None:
    """Refuse settings that cannot work together, before anything is read."""
    model, train, devices = config.model, config.train, jax.device_count()
    make_density(model.density, 1, density_code)
    every_pair = make_interaction(model.interaction, vocabulary=None, trunk=None).every_pair
    fixed = "detector" in train.freeze or model.frozen_copy == "detections"
    rules = {
        f"train.batch_size: {train.batch_size} does not divide among {devices} devices": train.batch_size % devices,
        "images.long_side must be at least images.short_side": config.images.long_side < config.images.short_side,
        "DETR is not trained here: add `detector` to train.freeze, or set model.frozen_copy=detections": (
            model.detector.kind == "detr" and not fixed
        ),
        "DETR has no proposals: set train.sampling.source=detections": (
            model.detector.kind == "detr" and (train.sampling.source == "proposals" or model.frozen_copy == "proposals")
        ),
        "data.detections needs train.sampling.source=detections": config.data.detections
        and train.sampling.source != "detections",
        "data.labels_only needs the feature cache and model.interaction=attention": (
            config.data.labels_only and not (uses_cache(config) and every_pair)
        ),
    }
    if broken := [message for message, applies in rules.items() if applies]:
        raise UserError(broken[0])


def _refuse_other_contents(folder: epath.Path, config: Config, code: str | None) -> None:
    if not runs.is_run(folder):
        if folder.exists() and (
            not folder.is_dir() or any(e.name != LOCK and e.suffix != ".partial" for e in folder.iterdir())
        ):
            raise UserError(f"{folder}: it is neither empty nor a run; choose another --out")
        return
    old, new = settings_of(runs.read_record(folder).config), settings_of(config)
    changed = sorted(key for key in (old.keys() | new.keys()) - FREE_ON_RESUME if old.get(key) != new.get(key))
    if changed:
        differences = some(f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed)
        raise UserError(
            f"{folder}: it holds a run with another config ({differences}); choose another --out, "
            f"or resume that run by giving {folder / runs.RECORD} as the config"
        )
    if code is not None and _has_progress(folder) and read_text(folder / runs.DENSITY) != code:
        raise UserError(
            f"{folder}: {density_file(config.model.density)} has changed since this run began; choose another --out"
        )


def _has_progress(folder: epath.Path) -> bool:
    return (folder / runs.TRAINED).exists() or has_checkpoint(folder)


def _resume(folder: epath.Path, config: Config, splits: Splits, code: str | None) -> Run | None:
    if not on_chief(lambda: _has_progress(folder)):
        return None
    record = runs.read_record(folder)
    if record.data_checksum != splits.checksum():
        raise UserError(
            f"{folder}: the training photos or labels have changed since this run began; choose another --out"
        )
    return Run(record, runs.read_weights(folder, record, quiet=True), code).with_record(config=config)


def _start(folder: epath.Path, config: Config, splits: Splits, code: str | None) -> Run:
    vocabulary = splits.train.vocabulary
    fitted = {}
    if config.model.branches:
        labels = flatten(splits.train)
        offsets = encode(labels.boxes[labels.pair_target], labels.boxes[labels.pair_person])
        density = make_density(config.model.density, len(vocabulary.roles), code)
        fitted = density.fit([offsets[labels.pair_role == role] for role in range(len(vocabulary.roles))])
    model, weights, origin = initialise(config, vocabulary, code, fitted)
    trainable, frozen = split_frozen(weights, config.train)
    if not trainable and config.train.steps:
        raise UserError("train.freeze leaves nothing to train")
    photos = (*splits.train.photos, *splits.labels_only) if config.train.steps else ()
    record = Record(
        config=config,
        vocabulary=vocabulary,
        classes=model.classes,
        origin=msgspec.structs.replace(origin, trained_on=()),
        data_checksum=splits.checksum(),
        trained_on=tuple(sorted({*origin.trained_on, *(photo.identity for photo in photos)})),
    )

    def write() -> None:
        write_json(folder / runs.RECORD, record)
        runs.write_weights(folder / runs.FROZEN, frozen)
        if code is not None:
            write_atomically(folder / runs.DENSITY, code.encode())

    on_chief(write)
    return Run(record, weights, code)


def _tune_first(folder: epath.Path, run: Run) -> Run:
    """As the paper did: tune in a trial run that holds photos out, and then train on all of them."""
    config, replace, trial = run.config, msgspec.structs.replace, folder / "tuning"
    if not (config.data.refit and held_out_share(config)):
        return run
    train(replace(config, data=replace(config.data, refit=False, val=None)), trial)
    run = run.with_record(tuned=on_chief(lambda: runs.read_record(trial).tuned, runs.Tuned))
    on_chief(lambda: write_json(folder / runs.RECORD, run.record))
    on_chief(trial.rmtree)
    return run


def _fit(folder: epath.Path, run: Run, splits: Splits, evaluator: Evaluator) -> Run:
    config = run.config

    def tuned(trained: Weights) -> Run:
        current = Run(run.record, run.weights | trained, run.density_code)
        return (
            current.with_record(tuned=evaluator.tune(current.weights, splits.held_out)) if splits.held_out else current
        )

    def evaluate(trained: Weights) -> dict[str, float]:
        return means(_score(tuned(trained), splits, evaluator)) if splits.val else {}

    trained, seconds = split_frozen(run.weights, config.train)[0], 0.0
    if config.train.steps:
        every_pair = INTERACTIONS[config.model.interaction.name].every_pair
        sides = (round(side * config.train.scale) for side in (config.images.short_side, config.images.long_side))
        scaled = run.with_record(config=msgspec.structs.replace(config, images=ImageConfig(*sides)))
        cache = FeatureCache(scaled, candidates=not every_pair) if uses_cache(config) else None
        batches = Batches(scaled, splits, cache, config.train.sampling.objects if every_pair else None)
        trained, log = run_steps(run, batches, folder, evaluate, live=cache is None)
        seconds = sum(entry.get("seconds", 0) for entry in log.entries)
    finished = tuned(trained).with_record(seconds=round(seconds, 1))
    if config.inference.sigma is None and config.model.branches and not config.data.refit and is_chief():
        how = f"on {len(splits.held_out.photos)} held-out photos" if splits.held_out else "for want of held-out photos"
        note(f"Chose σ = {finished.inference.sigma:g} {how}")
    on_chief(lambda: write_json(folder / runs.RECORD, finished.record))
    on_chief(lambda: runs.write_weights(folder / runs.TRAINED, trained))
    return finished


def _score(run: Run, splits: Splits, evaluator: Evaluator) -> Scores:
    assert splits.val is not None
    settings = [run.inference]
    if run.config.inference.sigma is None and run.config.model.branches:
        settings.append(msgspec.structs.replace(run.inference, sigma=PAPER_SIGMA))
    (scores, *at_paper_sigma), _ = evaluator.score(run.weights, splits.val, settings)
    if at_paper_sigma:
        scores |= {"sigma": run.inference.sigma, "at_paper_sigma": means(at_paper_sigma[0])}
    return scores
