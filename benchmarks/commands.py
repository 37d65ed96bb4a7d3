"""Whole commands from files to results, on small and large inputs, with a warm compilation cache.

python benchmarks/commands.py DETECTOR.safetensors
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import SHARED, VCOCO, sample

from hoi_jax.data.photos import load_photo


def run(*arguments: object) -> tuple[float, float]:
    """The seconds and peak gigabytes of a command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "hoi_jax", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def show(title: str, *arguments: object, warm_up: bool = False) -> float:
    if warm_up:
        run(*arguments)
    seconds, memory = run(*arguments)
    print(f"{title:52}{seconds:8.2f} s{memory:6.2f} GB", flush=True)
    return seconds


def write_photos(work: Path, counts: tuple[int, int]) -> None:
    photos = [photo for photo in sample().photos if (photo.width, photo.height) == (640, 480)]
    video = cv2.VideoWriter(str(work / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (640, 480))
    for count in counts:
        (work / str(count)).mkdir()
        for i, photo in enumerate(np.resize(photos, count)):
            (work / f"{count}/{i}.jpg").write_bytes(photo.read())
    for photo in np.resize(photos, counts[0]):
        video.write(load_photo(photo)[..., ::-1])
    video.release()


def main(detector: str, work: Path) -> None:
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    on_cpu = subprocess.run(probe, capture_output=True, text=True, check=True).stdout.strip() == "cpu"
    few, many = (4, 24) if on_cpu else (1000, 11_000)
    write_photos(work, (few, many))
    val, one = ("--data", VCOCO, "--split", "val_labels"), work / f"{few}/0.jpg"
    subprocess.run(
        [sys.executable, SHARED / "tools/make_detections.py", "vcoco", VCOCO, "val_labels", work / "r.pkl"], check=True
    )
    show("--help", "--help")
    show("score, val_labels", "score", work / "r.pkl", *val)
    show("report, val_labels", "report", work / "r.pkl", *val, "--out", work / "report.html")
    show("check, sample_train", "check", "--data", VCOCO, "--split", "sample_train")
    show("prepare, sample_train", "prepare", "--data", VCOCO, "--split", "sample_train", "--out", work / "prepared")
    show("predict, one photo", "predict", one, "--draw", work / "drawn", warm_up=True)
    show(
        f"predict, a video of {few} frames, drawn", "predict", work / "clip.mp4", "--draw", work / "drawn", warm_up=True
    )

    settings = [f"data.root={VCOCO}", "data.train=sample_train", "data.val=null", f"model.init={detector}"]
    settings += ["train.steps=0"] if on_cpu else ["train.steps=400"]
    run("train", "vcoco", *settings, "--out", work / "run")
    for name, model in (("bundled", ()), ("vcoco", ("--model", work / "run"))):
        run("predict", one if on_cpu else work / str(few), *model)
        short, long = (show(f"predict, {n} photos, {name}", "predict", work / str(n), *model) for n in (few, many))
        print(f"  {(many - few) / (long - short):.1f} images/s from JPEG files, once started")
    if not on_cpu:
        show(
            "eval, sample_val", "eval", "--model", work / "run", "--data", VCOCO, "--split", "sample_val", warm_up=True
        )
        log = [json.loads(line) for line in (work / "run/log.jsonl").read_text().splitlines()]
        rate, wait = (np.median([entry[key] for entry in log]) for key in ("images_per_second", "input_wait_seconds"))
        print(f"train from JPEG files: {rate:.0f} images/s, waiting {wait:.2f} s for input in 20 steps")
        print("  Most of these photos take the longer canvas, which has 1.24 times the pixels of network.py's.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
