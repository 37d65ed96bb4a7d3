"""Reading and writing whole files, on a disk or in a bucket."""

import hashlib
import os
import uuid
from pathlib import Path
from typing import Any

import msgspec
from etils import epath

from hoi_jax.errors import UserError

AnyPath = str | os.PathLike[str]


def is_remote(path: AnyPath) -> bool:
    return "://" in os.fspath(path)


def cache_folder() -> Path:
    """Where pooled features and compiled programs are kept between runs."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HOI_JAX_CACHE") or home / "hoi-jax")


def digest(*parts: Any) -> str:
    """A fingerprint of some buffers."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
        state.update(b"|")
    return state.hexdigest()[:32]


def read_text(path: AnyPath) -> str:
    try:
        return epath.Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse_json(text: str | bytes, shape: Any, source: object) -> Any:
    """Parse and validate JSON. Numbers may be written as strings."""
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except msgspec.DecodeError as error:
        raise UserError(f"{source}: {error if text.strip() else 'the file is empty'}") from None


def read_json(path: AnyPath, shape: Any) -> Any:
    return parse_json(read_text(path), shape, path)


def write_atomically(path: AnyPath, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    target = epath.Path(path)
    if is_remote(target):  # An object appears in a bucket only when it is whole.
        target.write_bytes(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: AnyPath, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")
