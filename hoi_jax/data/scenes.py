"""Generated scenes. A figure's pose tells what it does and where its target is, among decoys of that class."""

import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hoi_jax.data.dataset import Dataset, Photo
from hoi_jax.data.own import write_own
from hoi_jax.data.photos import RGB
from hoi_jax.ops.boxes import intersection
from hoi_jax.vocabulary import PERSON, Role, Vocabulary

SIDE = 192
BALL, RACKET, KITE = "sports ball", "tennis racket", "kite"
VOCABULARY = Vocabulary(
    objects=(PERSON, BALL, RACKET, KITE),
    verbs=("stand", "throw", "kick", "hit", "fly"),
    roles=(
        Role("throw", "obj", (BALL,)),
        Role("kick", "obj", (BALL,)),
        Role("hit", "instr", (RACKET,)),
        Role("hit", "obj", (BALL,)),
        Role("fly", "obj", (KITE,)),
    ),
)
_HALF_SIDES = {BALL: (0.16, 0.16), RACKET: (0.14, 0.2), KITE: (0.19, 0.22)}
_DOWN = 90


class _Thing(NamedTuple):
    """Its place is in heights of the figure, from the hips, for a figure that faces right. A decoy has no role."""

    name: str
    x: float
    y: float
    role: str | None = None
    mirrored: bool = False
    """Mirrored about the middle of the figure's box, so that the boxes alone do not tell it from the target."""


class _Pose(NamedTuple):
    """Limbs are angles in degrees, clockwise from the way the figure faces."""

    verbs: tuple[str, ...]
    arms: tuple[float, float]
    legs: tuple[float, float]
    things: list[_Thing]


def _random_pose(rng: np.random.Generator) -> _Pose:
    resting, apart = (_DOWN - 25, _DOWN + 25), (_DOWN - 18, _DOWN + 18)
    match rng.choice(["throw", "kick", "hit", "fly", "stand"], p=[0.25, 0.2, 0.2, 0.25, 0.1]):
        case "throw":
            angle = rng.uniform(-45, 0)
            x, y = 0.72 * math.cos(math.radians(angle)), 0.72 * math.sin(math.radians(angle)) - 0.25
            return _Pose(
                ("stand", "throw"),
                (angle, resting[1]),
                apart,
                [_Thing(BALL, x, y, "throw obj"), _Thing(BALL, x, y, mirrored=True)],
            )
        case "kick":
            things = [_Thing(BALL, 0.66, 0.25, "kick obj"), _Thing(BALL, 0.66, 0.25, mirrored=True)]
            return _Pose(("kick",), resting, (15, _DOWN), things)
        case "hit":
            things = [_Thing(RACKET, 0.52, 0.05, "hit instr"), _Thing(BALL, 0.66, -0.42, "hit obj")]
            return _Pose(
                ("stand", "hit"),
                (10, 45),
                apart,
                things + [thing._replace(role=None, mirrored=True) for thing in things],
            )
        case "fly":
            # The pose is symmetric, so the kite has two likely places.
            things = [_Thing(KITE, 0.7, -0.75, "fly obj"), _Thing(KITE, rng.choice([-0.6, 0.6]), 0.25)]
            return _Pose(("stand", "fly"), (-45, -135), apart, things)
        case _:
            return _Pose(
                ("stand",), resting, apart, [_Thing(str(rng.choice(list(_HALF_SIDES))), 0.66, rng.uniform(-0.6, 0.3))]
            )


def _limbs(pose: _Pose) -> np.ndarray:
    """Line segments, as `(segments, 2 ends, 2)`."""

    def limb(y: float, degrees: float, length: float) -> list[tuple[float, float]]:
        return [(0, y), (length * math.cos(math.radians(degrees)), y + length * math.sin(math.radians(degrees)))]

    return np.array(
        [limb(0.05, -90, 0.4), *(limb(-0.25, a, 0.34) for a in pose.arms), *(limb(0.05, a, 0.42) for a in pose.legs)]
    )


def _draw_thing(image: RGB, name: str, box: np.ndarray, colour: list[int]) -> None:
    x1, y1, x2, y2 = np.round(box).astype(int).tolist()
    x, y, radius = (x1 + x2) // 2, (y1 + y2) // 2, (x2 - x1) // 2
    if name == BALL:
        cv2.circle(image, (x, y), radius, colour, -1, cv2.LINE_AA)
    elif name == KITE:
        cv2.fillPoly(image, [np.array([(x, y1), (x2, y - 3), (x, y2), (x1, y - 3)])], colour, cv2.LINE_AA)
    else:
        cv2.circle(image, (x, y1 + radius), radius - 1, colour, 3, cv2.LINE_AA)
        cv2.line(image, (x, y1 + 2 * radius), (x, y2 - 1), colour, 4, cv2.LINE_AA)


def make_scene(number: int, seed: int, hidden: float = 0.0) -> tuple[RGB, Photo]:
    """A scene and its labels. `hidden` is the share of targets that are left out of the picture."""
    rng = np.random.default_rng([seed, number])
    image = cv2.resize(rng.integers(190, 256, (3, 3, 3), np.uint8), (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)
    hues = {PERSON: (50, 50, 70), BALL: (215, 90, 50), RACKET: (50, 140, 70), KITE: (70, 110, 215)}
    boxes, names, deeds, pairs = np.zeros((0, 4)), [], {}, []

    def colour(name: str) -> list[int]:
        return (hues[name] + rng.integers(-35, 36, 3)).tolist()

    for pose in (_random_pose(rng) for _ in range(3)):
        things = [thing for thing in pose.things if not (thing.role and rng.random() < hidden)]
        height = rng.uniform(54, 68)
        scale = np.array([rng.choice([-1, 1]), 1]) * height
        limbs, head = _limbs(pose) * scale, np.array([0, -0.42]) * scale
        points = np.vstack([limbs.reshape(-1, 2), head - 0.1 * height, head + 0.1 * height])
        own = [np.r_[points.min(0) - 2, points.max(0) + 2]]
        for name, x, y, _, mirrored in things:
            centre, half = (rng.normal((x, y), 0.025)) * scale, np.multiply(_HALF_SIDES[name], height)
            if mirrored:
                centre[0] = own[0][0] + own[0][2] - centre[0]
            own.append(np.r_[centre - half, centre + half])
        low, high = np.min(own, 0)[:2], np.max(own, 0)[2:]
        places = np.tile(rng.uniform(-low, SIDE - high, (40, 2)), 2)
        free = ~intersection((places + np.r_[low, high])[:, None], boxes[None]).any(1)
        if not free.any():
            continue
        place, person, ink = places[free.argmax()], len(boxes), colour(PERSON)
        cv2.polylines(image, list(np.round(limbs + place[:2]).astype(np.int32)), False, ink, 4, cv2.LINE_AA)
        cv2.circle(image, np.round(head + place[:2]).astype(int).tolist(), round(0.1 * height), ink, -1, cv2.LINE_AA)
        boxes, deeds[person] = np.vstack([boxes, own + place]), pose.verbs
        names += [PERSON, *(thing.name for thing in things)]
        for row, thing in enumerate(things, person + 1):
            _draw_thing(image, thing.name, boxes[row], colour(thing.name))
            pairs += [(person, VOCABULARY.role_titles.index(thing.role), row)] if thing.role else []

    actions = np.array([[verb in deeds.get(row, ()) for verb in VOCABULARY.verbs] for row in range(len(boxes))])
    labels = np.array([VOCABULARY.objects.index(name) for name in names], np.int32)
    labelled = np.repeat(actions.any(1, keepdims=True), len(VOCABULARY.verbs), 1)
    arrays = (
        boxes.round(1),
        labels,
        np.zeros(len(boxes), bool),
        labelled,
        actions,
        np.array(pairs, np.int32).reshape(-1, 3),
    )
    return image, Photo(seed * 1_000_000 + number, f"scene_{seed}_{number:05d}.jpg", SIDE, SIDE, *arrays)


def write_scenes(root: Path, counts: dict[str, int], hidden: float = 0.0) -> None:
    """Write a data set in the own-data format, with that many scenes in each split."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate(counts.items()):
        photos = []
        for number in range(count):
            image, photo = make_scene(number, seed, hidden)
            (root / "images" / photo.file_name).write_bytes(cv2.imencode(".jpg", image[..., ::-1])[1].tobytes())
            photos.append(photo)
        write_own(Dataset("", VOCABULARY, photos, "own"), root / f"{split}.json")
