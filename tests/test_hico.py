import json

import numpy as np
import pytest
import scipy.io
from helpers import detections_of, write_hico

from hoi_jax import UserError
from hoi_jax.data.examples import Slots
from hoi_jax.data.hico import official_classes
from hoi_jax.evaluation import load_dataset, read_results, score, write_results
from hoi_jax.evaluation.ap import average_precision
from hoi_jax.evaluation.scores import remarks

CLASSES = [("ride", "horse"), ("feed", "horse"), ("eat", "hot_dog")]
MAN, HORSE, SHIFTED = (11, 11, 50, 90), (41, 51, 120, 110), (13, 11, 52, 90)
NAMES = [f"HICO_test2015_0000000{n}.jpg" for n in (1, 3, 4)]
TEST = {
    NAMES[0]: (200, 150, [(1, [(MAN, HORSE)]), (2, [(SHIFTED, HORSE)])]),
    NAMES[1]: (200, 150, [(3, [])]),
    NAMES[2]: (200, 150, [(1, [(MAN, HORSE)])]),
}
TRAIN = {"HICO_train2015_00000001.jpg": (400, 300, [(1, [((i + 1, 1, i + 50, 90), HORSE) for i in range(161)])])}


def continuous(box):
    return [box[0] - 1, box[1] - 1, box[2], box[3]]


def ride(photo, confidence, human=MAN):
    return photo, "ride horse", continuous(human), continuous(HORSE), confidence


@pytest.fixture
def root(tmp_path):
    return write_hico(tmp_path / "hico", {"train": TRAIN, "test": TEST}, CLASSES)


def pairs_of(dataset):
    names = dataset.vocabulary
    return [
        [(names.verbs[r], names.objects[p.labels[o]], p.boxes[h].tolist(), p.boxes[o].tolist()) for h, r, o in p.pairs]
        for p in dataset.photos
    ]


def test_the_official_file_is_read_with_its_empty_image_and_its_rare_classes(root):
    dataset = load_dataset(root, "test2015")
    first = [
        (verb, "horse", continuous(human), continuous(HORSE)) for verb, human in (("ride", MAN), ("feed", SHIFTED))
    ]
    assert pairs_of(dataset) == [first, [], first[:1]]
    assert [hoi.rare for hoi in dataset.classes] == [False, True, True]


def test_161_pairs_all_get_a_slot(root):
    assert Slots.fitting(load_dataset(root, "train").photos) == (162, 161)


def test_known_object_drops_detections_in_photos_without_the_object(root):
    scores = score(load_dataset(root, "test"), detections_of(ride(1, 0.9), ride(0, 0.8), ride(2, 0.7)))
    assert scores["default"]["per_class"] == {
        "ride horse": pytest.approx(200 / 3),
        "feed horse": 0,
        "eat hot_dog": None,
    }
    assert scores["known_object"]["per_class"]["ride horse"] == scores["known_object"]["non_rare"] == 100


def test_only_a_1_in_anno_mat_makes_an_object_known(root):
    anno = np.array([[1, 0, np.nan], [-1, -1, 1], [np.nan, 1, -1]])
    scipy.io.savemat(root / "anno.mat", {"anno_test": anno, "list_test": np.array(NAMES, object)[:, None]})
    dataset = load_dataset(root, "test")
    known = [[dataset.vocabulary.objects[i] for i in photo.known_objects] for photo in dataset.photos]
    assert known == [["horse"], ["hot_dog"], ["horse"]]


def test_a_detection_whose_best_pair_is_taken_has_no_second_choice(tmp_path):
    two = {NAMES[0]: (200, 150, [(1, [(MAN, HORSE), (SHIFTED, HORSE)])])}
    dataset = load_dataset(write_hico(tmp_path, {"train": TRAIN, "test": two}, CLASSES), "test")
    assert score(dataset, detections_of(ride(0, 2), ride(0, 1)))["default"]["full"] == pytest.approx(600 / 11)
    assert score(dataset, detections_of(ride(0, 2), ride(0, 1, SHIFTED)))["default"]["full"] == 100


def test_half_an_overlap_matches(root):
    def ap(bottom):
        return score(load_dataset(root, "test"), detections_of(ride(0, 1, (11, 11, 50, bottom))))["default"]["non_rare"]

    assert (ap(50), ap(49)) == (pytest.approx(600 / 11), 0)


@pytest.mark.parametrize(("hits", "points"), [(3, 3), (6, 7), (7, 8)])
def test_the_thresholds_are_matlabs(hits, points):
    assert average_precision(np.ones(hits, bool), 10, eleven_points=True) == pytest.approx(points / 11)


@pytest.mark.parametrize("objects", [["horse", "hot_dog", "person"], ["person", "hot dog", "horse"]])
def test_upt_json_in_either_object_order(root, tmp_path, objects):
    annotation = [
        {"hoi": [id - 1 for id, pairs in entries for _ in pairs]}
        | {
            key: [pair[side] for _, pairs in entries for pair in pairs]
            for side, key in enumerate(("boxes_h", "boxes_o"))
        }
        for _, _, entries in TEST.values()
    ]
    horse = objects.index("horse")
    content = {"filenames": NAMES, "size": [[200, 150]] * 3, "objects": objects, "verbs": ["eat", "feed", "ride"]}
    content |= {"annotation": annotation, "correspondence": [[0, horse, 2], [1, horse, 1], [2, 1, 0]], "rare": [1, 2]}
    (file := tmp_path / "anything.json").write_text(json.dumps(content))
    dataset, official = load_dataset(file), load_dataset(root, "test")
    assert (pairs_of(dataset), dataset.classes) == (pairs_of(official), official.classes)
    assert "cannot be given" in remarks(score(dataset, detections_of(ride(0, 1))))[-1]


@pytest.mark.parametrize("train", [False, True])
def test_qpic_json_with_string_ids_and_an_index_out_of_range(tmp_path, train):
    boxes = [{"bbox": [v - train for v in box], "category_id": id} for box, id in ((MAN, "1"), (HORSE, "19"))]
    links = [
        {"subject_id": "0", "object_id": i, "category_id": "77"} | ({"hoi_category_id": 140} if train else {})
        for i in (1, 5)
    ]
    (file := tmp_path / "trainval_hico.json").write_text(
        json.dumps([{"file_name": NAMES[0], "annotations": boxes, "hoi_annotation": links}])
    )
    dataset = load_dataset(file.parent, "train")
    assert pairs_of(dataset) == [[("ride", "horse", continuous(MAN), continuous(HORSE))]]
    assert [fault.fatal for fault in dataset.faults] == [False]


def test_the_class_list():
    classes = official_classes()
    assert (len(classes), sum(c.rare for c in classes), len({c.verb for c in classes})) == (600, 138, 117)


@pytest.mark.parametrize("name", ["folder", "detections.mat"])
def test_result_files_are_0_based_and_numbered_in_cocos_order(root, tmp_path, name):
    dataset, found = load_dataset(root, "test"), detections_of(ride(2, 0.5), ride(1, 0.75))
    write_results(path := tmp_path / name, dataset, found)
    cells = scipy.io.loadmat(path / "detections_18.mat" if path.is_dir() else path)["all_boxes"]
    assert cells[0, 2].tolist() == [[10, 10, 49, 89, 40, 50, 119, 109, 0.5]] and cells[0, 0].size == 0
    assert score(dataset, read_results(path, dataset)) == score(dataset, found)
    with pytest.raises(UserError, match="another split"):
        read_results(path, load_dataset(root, "train"))
