"""Which device and precision this machine runs the frozen towers in."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def choose_device(use_cuda: bool = True) -> torch.device:
    """One GPU however many are visible: the first, or this process's own under torchrun."""
    if use_cuda and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def named_device(name: str) -> torch.device:
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    if name == "auto":
        return torch.device("mps") if torch.backends.mps.is_available() else choose_device()
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    if name not in present:
        raise ValueError(f"There is no device {name!r} here. Choose from: auto, {', '.join(present)}.")
    return choose_device() if name == "cuda" else torch.device(name)


def usable_cores() -> int:
    """PyTorch's number of threads, which knows nothing of a container's quota, within that quota."""
    with suppress(OSError, ValueError):  # no such file, or no limit in it
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return min(torch.get_num_threads(), math.ceil(quota / period))
    return torch.get_num_threads()


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "mps":
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN emulates bf16 on any AVX-512 processor, but more slowly than it runs fp32.
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() and onednn_is_faster(torch.bfloat16)


def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies by weights packed for oneDNN faster than by PyTorch's default.

    The default packs bf16 weights again at every call, and in fp32 leaves an AMD processor's AVX-512 unused.
    With AVX2 alone it is the faster one.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Upstream's `fp16` and `amp` ask for speed rather than for a format, so they mean `auto`.

    So does `int8`, for all but the presets' image tower.
    """
    if precision in ("auto", "fp16", "amp", "int8"):
        precision = "bf16" if has_native_bf16(device) else "fp32"
    if precision not in PRECISIONS:
        raise ValueError(f"Unknown precision {precision!r}. Use auto, int8, bf16 or fp32.")
    return PRECISIONS[precision]
