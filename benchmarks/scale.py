"""`fit` on a large collection. Random features stand in for the encoding, which takes time but no more memory."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import protect
from benchmarks.measure import Row, process
from protect.classifier.names import NameReader
from protect.classifier.tower import Tower
from protect.datasets.base import Labelled
from protect.encoders.entries import Entry
from protect.encoders.pipeline import Batch
from protect.encoders.workers import batched

PHOTOS, CLASSES = 100_000, 1000


def scale() -> Iterator[Row]:
    seconds, gigabytes = process("-m", "benchmarks.scale")
    work = f"`fit` on {PHOTOS:,} photos of {CLASSES:,} classes, default backbone, but for the encoding"
    yield Row(work, f"{seconds:.0f} s, {gigabytes:.2f} GB", "", "")


def _fit(folder: Path) -> None:
    centres = torch.randn(CLASSES, 768 * 5)
    labelled = [Labelled(str(i), (f"kind {i % CLASSES // 10}", f"class {i % CLASSES}"), "") for i in range(PHOTOS)]

    def batches(_: Tower, paths: list[str], size: int) -> Iterator[Batch]:
        for chunk in batched(paths, size):
            rows = centres[[int(path) % CLASSES for path in chunk]] + 6 * torch.randn(len(chunk), centres.shape[1])
            rows[:, :768] = F.normalize(rows[:, :768], dim=-1)
            yield Batch([Entry(path, path.encode().ljust(32)) for path in chunk], rows)

    def read(_: NameReader, names: list[str], templates: object) -> Tensor:
        return F.normalize(torch.randn(len(names), 768), dim=-1)

    with (
        mock.patch("protect.fitting.labelled_from", return_value=labelled),
        mock.patch.object(Tower, "batches", batches),
        mock.patch.object(NameReader, "_read", read),
    ):
        protect.fit(folder).save(folder / "model")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        _fit(Path(name))
