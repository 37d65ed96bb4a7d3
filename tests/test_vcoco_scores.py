import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import NO_BOX, dataset_of, detections_of, photo, random_boxes, slow_iou

from hoi_jax import UserError
from hoi_jax.evaluation import Detections, read_results, score, write_results
from hoi_jax.evaluation.ap import average_precision
from hoi_jax.evaluation.mistakes import CAUSES, HIT, diagnose
from hoi_jax.evaluation.scores import judge, remarks

MAN, BALL, WOMAN, FAR = [10, 10, 50, 90], [60, 60, 80, 80], [100, 10, 140, 90], [150, 150, 190, 190]
KICKER = photo(1, [MAN, BALL], [0, 1], {0: ["kick"]}, [(0, 0, 1)])
NO_TARGET = photo(1, [MAN], [0], {0: ["kick"]})


def role_ap(photos, *rows, protocol="v-coco"):
    """Both scenarios, for rows of (photo, human, target, score)."""
    scores = score(
        dataset_of(*photos, protocol=protocol), detections_of(*((p, "kick obj", *rest) for p, *rest in rows))
    )
    return pytest.approx(tuple(scores[f"role_ap_scenario_{n}"]["per_class"]["kick obj"] for n in (1, 2)))


def test_ap_is_the_area_under_the_envelope():
    assert average_precision(np.array([True, False, False, True, True]), 4) == pytest.approx((1 + 0.6 + 0.6) / 4)


def test_an_iou_of_exactly_a_half_matches():
    assert role_ap([KICKER], (0, [10, 10, 50, 50], [60, 60, 70, 80], 1)) == (100, 100)
    assert role_ap([KICKER], (0, [10, 10, 50, 49.9], BALL, 1)) == (0, 0)


@pytest.mark.parametrize(
    ("box", "wanted"),
    [(NO_BOX, (100, 100)), ([0, 0, 1, 1], (100, 100)), (BALL, (0, 100)), ([np.nan, 0, 1, 1], (0, 100))],
)
def test_the_scenarios_differ_on_a_hidden_target(box, wanted):
    assert role_ap([NO_TARGET], (0, MAN, box, 1)) == wanted


def test_a_visible_target_needs_its_whole_box():
    assert role_ap([KICKER], (0, MAN, NO_BOX, 3), (0, MAN, [np.nan, *BALL[1:]], 2), (0, MAN, BALL, 1)) == (
        100 / 3,
        100 / 3,
    )


def test_a_detection_nearest_an_unlabelled_person_or_crowd_is_dropped_even_at_no_overlap():
    for crowd in ([], [0]):
        labels = photo(1, [WOMAN, MAN, BALL], [0, 0, 1], {1: ["kick"]}, [(1, 0, 2)], crowd)
        assert role_ap([labels], (0, FAR, BALL, 2), (0, MAN, BALL, 1)) == (100, 100)
    labels = photo(1, [MAN, WOMAN, BALL], [0, 0, 1], {0: ["kick"]}, [(0, 0, 2)])
    assert role_ap([labels], (0, FAR, BALL, 2), (0, MAN, BALL, 1)) == (50, 50)


def test_a_detection_in_a_photo_without_persons_is_false():
    assert role_ap([KICKER, photo(2, [], [])], (1, MAN, BALL, 2), (0, MAN, BALL, 1)) == (50, 50)


def test_ties_go_by_photo_and_then_row():
    assert role_ap([KICKER], (0, MAN, FAR, 1), (0, MAN, BALL, 1)) == (50, 50)
    assert role_ap([KICKER, photo(2, [], [])], (1, MAN, BALL, 1), (0, MAN, BALL, 1)) == (100, 100)


def test_true_boxes_are_clipped_and_slivers_are_left_out():
    beyond = photo(1, [[150, 10, 900, 90], BALL, [5, 5, 6, 50]], [0, 1, 0], {0: ["kick"], 2: ["kick"]}, [(0, 0, 1)])
    assert role_ap([beyond], (0, [150, 10, 200, 90], BALL, 1)) == (100, 100)
    sliver = photo(1, [MAN, [60, 60, 61, 80]], [0, 1], {0: ["kick"]}, [(0, 0, 1)])
    assert role_ap([sliver], (0, MAN, NO_BOX, 1)) == (100, 100)


def test_own_data_may_give_a_role_two_targets():
    both = photo(1, [MAN, BALL, FAR], [0, 1, 1], {0: ["kick"]}, [(0, 0, 1), (0, 0, 2)])
    assert role_ap([both], (0, MAN, FAR, 1), protocol="own") == (50, 50)
    assert role_ap([both], (0, MAN, FAR, 1), (0, MAN, BALL, 1), protocol="own") == (100, 100)


def test_a_class_without_detections_scores_0_and_one_without_positives_is_left_out():
    scores = score(dataset_of(KICKER), detections_of((0, "kick", MAN, NO_BOX, 1), (0, "kick obj", MAN, BALL, np.nan)))
    assert scores["agent_ap"] == {"mean": 100, "per_class": {"smile": None, "kick": 100}}
    assert scores["role_ap_scenario_1"]["mean"] == 0
    assert "no positives: smile" in remarks(scores)[0]


def slow_role_ap(photos, rows):
    claimed, hits = set(), []
    for p, human, target, _ in sorted(rows, key=lambda row: -row[3]):
        labels = photos[p]
        person = max(np.flatnonzero(labels.labels == 0), key=lambda i: slow_iou(human, labels.boxes[i]))
        if labels.labelled[person].any():
            own = [t for h, _, t in labels.pairs if h == person]
            found = (
                slow_iou(target, labels.boxes[own[0]]) >= 0.5
                if own and target is not NO_BOX
                else not own and target is NO_BOX
            )
            hits.append(
                found
                and labels.actions[person, 1]
                and slow_iou(human, labels.boxes[person]) >= 0.5
                and (p, person) not in claimed
            )
            claimed |= {(p, person)} if hits[-1] else set()
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return 100 * sum(precision[i:].max() for i in np.flatnonzero(hits)) / sum(p.actions[:, 1].sum() for p in photos)


@pytest.mark.parametrize("seed", range(5))
def test_role_ap_equals_the_loop(seed):
    rng, photos, rows = np.random.default_rng(seed), [], []
    for p in range(20):
        boxes = random_boxes(rng, 6, extent=40, smallest=20)
        deeds = {i: ["kick"] * (rng.random() < 0.7) for i in range(3) if rng.random() < 0.8}
        photos.append(
            photo(
                p, boxes, [0, 0, 0, 1, 1, 1], deeds, [(i, 0, i + 3) for i in deeds if deeds[i] and rng.random() < 0.7]
            )
        )
        for i in rng.integers(3, size=8):
            target = NO_BOX if rng.random() < 0.2 else boxes[i + 3] + rng.normal(0, 3, 4)
            rows.append((p, boxes[i] + rng.normal(0, 3, 4), target, rng.random()))
    assert role_ap(photos, *rows).expected[0] == pytest.approx(slow_role_ap(photos, rows))


def test_each_false_positive_gets_its_cause():
    third = [10, 110, 50, 190]
    labels = photo(
        1, [MAN, BALL, WOMAN, FAR, third], [0, 1, 0, 1, 0], {0: ["kick"], 2: ["kick"], 4: []}, [(0, 0, 1), (2, 0, 3)]
    )
    pairs = [(MAN, BALL), (BALL, BALL), (third, BALL), (MAN, FAR), (MAN, [70, 70, 99, 99]), (MAN, BALL)]
    found = detections_of(*((0, "kick obj", *pair, -i) for i, pair in enumerate(pairs)))
    causes = diagnose(dataset_of(labels), judge(dataset_of(labels), found))["kick obj"]
    assert causes[0] == HIT
    assert [list(CAUSES)[cause] for cause in causes[1:]] == [
        *("wrong person", "wrong verb", "another person's object", "wrong or badly placed object", "duplicate")
    ]


def test_the_official_file_has_inclusive_corners_and_a_record_for_each_extra_target(tmp_path):
    found = detections_of(
        (0, "kick", MAN, NO_BOX, 0.5), (0, "kick obj", MAN, FAR, 0.75), (0, "kick obj", MAN, BALL, 0.25)
    )
    write_results(file := tmp_path / "r.pkl", dataset_of(KICKER), found)
    first, second = pickle.loads(file.read_bytes())
    assert (first["image_id"], first["person_box"], first["kick_agent"]) == (1, [10, 10, 49, 89], 0.5)
    assert (first["kick_obj"], second["kick_obj"]) == ([150, 150, 189, 189, 0.75], [60, 60, 79, 79, 0.25])
    assert np.isnan([first["smile_agent"], second["kick_agent"]]).all()
    assert score(dataset_of(KICKER), read_results(file, dataset_of(KICKER))) == score(dataset_of(KICKER), found)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_pickle_may_hold_numpy_values(tmp_path, protocol):
    record = {
        "image_id": np.int64(1),
        "person_box": np.float32(MAN),
        "kick_agent": np.float32(1),
        "kick_obj": np.array([*BALL, 1.0]),
    }
    (file := tmp_path / "r.pkl").write_bytes(pickle.dumps([record], protocol))
    assert score(dataset_of(KICKER), read_results(file, dataset_of(KICKER)))["role_ap_scenario_1"]["mean"] == 100


class Toucher:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_pickle_that_names_anything_else_is_refused_and_not_run(tmp_path):
    (file := tmp_path / "r.pkl").write_bytes(pickle.dumps([{"image_id": Toucher(tmp_path / "touched")}]))
    with pytest.raises(UserError, match=r"names _?io\.open"):
        read_results(file, dataset_of(KICKER))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"[]", "is empty"),
        (pickle.dumps([]), "is empty"),
        (pickle.dumps({"a": 1}), "a list with a dict per person"),
        (pickle.dumps([{"image_id": 9, "person_box": MAN, "kick_agent": 1}]), "another split"),
        (pickle.dumps([{"image_id": 1, "person_box": MAN, "kick_obj": BALL}]), "'kick_obj' must be 5 numbers"),
        (pickle.dumps([{"image_id": 1, "person_box": MAN, "swim_agent": 1}]), "none of the keys"),
        (pickle.dumps([np.array([None])]), "not numbers"),
        (pickle.dumps([{"image_id": 1}])[:-5], "not a V-COCO result file"),
    ],
)
def test_a_bad_result_file_names_its_cause(tmp_path, content, message):
    (file := tmp_path / "r.pkl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_results(file, dataset_of(KICKER))


def test_the_array_api_checks_its_shapes():
    with pytest.raises(UserError, match=r"Detections\.target"):
        Detections(["kick"], [0], [0], [MAN], [[1, 2]], [1.0])


def test_box_ap_by_hand():
    # The ball's IoU is 0.8, which passes seven of COCO's ten thresholds.
    found = detections_of((0, "person", MAN, NO_BOX, 1), (0, "ball", [60, 60, 76.1, 80], NO_BOX, 1))
    assert score(dataset_of(KICKER), found)["box_ap"]["per_class"] == pytest.approx({"person": 100, "ball": 70})


def test_the_evaluators_import_no_jax():
    code = "import sys, hoi_jax.evaluation, hoi_jax.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
