"""Finding a split's label file, and recognising its format by its content."""

import re

import msgspec
from etils import epath

from hoi_jax.data import hico
from hoi_jax.data.dataset import Dataset, raise_fatal
from hoi_jax.data.own import read_own
from hoi_jax.data.prepared import INDEX_SUFFIX, read_prepared
from hoi_jax.data.vcoco import read_vcoco
from hoi_jax.errors import UserError, choices
from hoi_jax.files import AnyPath, parse_json, read_text

_LABEL_FILES = (
    ("", f"(.+){re.escape(INDEX_SUFFIX)}"),
    ("data/vcoco", r"vcoco_(.+)\.json"),
    *((folder, r"(?:instances_)?(.+?)(?:2015|_hico)?\.json") for folder in ("", "annotations")),
    ("coco/annotations", r"instances_(.+)\.json"),
)
_HICO_SPLITS = {"train2015": "train", "test2015": "test"}


def list_splits(path: AnyPath) -> dict[str, epath.Path]:
    """The label file of each split of a data set's folder, or of the one file given."""
    root = epath.Path(path).expanduser()
    if not root.exists():
        raise UserError(f"{path}: no such folder or file")
    official = root if root.suffix == ".mat" else root / "anno_bbox.mat"
    splits = dict.fromkeys(("train", "test"), official) if official.exists() else {}
    if not root.is_dir():
        return splits or {_split_name(root.name): root}
    for folder, pattern in _LABEL_FILES:
        for file in sorted((root / folder).iterdir()) if (root / folder).is_dir() else ():
            if not file.name.startswith(".") and (name := re.fullmatch(pattern, file.name, re.IGNORECASE)):
                splits.setdefault("train" if file.name == "trainval_hico.json" else name[1], file)
    if not splits:
        raise UserError(f"{path}: no label files here; docs/data.md shows the layouts that are read")
    return splits


def read_dataset(path: AnyPath, split: str | None = None) -> Dataset:
    """Read a split, with whatever faults it has listed in `faults`. A label file needs no split name."""
    splits = list_splits(path)
    if len(splits) == 1 and (split is None or not epath.Path(path).is_dir()):
        split = next(iter(splits))
    if split is None:
        raise UserError(f"{path}: name a split; {choices('', splits)}")
    name = split if split in splits else _HICO_SPLITS.get(split, split)
    if name not in splits:
        raise UserError(f"{path}: there is no split {split!r}; {choices(split, splits)}")
    dataset = _read(splits[name], name)
    if not dataset.photos:
        raise_fatal(dataset.faults)
        raise UserError(f"{splits[name]}: the split {name!r} has no photos")
    return dataset


def load_dataset(path: AnyPath, split: str | None = None) -> Dataset:
    """Read a split of V-COCO, HICO-DET, COCO, your own data or prepared data. Faulty labels are an error."""
    dataset = read_dataset(path, split)
    raise_fatal(dataset.faults)
    return dataset


def _split_name(file_name: str) -> str:
    names = (re.fullmatch(pattern, file_name) for _, pattern in _LABEL_FILES)
    return next((name[1] for name in names if name), file_name)


def _read(file: epath.Path, split: str) -> Dataset:
    if file.name.endswith(INDEX_SUFFIX):
        return read_prepared(file)
    if file.suffix == ".mat":
        return hico.read_official(file, split)
    text = read_text(file)
    outline = parse_json(text, dict[str, msgspec.Raw] | list[dict[str, msgspec.Raw]], file)
    keys = outline[0] if isinstance(outline, list) and outline else outline
    if "action_name" in keys:
        return read_vcoco(file, text)
    if "hoi_annotation" in keys:
        return hico.read_qpic(file, text)
    if "correspondence" in keys:
        return hico.read_upt(file, text)
    if "images" in keys:
        return read_own(file, text)
    raise UserError(f"{file}: not V-COCO, HICO-DET or COCO-style labels; docs/data.md shows the formats")
