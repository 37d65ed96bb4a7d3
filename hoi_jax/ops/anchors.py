"""The RPN's anchors, placed as torchvision places them so that its weights fit."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

ASPECT_RATIOS = (0.5, 1.0, 2.0)


def grid_anchors(
    sizes: Sequence[int], grid: tuple[int, int], canvas: tuple[int, int]
) -> Float[Array, "cells*shapes 4"]:
    """An anchor of each ratio and size at the corner of each cell of a `(rows, columns)` grid."""
    stretch = np.sqrt(ASPECT_RATIOS)[:, None]
    width, height = (np.array(sizes) / stretch).ravel(), (np.array(sizes) * stretch).ravel()
    shapes = np.round(np.stack([-width, -height, width, height], -1) / 2).astype(np.float32)
    # The stride is rounded down where the grid does not divide the canvas, as on P6.
    ys, xs = (jnp.arange(cells) * (pixels // cells) for cells, pixels in zip(grid, canvas, strict=True))
    x, y = jnp.meshgrid(xs, ys)
    return (jnp.stack([x, y, x, y], -1)[:, :, None] + shapes).reshape(-1, 4)
