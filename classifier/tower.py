"""From pictures to features, through one backbone's image tower or several side by side."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any

import torch
from torch import Tensor

from protect.classifier.sharing import shared_out
from protect.encoders.backbone import Backbone, fingerprint, shared_backbone
from protect.encoders.block import Adapter
from protect.encoders.facts import local_folder
from protect.encoders.image_files import Picture
from protect.encoders.pipeline import Batch, Pipeline

WITH_BLOCKS, EMBEDDING = "embedding-and-blocks", "embedding"


def open_backbones(
    names: str, precision: str, device: torch.device, preprocessing: Mapping[str, Any] | None = None
) -> list[Backbone]:
    """`A` or `A+B`. The first reads the names, and is the one that `preprocessing` is for."""
    first, *others = [names] if local_folder(names) else [name.strip() for name in names.split("+")]
    backbone = shared_backbone(first, precision, device, preprocessing)
    if not backbone.facts.has_text:
        raise ValueError(f"{first} has no text tower. Put it after one that has, as in ViT-B-16-SigLIP2+{first}.")
    return [backbone, *(shared_backbone(name, precision, device) for name in others)]


@dataclass(frozen=True)
class Tower:
    """Each backbone gives its embedding and then the mean patch after some of its blocks."""

    backbones: Sequence[Backbone]
    adapters: Sequence[Adapter] = ()  # of the first backbone
    with_blocks: bool = True

    def _image(self, index: int) -> Any:
        backbone = self.backbones[index]
        return backbone.vit if self.adapters and index == 0 else backbone.preset_image

    def blocks(self, index: int) -> list[int]:
        depth = self._image(index).depth * self.with_blocks
        return sorted(range(depth - 2, -1, -max(depth // 6, 1))[:4])  # 4, 6, 8 and 10 of 12

    @property
    def layout(self) -> list[list[int]]:
        return [
            [part.dim, *(self._image(index).width for _ in self.blocks(index))]
            for index, part in enumerate(self.backbones)
        ]

    def encode(self, index: int, images: Tensor, patch_share: float = 1.0) -> Tensor:
        """In floating point, whatever the precision. `patch_share` is for training the adapters."""
        backbone = self.backbones[index]
        if self.adapters and index == 0:
            return backbone.vit(images, None, self.adapters, self.blocks(index), patch_share)
        return backbone.image(images, pooled_blocks=self.blocks(index))

    def pipeline(self, index: int, cached: bool) -> Pipeline:
        backbone, kind = self.backbones[index], WITH_BLOCKS if self.with_blocks else EMBEDDING
        tower, blocks = self._image(index), self.blocks(index)  # now, before any thread asks for it
        if self.adapters and index == 0:
            learned = [tensor for adapter in self.adapters for tensor in adapter.parameters()]
            encode = partial(self.encode, index)
            cache = backbone.cache(kind, fingerprint("adapters", learned)) if cached else None
        else:
            encode, cache = partial(tower, pooled_blocks=blocks), backbone.preset_cache(kind) if cached else None
        return Pipeline(backbone.preprocessing, backbone.device, encode, cache)

    def batches(self, pictures: Iterable[Picture], size: int, cached: bool = True) -> Iterator[Batch]:
        """With their rows on the CPU."""
        return shared_out(partial(self._batches, size=size, cached=cached), pictures, size)

    def _batches(self, pictures: Iterable[Picture], size: int, cached: bool) -> Iterator[Batch]:
        copies = tee(pictures, len(self.backbones))
        streams = [self.pipeline(index, cached).batches(copy, size) for index, copy in enumerate(copies)]
        for parts in zip(*streams, strict=True):
            yield Batch(parts[0].entries, torch.cat([part.rows.cpu() for part in parts], dim=-1))
