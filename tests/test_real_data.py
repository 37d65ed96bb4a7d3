"""Against the official evaluators, torchvision and transformers, on real labels, photos and weights."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import hoi_jax, slow_iou

import hoi_jax as package
from hoi_jax.config_files import load_config
from hoi_jax.data.own import write_own
from hoi_jax.data.photos import decode
from hoi_jax.evaluation import load_dataset, read_results, score
from hoi_jax.modeling.model import apply
from hoi_jax.ops.boxes import area
from hoi_jax.runs import open_run
from hoi_jax.structures import Pixels
from hoi_jax.training.splits import load_splits
from hoi_jax.vocabulary import COCO_OBJECTS, COCO_SLOTS, Vocabulary
from hoi_jax.weights.initial import initialise

pytestmark = pytest.mark.slow


def assert_scores(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01), found, wanted)


def expected(shared, name):
    return json.loads((shared / f"expected/{name}.json").read_text())


def make_detections(shared, *arguments):
    subprocess.run([sys.executable, shared / "tools/make_detections.py", *arguments], check=True)


@pytest.mark.parametrize("split", ["val_labels", "sample_val"])
def test_vcoco_equals_the_official_script(shared, tmp_path, split):
    make_detections(shared, "vcoco", root := shared / "data/v-coco", split, tmp_path / "r.pkl")
    assert hoi_jax("score", tmp_path / "r.pkl", "--data", root, "--split", split, "--json", tmp_path / "s.json") == 0
    assert_scores(json.loads((tmp_path / "s.json").read_text()), expected(shared, f"vcoco_{split}"))


def test_hico_det_equals_the_official_code_from_each_label_format(shared, tmp_path):
    root, wanted = shared / "data/hico-det", expected(shared, "hico_det_test")
    make_detections(shared, "hico", root / "instances_test2015.json", tmp_path / "results")
    official = load_dataset(root, "test")
    found = read_results(tmp_path / "results", official)
    assert_scores(score(official, found), wanted)
    assert_scores(
        score(load_dataset(shutil.copy(root / "anno_bbox.mat", tmp_path), "test"), found)["default"], wanted["default"]
    )
    upt = score(load_dataset(shutil.copy(root / "instances_test2015.json", tmp_path)), found)
    assert_scores(upt, wanted | {"known_object": None})

    def pairs(photo):
        return sorted((r, photo.labels[o], *photo.boxes[h], *photo.boxes[o]) for h, r, o in photo.pairs)

    qpic = load_dataset(shared / "data/other-formats/qpic_test_hico_excerpt.json")
    same = official.index_of(photo.file_name for photo in qpic.photos)
    assert qpic.vocabulary == official.vocabulary and len(qpic.photos) == 100
    assert [pairs(photo) for photo in qpic.photos] == [pairs(official.photos[i]) for i in same]


def test_a_real_coco_file_with_masks_and_crowds(shared):
    file = shared / "data/other-formats/coco_instances_excerpt.json"
    annotations, photos = json.loads(file.read_text())["annotations"], load_dataset(file).photos
    assert sum(len(photo.boxes) for photo in photos) == len(annotations)
    assert sum(photo.crowd.sum() for photo in photos) == sum(a["iscrowd"] for a in annotations) > 0


def test_the_sample_in_the_own_format_is_the_same_training_set(shared, tmp_path):
    root = shared / "data/v-coco"
    (tmp_path / "images").symlink_to(root / "images")
    write_own(load_dataset(root, "sample_train"), tmp_path / "sample_train.json")
    configs = (
        load_config("vcoco_frozen", [f"data.root={r}", "data.train=sample_train", "data.val=null"])
        for r in (root, tmp_path)
    )
    theirs, ours = map(load_splits, configs)
    assert theirs.train.vocabulary == ours.train.vocabulary
    for a, b in zip(theirs.train.photos, ours.train.photos, strict=True):
        np.testing.assert_allclose(a.boxes, b.boxes, atol=1e-9)
        np.testing.assert_equal(*((p.checksum, p.labels, p.labelled, p.actions, p.pairs) for p in (a, b)))


@pytest.mark.parametrize("name", ["faster_rcnn", "detr"])
def test_confident_boxes_equal_the_peers(shared, detector, hub, name):
    run = open_run(hub("facebook/detr-resnet-50") if name == "detr" else detector)

    def boxes(model, pixels):
        return (
            model.detector.queries(model.features(pixels), pixels.size) if name == "detr" else model(pixels).detections
        )

    detect = jax.jit(lambda weights, pixels: apply(run.model, weights, pixels, method=boxes))
    for file, peer in expected(shared, f"{name}_detections").items():
        image = decode((shared / "data/v-coco" / file).read_bytes())
        height, width, _ = image.shape
        canvas = image if name == "detr" else np.pad(image, ((0, -height % 32), (0, -width % 32), (0, 0)))
        found = jax.device_get(detect(run.weights, Pixels(canvas, np.float32([width, height]))))
        rows = np.flatnonzero(np.array(peer["scores"]) > 0.3)
        assert 0 < (found.valid & (found.scores > 0.301)).sum() <= len(rows)
        for row in rows:
            own = np.abs(found.boxes - peer["boxes"][row]).max(1).argmin()
            np.testing.assert_allclose(found.boxes[own], peer["boxes"][row], atol=0.1)
            assert found.scores[own] == pytest.approx(peer["scores"][row], abs=0.001)
            assert COCO_OBJECTS[found.labels[own]] == COCO_SLOTS[peer["category_ids"][row]]


def test_timms_resnet_starts_the_detector_stage(hub):
    hub("timm/resnet50.tv_in1k")
    _, weights, origin = initialise(load_config("coco_detector"), Vocabulary(COCO_OBJECTS))
    assert weights["detector/backbone/res5/block2/conv3/fixed_bias"].any() and not origin.unknown_photos


def test_the_bundled_model_on_a_real_photo_whatever_its_batch_mates(shared, hub):
    hub("facebook/detr-resnet-50")
    dataset = load_dataset(shared / "data/v-coco", "sample_val")
    surf = dataset.vocabulary.role_titles.index("surf instr")
    # Photos of one shape, in which the surfer is more than a speck.
    photos = [p for p in dataset.photos if surf in p.pairs[:, 1] and p.width > 1.4 * p.height]
    photos = sorted(photos, key=lambda p: -area(p.boxes[p.pairs[0, 0]]))[:3]
    predictor, images = package.load(), [decode(photo.read()) for photo in photos]
    predictions = predictor.predict(images)
    (alone,), together = predictor.predict(images[0]), predictions[0]
    assert [found.score for found in alone.interactions] == pytest.approx(
        [found.score for found in together.interactions], abs=1e-5
    )

    def finds_the_board(photo, prediction):
        boards = [found.object.box for found in prediction.interactions if found.verb == "surf" and found.object]
        return any(slow_iou(box, photo.boxes[target]) > 0.5 for box in boards for target in photo.pairs[:, 2])

    assert sum(map(finds_the_board, photos, predictions)) >= 2
