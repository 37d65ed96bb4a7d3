"""Exact greedy non-maximum suppression with static shapes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hoi_jax.ops.boxes import pairwise_iou


def nms(
    boxes: Float[Array, "n 4"], valid: Bool[Array, " n"], threshold: float, labels: Int[Array, " n"] | None = None
) -> Bool[Array, " n"]:
    """Which boxes survive, given in order of falling score. With `labels`, each class is treated alone.

    A box survives if no earlier survivor overlaps it by more than `threshold`. Applying that rule to all
    boxes at once settles at least one more box each time, and in practice all of them in a few passes.
    """
    order = jnp.arange(len(boxes))
    threatens = (pairwise_iou(boxes, boxes) > threshold) & (order[None] < order[:, None])
    if labels is not None:
        threatens &= labels[None] == labels[:, None]

    def apply_rule(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keep, _ = state
        return valid & ~(threatens & keep).any(1), keep

    keep, _ = jax.lax.while_loop(lambda state: (state[0] != state[1]).any(), apply_rule, (valid, ~valid))
    return keep
