import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from hoi_jax import cli
from hoi_jax.config_files import load_config
from hoi_jax.data.dataset import Dataset, Photo
from hoi_jax.data.formats import load_dataset
from hoi_jax.evaluation.detections import from_rows
from hoi_jax.vocabulary import Role, Vocabulary

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
SHARED = Path(os.environ.get("HOI_JAX_SHARED", ROOT.parent / "shared")).resolve()
TINY = FIXTURES / "tiny.yaml"
NO_BOX = [float("nan")] * 4


def tiny(root, *overrides, name=None):
    """A shipped config, or the paper's, at the smallest size."""
    return load_config(f"{name}+{TINY}" if name else TINY, [f"data.root={root}", *overrides])


def frozen(root, run, *overrides, name=None):
    return tiny(root, f"model.init={run}", "train.freeze=[detector]", *overrides, name=name)


def hoi_jax(*arguments):
    """Run a command in this process, and return its exit status or its error message."""
    with pytest.raises(SystemExit) as stop:
        cli.main([str(argument) for argument in arguments])
    return stop.value.code or 0


def slow_iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def random_boxes(rng, count, extent=100, smallest=4, largest=40):
    corner = rng.uniform(0, extent, (count, 2))
    return np.hstack([corner, corner + rng.uniform(smallest, largest, (count, 2))]).astype(np.float32)


VOCABULARY = Vocabulary(("person", "ball"), ("smile", "kick"), (Role("kick", "obj"),))


def photo(id, boxes, labels, deeds=None, pairs=(), crowd=()):
    """`deeds` maps each labelled person's row to their verbs."""
    labelled, actions = np.zeros((2, len(boxes), 2), bool)
    for row, verbs in (deeds or {}).items():
        labelled[row], actions[row] = True, [verb in verbs for verb in VOCABULARY.verbs]
    arrays = (np.array(boxes, float).reshape(-1, 4), np.array(labels, np.int32), np.isin(range(len(boxes)), crowd))
    return Photo(id, f"{id}.jpg", 200, 200, *arrays, labelled, actions, np.array(pairs, np.int32).reshape(-1, 3))


def dataset_of(*photos, protocol="v-coco"):
    return Dataset("labels.json", VOCABULARY, photos, protocol)


def detections_of(*rows):
    return from_rows(rows)


def edit_json(source, target, change):
    content = json.loads(Path(source).read_text())
    change(content)
    Path(target).write_text(json.dumps(content))
    return target


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_hico(root, splits, classes):
    """HICO-DET's official layout. A split maps file names to (width, height, entries), an entry being a class
    id from 1 and its pairs of 1-based corners, with none if it is invisible."""

    def structs(fields, rows):
        return np.array([rows], [(field, object) for field in fields]) if rows else np.zeros((0, 0))

    def boxes(corners):
        return structs(("x1", "x2", "y1", "y2"), [(x1, x2, y1, y2) for x1, y1, x2, y2 in corners])

    def entry(id, pairs):
        links = np.array([[i + 1, i + 1] for i in range(len(pairs))], np.uint8)
        return id, boxes([h for h, _ in pairs]), boxes([o for _, o in pairs]), links, np.uint8(not pairs)

    def image(name, width, height, entries):
        fields = ("id", "bboxhuman", "bboxobject", "connection", "invis")
        return (
            name,
            structs(("width", "height", "depth"), [(width, height, 3)]),
            structs(fields, [entry(*e) for e in entries]),
        )

    content = {"list_action": structs(("nname", "vname"), [(name, verb) for verb, name in classes]).T}
    for split, images in splits.items():
        content[f"bbox_{split}"] = structs(("filename", "size", "hoi"), [image(k, *v) for k, v in images.items()])
    root.mkdir(exist_ok=True)
    scipy.io.savemat(root / "anno_bbox.mat", content)
    return root


def scenes_as_hico(scenes, root):
    classes = [
        ("throw", "sports_ball"),
        ("kick", "sports_ball"),
        ("hit", "tennis_racket"),
        ("hit", "sports_ball"),
        ("fly", "kite"),
    ]
    splits = {}
    for ours, split in (("train", "train"), ("val", "test")):
        (folder := root / "images" / f"{split}2015").mkdir(parents=True)
        splits[split] = {}
        for number, scene in enumerate(load_dataset(scenes, ours).photos):
            name = f"HICO_{split}2015_{2 * number + 1:08d}.jpg"
            (folder / name).write_bytes(scene.read())
            corners = (scene.boxes.round() + np.array([1, 1, 0, 0])).astype(np.uint16)
            entries = [(role + 1, [(corners[human], corners[target])]) for human, role, target in scene.pairs]
            splits[split][name] = (scene.width, scene.height, entries or [(1, [])])
    return write_hico(root, splits, classes)
