"""Run folders that a release wrote must open in every later one. Never regenerate these fixtures."""

import json
import shutil

import msgspec
import pytest
from fixtures.seeded_weights import seeded_image
from helpers import FIXTURES

import hoi_jax
from hoi_jax.config_files import load_config
from hoi_jax.runs import TRAINED, read_record

RELEASED = FIXTURES / "run_0.1.0"


@pytest.mark.parametrize("finished", [True, False], ids=["final weights", "checkpoint"])
def test_it_predicts_what_it_did_then(tmp_path, finished):
    folder = shutil.copytree(RELEASED, tmp_path / "run", ignore=shutil.ignore_patterns(*[TRAINED] * (not finished)))
    found = msgspec.to_builtins(hoi_jax.load(folder).predict(seeded_image(), min_score=0)[0].interactions)
    then = json.loads((RELEASED / "predicted.json").read_text())
    assert then and len(found) == len(then)
    assert [row["score"] for row in found] == pytest.approx([score for _, score in then], rel=1e-3)
    assert found[0]["verb"] == then[0][0]


def test_its_record_is_the_config_that_resumes_it():
    assert load_config(RELEASED / "run.json") == read_record(RELEASED).config
