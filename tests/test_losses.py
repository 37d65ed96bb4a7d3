"""Each loss against a value worked by hand. A NaN stands in every slot that must be ignored."""

from math import log, nan

import jax
import jax.numpy as jnp
import pytest
from jax.numpy import array

from hoi_jax import losses

T, F = True, False
LOG3 = log(3)  # The logit of 3/4.

CASES = {
    "objectness": (losses.objectness_loss, [LOG3, LOG3, nan], ([T, F, T], [T, T, F]), (log(4 / 3) + log(4)) / 2),
    "classification": (losses.classification_loss, [[0, LOG3], [nan, nan]], ([0, 1], [T, F]), log(4)),
    "box": (losses.box_loss, [[1, 0.1, 0, 0], [nan] * 4], ([[0.0] * 4] * 2, [T, F], [T, T]), (1 - 1 / 18 + 0.045) / 2),
    "action": (
        losses.action_loss,
        [[LOG3, 0], [LOG3, nan], [nan, nan]],
        ([[T, F], [F, F], [T, T]], [[T, T], [T, F], [F, F]]),
        (log(4 / 3) + log(2) + log(4)) / 2,
    ),
    "target": (losses.target_loss, [[[1.0, nan], [nan, 4]]], ([[[T, F], [F, T]]],), 2.5),
    "interaction": (
        losses.interaction_loss,
        [[[LOG3, LOG3], [nan, nan]]],
        ([[[T, F], [F, F]]], [[T, T]]),
        log(4 / 3) + log(4),
    ),
    "all pairs": (
        losses.all_pairs_loss,
        [[[LOG3], [LOG3], [nan]]],
        ([[[T], [F], [F]]], [[[T], [T], [F]]]),
        log(4 / 3) + log(4),
    ),
    "choice": (
        losses.choice_loss,
        [[[LOG3, LOG3], [0, 0]], [[nan, nan], [nan, nan]], [[nan, nan], [nan, nan]]],
        ([[[F, T], [T, T]], [[F, F], [F, F]], [[T, T], [F, F]]], [[T, T], [T, T], [F, F]]),
        (log(4) + (log(4 / 3) + log(4)) / 2) / 2,
    ),
}


@pytest.mark.parametrize(("loss", "predictions", "targets", "wanted"), CASES.values(), ids=CASES)
def test_value_by_hand_with_a_finite_gradient(loss, predictions, targets, wanted):
    value, gradient = jax.value_and_grad(loss)(array(predictions), *map(array, targets))
    assert value == pytest.approx(wanted, rel=1e-5)
    assert jnp.isfinite(gradient).all() and (gradient[jnp.isnan(array(predictions))] == 0).all()


@pytest.mark.parametrize(("loss", "predictions", "targets", "_"), CASES.values(), ids=CASES)
def test_nothing_to_learn_costs_nothing(loss, predictions, targets, _):
    assert loss(array(predictions), *(jnp.zeros_like(array(target)) for target in targets)) == 0


def test_smooth_l1_by_hand():
    assert losses.smooth_l1(array([0.5, -2, 1, 0])) == 0.125 + 1.5 + 0.5
