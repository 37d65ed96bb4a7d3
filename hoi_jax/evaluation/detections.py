"""The one table in which every kind of result is held."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from hoi_jax.data.dataset import Protocol
from hoi_jax.errors import UserError
from hoi_jax.vocabulary import distinct, positions

COLUMNS = ("photo", "label", "human", "target", "score")


@dataclass(frozen=True)
class Detections:
    """A row per detection. `photo` indexes the data set's photos and `label` indexes `classes`.

    A class is a verb (`"ride"`) or a verb and role (`"ride instr"`), for HICO-DET a verb and object
    (`"ride horse"`), and for plain boxes an object, whose box is then `human`. Boxes are corners in
    continuous pixels. `target` is NaN where there is none, and a NaN score is no detection.
    """

    classes: Sequence[str]
    photo: Int[np.ndarray, " n"]
    label: Int[np.ndarray, " n"]
    human: Float[np.ndarray, "n 4"]
    target: Float[np.ndarray, "n 4"]
    score: Float[np.ndarray, " n"]

    def __post_init__(self) -> None:
        count = len(self.score)
        for name in COLUMNS:
            column, shape = (np.asarray(getattr(self, name)), (count, 4) if name in ("human", "target") else (count,))
            whole = name in ("photo", "label")
            if not count:
                column = np.zeros(shape, np.int32 if whole else np.float32)
            if column.shape != shape or column.dtype.kind not in ("iu" if whole else "iuf"):
                wanted = "integers" if whole else "numbers"
                raise UserError(
                    f"Detections.{name}: expected {wanted} of shape {shape}, not {column.dtype} {column.shape}"
                )
            object.__setattr__(self, name, column if whole or column.dtype.kind == "f" else column.astype(float))
        if count and not 0 <= self.label.min() <= self.label.max() < len(self.classes):
            raise UserError(f"Detections.label: must index the {len(self.classes)} classes")

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: Any) -> "Detections":
        return Detections(self.classes, *(getattr(self, name)[rows] for name in COLUMNS))

    def in_classes(self, classes: Sequence[str]) -> "Detections":
        """The rows that have a score and one of these classes, numbered by them."""
        label = positions(self.classes, classes)[self.label]
        keep = (label >= 0) & ~np.isnan(self.score)
        rows = slice(None) if keep.all() else keep
        return Detections(classes, self.photo[rows], label[rows], self.human[rows], self.target[rows], self.score[rows])


def concatenate(parts: Sequence[Detections]) -> Detections:
    """Join tables that have the same classes."""
    return Detections(parts[0].classes, *(np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS))


def from_rows(rows: Sequence[tuple[int, str, Sequence[float], Sequence[float], float]]) -> Detections:
    photo, names, human, target, score = zip(*rows, strict=True) if rows else ((),) * 5
    classes = distinct(dict.fromkeys(names))
    columns = (np.array(column) for column in (human, target, score))
    return Detections(classes, np.array(photo), positions(names, classes), *columns)


def class_name(protocol: Protocol, verb: str, role: str | None, target: str | None) -> str | None:
    """The class under which a protocol scores a triplet, if it scores it at all."""
    if protocol == "hico-det":
        return f"{verb} {target}" if target else None
    return f"{verb} {role}" if role else verb
