"""Share a step among the processes of a `torchrun` job. In a single process all of this does nothing."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
LONGEST_DOWNLOAD = timedelta(days=1)  # other waits give up after half an hour


@contextmanager
def process_group(use_cuda: bool = True) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    on_gpus = use_cuda and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
        # Gloo's threads need the interpreter to free their last tensors, and abort a process that is already exiting.
        time.sleep(0.5)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_writer() -> bool:
    return world_size() == 1 or dist.get_rank() == 0


def wait_for_all(group: Any = None) -> None:
    if world_size() > 1:
        dist.all_reduce(torch.zeros(1), group=group)  # on the CPU, where `dist.barrier` would pick a GPU


@contextmanager
def writer_first() -> Iterator[None]:
    """The others enter once the writer has left, and so find whatever it downloaded or unpacked."""
    if world_size() == 1:
        yield
        return
    patient = dist.new_group(backend="gloo", timeout=LONGEST_DOWNLOAD)
    if is_writer():
        yield
    wait_for_all(patient)
    if not is_writer():
        yield
    wait_for_all(patient)  # another machine may have had to download for itself
    dist.destroy_process_group(patient)


def _is_shared_out(count: int) -> bool:
    return 1 < world_size() <= count


def share(count: int) -> slice:
    """This process's part of `count` things. Where there are too few to go round, each takes them all."""
    if not _is_shared_out(count):
        return slice(0, count)
    return slice(count * dist.get_rank() // world_size(), count * (dist.get_rank() + 1) // world_size())


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradient)


def join(part: Tensor, count: int) -> Tensor:
    """Every process's `share` of the rows, differentiably. Each then has the whole loss; see `average`."""
    if not _is_shared_out(count):
        return part
    own = share(count)
    before, after = (part.new_zeros(rows, *part.shape[1:]) for rows in (own.start, count - own.stop))
    return _Sum.apply(torch.cat([before, part, after]))


def average(gradients: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of one copy of the loss, from those of the sum of every process's copy."""
    if world_size() == 1:
        return list(gradients)
    flat = _Sum.apply(torch.cat([gradient.flatten() for gradient in gradients])) / world_size()
    parts = flat.split([gradient.numel() for gradient in gradients])
    return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]


def gather_objects(own: Item) -> list[Item]:
    everyones = [own] * world_size()
    if world_size() > 1:
        dist.all_gather_object(everyones, own)
    return everyones


def join_objects(own: Item, count: int) -> list[Item]:
    """What each process made of its `share`, in order and without repeats."""
    return gather_objects(own) if _is_shared_out(count) else [own]


def anyone(flag: bool) -> bool:
    return flag if world_size() == 1 else bool(_Sum.apply(torch.tensor(int(flag))))
