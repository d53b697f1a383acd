"""Batches that depend on the seed and the epoch alone, however many threads make them."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from protect import distributed
from protect.datasets.base import Datum
from protect.encoders.backbone import Backbone
from protect.encoders.entries import View
from protect.encoders.image_files import Picture
from protect.encoders.pictures import Augmentation
from protect.encoders.pipeline import Pipeline
from protect.encoders.workers import batched

Batch = dict[str, Any]
TRANSFORMS = ("random_resized_crop", "random_flip", "center_crop", "normalize")
VIEWS_AT_ONCE = 256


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
    views_per_image: int = 0  # 0 for a new one in every epoch
    with_pixels: bool = True
    frozen: Pipeline | None = None  # with it, a batch has `features` in the place of `img`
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
        rows = self._rows([[self._view(index) for index in own] for own in shares])
        for indices in batches:
            items = [self.items[index] for index in indices]
            columns = torch.tensor([indices, [item.label for item in items], [item.domain for item in items]])
            batch: Batch = dict(zip(("index", "label", "domain"), columns, strict=True))
            batch["impath"] = [item.impath for item in items]
            if self.with_pixels:
                batch["features" if self.frozen else "img"] = next(rows)
            yield batch

    def _rows(self, shares: list[list[Picture | View]]) -> Iterator[Tensor]:
        backbone = self.backbone
        pipeline = replace(self.frozen or Pipeline(backbone.preprocessing, backbone.device), workers=self.workers)
        # A CPU's cores encode some batches and then train on them, since the two would slow each other down.
        takes_turns = self.frozen and backbone.device.type == "cpu"
        for block in batched(shares, math.ceil(VIEWS_AT_ONCE / self.batch_size) if takes_turns else len(shares)):
            batches = pipeline.batches(chain.from_iterable(block), map(len, block))
            yield from (batch.whole() for batch in (list(batches) if takes_turns else batches))

    def _view(self, index: int) -> Picture | View:
        path = self.items[index].impath
        turn = self.epoch % self.views_per_image if self.views_per_image else self.epoch
        return View(path, self.augmentation, f"{self.seed}/{turn}/{index}") if self.augmentation else path
