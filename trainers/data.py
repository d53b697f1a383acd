"""Batches that depend on the seed and the epoch alone, however many threads make them."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from yacs.config import CfgNode

from protect.datasets.base import Datum
from protect.encoders.backbone import Backbone
from protect.encoders.cache import batched
from protect.encoders.image_files import UnreadableImageError, open_picture
from protect.encoders.pictures import Augmentation, read_ahead
from protect.trainers import distributed

Batch = dict[str, Any]
TRANSFORMS = ("random_resized_crop", "random_flip", "center_crop", "normalize")


def augmentation_from(cfg: CfgNode) -> Augmentation | None:
    chosen = cfg.INPUT.TRANSFORMS
    if unknown := set(map(str, chosen)) - set(TRANSFORMS):
        raise ValueError(f"INPUT.TRANSFORMS takes {', '.join(TRANSFORMS)}, not {', '.join(sorted(unknown))}.")
    crop, flip = "random_resized_crop" in chosen, "random_flip" in chosen
    return Augmentation(cfg.INPUT.RRCROP_SCALE if crop else None, flip) if crop or flip else None


@dataclass
class Loader:
    """Yields Dassl's batches. Under torchrun, `img` holds this process's share of the batch alone."""

    items: Sequence[Datum]
    backbone: Backbone
    batch_size: int
    workers: int = 0
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    augmentation: Augmentation | None = None
    with_pixels: bool = True
    epoch: int = field(default=0, init=False)

    def __len__(self) -> int:
        whole = len(self.items) // self.batch_size
        return whole if self.drop_last and whole else math.ceil(len(self.items) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.from_batch(0)

    def from_batch(self, first: int) -> Iterator[Batch]:
        order = list(range(len(self.items)))
        if self.shuffle:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        batches = list(batched(order, self.batch_size))[first : len(self)]
        shares = [indices[distributed.share(len(indices))] for indices in batches]
        views = read_ahead(self._view, (i for own in shares for i in own), self.workers, 2 * self.batch_size)
        for indices, own in zip(batches, shares, strict=True):
            items = [self.items[index] for index in indices]
            columns = torch.tensor([indices, [item.label for item in items], [item.domain for item in items]])
            batch: Batch = dict(zip(("index", "label", "domain"), columns, strict=True))
            batch["impath"] = [item.impath for item in items]
            if self.with_pixels:
                pixels = list(islice(views, len(own)))
                batch["img"] = self.backbone.preprocessing.normalize(pixels, self.backbone.device)
            yield batch

    def _view(self, index: int) -> np.ndarray:
        path, preprocessing = self.items[index].impath, self.backbone.preprocessing
        if self.augmentation:
            return preprocessing.augmented_pixels(path, self.augmentation, f"{self.seed}/{self.epoch}/{index}")
        return preprocessing.pixels(path)


def check_readable(items: Sequence[Datum], workers: int) -> None:
    """Name the images that cannot be read, before hours are spent."""

    def problems_in(batch: list[Datum]) -> list[str]:
        problems = []
        for item in batch:
            try:
                open_picture(item.impath, enough=1)
            except UnreadableImageError as error:
                problems.append(str(error))
        return problems

    batches = list(batched(items, 32))
    checked = tqdm(read_ahead(problems_in, batches, workers), "Checking images", len(batches), False, delay=3)
    if problems := [problem for found in checked for problem in found]:
        more = [f"... and {len(problems) - 10} more."] if len(problems) > 10 else []
        raise ValueError("\n".join([*problems[:10], *more]))


@contextmanager
def naming_all_unreadable(items: Sequence[Datum], workers: int) -> Iterator[None]:
    """If the block meets one unreadable image, name the others too."""
    try:
        yield
    except UnreadableImageError:
        check_readable(items, workers)
        raise
