"""HICO-DET (Chao et al., 2018), from the official `.mat` files, UPT's JSON or QPIC's JSON."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from msgspec import Struct

from hoi_jax.data.dataset import Dataset, Fault, HoiClass, Photo, file_reader
from hoi_jax.errors import UserError
from hoi_jax.files import parse_json
from hoi_jax.vocabulary import COCO_SLOTS, PERSON, Role, Vocabulary, canonical

RARE_BELOW = 10
Corners = tuple[float, float, float, float]
"""1-based and inclusive, as in the official labels."""


class _Pair(NamedTuple):
    hoi: int
    human: Corners
    object: Corners


class _Record(NamedTuple):
    file_name: str
    size: tuple[int, int]
    pairs: list[_Pair]
    present: list[int] | None = None
    """The classes in the photo, visible or not."""


def official_classes() -> list[HoiClass]:
    lines = Path(__file__).with_name("hico_classes.txt").read_text().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return [HoiClass(verb.rstrip("*"), name.rstrip(":"), verb.endswith("*")) for name, *verbs in rows for verb in verbs]


def read_mat(file: epath.Path, *names: str, squeeze: bool = True) -> dict[str, Any]:
    from scipy.io import loadmat

    content = file.read_bytes()
    try:
        variables = loadmat(io.BytesIO(content), variable_names=names, squeeze_me=squeeze)
    except NotImplementedError:
        raise UserError(f"{file}: this is MATLAB's v7.3 format; save it with -v7") from None
    except Exception as error:  # SciPy has no one error for a broken file.
        raise UserError(f"{file}: not a MATLAB file that can be read ({error})") from None
    if missing := [name for name in names if name not in variables]:
        raise UserError(f"{file}: it has no variable {missing[0]!r}")
    return variables


def read_official(file: epath.Path, split: str) -> Dataset:
    variables = read_mat(file, "list_action", f"bbox_{split}")
    names = [(str(action["vname"]), str(action["nname"])) for action in np.ravel(variables["list_action"])]
    faults: list[Fault] = []
    records = [_official_record(image, file, faults) for image in np.ravel(variables[f"bbox_{split}"])]

    def training_pairs() -> Iterable[_Pair]:
        images = np.ravel(read_mat(file, "bbox_train")["bbox_train"])
        return (pair for image in images for pair in _official_record(image, file, []).pairs)

    return _build(file, _classes(names, training_pairs), records, faults)


def _official_record(image: Any, file: epath.Path, faults: list[Fault]) -> _Record:
    def corners(boxes: Any) -> list[Any]:
        return [tuple(float(box[side]) for side in ("x1", "y1", "x2", "y2")) for box in np.ravel(boxes)]

    name, pairs, present = str(image["filename"]), [], []
    for entry in np.ravel(image["hoi"]):
        present.append(hoi := int(entry["id"]) - 1)
        if not entry["invis"]:
            humans, objects = corners(entry["bboxhuman"]), corners(entry["bboxobject"])
            for human, target in np.reshape(entry["connection"], (-1, 2)).astype(int):
                if 0 < human <= len(humans) and 0 < target <= len(objects):
                    pairs.append(_Pair(hoi, humans[human - 1], objects[target - 1]))
                else:
                    faults.append(
                        Fault(str(file), name, "a connection names a box that is not there, so it is left out", False)
                    )
    return _Record(name, (int(image["size"]["width"]), int(image["size"]["height"])), pairs, present)


class _UptImage(Struct):
    boxes_h: list[Corners]
    boxes_o: list[Corners]
    hoi: list[int]


class _Upt(Struct):
    filenames: list[str]
    size: list[tuple[int, int]]
    objects: list[str]
    verbs: list[str]
    correspondence: list[tuple[int, int, int]]
    annotation: list[_UptImage]
    rare: list[int] | None = None


def read_upt(file: epath.Path, text: str) -> Dataset:
    """Classes are taken by name, so either order of the objects gives the same Dataset."""
    upt: _Upt = parse_json(text, _Upt, file)
    try:
        names = [(upt.verbs[verb], upt.objects[name].replace(" ", "_")) for _, name, verb in sorted(upt.correspondence)]
        records = [
            _Record(name, size, [_Pair(*pair) for pair in zip(image.hoi, image.boxes_h, image.boxes_o, strict=True)])
            for name, size, image in zip(upt.filenames, upt.size, upt.annotation, strict=True)
        ]
    except (IndexError, ValueError):
        raise UserError(f"{file}: its lists differ in length, or `correspondence` names an unknown id") from None
    if upt.rare is None:
        return _build(file, _classes(names, list), records, [])
    return _build(file, [HoiClass(*name, i in upt.rare) for i, name in enumerate(names)], records, [])


class _QpicBox(Struct):
    bbox: Corners
    category_id: int


class _QpicPair(Struct):
    subject_id: int
    object_id: int
    category_id: int
    hoi_category_id: int | None = None


class _QpicImage(Struct):
    file_name: str
    annotations: list[_QpicBox]
    hoi_annotation: list[_QpicPair]


def read_qpic(file: epath.Path, text: str) -> Dataset:
    images: list[_QpicImage] = parse_json(text, list[_QpicImage], file)
    classes, records, faults = official_classes(), [], []
    verb_ids = {verb: id for id, verb in enumerate(sorted({hoi.verb for hoi in classes}), 1)}
    class_of = {(verb_ids[hoi.verb], COCO_SLOTS.index(canonical(hoi.object))): i for i, hoi in enumerate(classes)}
    # The training file, which alone has `hoi_category_id`, counts pixels from 0.
    shift = any(pair.hoi_category_id is not None for image in images for pair in image.hoi_annotation)
    for image in images:
        boxes: list[Any] = [tuple(value + shift for value in box.bbox) for box in image.annotations]
        pairs = []
        for pair in image.hoi_annotation:
            if not (0 <= pair.subject_id < len(boxes) and 0 <= pair.object_id < len(boxes)):
                faults.append(
                    Fault(str(file), image.file_name, "a pair names a box that is not there, so it is left out", False)
                )
                continue
            key = (pair.category_id, image.annotations[pair.object_id].category_id)
            hoi = pair.hoi_category_id - 1 if pair.hoi_category_id else class_of.get(key)
            if hoi is None:
                faults.append(
                    Fault(
                        str(file),
                        image.file_name,
                        f"verb {key[0]} and object {key[1]} are no class, so the pair is left out",
                        False,
                    )
                )
            else:
                pairs.append(_Pair(hoi, boxes[pair.subject_id], boxes[pair.object_id]))
        records.append(_Record(image.file_name, (0, 0), pairs))
    return _build(file, classes, records, faults)


def _classes(names: list[tuple[str, str]], training_pairs: Any) -> list[HoiClass]:
    """The official classes have a published list of the rare ones. Any others are counted."""
    official = official_classes()
    if names == [(hoi.verb, hoi.object) for hoi in official]:
        return official
    counts = Counter(pair.hoi for pair in training_pairs())
    return [HoiClass(*name, counts[i] < RARE_BELOW) for i, name in enumerate(names)]


def _with_image_labels(records: list[_Record], roots: Sequence[epath.Path]) -> list[_Record]:
    """From `anno.mat`, if it is near: the classes in each photo, and the empty photos that QPIC omits."""
    file = next((root / "anno.mat" for root in roots if (root / "anno.mat").exists()), None)
    if file is None or not records:
        return records
    split = "test" if "test" in records[0].file_name else "train"
    variables = read_mat(file, f"anno_{split}", f"list_{split}")
    names = [str(name) for name in np.ravel(variables[f"list_{split}"])]
    present = dict(zip(names, np.reshape(variables[f"anno_{split}"], (-1, len(names))).T == 1, strict=True))
    by_name = {record.file_name: record for record in records}
    if not by_name.keys() <= present.keys():
        return records
    # An excerpt stays an excerpt.
    if split == "test" and len(records) > 0.95 * len(names):
        records = [by_name.get(name, _Record(name, (0, 0), [])) for name in names]
    return [record._replace(present=np.flatnonzero(present[record.file_name]).tolist()) for record in records]


def _build(file: epath.Path, classes: list[HoiClass], records: list[_Record], faults: list[Fault]) -> Dataset:
    objects, verbs = sorted({PERSON, *(hoi.object for hoi in classes)}), sorted({hoi.verb for hoi in classes})
    roles = tuple(Role(verb, "obj", tuple(hoi.object for hoi in classes if hoi.verb == verb)) for verb in verbs)
    verb_of, object_of = ([verbs.index(hoi.verb) for hoi in classes], [objects.index(hoi.object) for hoi in classes])
    here, person = file.resolve().parent, objects.index(PERSON)
    roots = [here, here.parent] if here.name == "annotations" else [here]
    folders = [root / folder for root in roots for folder in ("images", "hico_20160224_det/images")]

    def photo(record: _Record) -> Photo:
        if unknown := [
            hoi
            for hoi in (*(pair.hoi for pair in record.pairs), *(record.present or ()))
            if not 0 <= hoi < len(classes)
        ]:
            faults.append(Fault(str(file), record.file_name, f"unknown class id {unknown[0]}, counting from 0"))
            record = record._replace(pairs=[], present=[])
        rows: dict[tuple[Corners, int], int] = {}
        links = [
            (
                rows.setdefault((human, person), len(rows)),
                verb_of[hoi],
                rows.setdefault((target, object_of[hoi]), len(rows)),
            )
            for hoi, human, target in record.pairs
        ]
        pairs = np.array(links, np.int32).reshape(-1, 3)
        labelled, actions = np.zeros((2, len(rows), len(verbs)), bool)
        labelled[pairs[:, 0]] = actions[pairs[:, 0], pairs[:, 1]] = True
        name, part = record.file_name, "test2015" if "test" in record.file_name else "train2015"
        return Photo(
            name,
            name,
            *record.size,
            boxes=np.array([box for box, _ in rows], float).reshape(-1, 4) - [1, 1, 0, 0],
            labels=np.array([label for _, label in rows], np.int32),
            crowd=np.zeros(len(rows), bool),
            labelled=labelled,
            actions=actions,
            pairs=pairs,
            read=file_reader(lambda: (folder / place for folder in folders for place in (f"{part}/{name}", name))),
            known_objects=None
            if record.present is None
            else np.array(sorted({object_of[i] for i in record.present}), np.int32),
        )

    photos = [photo(record) for record in _with_image_labels(records, roots)]
    return Dataset(str(file), Vocabulary(tuple(objects), tuple(verbs), roles), photos, "hico-det", faults, classes)
