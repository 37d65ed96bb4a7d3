"""The attention head, and the imitated detections that it learns from."""

from collections import Counter
from math import log

import jax
import numpy as np
import pytest
from helpers import photo, tiny

from hoi_jax.data.dataset import ScoredBoxes
from hoi_jax.data.scenes import VOCABULARY
from hoi_jax.modeling.interactions import PairLabels, PairLogits
from hoi_jax.modeling.model import InteractNet
from hoi_jax.modeling.pair_attention import Opinion, PairAttention
from hoi_jax.structures import Observation, Regions
from hoi_jax.training.imitation import LIKE_BOXES, Imitator
from hoi_jax.vocabulary import Role, Vocabulary


def scorer(options):
    """The terms of the first boxes of one photo, four of which are valid."""
    config = tiny("", f"model.interaction={{name: attention, options: {options}}}").model
    model, rng = InteractNet(config, VOCABULARY, ("", *VOCABULARY.objects)), np.random.default_rng(0)
    boxes, scores = np.sort(rng.uniform(0, 64, (9, 2, 2)), 1).reshape(9, 4), np.array([0.9, 0.8, 0.7, 1e-4, *[0.5] * 5])
    regions = Regions(boxes, scores, np.arange(9) % 2, np.arange(9) < 4, rng.random((9, 8)), rng.random((9, 2, 2, 8)))

    def first(count):
        return jax.device_put(Observation(jax.tree.map(lambda x: x[:count], regions), np.full(2, 64.0)))

    weights = jax.jit(model.init)(jax.random.key(0), first(9))
    return lambda count: jax.jit(model.apply)(weights, first(count))


@pytest.mark.parametrize("options", ["{}", "{one_target: true, score_power: 2}"])
def test_spare_box_slots_change_no_score(options):
    tight, spare = map(scorer(options), (4, 9))
    np.testing.assert_allclose(spare.interactions[:2, :4], tight.interactions[:2], rtol=1e-4)
    np.testing.assert_allclose(spare.hidden[:2], tight.hidden[:2], rtol=1e-4)


@pytest.mark.parametrize(("power", "heeded"), [(0, True), (2, False)])
def test_score_power_silences_an_unlikely_box(power, heeded):
    without, with_it = map(scorer(f"{{score_power: {power}}}"), (3, 4))
    assert (np.abs(without.actions[:2] - with_it.actions[:2]).max() > 1e-5) == heeded


def test_one_target_shares_a_verbs_probability_among_its_choices():
    terms = scorer("{one_target: true}")(4)
    share = (terms.interactions.sum(1) + terms.hidden) / terms.actions[:, VOCABULARY.verb_of_role]
    # An untrained head gives each of six choices about the same: four boxes, "not visible" and "not detected".
    np.testing.assert_allclose(share[:2], 5 / 6, atol=0.05)


@pytest.mark.parametrize(
    ("acts", "hidden", "boxed", "chance"),
    [(False, False, False, 1), (True, True, False, 1 / 7), (True, False, True, 2 / 7), (True, False, False, 4 / 7)],
    ids=["no action", "not visible", "a box", "not detected"],
)
def test_the_one_target_loss_by_hand(acts, hidden, boxed, chance):
    head = PairAttention(Vocabulary(("person",), ("kick",), (Role("kick", "obj"),)), None, one_target=True)
    opinion = Opinion(np.zeros((1, 1)), np.log([[[1], [2], [4]]]))
    labels = PairLabels(*map(np.array, ([[True]], [[acts]], [[[boxed]]], [[hidden]], [True])))
    assert head.loss(PairLogits(None, None, members=(opinion,)), labels) == pytest.approx(log(2) - log(chance))


def test_a_true_box_borrows_the_errors_made_on_like_boxes():
    # The detector finds a person shifted by a tenth of their width. It calls a small ball a person half the time,
    # and otherwise misses it.
    lender = photo(0, [[20, 20, 70, 120], [150, 150, 160, 160]], [0, 1])
    found = ScoredBoxes(np.array([[25.0, 20, 75, 120], [150, 150, 160, 160]]), np.array([0.9, 0.4]), np.array([0, 0]))
    missed = ScoredBoxes(*(column[:1] for column in found))
    imitator = Imitator([(lender, found), (lender, missed)] * (LIKE_BOXES // 2))
    borrower = photo(1, [[0, 0, 200, 200], [8, 8, 20, 20], [100, 50, 160, 170]], [0, 1, 0], crowd=[0])
    seen = Counter()
    for seed in range(200):
        boxes, scores, labels = imitator.detect(borrower, np.random.default_rng(seed))
        seen.update(map(tuple, np.c_[boxes.round(3), scores, labels].tolist()))
    assert seen.keys() == {(106, 50, 166, 170, 0.9, 0), (94, 50, 154, 170, 0.9, 0), (8, 8, 20, 20, 0.4, 0)}
    assert all(75 < count < 125 for count in seen.values())


def test_imitation_with_few_lenders_and_with_nothing_to_detect():
    lender, rng = photo(0, [[20, 20, 70, 120]], [0]), np.random.default_rng(0)
    imitator = Imitator([(lender, ScoredBoxes(lender.boxes, np.ones(1), lender.labels))])
    assert imitator.detect(photo(1, [[0, 0, 9, 9]], [1]), rng).labels.tolist() == [1]
    assert imitator.detect(photo(2, [], []), rng).boxes.shape == (0, 4)
