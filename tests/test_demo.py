import json

import pytest
from helpers import hoi_jax


@pytest.mark.slow
def test_the_demo_learns_from_scratch(tmp_path):
    assert hoi_jax("demo", "--out", tmp_path) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["role_ap_scenario_1"]["mean"] > 70
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 8
