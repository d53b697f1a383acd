"""Share the encoding of one list of pictures among the processes of a `torchrun` job."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from itertools import chain, islice

import torch.distributed as dist

from protect import distributed
from protect.encoders.entries import Entry
from protect.encoders.image_files import Picture
from protect.encoders.pipeline import Batch
from protect.encoders.workers import batched

# Only commands share. A program with a process group of its own may give each process other pictures.
_is_shared = ContextVar("is_shared", default=False)


@contextmanager
def as_one_job(use_cuda: bool) -> Iterator[None]:
    """Every process does the same work but for the encoding, and only the first is heard."""
    with distributed.process_group(use_cuda), open(os.devnull, "w") as nowhere:
        token = _is_shared.set(distributed.world_size() > 1)
        try:
            if distributed.is_writer():
                yield
            else:
                with redirect_stdout(nowhere), redirect_stderr(nowhere):
                    yield
            distributed.wait_for_all()
        finally:
            _is_shared.reset(token)


def shared_out(
    encode: Callable[[Iterable[Picture]], Iterator[Batch]], pictures: Iterable[Picture], size: int
) -> Iterator[Batch]:
    """`encode` makes batches of `size`. The processes take batches in turn, and each yields them all, in order."""
    if not _is_shared.get():
        yield from encode(pictures)
        return
    own = encode(chain.from_iterable(islice(batched(pictures, size), dist.get_rank(), None, dist.get_world_size())))
    while True:
        batch = next(own, None)
        light = batch and Batch([Entry(entry.picture, entry.key, entry.error) for entry in batch.entries], batch.rows)
        everyones = distributed.gather_objects(light)
        yield from filter(None, everyones)
        if not all(everyones):
            return
