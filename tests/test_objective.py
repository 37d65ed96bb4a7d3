"""The losses of whole photos, and the update that is made from them."""

import functools

import jax
import numpy as np
import pytest
from helpers import VOCABULARY, photo, tiny

from hoi_jax.config_files import load_config, override
from hoi_jax.data.examples import Slots, frame_of, to_pixels, to_truth
from hoi_jax.devices import make_mesh, replicate, shard
from hoi_jax.inference.batching import stack
from hoi_jax.modeling.model import apply
from hoi_jax.structures import Example, Regions
from hoi_jax.training import targets
from hoi_jax.training.objective import observe_candidates, photo_losses, weighted_total
from hoi_jax.training.optimizer import learning_rate, make_optimizer, split_frozen
from hoi_jax.training.step import initial_state, make_step
from hoi_jax.weights.initial import initialise

CONFIG = tiny("", "train.optimizer=sgd", "train.learning_rate=0.1", "train.clip_norm=null", "train.batch_size=4")
PERSON, BALL, OTHER = [20, 20, 90, 160], [100, 120, 150, 170], [110, 10, 190, 110]
PHOTOS = {
    "nothing": photo(0, [], []),
    "no person": photo(1, [BALL], [1]),
    "no interaction": photo(2, [PERSON, BALL], [0, 1], {0: []}),
    "unlabelled person": photo(3, [PERSON, BALL], [0, 1]),
    "no visible target": photo(4, [PERSON], [0], {0: ["kick"]}),
    "one pair": photo(5, [PERSON, BALL, OTHER], [0, 1, 0], {0: ["kick", "smile"], 2: []}, [(0, 0, 1)]),
    "zero-size boxes": photo(
        6, [[50, 50, 50, 50], [9, 9, 9, 80], PERSON], [0, 1, 0], {0: ["kick"], 2: ["kick"]}, [(0, 0, 1), (2, 0, 1)]
    ),
    "only a crowd": photo(7, [[0, 0, 200, 200]], [0], crowd=[0]),
}


def example(name, slots=Slots(3, 2)):  # noqa: B008
    frame = frame_of(PHOTOS[name], CONFIG.images)
    image = np.random.default_rng(PHOTOS[name].id).integers(256, size=(200, 200, 3), dtype=np.uint8)
    return Example(to_pixels(image, frame), to_truth(PHOTOS[name], frame, slots))


@pytest.fixture(scope="module")
def model():
    return initialise(CONFIG, VOCABULARY)[:2]


@pytest.fixture(scope="module")
def losses_of(model):
    compute = jax.jit(
        lambda weights, given: apply(model[0], weights, given, jax.random.key(0), CONFIG.train, method=photo_losses)
    )
    return lambda given: {term: float(loss) for term, loss in compute(model[1], given).items()}


@pytest.fixture(scope="module")
def update(model):
    """The weights and losses after one step on some photos."""
    step = functools.cache(
        lambda devices, micro: make_step(model[0], override(CONFIG, [f"train.micro_batch={micro}"]), mesh(devices))
    )

    def mesh(devices):
        return make_mesh(jax.devices()[:devices])

    def run(names, devices=1, micro=4):
        state = replicate(initial_state(model[1], CONFIG.train), mesh(devices))
        batch = shard((stack([example(name) for name in names]), np.zeros(4, bool)), mesh(devices))
        state, report = jax.device_get(step(devices, micro)(state, {}, *batch))
        return state.weights, report

    return run


UNEVEN = ["one pair", "nothing", "no interaction", "no visible target"]


@pytest.mark.parametrize("split", [{"devices": 4}, {"micro": 1}], ids=["four devices", "accumulation"])
def test_the_update_does_not_depend_on_how_the_batch_is_split(model, update, split):
    (whole, _), (parts, _) = update(UNEVEN), update(UNEVEN, **split)
    for path, before in model[1].items():
        np.testing.assert_allclose(parts[path] - before, whole[path] - before, rtol=1e-3, atol=2e-6, err_msg=path)
    for part in ("detector/backbone/stem", "detector/rpn", "human/density/mean", "interaction/verbs"):
        assert np.abs(whole[f"{part}/kernel"] - model[1][f"{part}/kernel"]).max() > 1e-4


def test_batch_mates_change_no_loss(update):
    (_, first), (_, second) = update(UNEVEN), update(["one pair", "no person", "only a crowd", "one pair"])
    assert {k: v[0] for k, v in first.losses.items()} == pytest.approx({k: v[0] for k, v in second.losses.items()})


@pytest.mark.parametrize("name", PHOTOS)
def test_losses_and_gradients_are_finite(update, name):
    weights, report = update([name] * 4)
    assert len(report.losses) == 7
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((weights, report)))


@pytest.mark.parametrize(
    ("name", "taught"),
    [
        ("unlabelled person", set()),
        ("no interaction", {"action"}),
        ("no visible target", {"action"}),
        ("one pair", {"action", "target", "interaction"}),
    ],
)
def test_which_branch_losses_a_photo_gives(losses_of, name, taught):
    found = losses_of(example(name))
    assert {term for term in ("action", "target", "interaction") if found[term] > 0} == taught


def test_a_crowd_is_neither_positive_nor_negative(losses_of):
    found = losses_of(example("only a crowd"))
    assert found["classification"] == found["box"] == found["rpn_box"] == 0


def test_spare_label_slots_change_no_loss(losses_of):
    tight, spare = example("one pair"), example("one pair", Slots(9, 5))
    spare.truth.boxes[3:], spare.truth.labelled[3:], spare.truth.actions[3:] = (spare.truth.boxes[0], True, True)
    assert losses_of(spare) == pytest.approx(losses_of(tight), rel=1e-5)


def test_cached_and_live_losses_agree(model, losses_of):
    given, key = example("one pair"), jax.random.split(jax.random.key(0), 5)[0]
    seen = jax.jit(lambda: apply(model[0], model[1], given, key, CONFIG.train.sampling, method=observe_candidates))()
    seen = seen._replace(regions=seen.regions._replace(features=seen.regions.features.astype(np.float16)))
    cached, live = losses_of(given._replace(input=seen)), losses_of(given)
    assert cached == pytest.approx({term: live[term] for term in ("action", "target", "interaction")}, rel=1e-3)


def test_a_box_takes_the_labels_of_every_person_it_overlaps():
    twice = photo(0, [PERSON, np.add(PERSON, 3), BALL], [0, 0, 1], {0: ["smile"], 1: ["kick"]}, [(1, 0, 2)])
    truth = jax.device_put(to_truth(twice, frame_of(twice, CONFIG.images), Slots(3, 1)))
    boxes = Regions(truth.boxes, np.ones(3), truth.labels, truth.valid)
    labels = targets.pair_labels(boxes, boxes, truth, VOCABULARY)
    assert labels.actions.tolist() == [[True, True], [True, True], [False, False]]
    assert np.argwhere(labels.roles).tolist() == [[0, 2, 0], [1, 2, 0]]
    assert not labels.hidden.any()


def test_a_false_box_on_a_labelled_person_is_a_negative_for_the_attention_head():
    truth = jax.device_put(example("one pair").truth)
    truth = truth._replace(labelled=truth.labelled.at[2].set(False))
    person, _, unlabelled = truth.boxes
    upper_body, corner = person.at[3].set(person[1] + 9), np.array([0, 0, 2, 2])
    boxes = jax.device_put(Regions(np.stack([person, upper_body, unlabelled, corner]), *np.ones((3, 4), bool)))
    boxes = boxes._replace(scores=np.ones(4), labels=np.zeros(4, int))
    labels = targets.pair_labels(boxes, boxes, truth, VOCABULARY)
    assert labels.labelled.all(1).tolist() == [True, True, False, False]
    assert labels.actions.any(1).tolist() == [True, False, False, False]
    for every_pair, wanted in ((True, [0, 1]), (False, [0])):
        persons, _ = targets.choose_boxes(jax.random.key(0), boxes, truth, 0, CONFIG.train.sampling, every_pair)
        assert persons.index[persons.valid].tolist() == wanted


def test_the_action_loss_counts_twice():
    assert weighted_total({"action": 1.0, "target": 10.0, "box": 100.0}, load_config("vcoco").train) == 112


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_weight_decay_shrinks_kernels_and_spares_biases(name):
    weights = {"conv": np.ones((3, 3, 2, 4), "f"), "dense": np.ones((2, 4), "f"), "bias": np.ones(4, "f")}
    settings = [f"train.optimizer={name}", "train.weight_decay=0.5", "train.learning_rate=0.1", "train.warmup_steps=0"]
    optimizer = make_optimizer(load_config("vcoco", settings).train)
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, weights), optimizer.init(weights), weights)
    assert jax.tree.map(lambda x: float(x.mean()), updates) == pytest.approx({"conv": -0.05, "dense": -0.05, "bias": 0})


def test_the_papers_schedule():
    rates = [learning_rate(load_config("vcoco").train, step) for step in (0, 500, 9_999, 10_000, 12_999)]
    assert rates == pytest.approx([0.001 / 501, 0.001, 0.001, 0.0001, 0.0001])


@pytest.mark.parametrize("part", ["detector", "detector/rpn", "human", "human/density", "interaction"])
def test_any_part_can_be_frozen(model, part):
    trainable, frozen = split_frozen(model[1], override(CONFIG, [f"train.freeze=[{part}]"]).train)
    assert (
        frozen
        and set(frozen)
        == {path for path in model[1] if path.startswith(f"{part}/")}
        == model[1].keys() - trainable.keys()
    )
