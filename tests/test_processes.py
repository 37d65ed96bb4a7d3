"""Real processes: two hosts on loopback, kills and a full disk."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from helpers import TINY

from hoi_jax.evaluation.scores import means
from hoi_jax.runs import open_run, read_log

pytestmark = pytest.mark.slow


def start(*arguments, devices=1, **environment):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | environment
    command = [sys.executable, "-m", "hoi_jax", *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(*processes, status=0):
    try:
        printed = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), printed
    return printed


def two_hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    return [start(*arguments, devices=2, JAX_PROCESS_ID=str(n), **cluster) for n in range(2)]


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.kill() or process.communicate()[0]
        time.sleep(0.001)


def assert_same_weights(first, second, tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=0),
        open_run(first).weights,
        open_run(second).weights,
    )


def test_two_hosts_train_and_evaluate_as_one(scenes, tmp_path):
    training = (
        "train",
        TINY,
        f"data.root={scenes}",
        "train.steps=3",
        "train.optimizer=sgd",
        "inference.sigma=null",
        "--out",
    )
    finish(start(*training, tmp_path / "one"))
    printed = finish(*two_hosts(*training, tmp_path / "two"))
    assert ["agent AP" in text for text in printed] == [True, False]
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
    one, two = (read_log(tmp_path / name) for name in ("one", "two"))
    assert [entry.get("loss", 0) for entry in two] == pytest.approx([entry.get("loss", 0) for entry in one], rel=1e-4)

    def evaluation(name):
        options = ("--true-boxes", "--json", tmp_path / f"{name}.json", "--export", tmp_path / f"{name}.pkl")
        return "eval", "--model", tmp_path / name, "--data", scenes / "train.json", *options

    finish(start(*evaluation("one")), *two_hosts(*evaluation("two")))
    one, two = (means(json.loads((tmp_path / f"{name}.json").read_text())) for name in ("one", "two"))
    assert two == pytest.approx(one, abs=0.01) and min(one.values()) > 1
    assert (tmp_path / "one.pkl").stat().st_size == (tmp_path / "two.pkl").stat().st_size


def test_sigterm_to_one_host_stops_both_and_one_host_resumes(run, scenes, tmp_path):
    training = ("train", TINY, f"data.root={scenes}", f"model.init={run}", "train.freeze=[detector]", "data.val=null")
    training += ("train.steps=600", "train.optimizer=sgd", "train.learning_rate=0.0001", "--out")
    hosts = two_hosts(*training, tmp_path / "broken")
    wait_for(lambda: len(read_log(tmp_path / "broken")) > 3, hosts[1])
    hosts[1].send_signal(signal.SIGTERM)
    assert all("Stopped and saved" in text for text in finish(*hosts, status=75))
    printed = finish(start(*training, tmp_path / "broken"), start(*training, tmp_path / "whole"))
    assert "Resuming from step" in printed[0]
    assert_same_weights(tmp_path / "broken", tmp_path / "whole", 1e-4)


def test_twenty_kills_end_in_the_same_weights(scenes, tmp_path):
    training = (
        "train",
        TINY,
        f"data.root={scenes}",
        "data.val=null",
        "train.steps=400",
        "train.checkpoint_every=5",
        "--out",
    )
    broken, rng, during_a_save = tmp_path / "broken", random.Random(0), 0
    finish(start(*training, tmp_path / "whole", "train.checkpoint_every=1000"))

    def saving():
        return any((broken / "checkpoints").glob("*tmp*"))

    for kill in range(20):
        process, began = start(*training, broken), time.time()
        if kill % 4 == 0:  # At any moment of starting up.
            time.sleep(rng.uniform(0.5, 4))
        else:
            wait_for(lambda: any(entry["time"] > began + 0.1 for entry in read_log(broken)), process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.5))
            if kill % 4 == 1:
                wait_for(saving, process)
        process.kill()
        finish(process, status=-signal.SIGKILL)
        during_a_save += kill % 4 > 0 and saving()
    assert "Resuming from step" in finish(start(*training, broken, "train.checkpoint_every=1000"))[0]
    assert during_a_save >= 3
    assert_same_weights(broken, tmp_path / "whole", 0)
    assert [entry["step"] for entry in read_log(broken)] == list(range(1, 401))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files, which needs Linux")
def test_a_disk_that_takes_no_more_stops_the_run_and_keeps_the_last_checkpoint(scenes, tmp_path):
    settings = ("data.val=null", "train.steps=100000", "train.checkpoint_every=5", "train.log_every=100000")
    process = start("train", TINY, f"data.root={scenes}", *settings, "--out", tmp_path)
    wait_for((tmp_path / "checkpoints/5").exists, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    (printed,) = finish(process, status=1)
    assert "a checkpoint could not be written" in printed and "is kept" in printed and "Traceback" not in printed
    assert all(np.isfinite(value).all() for value in open_run(tmp_path).weights.values())
