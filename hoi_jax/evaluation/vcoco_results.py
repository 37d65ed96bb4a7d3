"""V-COCO's result file: a pickled list with a dict per person."""

import io
import pickle
from collections import Counter
from typing import Any

import numpy as np
from etils import epath

from hoi_jax.data.dataset import Dataset
from hoi_jax.errors import UserError, some
from hoi_jax.evaluation.detections import Detections, concatenate
from hoi_jax.evaluation.vcoco import LAST_PIXEL
from hoi_jax.files import write_atomically

_NO_ROLE = [float("nan")] * 5


class _PlainUnpickler(pickle.Unpickler):
    """Builds plain types and NumPy numbers, and calls nothing else that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        allowed = {
            ("numpy", "dtype"): _plain_dtype,
            ("numpy", "ndarray"): None,  # Only ever an argument of `_reconstruct`.
            ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
            ("numpy.core.multiarray", "scalar"): lambda dtype, raw: np.frombuffer(_as_bytes(raw), dtype)[0],
            ("numpy.core.numeric", "_frombuffer"): lambda raw, dtype, shape, order: np.frombuffer(raw, dtype).reshape(
                shape, order=order
            ),
            ("_codecs", "encode"): lambda text, _: _as_bytes(text),
            ("builtins", "bytes"): lambda: b"",
        }
        if (home, name) not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and may hold only plain types and NumPy values")
        return allowed[home, name]


def _as_bytes(raw: str | bytes) -> bytes:
    return raw.encode("latin1") if isinstance(raw, str) else raw


def _plain_dtype(code: str, *_: object) -> np.dtype:
    if np.dtype(code).kind not in "biufSU":
        raise pickle.UnpicklingError(f"it holds NumPy values of type {code}, which are not numbers")
    return np.dtype(code, copy=True)


def _keys(dataset: Dataset) -> dict[str, str]:
    """The key of each class."""
    vocabulary = dataset.vocabulary
    agents = {verb: f"{verb}_agent" for verb in vocabulary.verbs}
    return agents | {role.title: f"{role.verb}_{role.name}" for role in vocabulary.roles}


def read_pickle(file: epath.Path, dataset: Dataset) -> Detections:
    content = file.read_bytes()
    try:
        records = _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:  # A broken pickle can raise anything.
        raise UserError(f"{file}: not a V-COCO result file: {error}") from None
    if not isinstance(records, list | tuple) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{file}: not a V-COCO result file, which is a list with a dict per person")

    def column(key: str, width: int, default: Any = None) -> np.ndarray:
        values = [record.get(key, default) for record in records]
        try:
            if default is None and any(value is None for value in values):
                raise ValueError
            return np.array(values, float).reshape(len(records), width)
        except (TypeError, ValueError):
            raise UserError(f"{file}: every record's {key!r} must be {width} number{'s' * (width > 1)}") from None

    keys = _keys(dataset)
    present = set().union(*records)
    if records and not present & set(keys.values()):
        raise UserError(f"{file}: it has none of the keys that {dataset.file} needs ({some(keys.values(), 3)})")
    photo = dataset.index_of([record.get("image_id") for record in records], file)
    human, parts = column("person_box", 4) + LAST_PIXEL, []
    for label, (name, key) in enumerate(keys.items()):
        if name in dataset.vocabulary.verbs:
            target, score = np.full_like(human, np.nan), column(key, 1, np.nan)[:, 0]
        else:
            values = column(key, 5, _NO_ROLE)
            target, score = values[:, :4] + LAST_PIXEL, values[:, 4]
        parts.append(Detections(list(keys), photo, np.full(len(photo), label), human, target, score))
    return concatenate(parts)


def write_pickle(file: epath.Path, dataset: Dataset, detections: Detections) -> None:
    """A person with a second target for some role gets a second record."""
    keys = _keys(dataset)
    found, names, verbs = (detections.in_classes(list(keys)), list(keys.values()), len(dataset.vocabulary.verbs))
    blank = dict.fromkeys(names[:verbs], float("nan")) | dict.fromkeys(names[verbs:], _NO_ROLE)
    records: dict[tuple, dict[str, Any]] = {}
    seen: Counter[tuple] = Counter()
    columns = (found.photo, found.label, found.human - LAST_PIXEL, found.target - LAST_PIXEL, found.score)
    for photo, label, human, target, score in zip(*(column.tolist() for column in columns), strict=True):
        person = (photo, *human)
        seen[person, label] += 1
        if (key := (person, seen[person, label])) not in records:
            records[key] = {"image_id": dataset.photos[photo].id, "person_box": human, **blank}
        records[key][names[label]] = score if label < verbs else [*target, score]
    write_atomically(file, pickle.dumps(list(records.values()), protocol=2))
