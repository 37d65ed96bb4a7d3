"""Every loss, as a pure function of one photo's predictions and targets.

Each is normalised within the photo, is 0 where its mask is empty, and ignores whatever is masked out.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]

# torchvision's value for the detector. The target loss has Fast R-CNN's β of 1.
DETECTOR_BETA = 1 / 9


def smooth_l1(error: Float[Array, "... 4"], beta: float = 1.0) -> Float[Array, "..."]:
    """Σ over the last axis of `e² / 2β` where `|e| < β` and `|e| − β/2` elsewhere (Girshick, 2015)."""
    return optax.huber_loss(error, delta=beta).sum(-1) / beta


def objectness_loss(logits: Float[Array, " n"], positive: Bool[Array, " n"], valid: Bool[Array, " n"]) -> Scalar:
    """The mean binary cross-entropy of the sampled anchors."""
    return _total(_binary_cross_entropy(logits, positive, valid), valid, per=valid)


def classification_loss(
    logits: Float[Array, "n classes"], labels: Int[Array, " n"], valid: Bool[Array, " n"]
) -> Scalar:
    """The mean softmax cross-entropy of the sampled boxes. Class 0 is the background."""
    logits = jnp.where(valid[:, None], logits, 0)
    return _total(optax.softmax_cross_entropy_with_integer_labels(logits, labels), valid, per=valid)


def box_loss(
    offsets: Float[Array, "n 4"], targets: Float[Array, "n 4"], positive: Bool[Array, " n"], valid: Bool[Array, " n"]
) -> Scalar:
    """Smooth L1 summed over the positives and divided by the number sampled, for anchors and boxes alike."""
    error = jnp.where(positive[:, None], offsets - targets, 0)
    return _total(smooth_l1(error, DETECTOR_BETA), positive, per=valid)


def action_loss(
    logits: Float[Array, "persons verbs"], actions: Bool[Array, "persons verbs"], labelled: Bool[Array, "persons verbs"]
) -> Scalar:
    """Binary cross-entropy, summed over the verbs and averaged over the labelled persons."""
    return _total(_binary_cross_entropy(logits, actions, labelled), labelled, per=labelled.any(-1))


def target_loss(
    per_target: Float[Array, "persons targets roles"], is_target: Bool[Array, "persons targets roles"]
) -> Scalar:
    """The mean of a density head's loss over the true targets. The paper's is `smooth_l1(b − μ)`."""
    return _total(per_target, is_target, per=is_target)


def interaction_loss(
    logits: Float[Array, "persons boxes verbs"],
    interacts: Bool[Array, "persons boxes verbs"],
    labelled: Bool[Array, "persons verbs"],
) -> Scalar:
    """Binary cross-entropy, summed over the verbs and averaged over the pairs that interact at all."""
    true_pair = interacts.any(-1)
    counted = true_pair[..., None] & labelled[:, None]
    return _total(_binary_cross_entropy(logits, interacts, counted), counted, per=true_pair)


def all_pairs_loss(
    logits: Float[Array, "persons boxes roles"],
    interacts: Bool[Array, "persons boxes roles"],
    counted: Bool[Array, "persons boxes roles"],
) -> Scalar:
    """Binary cross-entropy, summed over true and false pairs alike and averaged over the persons."""
    return _total(_binary_cross_entropy(logits, interacts, counted), counted, per=counted.any((1, 2)))


def choice_loss(
    logits: Float[Array, "persons choices roles"],
    right: Bool[Array, "persons choices roles"],
    labelled: Bool[Array, "persons roles"],
) -> Scalar:
    """Softmax cross-entropy of each role that has a right choice, summed, and averaged over the labelled persons.

    Several right choices share the probability evenly.
    """
    right &= labelled[:, None]
    surprise = -jax.nn.log_softmax(jnp.where(right.any(1, keepdims=True), logits, 0), axis=1)
    return _total(surprise / jnp.maximum(right.sum(1, keepdims=True), 1), right, per=labelled.any(-1))


def _binary_cross_entropy(logits: Array, labels: Array, mask: Array) -> Array:
    # Masking the input as well keeps a NaN in a spare slot out of the gradient.
    return optax.sigmoid_binary_cross_entropy(jnp.where(mask, logits, 0), labels)


def _total(values: Array, mask: Array, per: Array) -> Scalar:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(per.sum(), 1)
