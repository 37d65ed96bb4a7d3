"""Configs as users write them: YAML files that build on one another, and `key=value` overrides."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from hoi_jax.config import Config
from hoi_jax.console import note
from hoi_jax.errors import UserError, choices
from hoi_jax.files import read_text

Settings = dict[str, Any]
"""Values by dotted key."""

_PACKAGE = Path(__file__).parent
# A wheel has the configs inside the package, and a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_HEADS = ("model.density", "model.interaction")
_TEXT_KEYS = ("data.root", "data.train", "data.val", "data.detections", "model.init")


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a config file or a shipped config, with those that it builds on, and apply the overrides."""
    config = Config()
    # `a+b` is a with b's settings over it. A base that they share is applied once, first.
    for source, settings in dict(_layers(str(name), Path(), ())).items():
        config = _apply(config, settings, source)
    return override(config, overrides)


def override(config: Config, overrides: Sequence[str]) -> Config:
    settings: Settings = {}
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"{text!r} is not of the form key=value")
        parsed = _parse_yaml(value, text)
        if key in _TEXT_KEYS and not isinstance(parsed, list | str | None):
            parsed = value  # A split may be called 2017.
        settings |= _flatten({key: parsed})
    return _apply(config, settings, "the command line")


def settings_of(config: Config) -> Settings:
    return _flatten(msgspec.to_builtins(config))


def _layers(name: str, beside: Path, children: tuple[Path, ...]) -> Iterator[tuple[Path, Settings]]:
    candidates = [path.resolve() for path in (beside / name, SHIPPED / f"{name}.yaml") if path.is_file()]
    if not candidates and "+" in name:
        for part in name.split("+"):
            yield from _layers(part, beside, children)
        return
    if not candidates:
        raise UserError(f"{name}: no such config file or shipped config; {choices(name, shipped_configs())}")
    path = candidates[0]
    if path in children:
        raise UserError(f"{path}: its `base` leads back to itself")
    tree = _parse_yaml(read_text(path), path)
    if not isinstance(tree, dict):
        raise UserError(f"{path}: a config is a YAML mapping, such as `base: vcoco`")
    if {"format", "config"} <= tree.keys():  # A run's record, which holds its whole config.
        yield path, _flatten(tree["config"])
        return
    if base := tree.pop("base", None):
        yield from _layers(str(base), path.parent, (*children, path))
    settings = _flatten(tree)
    file, colon, head = str(settings.get("model.density.name")).rpartition(":")
    if colon and (path.parent / file).is_file():
        settings["model.density.name"] = f"{path.parent / file}:{head}"
    yield path, settings


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where PyYAML would keep the last and drop the rest."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


def _parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: {error}") from None


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            settings |= _flatten(value, f"{key}.")
        else:
            settings[f"{key}.name" if key in _HEADS else key] = value
    return settings


def _apply(config: Config, settings: Settings, source: object) -> Config:
    tree = msgspec.to_builtins(config)
    for head in _HEADS:  # Another head does not inherit this one's options.
        section = tree["model"][head.removeprefix("model.")]
        if settings.get(f"{head}.name", section["name"]) != section["name"]:
            section["options"] = {}
    for key, value in settings.items():
        *parents, last = key.split(".")
        section = tree
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if not isinstance(section, dict) or not (last in section or parents[-1:] == ["options"]):
            raise UserError(f"{source}: unknown key {key!r}; {choices(key, settings_of(config))}")
        section[last] = value
    try:
        changed = msgspec.convert(tree, Config, strict=False)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        raise UserError(f"{source}: {key.rstrip('`')}: {cause}") from None
    return _scale_to_batch(config, changed, settings)


def _scale_to_batch(before: Config, after: Config, settings: Settings) -> Config:
    """A batch k times as large takes 1/k of the steps at k times the rate (√k unless by SGD), unless they are set."""
    factor = after.train.batch_size / before.train.batch_size
    scaled: Settings = {
        "steps": round(after.train.steps / factor),
        "learning_rate": after.train.learning_rate * factor ** (1 if after.train.optimizer == "sgd" else 0.5),
    }
    scaled = {name: value for name, value in scaled.items() if f"train.{name}" not in settings}
    if factor <= 1 or not scaled:
        return after
    note(f"For the larger batch: {', '.join(f'train.{name}={value:g}' for name, value in scaled.items())}")
    return msgspec.structs.replace(after, train=msgspec.structs.replace(after.train, **scaled))
