import msgspec
import pytest
from helpers import ROOT, TINY, hoi_jax

from hoi_jax.config import Config
from hoi_jax.config_files import load_config, settings_of, shipped_configs
from hoi_jax.training.train import validate


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_is_valid_and_in_the_manual(name):
    validate(load_config(name))
    assert f"`{name}`" in (ROOT / "docs/configs.md").read_text()


def test_every_key_is_in_the_manual():
    manual = (ROOT / "docs/configs.md").read_text()
    assert [key for key in settings_of(Config()) if f"`{key.rpartition('.')[2]}`" not in manual] == []


def test_joined_configs_apply_their_shared_base_once():
    config = load_config("vcoco_frozen+vcoco_mdn2")
    assert (config.train.freeze, config.model.density.options) == (("detector",), {"components": 2})


def test_a_runs_record_is_a_config_that_names_the_same_density_file(tmp_path):
    config = load_config("vcoco_plus", ["model.density=density.py:Mine"])
    (tmp_path / "density.py").touch()
    (tmp_path / "run.json").write_bytes(msgspec.json.encode({"format": 1, "config": config}))
    assert load_config(tmp_path / "run.json") == config


def test_another_head_does_not_inherit_options():
    assert load_config("vcoco_mdn2", ["model.density=flow"]).model.density.options == {}


def test_a_file_saved_on_windows_with_an_exponent(tmp_path):
    (file := tmp_path / "mine.yaml").write_bytes(
        "base: vcoco\r\ntrain:\r\n  learning_rate: 1e-2\r\n".encode("utf-8-sig")
    )
    assert load_config(file, ["data.val=2017"]).train.learning_rate == 0.01


@pytest.mark.parametrize(
    ("overrides", "steps", "rate"),
    [
        (["train.batch_size=64"], 3250, 0.004),
        (["train.batch_size=64", "train.steps=9"], 9, 0.004),
        (["train.batch_size=2"], 13000, 0.001),
    ],
)
def test_a_larger_batch_scales_what_is_not_set(overrides, steps, rate):
    train = load_config("vcoco", overrides).train
    assert (train.steps, train.learning_rate) == (steps, rate)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "unknown key 'train.stepz'; did you mean 'train.steps'?"),
        ("train.steps=many", "train.steps: Expected `int`"),
        ("train.steps=-1", "train.steps: Expected `int` >= 0"),
        ("train.steps", "not of the form key=value"),
        ("data.root=nowhere", "nowhere: no such folder"),
        ("data.train=trian", "no split 'trian'; did you mean 'train'?"),
        ("train.batch_size=3", "3 does not divide among 4 devices"),
        ("model.density=gausian", "did you mean 'gaussian'?"),
        ("model.density.options.x=1", "gaussian has no option 'x'"),
        ("model.init=lost.safetensors", "lost.safetensors: no such weights file"),
        ("train.freeze=[detector]", "would be frozen at random weights"),
        ("train.freeze=[humans]", "no part 'humans'; did you mean 'human'?"),
    ],
)
def test_a_mistake_gives_one_clear_message(scenes, tmp_path, override, message):
    printed = hoi_jax("train", TINY, f"data.root={scenes}", override, "--out", tmp_path)
    assert message in printed and "\n" not in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\ntrain: {flip: no}", "line 2: 'train' is given twice"),
        ("base: mine.yaml", "back to itself"),
        ("", "mapping"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    (file := tmp_path / "mine.yaml").write_text(text)
    assert message in hoi_jax("train", file, "--out", tmp_path / "run")
