"""What `predict` returns. Encoded as JSON, a Prediction is a line of its `--json` file."""

from msgspec import Struct

Box = tuple[float, float, float, float]
"""`(x1, y1, x2, y2)` in the upright photo's pixels."""


class Human(Struct, frozen=True):
    box: Box
    score: float


class Object(Struct, frozen=True):
    box: Box
    label: str
    score: float


class Interaction(Struct, frozen=True):
    """`role` and `object` are None for an action without an object; `object` alone if it is not visible."""

    verb: str
    role: str | None
    score: float
    human: Human
    object: Object | None


class Prediction(Struct, frozen=True, omit_defaults=True):
    """One photo, or one frame of a video, with its interactions by falling score."""

    file: str
    width: int
    height: int
    interactions: list[Interaction]
    frame: int | None = None
