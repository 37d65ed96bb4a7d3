"""Boxes, links and captions on a photo, at a weight that suits its size."""

from collections.abc import Sequence

import cv2
import numpy as np

from hoi_jax.data.photos import RGB
from hoi_jax.ops.boxes import centres, intersection

Colour = tuple[int, int, int]
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
_FONT = cv2.FontFace("sans")


class Canvas:
    """Takes coordinates in the photo's pixels. A small photo is enlarged, so that its captions can be read."""

    def __init__(self, image: RGB, least_side: int = 800, text_share: float = 1 / 50) -> None:
        self._zoom = max(1.0, least_side / max(image.shape[:2]))
        self.image = cv2.resize(image, None, fx=self._zoom, fy=self._zoom, interpolation=cv2.INTER_CUBIC)
        self._text = round(max(self.image.shape[:2]) * text_share)
        self._line = max(3, round(self._text / 5))
        self._taken = np.zeros((0, 4))

    def box(self, box: Sequence[float], colour: Colour, thin: bool = False) -> None:
        x1, y1, x2, y2 = self._pixels(box)
        self._stroke([(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)], colour, thin)

    def link(self, first: Sequence[float], second: Sequence[float], colour: Colour) -> None:
        ends = [self._pixels(centres(np.array(box))) for box in (first, second)]
        self._stroke(ends, colour, thin=True)
        for end in ends:
            cv2.circle(self.image, end, 2 * self._line + 1, BLACK, -1, cv2.LINE_AA)
            cv2.circle(self.image, end, 2 * self._line, colour, -1, cv2.LINE_AA)

    def caption(self, text: str, box: Sequence[float], colour: Colour) -> None:
        """Write at the box's top left corner, or at the nearest place that no other caption has."""
        rows, columns, _ = self.image.shape
        size, pad = self._text, self._text // 4
        width = cv2.getTextSize((0, 0), text, (0, 0), _FONT, size)[2] + 2 * pad
        if width > columns:
            size, width = max(6, size * columns // width - 1), columns
        height = size + 2 * pad
        x, y, *_ = self._pixels(box)
        steps = sorted(
            ((dx, dy) for dx in (0, -1, 1) for dy in range(-12, 13)), key=lambda s: 4 * abs(s[0]) + abs(s[1] - 0.1)
        )
        corners = np.clip(
            (x, y - height) + np.array(steps) * (width + 2, height + 1),
            0,
            (max(0, columns - width), max(0, rows - height)),
        )
        places = np.hstack([corners, corners + np.array([width, height])])
        place = places[intersection(places[:, None], self._taken[None]).sum(1).argmin()]
        self._taken = np.vstack([self._taken, place])
        left, top, right, bottom = place.tolist()
        cv2.line(
            self.image,
            (x, y),
            (int(np.clip(x, left, right)), int(np.clip(y, top, bottom))),
            colour,
            1 + self._line // 3,
        )
        cv2.rectangle(self.image, (left, top), (right, bottom), colour, -1)
        cv2.putText(self.image, text, (left + pad, bottom - pad - size // 6), BLACK, _FONT, size)

    def _pixels(self, values: Sequence[float] | np.ndarray) -> list[int]:
        return np.clip(np.multiply(values, self._zoom).round(), -1e5, 1e5).astype(int).tolist()

    def _stroke(self, points: Sequence[Sequence[int]], colour: Colour, thin: bool) -> None:
        width = max(2, self._line // 2) if thin else self._line
        for ink, extra in ((BLACK, 2), (colour, 0)):  # The dark edge shows on any background.
            cv2.polylines(self.image, [np.array(points)], False, ink, width + extra, cv2.LINE_AA)


def to_jpeg(image: RGB, quality: int = 92) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_JPEG_QUALITY, quality))[
        1
    ].tobytes()
