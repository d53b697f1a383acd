"""Images a second on a CPU: our pipeline, which also reads and decodes each JPEG, beside peers on ready pixels."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import peers
from benchmarks.measure import Row, busy_process, seconds, write_photos
from protect.classifier.tower import Tower, open_backbones
from protect.encoders.facts import facts_of
from protect.encoders.hardware import usable_cores
from protect.encoders.pictures import Preprocessing
from protect.encoders.pipeline import CHUNK

BACKBONES = ("ViT-B-16-SigLIP2", "ViT-B/16")
CPU = torch.device("cpu")
TIMED_SECONDS = 3
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PEERS = {"OpenVINO": peers.in_openvino, "ONNX Runtime": peers.in_onnx_runtime}


def _chunk(backbone: str, files: list[Path]) -> np.ndarray:
    settings = {key: tuple(x) if isinstance(x, list) else x for key, x in facts_of(backbone).preprocessing.items()}
    preprocessing = Preprocessing(**settings)  # type: ignore[arg-type]
    return preprocessing.normalize([preprocessing.pixels(file) for file in files], CPU).numpy()


def _ours(backbone: str, precision: str, files: list[Path]) -> peers.Work:
    tower = Tower(open_backbones(backbone, precision, CPU))
    return lambda chunks: list(tower.batches(islice(cycle(files), chunks * CHUNK), 32, cached=False))


def _measure(runtime: str, precision: str, backbone: str, folder: str, *situations: str) -> dict[str, float]:
    """Images a second in each situation: `quiet`, `busy` or `one thread`."""
    files, cores = sorted(Path(folder).rglob("*.jpg")), usable_cores()
    if runtime == "ours":
        work = _ours(backbone, precision, files)
    else:
        work = PEERS[runtime](backbone, precision, _chunk(backbone, files))
    rounds = max(2, round(TIMED_SECONDS / seconds(lambda: work(cores), 1)))

    def rate(chunks: int) -> float:
        return chunks * CHUNK / seconds(lambda: work(chunks), 1, 0)

    rates = {"quiet": rate(rounds * cores)}
    if "busy" in situations:
        with busy_process():
            rates["busy"] = rate(rounds * cores)
    if "one thread" in situations:
        torch.set_num_threads(1)
        rates["one thread"] = rate(rounds)
    return rates


def _in_new_process(*arguments: str, variables: Mapping[str, str] | None = None) -> dict[str, float]:
    """Since the libraries choose their instructions as they load, and their threads would disturb each other."""
    command = [sys.executable, "-m", "benchmarks.runtimes", *arguments]
    return json.loads(subprocess.check_output(command, env={**os.environ, **(variables or {})}).splitlines()[-1])


def _row(work: str, ours: float, baseline: float, kind: str) -> Row:
    return Row(work, f"{ours:.1f} images/s", f"{baseline:.1f}, {kind}", f"{ours / baseline:.2f}×")


def _compare(backbone: str, folder: str) -> Iterator[Row]:
    ours = _in_new_process("ours", "int8", backbone, folder, "busy", "one thread")
    work = f"{backbone}, int8"
    busy, limited = f"{work}, beside one busy process", f"{work}, AVX2 alone"
    yield _row(work, ours["quiet"], _in_new_process("ours", "auto", backbone, folder)["quiet"], "ours in `auto`")
    yield _row(busy, ours["busy"], ours["one thread"], "ours on one quiet thread")
    for runtime, precision in (("OpenVINO", "default"), ("OpenVINO", "int8")):
        theirs = _in_new_process(runtime, precision, backbone, folder, "busy")
        yield _row(work, ours["quiet"], theirs["quiet"], f"{runtime}, {precision}")
        yield _row(busy, ours["busy"], theirs["busy"], f"{runtime}, {precision}")
    onnx = _in_new_process("ONNX Runtime", "fp32", backbone, folder)["quiet"]
    yield _row(work, ours["quiet"], onnx, "ONNX Runtime, fp32")

    ours_held, openvino_held = (
        _in_new_process(*contender, backbone, folder, variables=AVX2)["quiet"]
        for contender in (("ours", "int8"), ("OpenVINO", "fp32"))
    )
    yield _row(limited, ours_held, openvino_held, "OpenVINO, fp32")
    yield _row(limited, ours_held, onnx, "ONNX Runtime, fp32, which cannot be held to AVX2")


def runtimes() -> Iterator[Row]:
    try:
        for name in peers.LIBRARIES:
            peers.library(name)
    except ModuleNotFoundError as error:
        print(f"Skipping `runtimes`: {error}. benchmarks/peers.py says how to install it.", file=sys.stderr)
        return
    with TemporaryDirectory() as folder:
        write_photos(Path(folder), CHUNK, (320, 240))
        for backbone in BACKBONES:
            peers.convert(backbone, _chunk(backbone, sorted(Path(folder).rglob("*.jpg"))))
            yield from _compare(backbone, folder)


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
