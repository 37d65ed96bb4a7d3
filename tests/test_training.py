"""Whole runs at a tiny size."""

import dataclasses
import json
import os
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from etils import epath
from helpers import edit_json, frozen, hoi_jax, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hoi_jax as package
from hoi_jax.errors import Stopped, UserError
from hoi_jax.inference import feature_cache
from hoi_jax.inference.feature_cache import FeatureCache
from hoi_jax.runs import open_run, read_log
from hoi_jax.training import loop
from hoi_jax.training.batches import Batches
from hoi_jax.training.lock import leased, locked
from hoi_jax.training.splits import load_splits
from hoi_jax.training.train import train


def at_step(monkeypatch, step, change):
    """Pass the batch of one step through `change`, just before that step runs."""
    starting_at = Batches.starting_at

    def tampered(self, start):
        return (change(batch) if n == step else batch for n, batch in enumerate(starting_at(self, start), start + 1))

    monkeypatch.setattr(Batches, "starting_at", tampered)


def test_a_moved_run_scores_as_it_did_in_training(run, scenes, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoints"))
    data = ("--data", scenes, "--split", "val")
    assert (
        hoi_jax("eval", "--model", moved, *data, "--json", tmp_path / "eval.json", "--export", tmp_path / "r.pkl") == 0
    )
    assert hoi_jax("score", tmp_path / "r.pkl", *data, "--json", tmp_path / "score.json") == 0
    trained, evaluated, scored = (
        json.loads(f.read_text()) for f in (run / "metrics.json", tmp_path / "eval.json", tmp_path / "score.json")
    )
    assert trained == evaluated == scored | {"photos_seen_in_training": 0}


def test_eval_says_when_the_split_was_trained_on(run, scenes, capsys):
    assert hoi_jax("eval", "--model", run, "--data", scenes / "train.json", "--true-boxes") == 0
    assert "trained on 24 of these 24 photos" in capsys.readouterr().out


def test_the_log_and_tensorboard_agree(run):
    log, board = read_log(run), EventAccumulator(str(run / "tensorboard")).Reload()
    assert {"loss/target", "learning_rate", "images_per_second", "input_wait_seconds"} < log[0].keys()
    assert "role_ap_scenario_1/mean" in log[-1]
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [
        (e["step"], pytest.approx(e["loss"])) for e in log[:2]
    ]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_resumes_on_one_device(run, scenes, tmp_path, monkeypatch, stop):
    config = frozen(scenes, run, "train.steps=8", "train.eval_every=5", "train.optimizer=sgd")
    train(config, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 4 of 8"):
        at_step(patch, 3, lambda batch: os.kill(os.getpid(), stop) or batch)
        train(config, tmp_path / "broken")
    halfway = open_run(tmp_path / "broken").weights
    make_mesh = loop.make_mesh
    monkeypatch.setattr(loop, "make_mesh", lambda devices: make_mesh(devices[:1]))
    assert hoi_jax("train", tmp_path / "broken/run.json", "--out", tmp_path / "broken") == 0
    whole, resumed = (open_run(tmp_path / name).weights for name in ("whole", "broken"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), whole, resumed)
    assert np.abs(halfway["human/actions/bias"] - whole["human/actions/bias"]).max() > 1e-4
    assert [entry["step"] for entry in read_log(tmp_path / "broken")] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 8]


def test_a_non_finite_loss_names_the_step_term_and_photo_and_keeps_the_checkpoint(run, scenes, tmp_path, monkeypatch):
    def poison(batch):
        batch.input.regions.features[2] = np.nan
        return batch

    config = frozen(scenes, run, "train.steps=8", "train.checkpoint_every=2", "train.optimizer=sgd")
    at_step(monkeypatch, 4, poison)
    with pytest.raises(
        UserError, match=r"step 4: the action.* loss is not finite, on [^ ]+\. The checkpoint at step 2"
    ) as error:
        train(config, tmp_path)
    saved = open_run(tmp_path)
    assert Batches(saved, load_splits(config), None).photos(3)[2][0].file_name in str(error.value)
    assert all(np.isfinite(value).all() for value in saved.weights.values())


def test_a_run_folder_is_never_overwritten(run, scenes, tmp_path):
    before = (run / "trained.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match=r"another config \(seed was 0 and is now 1\)"):
        train(tiny(scenes, "seed=1"), run)
    with locked(epath.Path(run)), pytest.raises(UserError, match="another run is training"):
        train(tiny(scenes), run)
    with pytest.raises(UserError, match="neither empty nor a run"):
        train(tiny(scenes), scenes)
    moved = shutil.copytree(scenes, tmp_path / "moved")
    assert train(tiny(moved, "train.log_every=7"), run) == json.loads((run / "metrics.json").read_text())
    edit_json(moved / "train.json", moved / "train.json", lambda content: content["interactions"].pop())
    with pytest.raises(UserError, match="labels have changed"):
        train(tiny(moved), run)
    assert (run / "trained.safetensors").stat().st_mtime_ns == before


def test_a_buckets_lease_keeps_out_a_live_run_but_not_after_a_dead_one(tmp_path):
    folder = epath.Path(tmp_path)
    (folder / ".lock").write_text("left by a run that was killed")
    with leased(folder, 0.05):
        time.sleep(0.01)
        with pytest.raises(UserError, match="another run"), leased(folder, 0.5):
            pass
    assert not (folder / ".lock").exists()


def test_a_run_of_a_newer_format_is_refused(run, tmp_path):
    edit_json(run / "run.json", tmp_path / "run.json", lambda content: content.update(format=2))
    with pytest.raises(UserError, match="upgrade"):
        package.load(tmp_path)


def test_sigma_is_tuned_on_held_out_photos_and_cached_scores_equal_live_ones(run, scenes, tmp_path):
    scores = train(frozen(scenes, run, "inference.sigma=null"), tmp_path / "run")
    tuned = open_run(tmp_path / "run")
    assert scores["sigma"] == tuned.inference.sigma and "role_ap_scenario_1/mean" in scores["at_paper_sigma"]
    assert len(load_splits(tuned.config).train.photos) == 21
    assert (
        hoi_jax("eval", "--model", tmp_path / "run", "--data", scenes / "val.json", "--json", tmp_path / "live.json")
        == 0
    )
    assert json.loads((tmp_path / "live.json").read_text())["agent_ap"]["mean"] == pytest.approx(
        scores["agent_ap"]["mean"], abs=0.1
    )


def test_a_refit_keeps_the_trials_choices_and_trains_on_every_photo(run, scenes, tmp_path):
    for name in ("false", "true"):
        train(frozen(scenes, run, "inference.sigma=null", "data.val=null", f"data.refit={name}"), tmp_path / name)
    train(frozen(scenes, run, "data.val=null"), tmp_path / "all")
    trial, refit, whole = (open_run(tmp_path / name) for name in ("false", "true", "all"))
    assert refit.record.tuned == trial.record.tuned and not (tmp_path / "true/tuning").exists()
    np.testing.assert_equal(refit.weights, whole.weights)
    assert not np.array_equal(refit.weights["human/actions/bias"], trial.weights["human/actions/bias"])


def test_the_cache_is_reused_and_never_stale(run, scenes, monkeypatch):
    base = open_run(run)
    photo = load_splits(base.config).train.photos[0]

    def file(run=base, flip=False, **changes):
        return FeatureCache(run, candidates=True).file(dataclasses.replace(photo, **changes), flip)

    def configured(*overrides):
        return base.with_record(config=tiny(scenes, *overrides))

    def nudged(path):
        return dataclasses.replace(base, weights=base.weights | {path: base.weights[path] + 1e-3})

    assert (
        file()
        == file(configured("seed=3", "model.density=flow"))
        == file(nudged("human/actions/bias"))
        == file(id="renamed")
    )
    others = [
        file(flip=True),
        file(checksum="another photo"),
        file(boxes=photo.boxes + 1),
        file(labelled=~photo.labelled),
        file(nudged("detector/fpn/output0/bias")),
        *(
            file(configured(o))
            for o in ("images.short_side=32", "train.sampling.candidates=5", "model.detector.train_proposals=9")
        ),
    ]
    assert len({file(), *others}) == len(others) + 1

    cache = FeatureCache(nudged("detector/rpn/bias"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"train\.cache=false"):
        patch.setattr(feature_cache, "MAX_BYTES", 10)
        cache.build([(photo, False)])
    assert not any(cache.folder.iterdir())
    cache.build([(photo, False)])
    monkeypatch.setattr(feature_cache, "Batcher", None)
    cache.build([(photo, False)])
    assert cache.load(photo, False).regions.features.dtype == np.float16
