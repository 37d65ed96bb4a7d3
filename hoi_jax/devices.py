"""The devices and hosts at hand, and how data reaches them."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hoi_jax.errors import UserError
from hoi_jax.files import cache_folder

AXIS = "data"
GATHER_BYTES = 1 << 26
T = TypeVar("T")


@functools.cache
def join_cluster() -> None:
    """Connect to the other hosts, if the environment says that there are any. Call it before using jax."""
    env = os.environ
    if jax.distributed.is_initialized():
        return
    if "JAX_NUM_PROCESSES" in env:
        if missing := [name for name in ("JAX_COORDINATOR_ADDRESS", "JAX_PROCESS_ID") if name not in env]:
            raise UserError(f"JAX_NUM_PROCESSES is set, so {' and '.join(missing)} must be set too")
        jax.distributed.initialize(
            env["JAX_COORDINATOR_ADDRESS"],
            int(env["JAX_NUM_PROCESSES"]),
            int(env["JAX_PROCESS_ID"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=env.get("JAX_COORDINATOR_BIND_ADDRESS", env["JAX_COORDINATOR_ADDRESS"]),
        )
        return
    tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("OMPI_COMM_WORLD_SIZE") or 1)
    if tasks > 1 or (importlib.util.find_spec("libtpu") and "tpu" in (env.get("JAX_PLATFORMS") or "tpu")):
        jax.distributed.initialize()


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def is_chief() -> bool:
    return jax.process_index() == 0


def own_share(count: int) -> range:
    return range(jax.process_index(), count, jax.process_count())


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """One data axis, on which each host's devices stand together."""
    ordered = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(ordered), (AXIS,), axis_types=(AxisType.Auto,))


def replicate(tree: T, mesh: Mesh) -> T:
    """Put a copy on every device of the mesh. Every host must hold the same values."""
    sharding = NamedSharding(mesh, P())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree)


def shard(tree: T, mesh: Mesh) -> T:
    """Spread this host's rows of a batch over its devices."""
    sharding = NamedSharding(mesh, P(AXIS))
    if not mesh.is_multi_process:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def gather(payload: bytes, everywhere: bool = False) -> list[bytes]:
    """Every host's bytes, on the first host. They travel in pieces, so the others' memory stays bounded."""
    hosts = jax.process_count()
    if hosts == 1:
        return [payload]
    piece = GATHER_BYTES // hosts
    lengths = [
        int(n) * piece + int(rest)
        for n, rest in multihost_utils.process_allgather(np.array(divmod(len(payload), piece)))
    ]
    received = [bytearray() for _ in lengths] if everywhere or is_chief() else []
    for start in range(0, max(lengths), piece):
        width = min(piece, max(lengths) - start)
        pieces = multihost_utils.process_allgather(np.frombuffer(payload[start : start + width].ljust(width), np.uint8))
        for host, whole in enumerate(received):
            whole += pieces[host, : max(0, lengths[host] - start)].tobytes()
    return [bytes(whole) for whole in received]


def on_chief(compute: Callable[[], T], shape: Any = Any) -> T:
    """Run on the first host alone. Every host gets the result, or the user's error."""
    if jax.process_count() == 1:
        return compute()
    outcome: tuple[T | None, str | None] = (None, None)
    if is_chief():
        try:
            outcome = (compute(), None)
        except (UserError, OSError) as error:
            outcome = (None, str(error))
    value, message = msgspec.json.decode(gather(msgspec.json.encode(outcome), everywhere=True)[0])
    if message is not None:
        raise UserError(message)
    return msgspec.convert(value, shape)
