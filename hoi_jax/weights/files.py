"""Getting a checkpoint's arrays from a file, a folder or the model hub, without running any of it."""

import pickle
import re
from pathlib import Path

import numpy as np
from etils import epath
from safetensors import SafetensorError
from safetensors.numpy import load, load_file

from hoi_jax.errors import UserError
from hoi_jax.files import AnyPath, cache_folder, is_remote

FILE_NAME = "model.safetensors"
_TORCH_SUFFIXES = (".pth", ".pt", ".bin")


def read_safetensors(path: AnyPath) -> dict[str, np.ndarray]:
    try:
        return load(epath.Path(path).read_bytes()) if is_remote(path) else load_file(str(path))
    except (SafetensorError, TypeError) as error:
        raise UserError(f"{path}: not a safetensors file that can be read ({error})") from None


def read_checkpoint(source: str) -> dict[str, np.ndarray]:
    path = locate(source)
    return _read_torch(path) if path.suffix in _TORCH_SUFFIXES else read_safetensors(path)


def locate(source: str) -> epath.Path:
    path = epath.Path(source).expanduser()
    if path.exists():
        if path.is_dir() and not (path / FILE_NAME).exists():
            raise UserError(f"{source}: neither a run folder nor a folder with {FILE_NAME}")
        return path / FILE_NAME if path.is_dir() else path
    if path.suffix in (".safetensors", *_TORCH_SUFFIXES) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UserError(f"{source}: no such weights file or run folder")
    by_hand = cache_folder() / "models" / source / FILE_NAME
    return epath.Path(by_hand if by_hand.exists() else _download(source, by_hand))


def _download(name: str, by_hand: Path) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, FILE_NAME), str):
        return cached
    try:
        return hf_hub_download(name, FILE_NAME)
    except Exception as error:  # The hub passes on the errors of whichever HTTP library it uses.
        raise UserError(
            f"{name}: no such file or folder, and the model hub did not supply it ({type(error).__name__}). "
            f"If it is a hub model, download https://huggingface.co/{name}/resolve/main/{FILE_NAME} "
            f"and save it as {by_hand}"
        ) from None


def _read_torch(path: epath.Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise UserError(f"{path}: reading a PyTorch file needs PyTorch; run `pip install torch`") from None
    try:
        with path.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
        raise UserError(f"{path}: not a PyTorch file of plain tensors; save the model's state_dict() alone") from None
    for wrapper in ("model", "state_dict"):
        state = state.get(wrapper, state)
    return {
        name.removeprefix("module."): value.float().numpy() for name, value in state.items() if torch.is_tensor(value)
    }
