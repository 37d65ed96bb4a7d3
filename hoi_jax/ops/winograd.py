"""A 3 × 3 convolution in half the multiplications, by Winograd's F(4, 3) down the rows (Lavin and Gray, 2016).

Six 1 × 3 convolutions give four rows of output, where twelve would otherwise. The same along the columns would
save more, but costs as much again in memory traffic.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


@jax.jit  # Layers of one shape are traced once.
def winograd(
    x: Float[Array, "n rows columns inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "n rows columns outputs"]:
    count, rows, columns, _ = x.shape
    tiles = -(-rows // 4)
    padded = jnp.pad(x, ((0, 0), (1, 4 * tiles + 3 - rows), (0, 0), (0, 0))).reshape(count, tiles + 1, 4, columns, -1)
    tile_rows = [padded[:, row // 4 :, row % 4][:, :tiles] for row in range(6)]
    products = [
        jax.lax.conv_general_dilated(part, taps[None], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        for part, taps in zip(_mix(_INPUT, tile_rows), _mix(_KERNEL, list(kernel)), strict=True)
    ]
    return jnp.stack(_mix(_OUTPUT, products), 2).reshape(count, 4 * tiles, columns, -1)[:, :rows]


def _mix(matrix: Sequence[Sequence[float]], parts: list[Array]) -> list[Array]:
    """A small matrix product as sums, which XLA fuses with what surrounds them."""
    terms = ([factor * part for factor, part in zip(row, parts, strict=True) if factor] for row in matrix)
    return [sum(rest, first) for first, *rest in terms]
