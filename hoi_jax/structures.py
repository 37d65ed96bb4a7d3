"""The padded arrays that describe one photo on the device. A batch is the same with a leading axis."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Bool, Float, Int, UInt8

Array = Any  # NumPy on the host and JAX on the device.
Rows = TypeVar("Rows", bound=tuple)

Weights = dict[str, Array]
"""A model's parameters by path, such as `detector/backbone/stem/kernel`."""


class Regions(NamedTuple):
    """Boxes in the resized photo's pixels. The valid ones come first, and a proposal's label is -1."""

    boxes: Float[Array, "n 4"]
    scores: Float[Array, " n"]
    labels: Int[Array, " n"]
    valid: Bool[Array, " n"]
    embedding: Float[Array, "n dim"] | None = None
    features: Float[Array, "n size size channels"] | None = None


class Pixels(NamedTuple):
    """A resized photo in the top left corner of its canvas. `given` boxes take the detections' place."""

    image: UInt8[Array, "rows columns 3"]
    size: Float[Array, "2"]
    given: Regions | None = None


class Observation(NamedTuple):
    """All that the branches see of a photo, and so all that the feature cache holds."""

    regions: Regions
    size: Float[Array, "2"]


class Truth(NamedTuple):
    """A photo's labels. A row of `pairs` is a person's box, a role and the target's box."""

    boxes: Float[Array, "truths 4"]
    labels: Int[Array, " truths"]
    valid: Bool[Array, " truths"]
    crowd: Bool[Array, " truths"]
    labelled: Bool[Array, "truths verbs"]
    actions: Bool[Array, "truths verbs"]
    pairs: Int[Array, "pairs 3"]
    pair_valid: Bool[Array, " pairs"]


class Example(NamedTuple):
    input: Pixels | Observation
    truth: Truth


class Terms(NamedTuple):
    """The factors of equation 1. `persons` indexes the detections; `hidden` scores "no visible target"."""

    detections: Regions
    persons: Int[Array, " persons"]
    person_valid: Bool[Array, " persons"]
    actions: Float[Array, "persons verbs"]
    interactions: Float[Array, "persons boxes roles"]
    log_density: Float[Array, "persons boxes roles"]
    hidden: Float[Array, "persons roles"] | None = None


def map_rows(function: Callable[[Array], Array], rows: Rows) -> Rows:
    fields: list[Any] = [None if field is None else function(field) for field in rows]
    return type(rows)(*fields)


def take(rows: Rows, index: Any) -> Rows:
    """Index every array of a flat named tuple alike."""
    return map_rows(lambda field: field[index], rows)
