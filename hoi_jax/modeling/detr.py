"""DETR (Carion et al., 2020) as a ready-trained detector. It has no loss here."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hoi_jax.config import DetectorConfig
from hoi_jax.modeling.attention import Attention, FeedForward, Tokens, layer_norm
from hoi_jax.modeling.detector import suppress
from hoi_jax.modeling.layers import Conv, Dense, Output
from hoi_jax.modeling.resnet import ResNet
from hoi_jax.ops import boxes as box_ops
from hoi_jax.ops.convolution import Maps
from hoi_jax.ops.roi_align import Pooled, roi_align
from hoi_jax.structures import Regions, take
from hoi_jax.vocabulary import positions

HEADS = 8
QUERIES = 100
STRIDE = 32


class Layer(nn.Module):
    """An encoder layer or, given a memory to attend to, a decoder layer."""

    hidden: int

    @nn.compact
    def __call__(
        self, x: Tokens, place: Tokens, valid: Array | None, memory: tuple[Tokens, Tokens, Array] | None = None
    ) -> Tokens:
        x = layer_norm(x + Attention(HEADS, name="own")(x + place, x + place, x, valid), "own_norm")
        if memory is not None:
            x = layer_norm(x + Attention(HEADS, name="cross")(x + place, *memory), "cross_norm")
        return layer_norm(x + FeedForward(self.hidden, name="mlp")(x), "mlp_norm")


class Decoder(nn.Module):
    config: DetectorConfig
    classes: int

    @nn.compact
    def __call__(self, memory: Tokens, place: Tokens, valid: Array) -> tuple[Tokens, Array, Array]:
        """Each query's embedding, class logits, and box as a centre and sides relative to the photo."""
        queries = self.param("queries", nn.initializers.normal(1), (QUERIES, self.config.channels))
        x = jnp.zeros_like(queries, memory.dtype)
        for i in range(self.config.layers):
            layer = Layer(self.config.hidden, name=f"layer{i}")
            x = layer(x, queries.astype(x.dtype), None, (memory + place, memory, valid))
        # A box is a fraction of the whole photo, which bfloat16 would place only to a few pixels.
        x = box = layer_norm(x.astype(jnp.float32), "norm")
        for i in range(2):
            box = nn.relu(Dense(self.config.channels, name=f"box{i}")(box))
        return x, Output(self.classes, name="classes")(x), nn.sigmoid(Output(4, name="box2")(box))


class DETR(nn.Module):
    """`classes` names the outputs, "no object" last. Only those among `objects` are reported."""

    config: DetectorConfig
    classes: tuple[str, ...]
    objects: tuple[str, ...]

    def setup(self) -> None:
        self.backbone = ResNet(self.config)
        self.projection = Conv(self.config.channels, 1)
        self.encoder = [Layer(self.config.hidden) for _ in range(self.config.layers)]
        self.decoder = Decoder(self.config, len(self.classes))

    def features(self, image: Float[Array, "rows columns 3"], size: Float[Array, "2"]) -> list[Maps]:
        """res5 and the encoder's output."""
        res5 = self.backbone(image)[-1]
        grid = self.projection(res5)
        place, valid = _places(grid, size)
        x = grid.reshape(place.shape)
        for layer in self.encoder:
            x = layer(x, place, valid)
        return [res5, x.reshape(grid.shape)]

    def pool(self, maps: list[Maps], boxes: Float[Array, "boxes 4"]) -> Pooled:
        return roi_align(maps[:1], (STRIDE,), boxes, jnp.zeros(len(boxes), int), self.config.pool_size)

    def queries(self, maps: list[Maps], size: Float[Array, "2"]) -> Regions:
        """Every query with its best class, neither sorted nor clipped."""
        place, valid = _places(maps[1], size)
        embedding, logits, box = self.decoder(maps[1].reshape(place.shape), place, valid)
        scores = nn.softmax(logits)[:, :-1]
        labels = jnp.asarray(positions(self.classes, self.objects))[scores.argmax(1)]
        boxes = jnp.concatenate([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2], 1)
        return Regions(boxes * jnp.tile(size, 2), scores.max(1), labels, labels >= 0, embedding)

    def adopt(self, maps: list[Maps], size: Float[Array, "2"], given: Regions) -> Regions:
        """Each box borrows the embedding of the query that overlaps it most."""
        found = self.queries(maps, size)
        nearest = take(found, box_ops.pairwise_iou(given.boxes, found.boxes).argmax(1))
        return given._replace(embedding=nearest.embedding)

    def detect(self, maps: list[Maps], size: Float[Array, "2"]) -> Regions:
        found = self.queries(maps, size)
        found = found._replace(boxes=box_ops.clip(found.boxes, size))
        return suppress(take(found, jnp.argsort(-found.scores)), self.config)


def _places(grid: Maps, size: Float[Array, "2"]) -> tuple[Tokens, Bool[Array, " tokens"]]:
    """The sine embedding of each cell, and whether the cell lies on the photo."""
    rows, columns, channels = grid.shape
    used = jnp.ceil(size / STRIDE)
    cell = jnp.stack(jnp.meshgrid(jnp.arange(rows) + 1, jnp.arange(columns) + 1, indexing="ij"), -1)
    periods = 10_000 ** (jnp.arange(channels // 4) / (channels // 4))
    angle = (2 * jnp.pi * cell / (used[::-1] + 1e-6))[..., None] / periods
    place = jnp.stack([jnp.sin(angle), jnp.cos(angle)], -1).reshape(-1, channels)
    return place.astype(grid.dtype), (cell <= used[::-1]).all(-1).ravel()
