"""Whether each anchor or proposal stands for a true box, for the background, or for neither."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hoi_jax.ops.boxes import area, intersection


class Match(NamedTuple):
    positive: Bool[Array, " boxes"]
    negative: Bool[Array, " boxes"]


def match(overlaps: Float[Array, "truths boxes"], low: float, high: float, keep_best: bool = False) -> Match:
    """A box is positive from an IoU of `high`, negative below `low`, and otherwise neither.

    With `keep_best`, the best boxes of each truth are positive too, however poor. Spare rows must be 0.
    """
    best = overlaps.max(0)
    positive = best >= high
    if keep_best:
        # The tolerance lets equal overlaps tie, however the compiler rounds each.
        is_best = overlaps >= overlaps.max(1, keepdims=True) * (1 - 1e-5)
        positive |= (is_best & (overlaps > 0)).any(0)
    return Match(positive, (best < low) & ~positive)


def inside_crowd(
    boxes: Float[Array, "boxes 4"], regions: Float[Array, "truths 4"], crowd: Bool[Array, " truths"]
) -> Bool[Array, " boxes"]:
    """Whether more than half of each box lies in one crowd region."""
    covered = jnp.where(crowd[:, None], intersection(regions[:, None], boxes[None]), 0).max(0)
    return covered > area(boxes) / 2
