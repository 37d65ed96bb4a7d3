"""Triplets drawn in the manner of the paper's Figures 2, 6 and 7."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2

from hoi_jax.data.photos import RGB
from hoi_jax.drawing.canvas import Canvas, to_jpeg
from hoi_jax.errors import UserError
from hoi_jax.inference.inputs import Picture
from hoi_jax.prediction import Box, Interaction, Object

# Light enough for black text.
COLOURS = (
    (255, 214, 10),
    (90, 200, 250),
    (255, 130, 170),
    (110, 230, 120),
    (255, 160, 70),
    (200, 160, 255),
    (100, 240, 220),
    (240, 240, 240),
)


def draw(image: RGB, interactions: Sequence[Interaction]) -> RGB:
    """A person, their targets and the links between them share a colour. Verbs on one target share a caption."""
    persons: dict[Box, dict[Object | None, list[Interaction]]] = {}
    for found in interactions:
        persons.setdefault(found.human.box, {}).setdefault(found.object, []).append(found)
    canvas = Canvas(image, text_share=1 / 50 if len(persons) < 6 else 1 / 70)
    captions = []
    # Colours go from left to right, so that they stay put from frame to frame of a video.
    for number, (person, targets) in enumerate(sorted(persons.items(), key=lambda item: item[0])):
        colour = COLOURS[number % len(COLOURS)]
        canvas.box(person, colour)
        for target, group in targets.items():
            verbs = ", ".join(dict.fromkeys(found.verb.replace("_", " ") for found in group))
            if target:
                canvas.box(target.box, colour, thin=True)
                canvas.link(person, target.box, colour)
                verbs += f": {target.label.replace('_', ' ')}"
            captions.append((f"{verbs} {group[0].score:.2f}", target.box if target else person, colour))
    for caption in captions:
        canvas.caption(*caption)
    return canvas.image


class Drawings:
    """Writes `NAME.hoi.jpg` or `NAME.hoi.mp4` for each input, numbered where a name is taken."""

    def __init__(self, folder: Path, inputs: Iterable[object]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._taken = {_identity(path) for path in inputs if isinstance(path, str | os.PathLike)}
        self._next: dict[str, int] = {}
        self._video: cv2.VideoWriter | None = None

    def add(self, picture: Picture, interactions: Sequence[Interaction]) -> None:
        drawn = draw(picture.load(), interactions)
        if picture.frame is None:
            self.new_path(picture.name, ".jpg").write_bytes(to_jpeg(drawn))
            return
        if picture.frame == 0 or self._video is None:
            self.close()
            path, codec = self.new_path(picture.name, ".mp4"), cv2.VideoWriter.fourcc(*"mp4v")
            self._video = cv2.VideoWriter(str(path), codec, picture.frames_per_second or 25, drawn.shape[1::-1])
            if not self._video.isOpened():
                raise UserError(f"{path}: the video cannot be written")
        self._video.write(cv2.cvtColor(drawn, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._video is not None:
            self._video.release()

    def new_path(self, name: str, suffix: str) -> Path:
        stem = Path(name).stem
        while True:
            number = self._next[stem] = self._next.get(stem, 0) + 1
            path = self._folder / f"{stem}{f'-{number}' * (number > 1)}.hoi{suffix}"
            if _identity(path) not in self._taken:
                self._taken.add(_identity(path))
                return path


def _identity(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(path).casefold()  # Some file systems ignore case.
