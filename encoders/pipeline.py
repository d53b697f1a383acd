"""The one road from pictures to batches: read, look up, decode, encode and remember."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from protect.encoders.cache import FeatureCache, Put
from protect.encoders.entries import Entry, View, checked, prepared
from protect.encoders.helpers import Work, with_helpers
from protect.encoders.image_files import Picture, UnreadableImageError
from protect.encoders.pictures import Preprocessing
from protect.encoders.workers import batched, in_streams, stream_count

# A core takes this many pictures at a time: few enough for their activations to stay in its cache, or, where it only
# decodes, enough to be worth handing over.
CHUNK, CHUNK_FOR_GPU = 4, 8
MOST_NAMED = 10


class Batch(NamedTuple):
    entries: list[Entry]
    rows: Tensor  # one for each entry without an error

    def whole(self) -> Tensor:
        for entry in self.entries:
            if entry.error:
                raise entry.error
        return self.rows


@dataclass(frozen=True)
class Pipeline:
    """Without `encode`, the rows are normalised pixels."""

    preprocessing: Preprocessing
    device: torch.device
    encode: Callable[[Tensor], Tensor] | None = None
    cache: FeatureCache | None = None
    workers: int = 16  # that only decode. Where a CPU encodes, each core does both

    def batches(self, pictures: Iterable[Picture | View], size: int | Iterable[int]) -> Iterator[Batch]:
        """`size` is that of every batch, or of each in turn."""
        sizes = repeat(size) if isinstance(size, int) else iter(size)
        first = next(sizes)
        stream = self._entries(pictures, first)
        with self.cache.gathering() if self.cache else nullcontext() as put:
            for count in chain([first], sizes):
                if not (entries := list(islice(stream, count))):
                    return
                yield Batch(entries, self._finish([entry for entry in entries if not entry.error], put))

    def rows(self, pictures: Sequence[Picture | View], size: int, quiet: bool = False) -> Iterator[Tensor]:
        """The batches' rows, under a progress bar. An unreadable picture raises."""
        return (batch.whole() for batch in with_progress(self.batches(pictures, size), len(pictures), quiet))

    def _entries(self, pictures: Iterable[Picture | View], ahead: int) -> Iterator[Entry]:
        """With all that a worker can do. On a CPU that includes the encoding."""
        prepare = partial(prepared, self.preprocessing, self.cache)

        def prepare_and_encode(chunk: list[Picture | View]) -> list[Entry]:
            self._encode(entries := prepare(chunk))
            return entries

        work: Work
        if self.device.type == "cpu":
            work, size, streams = prepare_and_encode, CHUNK, None if self.encode else self.workers
        else:
            work, size, streams = with_helpers(prepare, stream_count(self.workers)), CHUNK_FOR_GPU, self.workers
        return chain.from_iterable(in_streams(work, batched(pictures, size), streams, ahead // size))

    def _encode(self, entries: Sequence[Entry]) -> None:
        pixels = [entry.pixels for entry in entries if entry.pixels is not None]
        if self.encode and pixels:
            with torch.no_grad():
                rows = iter(self.encode(self.preprocessing.normalize(pixels, self.device)).float().cpu().numpy())
            for entry in entries:
                if entry.pixels is not None:
                    entry.features, entry.pixels = next(rows), None

    def _finish(self, entries: list[Entry], put: Put | None) -> Tensor:
        if not entries:
            return torch.empty(0, device=self.device)
        if not self.encode:
            return self.preprocessing.normalize([e.pixels for e in entries if e.pixels is not None], self.device)
        self._encode(entries)
        if put:
            put({e.key: e.features for e in entries if e.features is not None and not e.is_cached})
        return torch.from_numpy(np.stack([e.features for e in entries if e.features is not None])).to(self.device)


def with_progress(batches: Iterable[Batch], total: int, quiet: bool = False) -> Iterator[Batch]:
    with tqdm(None, "Encoding", total, False, unit=" images", mininterval=2, delay=2, disable=quiet) as progress:
        for batch in batches:
            yield batch
            progress.update(len(batch.entries))


def unreadable_among(pictures: Sequence[Picture]) -> list[Entry]:
    chunks: list[list[Picture | View]] = list(batched(pictures, 32))
    stream = in_streams(with_helpers(checked, stream_count()), chunks)
    results = tqdm(stream, "Checking images", len(chunks), False, delay=3)
    return [entry for entries in results for entry in entries if entry.error]


def describe_unreadable(entries: Sequence[Entry]) -> str:
    more = [f"... and {len(entries) - MOST_NAMED} more."] if len(entries) > MOST_NAMED else []
    return "\n".join([*(str(entry.error) for entry in entries[:MOST_NAMED]), *more])


def check_readable(pictures: Sequence[Picture]) -> None:
    """Name the images that cannot be read, before hours are spent."""
    if unreadable := unreadable_among(pictures):
        raise ValueError(describe_unreadable(unreadable))


@contextmanager
def naming_all_unreadable(pictures: Sequence[Picture]) -> Iterator[None]:
    """If the block meets one unreadable image, name the others too."""
    try:
        yield
    except UnreadableImageError:
        check_readable(pictures)
        raise
