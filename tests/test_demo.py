import json
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_demo_learns_from_scratch(tmp_path):
    subprocess.run([sys.executable, "-m", "hoi_jax", "demo", "--out", tmp_path], check=True)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["role_ap_scenario_1"]["mean"] > 70
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 8
