"""OpenVINO and ONNX Runtime on open_clip's image towers, with a stream for each core and no telemetry.

They are no dependency: `pip install --target FOLDER openvino nncf onnxruntime onnx`, and name it in PEERS.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from protect.atomic import appearing
from protect.encoders.cache import cache_folder
from protect.encoders.facts import facts_of
from protect.encoders.hardware import usable_cores

Work = Callable[[int], object]  # encodes that many chunks of images
LIBRARIES = ("openvino", "nncf", "onnxruntime", "onnx")
CALIBRATION_CHUNKS = 2  # only speed is measured, which the scales do not change


def library(name: str) -> Any:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO and NNCF then use stubs
    if (folder := os.environ.get("PEERS")) and folder not in sys.path:
        sys.path.append(folder)  # last, so that it replaces none of our own libraries
    return import_module(name)


def _file(backbone: str, kind: str, chunk: np.ndarray) -> Path:
    return cache_folder() / "peers" / f"{facts_of(backbone).weights_id}-{len(chunk)}" / kind


def convert(backbone: str, chunk: np.ndarray) -> None:
    """Write the peers' models for chunks of this shape into the cache folder, unless they are there."""
    onnx, plain, int8 = (_file(backbone, kind, chunk) for kind in ("fp32.onnx", "plain.xml", "int8.xml"))
    if onnx.exists():  # which is written last
        return
    from protect.encoders.checkpoints import open_checkpoint

    openvino, nncf = library("openvino"), library("nncf")
    tower, example = open_checkpoint(backbone).model.visual.float().eval(), torch.from_numpy(chunk)
    torch.backends.mha.set_fastpath_enabled(False)  # an operator that neither can convert
    model = openvino.convert_model(tower, example_input=example, input=list(chunk.shape))
    plain.parent.mkdir(parents=True, exist_ok=True)
    openvino.save_model(model, plain, compress_to_fp16=False)
    samples = nncf.Dataset([chunk] * CALIBRATION_CHUNKS)
    quantized = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=CALIBRATION_CHUNKS)
    openvino.save_model(quantized, int8, compress_to_fp16=False)
    with appearing(onnx) as partial:
        torch.onnx.export(tower, (example,), partial, input_names=["images"], dynamo=False)


def in_openvino(backbone: str, precision: str, chunk: np.ndarray) -> Work:
    """Its `default` is bf16 where the hardware has it."""
    openvino, file = library("openvino"), _file(backbone, "int8.xml" if precision == "int8" else "plain.xml", chunk)
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(usable_cores())}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(file, "CPU", settings))

    def work(chunks: int) -> None:
        for _ in range(chunks):
            queue.start_async([chunk])
        queue.wait_all()

    return work


def in_onnx_runtime(backbone: str, precision: str, chunk: np.ndarray) -> Work:
    runtime = library("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(_file(backbone, f"{precision}.onnx", chunk), options, ["CPUExecutionProvider"])
    pool = ThreadPoolExecutor(usable_cores())
    return lambda chunks: list(pool.map(lambda _: session.run(None, {"images": chunk}), range(chunks)))
