"""Geometry of `(x1, y1, x2, y2)` boxes in continuous pixels.

Each function broadcasts, and takes NumPy or JAX arrays, so the evaluators share them without jax.
"""

import math
from typing import Any

from jaxtyping import Float

Boxes = Float[Any, "... 4"]
Offsets = Float[Any, "... 4"]

_SMALLEST_SIDE = 1e-2  # Keeps the logarithms finite for boxes without area.
_LARGEST_LOG_SCALE = math.log(1000 / 16)


def sizes(boxes: Boxes) -> Float[Any, "... 2"]:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Boxes) -> Float[Any, "... 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Boxes) -> Float[Any, "..."]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Boxes, b: Boxes) -> Float[Any, "..."]:
    xp = a.__array_namespace__()
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return xp.maximum(width, 0) * xp.maximum(height, 0)


def iou(a: Boxes, b: Boxes) -> Float[Any, "..."]:
    shared = intersection(a, b)
    return shared / a.__array_namespace__().maximum(area(a) + area(b) - shared, 1e-12)


def pairwise_iou(a: Float[Any, "n 4"], b: Float[Any, "m 4"]) -> Float[Any, "n m"]:
    return iou(a[:, None], b[None])


def clip(boxes: Boxes, size: Float[Any, "2"]) -> Boxes:
    """Clip to a photo of `(width, height)`."""
    xp = boxes.__array_namespace__()
    return xp.clip(boxes, 0, xp.concat([size, size], axis=-1))


def encode(boxes: Boxes, reference: Boxes) -> Offsets:
    """Equation 3: the shift of the centre in units of the reference's sides, and the log ratio of the sides."""
    xp = boxes.__array_namespace__()
    unit = xp.maximum(sizes(reference), _SMALLEST_SIDE)
    shift = (centres(boxes) - centres(reference)) / unit
    return xp.concat([shift, xp.log(xp.maximum(sizes(boxes), _SMALLEST_SIDE) / unit)], axis=-1)


def decode(offsets: Offsets, reference: Boxes) -> Boxes:
    """The inverse of `encode`."""
    xp = offsets.__array_namespace__()
    centre = centres(reference) + offsets[..., :2] * sizes(reference)
    half = xp.exp(xp.minimum(offsets[..., 2:], _LARGEST_LOG_SCALE)) * sizes(reference) / 2
    return xp.concat([centre - half, centre + half], axis=-1)
