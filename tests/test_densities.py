import json
import re
import runpy
import shlex
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, TINY, dataset_of, detections_of, hoi_jax, photo
from scipy import stats

import hoi_jax as package
from hoi_jax.data.scenes import make_scene
from hoi_jax.density import Density, check_density
from hoi_jax.drawing.heat_map import GRID, centre_density
from hoi_jax.evaluation.scores import judge
from hoi_jax.modeling.densities import Clusters, Gaussian, Mixture
from hoi_jax.modeling.model import apply
from hoi_jax.modeling.more_densities import Flow, StudentT
from hoi_jax.ops.boxes import encode
from hoi_jax.research.compare import resampled_ap
from hoi_jax.runs import open_run
from hoi_jax.structures import Observation, Regions

FEATURES, OFFSET = jnp.zeros((1, 2)), np.float32([0.5, -2, 0, 1])


def layer(*bias):
    return {"kernel": jnp.zeros((2, len(bias))), "bias": jnp.array(bias, float)}


def value(head, weights, method="log_density"):
    return float(head.apply({"params": weights}, FEATURES, OFFSET[None, None], method=method)[0, 0, 0])


@pytest.mark.parametrize("head", [Gaussian, Mixture, StudentT, Flow])
def test_the_shipped_heads_keep_the_contract(head):
    check_density(head)


def test_clusters_keep_the_contract_and_find_two_modes():
    check_density(Clusters, uses_features=False, clusters=1, fit_scale=True)
    fitted = Clusters(2).fit([np.float32([[-1, 0, 0, 0], [-1.2, 0, 0, 0], [3, 0, 0, 0]]), np.zeros((0, 4))])
    assert sorted(fitted["fixed_means"][0, :, 0]) == pytest.approx([-1.1, 3])


def test_a_mixture_starts_with_a_component_on_each_mode():
    start = Mixture(1).fit([np.float32([[-1, 0, 0, 0], [1, 0, 0, 0]] * 5)])["means/bias"]
    assert sorted(start.reshape(2, 4).tolist()) == [[-1, 0, 0, 0], [1, 0, 0, 0]]


def test_the_boxes_alone_do_not_tell_a_kicked_ball_from_its_decoy():
    scenes = [make_scene(number, 0)[1] for number in range(60)]
    offsets = [encode(s.boxes[[ball, ball + 1]], s.boxes[h]) for s in scenes for h, role, ball in s.pairs if role == 1]
    target, decoy = np.abs(offsets).mean(0)
    assert target == pytest.approx(decoy, abs=0.03)


def test_the_gaussians_loss_is_smooth_l1_and_its_density_is_normal():
    weights = {"mean": layer(0, 0, 0, 1)}
    assert value(Gaussian(1), weights, "loss") == 0.125 + 1.5
    assert value(Gaussian(1), weights) == pytest.approx(stats.multivariate_normal([0, 0, 0, 1], 0.09).logpdf(OFFSET))


def test_the_mixture_is_equation_5_with_a_floor_on_sigma():
    weights = {
        "weights": layer(0, np.log(3)),
        "means": layer(*[0] * 4, *[1] * 4),
        "scales": layer(*[-99] * 4, *[0] * 4),
    }
    wanted = stats.norm(0, 0.3).pdf(OFFSET).prod() / 4 + stats.norm(1, 0.3 + np.log(2)).pdf(OFFSET).prod() * 3 / 4
    assert value(Mixture(1), weights) == pytest.approx(np.log(wanted))


def test_student_t_equals_scipys():
    wanted = stats.multivariate_t(np.ones(4), (0.1 + np.log(2)) ** 2 * np.eye(4), df=3).logpdf(OFFSET)
    assert value(StudentT(1), {"mean": layer(1, 1, 1, 1), "scale": layer(0, 0, 0, 0)}) == pytest.approx(wanted)


FLAWS = {
    "persons, boxes, roles": lambda error: -(error**2),
    "mixes persons or boxes": lambda error: nn.log_softmax(-(error**2).sum(-1), 1),
    "under jit": lambda error: -(error**2).sum(-1) if error.sum() > 0 else error.sum(-1),
    "not finite": lambda error: jnp.log(jnp.exp(-(error**2).sum(-1))),
    "does not learn": lambda error: -(error**2).sum(-1) / 200 - 2 * jnp.log(200 * jnp.pi),
    "integrate to 1": lambda error: -(error**2).sum(-1) / 2,
}


@pytest.mark.parametrize(("message", "flaw"), FLAWS.items(), ids=FLAWS)
def test_the_contract_catches_each_flaw(message, flaw):
    class Flawed(Density):
        @nn.compact
        def log_density(self, features, offsets):
            error = offsets[:, :, None] - nn.Dense(4 * self.roles)(features).reshape(len(features), 1, -1, 4)
            return flaw(error) if not self.is_initializing() else error

    with pytest.raises(AssertionError, match=message):
        check_density(Flawed)


def test_a_resample_scores_as_the_photos_repeated_would():
    man, ball = [10, 10, 50, 90], [60, 60, 80, 80]
    dataset = dataset_of(*(photo(n, [man, ball], [0, 1], {0: ["kick"]}, [(0, 0, 1)]) for n in range(2)))
    judgement = judge(dataset, detections_of((0, "kick obj", man, man, 2), (1, "kick obj", man, ball, 1)))
    assert resampled_ap(judgement, np.array([[1, 1], [0, 2], [2, 0], [1, 3]])) == pytest.approx(
        [25, 100, 0, 100 * 9 / 16]
    )


def test_the_heat_map_peaks_at_the_predicted_mean(run):
    run = open_run(run)
    mean = np.tile(np.float32([1.25, -0.25, 0, 0]), 5)
    weights = run.weights | {"human/density/mean/bias": mean}
    person = Regions(
        jnp.array([[8.5, 20.5, 16.5, 36.5]]),
        jnp.ones(1),
        jnp.zeros(1, int),
        jnp.ones(1, bool),
        None,
        jnp.zeros((1, 2, 2, 8)),
    )
    heat = apply(
        run.model, weights, Observation(person, jnp.full(2, float(GRID))), jnp.array(0), 2, method=centre_density
    )
    assert np.unravel_index(heat.argmax(), heat.shape) == (24, 22)


def test_the_tutorial_goes_from_an_empty_file_to_a_row_in_the_table(run, scenes, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/density-heads.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path("test_laplace.py")["test_contract"]()

    command = shlex.split(re.search(r"^hoi-jax (compare .*laplace.*)$", page.replace("\\\n", ""), re.MULTILINE)[1])
    assert (
        hoi_jax(*command, "--base", TINY, "--seeds", 2, "--true-boxes", f"data.root={scenes}", f"model.init={run}") == 0
    )
    assert re.search(r"^laplace +[\d.]+ ± [\d.]+ +[-+][\d.]+ \[", capsys.readouterr().out, re.MULTILINE)
    first, second = json.loads((tmp_path / "runs/heads/comparison_true_boxes.json").read_text())
    assert first["interval"] == [0, 0] and second["interval"][0] <= second["difference"] <= second["interval"][1]
    assert np.isfinite(second["log_likelihood"]) and second["log_likelihood"] != first["log_likelihood"]

    # The run has its own copy of the head, which runs only on request.
    moved = shutil.move(tmp_path / "runs/heads/laplace/seed0", tmp_path / "moved")
    (tmp_path / "laplace.py").unlink()
    with open(moved / "density.py", "a") as file:
        file.write("\nopen('ran', 'w').close()\n")
    assert "--trust-code" in hoi_jax("predict", scenes / "images", "--model", moved)
    assert not (tmp_path / "ran").exists()
    assert package.load(moved, trust_code=True).predict(make_scene(0, 9)[0], 0)[0].interactions
    assert (
        hoi_jax("heatmap", scenes / "images/scene_1_00000.jpg", "--model", moved, "--draw", "out", "--trust-code") == 0
    )
    assert (tmp_path / "ran").exists() and len(list((tmp_path / "out").glob("*.jpg"))) == 3
