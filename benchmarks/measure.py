"""Timers, made-up photos, and the rows that a benchmark reports."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

DATA = Path(os.environ.get("DATA", "data"))
PRECISION = os.environ.get("PRECISION", "auto")


class Row(NamedTuple):
    work: str
    ours: str
    baseline: str
    ratio: str


def seconds(work: Callable[[], object], repeats: int = 5, warm_up: int = 1) -> float:
    """The mean over the repeats."""
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.fmean(times[warm_up:])


def faster(work: str, ours: float, baseline: float, kind: str) -> Row:
    return Row(work, f"{ours:.3g} s", f"{baseline:.3g} s, {kind}", f"{baseline / ours:.3g}× as fast")


def write_photos(folder: Path, count: int, size: tuple[int, int], classes: int = 10) -> None:
    """Smooth shapes under grain, which at camera size compress about as photos do."""
    generator = np.random.default_rng(count)
    grain = generator.integers(0, 12, (*size[::-1], 3), dtype=np.uint8)
    for index in range(count):
        shapes = Image.fromarray(generator.integers(0, 243, (12, 16, 3), dtype=np.uint8))
        path = folder / f"class {index % classes}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(shapes.resize(size, Image.Resampling.BILINEAR)) + grain).save(path, quality=90)


def process(*arguments: object) -> tuple[float, float]:
    """The seconds and peak gigabytes of a new Python process."""
    # Through a small parent, since a child's peak starts at that of the process that forked it.
    watcher = (
        "import resource, subprocess, sys, time; started = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", watcher, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    if done.returncode:
        raise RuntimeError(done.stderr)
    elapsed, peak = map(float, done.stdout.split())
    return elapsed, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
